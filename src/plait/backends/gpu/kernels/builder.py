"""Writing a Triton kernel. A Python `for` unrolls, and a `with` block emits a run-time loop.

Sizes and strides are arguments, so layers that differ only in those share one kernel.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from plait.backends.gpu.chips import Chip
from plait.backends.steps import KernelCall
from plait.backends.symbols import Symbol
from plait.core.dtypes import BOOL, FLOAT32, INT32, INT64, UINT32, DType, in_memory
from plait.core.errors import Unsupported
from plait.core.layout import Shape, ceil_div
from plait.graph.tensors import Storage, Tensor

Index: TypeAlias = "int | Val"
Operand: TypeAlias = "float | Val"

# Indices below this take 32 bits, with room for a tile that hangs over the end.
_NARROW = 2**31 - 2**16
_MOST_PROGRAMS = 2**31 - 1
# A loop of at most this many steps is written out, so that all its loads overlap.
UNROLLED = 9
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_NAME = re.compile(r"\b[inpt][0-9]+\b")


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def _signature_name(dtype: DType) -> str:
    kind = "bf" if dtype.name == "bfloat16" else dtype.kind.replace("f", "fp")
    return f"{kind}{8 * dtype.itemsize}"


@dataclass(frozen=True, eq=False)
class Val(Symbol):
    """A number, of shape (), or a tile with two axes. They broadcast."""

    k: Builder
    dtype: DType
    shape: Shape
    name: str

    def __str__(self) -> str:
        return self.name

    def like(self, other: Operand) -> Val:
        if not isinstance(other, Val):
            return self.k.const(other, self.dtype)
        assert other.dtype == self.dtype, (self.dtype, other.dtype)
        return other

    def apply(self, template: str, *others: Operand, dtype: DType | None = None) -> Val:
        """Triton's expression `template`, with this value and then `others` in its braces."""
        operands = [self, *map(self.like, others)]
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        dtype = self.dtype if dtype is None else dtype
        return self.k.value(template.format(*operands), dtype, shape)

    def binary(self, sign: str, other: Operand) -> Val:
        if sign == "/" and self.dtype == FLOAT32:  # The plain one is an approximation.
            return self.apply("tl.div_rn({}, {})", other)
        if sign in ("//", "%") and isinstance(other, Size) and self.dtype == INT32:
            quotient = other.dividing(self)
            return quotient if sign == "//" else self - quotient * other
        # The interpreter cannot broadcast a condition of shape ().
        left, dtype = (self.tile(), BOOL) if sign in _COMPARISONS else (self, self.dtype)
        if self.dtype in (INT32, INT64) and isinstance(other, int) and abs(other) < _NARROW:
            return left.apply(f"{{}} {sign} {other}", dtype=dtype)
        return left.apply(f"{{}} {sign} {{}}", other, dtype=dtype)

    def __neg__(self) -> Val:
        return self * -1.0 if self.dtype.kind == "f" else 0 - self  # Triton's own loses -0.0.

    def __invert__(self) -> Val:
        return self.apply("~{}")

    def magnitude(self) -> Val:
        return self.apply("tl.abs({})")

    def sqrt(self) -> Val:
        return self.apply("tl.sqrt_rn({})" if self.dtype == FLOAT32 else "tl.sqrt({})")

    def floor(self) -> Val:
        return self.apply("tl.floor({})")

    def with_sign_of(self, other: Val) -> Val:
        whole = np.dtype(f"u{self.dtype.itemsize}")
        sign = other.bits(whole) & (1 << 8 * whole.itemsize - 1)
        return (self.magnitude().bits(whole) | sign).bits(self.dtype)

    def fma(self, factor: Operand, addend: Operand) -> Val:
        return self.apply("tl.fma({}, {}, {})", factor, addend)

    def where(self, yes: Operand, no: Operand) -> Val:
        typed = yes if isinstance(yes, Val) else no if isinstance(no, Val) else self.k.index(0)
        a, b = typed.like(yes), typed.like(no)
        shape = np.broadcast_shapes(self.shape, a.shape, b.shape)
        return self.k.value(f"tl.where({self}, {a}, {b})", a.dtype, shape)

    def cast(self, dtype: DType) -> Val:
        if dtype == self.dtype:
            return self
        return self.apply(f"{{}}.to({type_name(dtype)})", dtype=dtype)

    def bits(self, dtype: DType) -> Val:
        return self.apply(f"{{}}.to({type_name(dtype)}, bitcast=True)", dtype=dtype)

    def at_most(self, other: Operand) -> Val:
        return self.apply("tl.minimum({}, {})", other)

    def at_least(self, other: Operand) -> Val:
        return self.apply("tl.maximum({}, {})", other)

    def is_within(self, size: Index) -> Val:
        """0 <= self < size, in one comparison."""
        unsigned = np.dtype(f"u{self.dtype.itemsize}")
        return self.bits(unsigned) < self.k.index(size).bits(unsigned)

    def tile(self) -> Val:
        return self if self.shape else self.k.value(f"{self}[None, None]", self.dtype, (1, 1))

    def broadcast(self, shape: Shape) -> Val:
        if shape == (tile := self.tile()).shape:
            return tile
        return self.k.value(f"tl.broadcast_to({tile}, {shape})", self.dtype, shape)

    def reduced(self, function: str, axis: int) -> Val:
        """The "sum" or "max" along an axis of the tile, which keeps length 1."""
        if self.shape[axis] == 1:
            return self
        shape = tuple(1 if n == axis else size for n, size in enumerate(self.shape))
        return self.k.value(f"tl.{function}({self}, {axis}, keep_dims=True)", self.dtype, shape)


@dataclass(frozen=True, eq=False)
class Size(Val):
    """An integer argument, which in this launch is `number`."""

    number: int

    def dividing(self, x: Val) -> Val:
        """x // self, by Granlund and Montgomery's multiplication. A GPU has no integer divider."""
        shift = (self.number - 1).bit_length()
        factor = ceil_div(2 ** (31 + shift), self.number) - 2**32  # As a signed number.
        factors = (self.k.integer(n, (self, role)) for role, n in enumerate((factor, shift)))
        x, m, s = (value.bits(UINT32) for value in (x, *factors))
        return (x + x).apply("tl.umulhi({}, {}) >> {}", m, s).bits(INT32)


class Variable:
    """A tile that a loop carries."""

    def __init__(self, k: Builder, initial: Val) -> None:
        self._k, self._own = k, k.value(str(initial), initial.dtype, initial.shape, is_pure=False)

    @property
    def value(self) -> Val:
        return self._k.value(str(self._own), self._own.dtype, self._own.shape, is_pure=False)

    @value.setter
    def value(self, new: Val) -> None:
        self._k.line(f"{self._own} = {self._own.like(new).broadcast(self._own.shape)}")


class Pointer(NamedTuple):
    """An argument that points `offset` bytes into a storage."""

    storage: Storage
    offset: int
    dtype: DType


@dataclass(frozen=True)
class Kernel:
    """`types` has Triton's name for each parameter's type. Pointers come before integers."""

    name: str
    source: str
    types: tuple[str, ...]
    warps: int
    stages: int
    registers: int | None  # The most that a thread may have.


@dataclass(frozen=True)
class Launch(KernelCall):
    """A call of a GPU kernel. Triton's word for its items is *programs*."""

    kernel: Kernel
    pointers: tuple[Pointer, ...]
    integers: tuple[int, ...]
    writes: frozenset[Storage]
    tables: tuple[tuple[Storage, bytes], ...]  # The constants that it looks up, by storage.

    @property
    def programs(self) -> int:
        return self.items

    def storages(self) -> list[Storage]:
        return list(dict.fromkeys(pointer.storage for pointer in self.pointers))


class Builder:
    def __init__(self, chip: Chip, index_type: DType) -> None:
        self.chip, self.index_type, self.reach = chip, index_type, 0
        self.tables: list[tuple[Storage, bytes]] = []
        self.writes: set[Storage] = set()
        self._pointers: dict[Pointer, str] = {}
        self._integers: dict[str, int] = {}
        # Pairs of a defined name and a line. With no name, the line has an effect and must stay.
        self._head, self._body = list[tuple[str, str]](), list[tuple[str, str]]()
        self._known: list[dict[str, Val]] = [{}]  # What has been computed, in each open loop.
        self._sizes: dict[Hashable, Size] = {}
        self._count = 0
        self.program = self.value("tl.program_id(0)", INT32, ()).cast(index_type)

    def finished(self, name: str) -> tuple[str, tuple[Pointer, ...], tuple[int, ...]]:
        """The source and its arguments. Unused ones are dropped, so that more kernels are equal."""
        used, lines = set[str](), list[str]()
        for defined, text in reversed(self._head + self._body):
            if not defined or defined in used:
                used.update(_NAME.findall(text))
                lines.append(f"    {text}\n")
        pointers = {own: pointer for pointer, own in self._pointers.items() if own in used}
        integers = {own: number for own, number in self._integers.items() if own in used}
        source = f"def {name}({', '.join([*pointers, *integers])}):\n{''.join(reversed(lines))}"
        names: dict[str, str] = {}
        source = _NAME.sub(lambda old: names.setdefault(old[0], f"{old[0][0]}{len(names)}"), source)
        return source, tuple(pointers.values()), tuple(integers.values())

    def line(self, text: str, defined: str = "") -> None:
        self._body.append((defined, "    " * (len(self._known) - 1) + text))

    def value(self, text: str, dtype: DType, shape: Shape, *, is_pure: bool = True) -> Val:
        for scope in self._known if is_pure else ():
            if text in scope:
                return scope[text]
        made = Val(self, dtype, shape, self._name("t"))
        self.line(f"{made} = {text}", made.name)
        if is_pure:
            self._known[-1][text] = made
        return made

    def _name(self, letter: str) -> str:
        self._count += 1
        return f"{letter}{self._count}"

    def const(self, number: float, dtype: DType, shape: Shape = ()) -> Val:
        if dtype.kind in "iu":
            number = np.array(int(number) % 2**64, np.uint64).astype(dtype).item()
        elif dtype != BOOL:
            with np.errstate(over="ignore"):
                exact = np.array(number, dtype)
            number = float(exact)
            if not math.isfinite(number) or (not number and math.copysign(1, number) < 0):
                whole = np.dtype(f"u{dtype.itemsize}")
                return self.const(exact.view(whole).item(), whole, shape).bits(dtype)
        return self.value(f"tl.full({shape}, {number!r}, {type_name(dtype)})", dtype, shape)

    def index(self, index: Index) -> Val:
        return index if isinstance(index, Val) else self.const(index, self.index_type)

    def arange(self, count: int, axis: int) -> Val:
        shape, spread = ((count, 1), ":, None") if axis == 0 else ((1, count), "None, :")
        return self.value(f"tl.arange(0, {count})[{spread}]", INT32, shape).cast(self.index_type)

    def fits(self, *numbers: int) -> None:
        """Makes the kernel's index type wide enough for these numbers."""
        self.reach = max(self.reach, *map(abs, numbers))

    def size(self, number: int, key: Hashable = None, *, aligned: bool = False) -> Index:
        """An `argument`, unless it is 0 or 1."""
        return number if number in (0, 1) else self.argument(number, key, aligned=aligned)

    def argument(self, number: int, key: Hashable = None, *, aligned: bool = False) -> Val:
        """Equal numbers with equal keys are one argument.

        An `aligned` one tells the compiler whether it is a whole number of vectors.
        """
        self.fits(number)
        factor = next(f for f in ((8, 4, 1) if aligned else (1,)) if number % f == 0)
        return self.integer(number, key, factor)

    def integer(self, number: int, key: Hashable, factor: int = 1) -> Size:
        """An argument that is no index, and so never forces 64-bit indices."""
        if key is None or (key, number) not in self._sizes:
            name, made = self._name("n"), Size(self, self.index_type, (), self._name("t"), number)
            self._integers[name] = number // factor
            text = name if self.index_type == INT32 else f"{name}.to(tl.int64)"
            self._head.append((made.name, f"{made} = {text}" + f" * {factor}" * (factor > 1)))
            self._sizes[key, number] = made
        return self._sizes[key, number]

    def pointer(self, tensor: Tensor) -> str:
        assert tensor.storage is not None
        dtype = in_memory(tensor.dtype)
        wanted = Pointer(tensor.storage, tensor.offset * dtype.itemsize, dtype)
        return self._pointers.setdefault(wanted, self._name("p"))

    def table(self, array: np.ndarray) -> Tensor:
        tensor = Tensor.dense(array.shape, array.dtype)
        assert tensor.storage is not None
        self.tables.append((tensor.storage, array.tobytes()))
        return tensor

    def variable(self, number: float, dtype: DType, shape: Shape) -> Variable:
        return Variable(self, self.const(number, dtype, shape))

    @contextmanager
    def loop(self, count: Index, *, unroll: int = 1) -> Iterator[Index]:
        if isinstance(count, int) and count == 1:
            yield 0
            return
        if isinstance(count, int) and count <= UNROLLED:
            unroll = count
        counter, end = self._name("i"), self.index(count)
        hint = f", loop_unroll_factor={unroll}" * (unroll > 1)
        self.line(f"for {counter} in tl.range(0, {end}{hint}):")
        self._known.append({})
        # The interpreter counts in Python's integers.
        yield self.value(f"{self.index(0)} + {counter}", self.index_type, ())
        self._known.pop()


def launch(
    chip: Chip,
    emit: Callable[[Builder], None],
    programs: int,
    detail: str,
    warps: int = 4,
    stages: int = 1,
    registers: int | None = None,
) -> Launch:
    """Writes the kernel with 32-bit indices, and again with 64 if those turn out too narrow."""
    if programs > _MOST_PROGRAMS:
        raise Unsupported(f"a kernel ({detail}) needs {programs} programs, more than a GPU starts")
    emit(k := Builder(chip, INT32))
    if k.reach >= _NARROW:
        emit(k := Builder(chip, INT64))
    name = detail.split()[0].rstrip(",") + "_kernel"
    source, pointers, integers = k.finished(name)
    types = [f"*{_signature_name(pointer.dtype)}" for pointer in pointers]
    types += [_signature_name(k.index_type)] * len(integers)
    kernel = Kernel(name, source, tuple(types), warps, stages, registers)
    writes, tables = frozenset(k.writes), tuple(k.tables)
    return Launch(kernel, pointers, integers, writes, tables, items=programs, detail=detail)
