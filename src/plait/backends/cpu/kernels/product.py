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
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.multipliers import Multiplier
from plait.backends.cpu.jit.pointers import Ptr
from plait.backends.cpu.jit.targets import Target, Tile
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels import core, costs
from plait.backends.cpu.kernels.access import Access, Source
from plait.backends.cpu.kernels.blocks import BlockLayout
from plait.backends.cpu.kernels.boxes import Box, Span
from plait.backends.cpu.kernels.calls import Arguments, Call
from plait.backends.cpu.kernels.lookahead import LEAST_BYTES, Lookahead, is_worth_fetching
from plait.backends.cpu.kernels.sink import Sink
from plait.backends.cpu.kernels.stream import sum_calls
from plait.backends.output import Outlet
from plait.backends.symbols import unflatten
from plait.core.dtypes import DType
from plait.core.layout import ceil_div
from plait.graph.tasks import Fragment
from plait.graph.tensors import Storage, Tensor

Side = Literal["a", "b"]
Role = Literal["a", "b", "c"]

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
    """The words of one staged block of each matrix: whole cache lines."""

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
    unit: Multiplier
    tile: Tile

    @property
    def dtype(self) -> DType:
        """That of the staged blocks."""
        return self.unit.word

    @property
    def nr(self) -> int:
        """The columns of a register tile, and so of a panel of B."""
        return self.tile.nv * self.target.lanes(self.dtype)

    @property
    def result_type(self) -> DType:
        return self.unit.total

    @property
    def points(self) -> int:
        """How many independent products a block holds, one after another."""
        return 1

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

    def flops_saved(self) -> int:
        return 0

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
    def layout(self, at: At) -> BlockLayout: ...

    @abstractmethod
    def footprint(
        self, k: Builder, role: Role, at: At
    ) -> AbstractContextManager[tuple[Box, Sequence[int] | None]]:
        """Loops over boxes of about what a block reads or writes, with their positions' steps."""

    def multiply(
        self, k: Builder, at: At, a: Ptr, b: Ptr, c: Ptr, add: bool | Val, ahead: Lookahead | None
    ) -> None:
        with k.loop(self.points) as point:
            sizes = (size // self.points for size in self.sizes())
            a, b, c = (x + point * size for x, size in zip((a, b, c), sizes, strict=True))
            core.multiply(k, self.layout(at), a, b, c, add, ahead)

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


class Far(NamedTuple):
    """What is worth prefetching: a matrix's tensors or, if there are none, its staged blocks."""

    role: Role
    tensors: tuple[Access, ...]
    nbytes: int  # For one block.


@dataclass(frozen=True)
class ProductKernel:
    """An item makes one block of C. An integer operand is the argument that holds it staged."""

    scheme: Scheme
    a: Source | int
    b: Source | int
    splits: int
    sink: Sink
    far: tuple[Far, ...]

    def emit(self, k: Builder) -> None:
        scheme, c = self.scheme, k.scratch(self.scheme.sizes().c, self.scheme.result_type)
        split, first, steps = self._item(k.item)
        _, following, _ = self._item(k.next_item)
        part = split if self.splits > 1 else first.row
        with k.loop(steps) as step:
            at, is_last = first._replace(sum=first.sum + step), k.index(step + 1).eq(steps)
            a, b = self._operand(k, "a", at), self._operand(k, "b", at)
            coming = At(
                is_last.where(following.batch, at.batch),
                is_last.where(following.row, at.row),
                is_last.where(following.sum, at.sum + 1),
                is_last.where(following.column, at.column),
            )
            ahead = self._lookahead(k, at, coming, is_last, part) if self.far else None
            scheme.multiply(k, at, a, b, c, step > 0, ahead)
        scheme.drain(k, self.sink, first._replace(sum=0), c, part)

    def _item(self, item: Index) -> tuple[Index, At, Index]:
        """Its part of the sum, its first block, and its number of blocks."""
        scheme, n, sizes = self.scheme, self.scheme.blocks(), self.scheme.sizes()
        each = ceil_div(n.sums, self.splits)
        # Neighbouring items share their block of A. If B is larger and leaves the cache, then B.
        nbytes = sizes.b * each * n.columns * scheme.dtype.itemsize
        if sizes.b > sizes.a and nbytes > scheme.target.l2_bytes * costs.L2_SHARE:
            batch, split, column, row = unflatten(item, [n.batch, self.splits, n.columns, n.rows])
        else:
            batch, split, row, column = unflatten(item, [n.batch, self.splits, n.rows, n.columns])
        steps = Span.block(split, each, n.sums)
        return split, At(batch, row, steps.start, column), steps.count

    def _lookahead(self, k: Builder, at: At, coming: At, is_last: Val, part: Index) -> Lookahead:
        """Lists the present block of C before it is drained, and the operands' coming blocks."""
        scheme, nbytes = self.scheme, sum(far.nbytes for far in self.far)
        ahead = core.lookahead(k, scheme.layout(at), nbytes, scheme.points)
        for role, tensors, _ in self.far:
            if role == "c":
                with k.when(is_last), scheme.footprint(k, role, at) as (box, _):
                    for tensor in tensors:
                        ahead.add_box(tensor, box, part=part)
                continue
            now, then = (_staged_block(scheme, role, block) for block in (at, coming))
            with k.when(k.index(then).ne(now)):
                if not tensors:
                    ahead.add(self._operand(k, role, coming), getattr(scheme.sizes(), role))
                    continue
                with scheme.footprint(k, role, coming) as (box, steps):
                    for tensor in tensors:
                        ahead.add_box(tensor, box, steps)
        ahead.close()
        return ahead

    def _operand(self, k: Builder, side: Side, at: At) -> Ptr:
        scheme, operand = self.scheme, self.a if side == "a" else self.b
        if isinstance(operand, int):
            return k.pointer(operand, scheme.dtype) + _staged_block(scheme, side, at)
        block = k.scratch(getattr(scheme.sizes(), side), scheme.dtype)
        (scheme.stage_a if side == "a" else scheme.stage_b)(k, operand, at, block)
        return block


def _far(
    choice: Choice, arguments: Arguments, a: Fragment, b: Fragment, c: Fragment
) -> Iterator[Far]:
    scheme, n = choice.scheme, choice.scheme.blocks()
    columns_cut_a = 1 if scheme.columns_share_a else n.columns
    matrices: tuple[tuple[Role, Sequence[Tensor], int, bool], ...] = (
        ("c", c.reads + c.stores, n.batch * n.rows * n.columns, False),
        ("a", a.reads, n.batch * n.rows * n.sums * columns_cut_a, choice.share_a),
        ("b", b.reads, n.batch * n.sums * n.columns, choice.share_b),
    )
    for role, tensors, blocks, is_staged in matrices:
        if is_staged:
            nbytes = getattr(scheme.sizes(), role) * scheme.dtype.itemsize
            if nbytes * blocks >= LEAST_BYTES:
                yield Far(role, (), nbytes)
        elif large := list(filter(is_worth_fetching, tensors)):
            nbytes = ceil_div(sum(tensor.nbytes for tensor in large), blocks)
            yield Far(role, tuple(map(arguments.access, large)), nbytes)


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
    far = tuple(_far(choice, arguments, a, b, made.fragment))
    kernel = ProductKernel(scheme, *operands, splits, arguments.sink(made, n.rows), far)
    items = n.batch * splits * n.rows * n.columns
    call = arguments.product(kernel, items, scheme.describe(), scheme.unit)
    call = replace(call, flops=scheme.flops(), flops_saved=scheme.flops_saved(), losers=losers)
    return [*calls, call, *after]
