"""The outline that all products share: stage blocks of A and B, multiply them, drain C.

To *stage* a block is to copy it into the layout that the multiplying reads. To *drain* one is to
run the task's epilogue on it, which stores the results.

A scheme says what the blocks are. This module decides, by estimated cycles, whether an operand
is staged by every item that needs it or once for all, and whether a long sum is split.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.pointers import Ptr
from plait.backends.cpu.jit.targets import Target, Tile
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels import costs
from plait.backends.cpu.kernels.access import Source
from plait.backends.cpu.kernels.boxes import Span
from plait.backends.cpu.kernels.calls import Arguments, Call
from plait.backends.cpu.kernels.lookahead import BlockAxis, Lookahead, Walked, is_worth_fetching
from plait.backends.cpu.kernels.sink import Sink
from plait.backends.cpu.kernels.stream import sum_calls
from plait.backends.output import Outlet
from plait.backends.symbols import minimum, unflatten
from plait.core.dtypes import DType
from plait.core.layout import ceil_div
from plait.graph.tasks import Fragment
from plait.graph.tensors import Storage, Tensor

Side = Literal["a", "b"]

# An item adds at most this many blocks one after another, which bounds its rounding error.
_LONGEST_SUM = 1024
# The fewest staged elements that are worth an item.
_PIECE = 16384
# The most blocks of C that one item makes.
_LONGEST_RUN = 8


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
    tile: Tile

    @property
    def nr(self) -> int:
        """The columns of a register tile, and so of a panel of B."""
        return self.tile.nv * self.target.lanes(self.dtype)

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
    """The cheapest choice, the first among equals. A lower bound rules some schemes out early."""
    best: tuple[float, int, Choice] | None = None
    priced = [(scheme.cycles(), n, scheme) for n, scheme in enumerate(schemes)]
    bounded = sorted((c.multiply + c.a + c.drain, n, scheme, c) for c, n, scheme in priced)
    for least, n, scheme, cost in bounded:
        if best and least > best[0]:
            break
        own = min(choices(scheme, b_is_fixed, cost), key=lambda choice: choice.cycles)
        best = min(best, (own.cycles, n, own)) if best else (own.cycles, n, own)
    assert best is not None
    return best[2]


def choices(
    scheme: Scheme, b_is_fixed: bool = False, cost: Cycles | None = None
) -> Iterator[Choice]:
    """Each way to share operands and split the sum. A fixed B is staged once for all runs."""
    n, cost, l2 = scheme.blocks(), cost or scheme.cycles(), scheme.target.l2_bytes
    a, b, c = (size * scheme.dtype.itemsize for size in scheme.sizes())
    tiles, steps = n.batch * n.rows * n.columns, math.prod(n)

    far, remote = costs.FAR_CYCLES_PER_BYTE, costs.REMOTE_CYCLES_PER_BYTE

    def shared(once: float, nbytes: int, uses: int) -> float:
        rate = far if nbytes < costs.LAST_CACHE_BYTES else remote
        moved = 0 if nbytes < l2 * costs.NEAR_SHARE else nbytes * rate
        return once + costs.CALL_CYCLES + moved * (1 + uses / costs.REREAD_DIVISOR)

    a_ways, b_ways = [(False, cost.a * n.columns)], [(False, cost.b * n.rows)]
    if n.columns > 1 and scheme.columns_share_a:
        a_ways.append((True, shared(cost.a, a * n.batch * n.rows * n.sums, n.columns)))
    if b_is_fixed:
        nbytes = b * n.batch * n.sums * n.columns
        b_ways = [(True, nbytes * (remote + far * (n.rows - 1) / costs.REREAD_DIVISOR))]
    elif n.rows > 1:
        b_ways.append((True, shared(cost.b, b * n.batch * n.sums * n.columns, n.rows)))
    splits = _splits(n.sums, tiles)
    for (share_a, a_cycles), (share_b, b_cycles) in itertools.product(a_ways, b_ways):
        staged = (not share_a) * a + (not share_b) * b
        cached = staged + c + (a + b - staged) * costs.SHARED_BLOCK_SHARE
        spilled = min(max(cached / l2 - costs.L2_SHARE, 0), 1) * steps * (staged + c)
        work = cost.multiply + a_cycles + b_cycles + spilled * far * costs.SPILL_SHARE
        for count in splits:
            items = tiles * count
            total = work + cost.drain * count + items * costs.ITEM_CYCLES
            if count > 1:
                total += cost.drain * count + costs.CALL_CYCLES
            idle = total / items * costs.THREADS * costs.IDLE_ITEMS * (total > costs.SMALL_CYCLES)
            if total > costs.LARGE_CYCLES:
                idle += total * max(1 - items / costs.MANY_ITEMS, 0) * costs.STARVED_SHARE
            yield Choice(total + idle, scheme, share_a, share_b, count)


def _splits(sums: int, tiles: int) -> list[int]:
    """The numbers of parts to try for a sum of `sums` blocks, if C has `tiles` blocks."""
    wanted = {fewest := ceil_div(sums, _LONGEST_SUM)}
    if tiles < costs.MANY_ITEMS:
        wanted |= {count for count in (2, 4, 8, 16, 32, 64) if fewest < count <= sums}
        each = max(sums // ceil_div(costs.MANY_ITEMS, tiles), 1)
        wanted.add(ceil_div(sums, min(each, _LONGEST_SUM)))
    return sorted({ceil_div(sums, ceil_div(sums, count)) for count in wanted})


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
    """An item makes `run` blocks of C. An integer operand is the argument that holds it staged."""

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
    """The tensors to prefetch: those cut along one kind of axis, whose blocks lie in a row."""
    n, found = choice.scheme.blocks(), list[Walked]()

    def walk(tensors: Iterable[Tensor], axis: BlockAxis, blocks: int, *, is_operand: bool) -> None:
        for t in filter(is_worth_fetching, tensors):
            found.append(Walked(arguments.access(t).arg, axis, t.nbytes // blocks, is_operand))

    columns_cut_a = n.columns > 1 and not choice.scheme.columns_share_a
    if n.batch == min(n.rows, n.sums) == 1 and not columns_cut_a and not choice.share_a:
        walk(a.reads, "row" if n.sums == 1 else "sum", n.rows * n.sums, is_operand=True)
    if n.batch == n.columns == 1 and not choice.share_b:
        walk(b.reads, "sum", n.sums, is_operand=True)
    if n.batch == n.columns == n.sums == 1:
        walk(c.reads + c.stores, "row", n.rows, is_operand=False)
    return tuple(found)


def product_calls(
    choice: Choice, a: Fragment, b: Fragment, output: Outlet, losers: Callable[[], str]
) -> list[Call]:
    """The calls of one product. A reduction in `output` must be over exactly its rows."""
    scheme, splits, calls = choice.scheme, choice.splits, []
    n, sizes, arguments = scheme.blocks(), scheme.sizes(), Arguments()

    def operand(side: Side, fragment: Fragment, share: bool, others: int) -> Source | int:
        if not share:
            return arguments.source(fragment)
        items, own = n.batch * n.sums * others, Arguments()
        staged = Storage(items * getattr(sizes, side) * scheme.dtype.itemsize)
        pieces = 1
        if scheme.stages_in_pieces(side):
            pieces = min(ceil_div(costs.MANY_ITEMS, items), ceil_div(getattr(sizes, side), _PIECE))
        kernel = StagingKernel(scheme, side, own.source(fragment), own.add(staged), pieces)
        call = own.call(kernel, items * pieces, f"stage {side.upper()}")
        calls.append(replace(call, made=staged))
        return arguments.add(staged)

    operands = operand("a", a, choice.share_a, n.rows), operand("b", b, choice.share_b, n.columns)
    made, after = output, []
    if splits > 1:
        made, parts = output.split(splits, scheme.result_type)
        after = sum_calls(output, parts, splits)
    # Where blocks are plentiful, an item takes several in a row, so that it knows what comes next.
    run = min(max(n.rows // costs.MANY_ITEMS, 1), _LONGEST_RUN) if n.columns == 1 else 1
    ahead = _walked(choice, arguments, a, b, made.fragment)
    kernel = ProductKernel(scheme, *operands, splits, run, arguments.sink(made, n.rows), ahead)
    items = n.batch * splits * ceil_div(n.rows, run) * n.columns
    call = arguments.call(kernel, items, scheme.describe())
    return [*calls, replace(call, flops=scheme.flops(), losers=losers), *after]
