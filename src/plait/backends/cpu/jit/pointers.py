"""Loads and stores. A partial vector touches no byte beyond its active lanes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from plait.backends.cpu.jit.values import Emitter, Index, Operand, Val, type_name
from plait.backends.symbols import is_constant, maximum, minimum
from plait.core.dtypes import INT32, INT64, DType


@dataclass(frozen=True)
class Lanes:
    """A vector's width, and the lanes that hold data: from `first` to `active`, at least one.

    Only loads can skip leading lanes.
    """

    width: int
    active: Index
    first: Index = 0

    @staticmethod
    def full(width: int) -> Lanes:
        return Lanes(width, width)

    @property
    def is_full(self) -> bool:
        return is_constant(self.active, self.width) and is_constant(self.first, 0)

    def mask(self, k: Emitter) -> Val:
        lane = k.vector(range(self.width), INT32)
        mask = lane < k.index(self.active).cast(INT32)
        if is_constant(self.first, 0):
            return mask
        return mask & (lane >= k.index(self.first).cast(INT32))


@dataclass(frozen=True, eq=False)
class Ptr:
    """The address of an element. Adding an index moves it by whole elements."""

    k: Emitter
    dtype: DType
    ref: str
    type = "ptr"

    def __str__(self) -> str:
        return f"ptr {self.ref}"

    @property
    def address(self) -> Val:
        return self.k.value(INT64, 0, f"ptrtoint {self} to i64")

    def __add__(self, offset: Index) -> Ptr:
        if is_constant(offset, 0):
            return self
        moved = f"getelementptr {type_name(self.dtype)}, {self}, {self.k.index(offset)}"
        return Ptr(self.k, self.dtype, self.k.assign(moved))

    def __getitem__(self, offset: Index) -> Val:
        return self._load(0, offset)

    def __setitem__(self, offset: Index, value: Operand) -> None:
        stored = value if isinstance(value, Val) else self.k.const(value, self.dtype)
        self._store(stored, offset)

    def _load(self, lanes: int, offset: Index = 0) -> Val:
        text = f"load {type_name(self.dtype, lanes)}, {self + offset}, align {self.dtype.itemsize}"
        return self.k.value(self.dtype, lanes, text)

    def _store(self, value: Val, offset: Index = 0) -> None:
        assert value.dtype == self.dtype, (value, self.dtype)
        self.k.emit(f"store {value}, {self + offset}, align {self.dtype.itemsize}")

    def load(self, lanes: Lanes, stride: Index = 1) -> Val:
        """A vector of elements `stride` apart. Inactive lanes hold no particular value."""
        k, width, active = self.k, lanes.width, lanes.active
        if is_constant(stride, 0) or is_constant(active, 1):
            return self[0].splat(width)
        zeros = k.const(0, self.dtype, width)
        if not is_constant(stride, 1):
            real = range(active if isinstance(active, int) else width)
            places = (maximum(minimum(lane, active - 1), lanes.first) * stride for lane in real)
            return self._assembled(places, width)
        if isinstance(active, int) and is_constant(lanes.first, 0):
            loaded, picks = self._load(active), [min(n, active) for n in range(width)]
            return loaded if lanes.is_full else loaded.shuffle(picks)
        name = f"llvm.masked.load.{zeros.suffix}.p0"
        return Val(k, self.dtype, width, k.call(name, zeros.type, self, lanes.mask(k), zeros))

    def gather(self, offsets: Val, lanes: Lanes) -> Val:
        """The elements at a vector of offsets. Inactive lanes read what the first one does."""
        if not lanes.is_full:
            offsets = lanes.mask(self.k).where(offsets, offsets.lane(0))
        return self._assembled([offsets.lane(n) for n in range(lanes.width)], lanes.width)

    def _assembled(self, offsets: Iterable[Index], width: int) -> Val:
        result = self.k.const(0, self.dtype, width)
        for lane, offset in enumerate(offsets):
            text = f"insertelement {result}, {self[offset]}, i32 {lane}"
            result = self.k.value(self.dtype, width, text)
        return result

    def store(self, value: Val, lanes: Lanes | None = None, stride: Index = 1) -> None:
        """Stores the active lanes, by default all, `stride` elements apart."""
        k, active = self.k, value.lanes if lanes is None else lanes.active
        if not is_constant(stride, 1) or is_constant(active, 1):
            # Inactive lanes land on the last active element, which is written after them.
            for lane in reversed(range(active if isinstance(active, int) else value.lanes)):
                self[minimum(lane, active - 1) * stride] = value.lane(lane)
        elif isinstance(active, int):
            self._store(value if active == value.lanes else value.shuffle(range(active)))
        else:
            mask = Lanes(value.lanes, active).mask(k)
            k.call(f"llvm.masked.store.{value.suffix}.p0", "void", value, self, mask)

    def store_uncached(self, value: Val) -> None:
        """Stores past the caches, which spares reading the lines. Registers must be aligned."""
        assert value.dtype == self.dtype, (value, self.dtype)
        self.k.has_uncached = True
        alignment = self.k.machine.target.vector_bytes
        self.k.emit(f"store {value}, {self}, align {alignment}, !nontemporal !{{i32 1}}")

    def prefetch(self, level: int = 1) -> None:
        """Asks for this cache line. It cannot fault, so the address may lie past a buffer."""
        read, keep, data = (self.k.const(n, INT32) for n in (0, 4 - level, 1))
        self.k.call("llvm.prefetch.p0", "void", self, read, keep, data)

    def atomic_load(self) -> Val:
        text = f"load atomic {type_name(self.dtype)}, {self} seq_cst, align {self.dtype.itemsize}"
        return self.k.value(self.dtype, 0, text)

    def atomic_add(self, amount: Index) -> Val:
        """Adds to the 64-bit integer here, and returns what it was before."""
        return self.k.value(self.dtype, 0, f"atomicrmw add {self}, {self.k.index(amount)} seq_cst")

    def compare_exchange(self, expected: Val, new: Val) -> Val:
        """Stores `new` if the integer here is `expected`, and returns what it was before."""
        pair = self.k.assign(f"cmpxchg {self}, {expected}, {new} seq_cst seq_cst")
        return self.k.value(self.dtype, 0, f"extractvalue {{{expected.type}, i1}} {pair}, 0")
