"""The builder of one native function.

In a generator, a Python `for` unrolls and a `with k.loop(...)` block is a run-time loop. The
builder writes LLVM's text form directly, which is all that llvmlite's compiler reads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

from plait.backends.cpu.jit.pointers import Ptr
from plait.backends.cpu.jit.targets import Machine
from plait.backends.cpu.jit.values import Emitter, Index, Operand, Val, literal, type_name
from plait.core.arrays import CACHE_LINE
from plait.core.dtypes import BOOL, FLOAT64, INT64, UINT8, DType
from plait.core.layout import round_up

ENTRY_POINT = "kernel"


class Kernel(Protocol):
    """A frozen dataclass whose fields decide its code: its repr is its key in the caches."""

    def emit(self, k: Builder) -> None:
        """Generates the code of one work item."""


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, k: Builder, initial: Val) -> None:
        self._k, self._initial = k, initial
        self._slot = k.assign(f"alloca {initial.type}", at_entry=True)
        self.value = initial

    @property
    def value(self) -> Val:
        kind = self._initial
        return self._k.value(kind.dtype, kind.lanes, f"load {kind.type}, ptr {self._slot}")

    @value.setter
    def value(self, value: Operand) -> None:
        self._k.emit(f"store {self._initial.like(value)}, ptr {self._slot}")


class Builder(Emitter):
    """Builds `void kernel(i64 *arguments, i64 item, i8 *scratch, i64 next_item)`.

    `scratch` is the running thread's own memory; nothing in it outlives a work item. `next_item` is
    the one that this thread is likely to run next, or else `item`. It is only for prefetching.
    """

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.target = machine.target
        self.arguments = Ptr(self, INT64, "%arguments")
        self.item, self.next_item = Val(self, INT64, 0, "%item"), Val(self, INT64, 0, "%next")
        self.scratch_bytes = 0
        self._loaded: dict[tuple[int, str], str] = {}

    def keep_order(self) -> None:
        """Stops LLVM from moving or merging memory accesses across this point. It emits nothing."""
        self.emit('fence syncscope("singlethread") seq_cst')

    def table(self, values: Iterable[float], dtype: DType) -> Ptr:
        """Numbers in read-only memory."""
        name, kind = f"@{self._name()}", type_name(dtype)
        elements = [
            f"{kind} {value if dtype.kind == 'i' else literal(value, dtype)}" for value in values
        ]
        array = f"[{len(elements)} x {kind}] [{', '.join(elements)}]"
        self._globals[name] = f"{name} = private constant {array}"
        return Ptr(self, dtype, name)

    # Memory.

    def integer(self, n: int) -> Val:
        """Argument `n`, an integer."""
        return Val(self, INT64, 0, self._argument(n, "i64"))

    def number(self, n: int, dtype: DType, lanes: int) -> Val:
        """Argument `n`, a float64, as a vector of `dtype`."""
        return Val(self, FLOAT64, 0, self._argument(n, "double")).cast(dtype).splat(lanes)

    def pointer(self, n: int, dtype: DType) -> Ptr:
        """Argument `n`, an address."""
        return Ptr(self, dtype, self._argument(n, "ptr"))

    def _argument(self, n: int, kind: str) -> str:
        if (n, kind) not in self._loaded:
            slot = self.assign(f"getelementptr i64, ptr %arguments, i64 {n}", at_entry=True)
            self._loaded[n, kind] = self.assign(f"load {kind}, ptr {slot}", at_entry=True)
        return self._loaded[n, kind]

    def at(self, address: Val, dtype: DType = UINT8) -> Ptr:
        return Ptr(self, dtype, self.assign(f"inttoptr {address} to ptr"))

    def scratch(self, count: int, dtype: DType) -> Ptr:
        """Room for `count` elements in the thread's scratch memory, starting on a cache line."""
        start = f"getelementptr i8, ptr %scratch, i64 {self.scratch_bytes}"
        self.scratch_bytes += round_up(count * dtype.itemsize, CACHE_LINE)
        return Ptr(self, dtype, self.assign(start, at_entry=True))

    def stack(self, count: int, dtype: DType) -> Ptr:
        room = f"alloca {type_name(dtype)}, i64 {count}, align {CACHE_LINE}"
        return Ptr(self, dtype, self.assign(room, at_entry=True))

    def variable(self, initial: Index) -> Variable:
        return Variable(self, self.index(initial))

    # Control flow.

    @contextmanager
    def loop(self, count: Index, step: int = 1, *, unroll: bool = False) -> Iterator[Index]:
        """Yields 0, step, 2 * step and so on below `count`. `unroll` needs a constant count."""
        if isinstance(count, int) and 0 < count <= step:
            yield 0
            return
        counter = self.variable(0)
        with self.repeat(lambda: counter.value < count, unroll=unroll):
            index = counter.value
            yield index
            counter.value = self.value(INT64, 0, f"add nuw nsw {index}, {step}")

    @contextmanager
    def loops(self, counts: Iterable[Index], *, unroll: bool = False) -> Iterator[list[Index]]:
        """Nested loops, the first one outermost."""
        with ExitStack() as opened:
            yield [opened.enter_context(self.loop(count, unroll=unroll)) for count in counts]

    @contextmanager
    def repeat(self, condition: Callable[[], Val], *, unroll: bool = False) -> Iterator[None]:
        """A while loop."""
        test = self._name()
        self.emit(f"br label %{test}\n{test}:")
        after = self._branch(condition())
        yield
        hint = ""
        if unroll:
            node = f"!{self._names}"
            self._globals[node] = f'{node} = distinct !{{{node}, !{{!"llvm.loop.unroll.full"}}}}'
            hint = f", !llvm.loop {node}"
        self.emit(f"br label %{test}{hint}\n{after}:")

    @contextmanager
    def when(self, condition: bool | Val) -> Iterator[None]:
        after = self._branch(self.const(0, BOOL).like(condition))
        yield
        self.emit(f"br label %{after}\n{after}:")

    def _branch(self, condition: Val) -> str:
        """Goes on if `condition` holds; returns the label that it jumps to otherwise."""
        inside, after = self._name(), self._name()
        self.emit(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
        return after

    def module(self) -> str:
        """The finished function as an LLVM module."""
        if self.has_uncached and self.machine.is_x86:  # Only this orders such stores.
            self.call("llvm.x86.sse.sfence", "void")
        bits = 8 * self.target.vector_bytes
        # Without "no-builtins", LLVM turns copying and zeroing loops into library calls.
        attributes = (
            f'nounwind "no-builtins" "prefer-vector-width"="{bits}" '
            f'"min-legal-vector-width"="{bits}"'
        )
        parameters = "ptr %arguments, i64 %item, ptr %scratch, i64 %next"
        head = f"define void @{ENTRY_POINT}({parameters}) {attributes}"
        preamble = [f'target triple = "{self.machine.triple}"', *self._globals.values()]
        return "\n".join([*preamble, head, "{", "entry:", *self._entry, *self._body, "ret void }"])
