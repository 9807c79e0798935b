"""The outline that all products share: stage blocks of A and B, multiply them, drain C.

A scheme says what the blocks are. This module decides, by estimated cycles, whether an operand
is staged by every item that needs it or once for all, and whether a long sum is split.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.pointers import Ptr
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels.access import Source
from plait.backends.cpu.kernels.boxes import Span
from plait.backends.cpu.kernels.calls import Arguments, Call
from plait.backends.cpu.kernels.lookahead import Lookahead, Walked, walked
from plait.backends.cpu.kernels.sink import Sink
from plait.backends.cpu.kernels.stream import sum_calls
from plait.backends.output import Outlet
from plait.backends.symbols import minimum, unflatten
from plait.core.dtypes import DType
from plait.core.layout import ceil_div
from plait.graph.tasks import Fragment
from plait.graph.tensors import Storage

Side = Literal["a", "b"]

# Cycles per byte that misses the L2 cache, and that misses the last cache too.
FAR = 1 / 16
_REMOTE = 1 / 5
_LAST_CACHE = 8 << 20
# Work is cut as if for this many threads, whatever the machine has, so sums keep their order.
_THREADS = 8
# A product of this many cycles is worth an item for each of this many threads.
_LARGE_CYCLES, _FED = 16e6, 64
# The cycles that claiming an item, and a barrier between calls, cost.
_ITEM_CYCLES, _CALL_CYCLES = 300, 5000
# An item adds at most this many blocks one after another, which bounds its rounding error.
_LONGEST_SUM = 1024
# The fewest staged elements that are worth an item.
_PIECE = 16384


class Blocks(NamedTuple):
    """The number of blocks along each kind of axis."""

    batch: int
    rows: int
    sums: int
    columns: int


class At(NamedTuple):
    """A block's number along each kind of axis. Staging may be asked for one piece of it."""

    batch: Index
    row: Index
    sum: Index
    column: Index
    piece: tuple[Index, int] = 0, 1


class Sizes(NamedTuple):
    """The elements of one staged block of each matrix: whole cache lines."""

    a: int
    b: int
    c: int


class Cycles(NamedTuple):
    """Estimates for staging all of A once, all of B once, all multiplying and all draining."""

    a: float
    b: float
    multiply: float
    drain: float


@dataclass(frozen=True)
class Scheme(ABC):
    target: Target
    dtype: DType

    @property
    def result_type(self) -> DType:
        return self.dtype

    @property
    def columns_share_a(self) -> bool:
        return True

    def stages_in_pieces(self, side: Side) -> bool:
        return True

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def flops(self) -> int:
        """The operations of the plain algorithm."""

    @abstractmethod
    def blocks(self) -> Blocks: ...

    @abstractmethod
    def sizes(self) -> Sizes: ...

    @abstractmethod
    def cycles(self) -> Cycles: ...

    @abstractmethod
    def stage_a(self, k: Builder, source: Source, at: At, a: Ptr) -> None: ...

    @abstractmethod
    def stage_b(self, k: Builder, source: Source, at: At, b: Ptr) -> None: ...

    @abstractmethod
    def multiply(
        self, k: Builder, at: At, a: Ptr, b: Ptr, c: Ptr, add: bool | Val, ahead: Lookahead
    ) -> None: ...

    @abstractmethod
    def drain(self, k: Builder, sink: Sink, at: At, c: Ptr, part: Index) -> None: ...


@dataclass(frozen=True)
class Choice:
    cycles: float
    scheme: Scheme
    share_a: bool
    share_b: bool
    splits: int


def cheapest(schemes: Iterable[Scheme], b_is_fixed: bool) -> Choice:
    """The first of the cheapest. A scheme that cannot win at its best is not looked into."""
    best: tuple[float, int, Choice] | None = None
    priced = [(scheme.cycles(), n, scheme) for n, scheme in enumerate(schemes)]
    for least, n, scheme, cost in sorted(
        (c.multiply + c.a + c.drain, n, s, c) for c, n, s in priced
    ):
        if best and least > best[0]:
            break
        own = min(choices(scheme, b_is_fixed, cost), key=lambda choice: choice.cycles)
        best = min(best, (own.cycles, n, own)) if best else (own.cycles, n, own)
    assert best is not None
    return best[2]


def choices(
    scheme: Scheme, b_is_fixed: bool = False, cost: Cycles | None = None
) -> Iterator[Choice]:
    """A fixed B is the same from run to run, so staging it for all items is done only once."""
    n, cost, l2 = scheme.blocks(), cost or scheme.cycles(), scheme.target.l2_bytes
    a, b, c = (size * scheme.dtype.itemsize for size in scheme.sizes())
    tiles, steps = n.batch * n.rows * n.columns, math.prod(n)

    def shared(once: float, nbytes: int, uses: int) -> float:
        rate = 0 if nbytes < l2 // 4 else FAR if nbytes < _LAST_CACHE else _REMOTE
        # Reading it back overlaps with the multiplying.
        return once + _CALL_CYCLES + nbytes * rate * (1 + uses / 3)

    a_ways, b_ways = [(False, cost.a * n.columns)], [(False, cost.b * n.rows)]
    if n.columns > 1 and scheme.columns_share_a:
        a_ways.append((True, shared(cost.a, a * n.batch * n.rows * n.sums, n.columns)))
    if b_is_fixed:
        nbytes = b * n.batch * n.sums * n.columns
        b_ways = [(True, nbytes * (_REMOTE + FAR * (n.rows - 1) / 3))]
    elif n.rows > 1:
        b_ways.append((True, shared(cost.b, b * n.batch * n.sums * n.columns, n.rows)))
    fewest = ceil_div(n.sums, _LONGEST_SUM)
    wanted = {fewest} | {s for s in (2, 4, 8, 16, 32, 64) if fewest < s <= n.sums and tiles < _FED}
    if tiles < _FED:
        wanted.add(ceil_div(n.sums, min(max(n.sums // ceil_div(_FED, tiles), 1), _LONGEST_SUM)))
    splits = sorted({ceil_div(n.sums, ceil_div(n.sums, count)) for count in wanted})
    for share_a, a_cycles in a_ways:
        for share_b, b_cycles in b_ways:
            staged = (not share_a) * a + (not share_b) * b
            spilled = min(max((staged + c + (a + b - staged) / 4) / l2 - 0.6, 0), 1)
            work = cost.multiply + a_cycles + b_cycles + spilled * steps * (staged + c) * FAR / 2
            for count in splits:
                total = work + cost.drain * count + tiles * count * _ITEM_CYCLES
                if count > 1:
                    total += cost.drain * count + _CALL_CYCLES
                # Threads stand idle for about half an item at the end.
                idle = total / (tiles * count) * _THREADS / 2 if total > 20 * _CALL_CYCLES else 0
                if total > _LARGE_CYCLES:
                    idle += total * max(1 - tiles * count / _FED, 0) / 2
                yield Choice(total + idle, scheme, share_a, share_b, count)


def _staged_block(scheme: Scheme, side: Side, at: At) -> Index:
    n, sizes = scheme.blocks(), scheme.sizes()
    if side == "a":
        return ((at.batch * n.rows + at.row) * n.sums + at.sum) * sizes.a
    return ((at.batch * n.columns + at.column) * n.sums + at.sum) * sizes.b


@dataclass(frozen=True)
class StagingKernel:
    """Stages every block of one operand, into the memory at argument `destination`."""

    scheme: Scheme
    side: Side
    source: Source
    destination: int
    pieces: int

    def emit(self, k: Builder) -> None:
        scheme, n = self.scheme, self.scheme.blocks()
        others = n.rows if self.side == "a" else n.columns
        batch, step, other, piece = unflatten(k.item, [n.batch, n.sums, others, self.pieces])
        at = At(batch, other, step, 0) if self.side == "a" else At(batch, 0, step, other)
        at = at._replace(piece=(piece, self.pieces))
        block = k.pointer(self.destination, scheme.dtype) + _staged_block(scheme, self.side, at)
        (scheme.stage_a if self.side == "a" else scheme.stage_b)(k, self.source, at, block)


@dataclass(frozen=True)
class ProductKernel:
    """An item makes `run` blocks of C. An operand is a source, or the argument with it staged."""

    scheme: Scheme
    a: Source | int
    b: Source | int
    splits: int
    run: int
    sink: Sink
    walked: tuple[Walked, ...]

    def emit(self, k: Builder) -> None:
        scheme, n = self.scheme, self.scheme.blocks()
        grid = [n.batch, self.splits, ceil_div(n.rows, self.run), n.columns]
        batch, split, run, column = unflatten(k.item, grid)
        c = k.scratch(scheme.sizes().c, scheme.result_type)
        rows = Span.block(run, self.run, n.rows)
        steps = Span.block(split, ceil_div(n.sums, self.splits), n.sums)
        with k.loop(rows.count) as row:
            with k.loop(steps.count) as step:
                at = At(batch, rows.start + row, steps.start + step, column)
                a, b = self._operand(k, "a", at), self._operand(k, "b", at)
                present = {"row": at.row, "sum": at.sum}
                # The block after an item's last is another thread's.
                coming = {
                    "row": rows.start + minimum(row + 1, rows.count - 1),
                    "sum": steps.start + minimum(step + 1, steps.count - 1),
                }
                ranges = [(w, (coming if w.is_operand else present)[w.axis]) for w in self.walked]
                scheme.multiply(k, at, a, b, c, step > 0, Lookahead(k, ranges))
            at = At(batch, rows.start + row, 0, column)
            scheme.drain(k, self.sink, at, c, split if self.splits > 1 else at.row)

    def _operand(self, k: Builder, side: Side, at: At) -> Ptr:
        scheme, operand = self.scheme, self.a if side == "a" else self.b
        if isinstance(operand, int):
            return k.pointer(operand, scheme.dtype) + _staged_block(scheme, side, at)
        block = k.scratch(getattr(scheme.sizes(), side), scheme.dtype)
        (scheme.stage_a if side == "a" else scheme.stage_b)(k, operand, at, block)
        return block


def _walked(
    choice: Choice, arguments: Arguments, a: Fragment, b: Fragment, c: Fragment
) -> tuple[Walked, ...]:
    """The tensors that are cut along one kind of axis only, so that blocks follow their memory."""
    n, found = choice.scheme.blocks(), list[Walked]()
    if (
        n.batch == 1
        and not choice.share_a
        and min(n.rows, n.sums) == 1
        and (n.columns == 1 or choice.scheme.columns_share_a)
    ):
        found += walked(
            arguments, a.reads, "row" if n.sums == 1 else "sum", n.rows * n.sums, is_operand=True
        )
    if n.batch == n.columns == 1 and not choice.share_b:
        found += walked(arguments, b.reads, "sum", n.sums, is_operand=True)
    if n.batch == n.columns == n.sums == 1:
        found += walked(arguments, c.reads + c.stores, "row", n.rows, is_operand=False)
    return tuple(found)


def product_calls(choice: Choice, a: Fragment, b: Fragment, output: Outlet) -> list[Call]:
    """The calls of one product. A reduction in `output` must be over exactly its rows."""
    scheme, splits, calls = choice.scheme, choice.splits, []
    n, sizes, arguments = scheme.blocks(), scheme.sizes(), Arguments()

    def operand(side: Side, fragment: Fragment, share: bool, others: int) -> Source | int:
        if not share:
            return arguments.source(fragment)
        items, own = n.batch * n.sums * others, Arguments()
        staged = Storage(items * getattr(sizes, side) * scheme.dtype.itemsize)
        pieces = (
            min(ceil_div(_FED, items), ceil_div(getattr(sizes, side), _PIECE))
            if scheme.stages_in_pieces(side)
            else 1
        )
        kernel = StagingKernel(scheme, side, own.source(fragment), own.add(staged), pieces)
        calls.append(
            replace(own.call(kernel, items * pieces, f"stage {side.upper()}"), made=staged)
        )
        return arguments.add(staged)

    operands = operand("a", a, choice.share_a, n.rows), operand("b", b, choice.share_b, n.columns)
    made, after = output, []
    if splits > 1:
        made, parts = output.split(splits, scheme.result_type)
        after = sum_calls(output, parts, splits)
    # Where blocks are plentiful, an item takes several in a row, so that it knows what comes next.
    run = min(max(n.rows // _FED, 1), 8) if n.columns == 1 else 1
    ahead = _walked(choice, arguments, a, b, made.fragment)
    kernel = ProductKernel(scheme, *operands, splits, run, arguments.sink(made, n.rows), ahead)
    items = n.batch * splits * ceil_div(n.rows, run) * n.columns
    return [
        *calls,
        replace(arguments.call(kernel, items, scheme.describe()), flops=scheme.flops()),
        *after,
    ]
