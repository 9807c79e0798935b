"""The kernels and calls of a product, once its scheme and the division of its work are chosen."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple, cast

from plait.backends.cpu.jit.builder import Builder, Kernel
from plait.backends.cpu.jit.pointers import Ptr
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels import core, costs
from plait.backends.cpu.kernels.access import Access, Dim, Source, resolve
from plait.backends.cpu.kernels.boxes import Span, blocks_in
from plait.backends.cpu.kernels.by_points import DrainingKernel, PointKernel
from plait.backends.cpu.kernels.calls import Arguments, Call, is_uncached, streamed
from plait.backends.cpu.kernels.choices import Choice
from plait.backends.cpu.kernels.lookahead import LEAST_BYTES, Lookahead, is_fetchable
from plait.backends.cpu.kernels.merging import sum_calls
from plait.backends.cpu.kernels.scheme import At, Blocks, Role, Scheme, Side, Sizes
from plait.backends.cpu.kernels.sink import Sink
from plait.backends.output import Outlet
from plait.backends.symbols import unflatten
from plait.core.arrays import CACHE_LINE
from plait.core.layout import ceil_div
from plait.graph.tasks import Fragment
from plait.graph.tensors import Storage, Tensor

# The fewest staged elements that are worth an item.
_PIECE = 16384
# A tensor is prefetched if that would pay with this many times the planned samples.
_MORE_SAMPLES = 4


@dataclass(frozen=True)
class StagingKernel:
    """Stages every block of one operand, into the memory at argument `destination`."""

    scheme: Scheme
    samples: Dim
    side: Side
    source: Source
    destination: int
    pieces: int
    is_uncached: bool

    def emit(self, k: Builder) -> None:
        scheme, samples = self.scheme, resolve(k, self.samples)
        n = scheme.blocks_for(samples)
        others = n.rows if self.side == "a" else n.columns
        batch, step, other, piece = unflatten(k.item, [n.batch, n.sums, others, self.pieces])
        row, column = (other, 0) if self.side == "a" else (0, other)
        at = At(batch, row, step, column, samples, (piece, self.pieces), True, self.is_uncached)
        block = k.pointer(self.destination, scheme.dtype) + scheme.offset(self.side, at)
        (scheme.stage_a if self.side == "a" else scheme.stage_b)(k, self.source, at, block)


class Far(NamedTuple):
    """What is worth prefetching: a matrix's tensors or, if there are none, its staged blocks."""

    role: Role
    tensors: tuple[Access, ...]
    nbytes: int  # For one block. It is 0 for staged blocks that are fetched point by point.


@dataclass(frozen=True)
class ProductKernel:
    """An item makes one block of C. An integer operand is the argument that holds it staged."""

    scheme: Scheme
    samples: Dim
    a: Source | int
    b: Source | int
    splits: Dim  # It is 1 if the sum is never split.
    goes_down: bool  # Whether neighbouring items share their block of B, and not that of A.
    sink: Sink
    far: tuple[Far, ...]

    def emit(self, k: Builder) -> None:
        scheme, c = self.scheme, k.scratch(self.scheme.sizes().c, self.scheme.result_type)
        split, first, steps = self._item(k, k.item)
        _, following, _ = self._item(k, k.next_item)
        part = first.row if self.splits == 1 else split
        with k.loop(steps) as step:
            at, is_last = first._replace(sum=first.sum + step), k.index(step + 1).eq(steps)
            a, b = self._operand(k, "a", at), self._operand(k, "b", at)
            coming = At(
                is_last.where(following.batch, at.batch),
                is_last.where(following.row, at.row),
                is_last.where(following.sum, at.sum + 1),
                is_last.where(following.column, at.column),
                at.samples,
            )
            ahead = self._lookahead(k, at, coming, is_last, part) if self.far else None
            with k.loop(scheme.points) as point:
                sizes = Sizes(*(size // scheme.points for size in scheme.sizes()))
                own_a, own_b, own_c = a + point * sizes.a, b + point * sizes.b, c + point * sizes.c
                for role in (far.role for far in self.far if not far.nbytes):
                    assert ahead is not None
                    plane, size = (own_a, sizes.a) if role == "a" else (own_b, sizes.b)
                    ahead.follow(plane + size, size)
                core.multiply(k, scheme.layout(at), own_a, own_b, own_c, step > 0, ahead)
        scheme.drain(k, self.sink, first._replace(sum=0), c, part)

    def _item(self, k: Builder, item: Index) -> tuple[Index, At, Index]:
        """Its part of the sum, its first block, and its number of blocks."""
        samples, splits = resolve(k, self.samples), resolve(k, self.splits)
        n = self.scheme.blocks_for(samples)
        if self.goes_down:
            batch, split, column, row = unflatten(item, [n.batch, splits, n.columns, n.rows])
        else:
            batch, split, row, column = unflatten(item, [n.batch, splits, n.rows, n.columns])
        steps = Span(0, n.sums)
        if self.splits != 1:
            steps = Span.block(split, blocks_in(n.sums, splits), n.sums)
        return split, At(batch, row, steps.start, column, samples), steps.count

    def _lookahead(self, k: Builder, at: At, coming: At, is_last: Val, part: Index) -> Lookahead:
        """Lists the present block of C before it is drained, and the operands' coming blocks."""
        scheme, nbytes = self.scheme, sum(far.nbytes for far in self.far)
        ahead = core.lookahead(k, scheme.layout(at), nbytes, scheme.points)
        for role, tensors, _ in (far for far in self.far if far.nbytes):
            if role == "c":
                with k.when(is_last), scheme.footprint(k, role, at) as (box, steps):
                    for tensor in tensors:
                        ahead.add_box(tensor, box, steps, part)
                continue
            now, then = (scheme.offset(role, block) for block in (at, coming))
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
            return k.pointer(operand, scheme.dtype) + scheme.offset(side, at)
        block = k.scratch(getattr(scheme.sizes(), side), scheme.dtype)
        (scheme.stage_a if side == "a" else scheme.stage_b)(k, operand, at, block)
        return block


def _far(
    planned: Choice, samples: int, arguments: Arguments, a: Fragment, b: Fragment, c: Outlet
) -> Iterator[Far]:
    scheme, n = planned.scheme, planned.scheme.blocks()
    cached = (tensor for tensor in c.fragment.stores if not is_uncached(tensor, c))
    columns_cut_a = 1 if scheme.columns_share_a else n.columns
    matrices: tuple[tuple[Role, Sequence[Tensor], int, bool], ...] = (
        ("c", [*c.fragment.reads, *cached], n.batch * n.rows * n.columns, False),
        ("a", a.reads, n.batch * n.rows * n.sums * columns_cut_a, planned.share_a),
        ("b", b.reads, n.batch * n.sums * n.columns, planned.share_b),
    )
    for role, tensors, blocks, is_staged in matrices:
        scale = Fraction(scheme.samples, samples) if scheme.is_open(role) else Fraction(1)
        least = LEAST_BYTES // (_MORE_SAMPLES if scheme.is_open(role) and samples > 1 else 1)
        if is_staged:
            nbytes = getattr(scheme.sizes(), role) * scheme.dtype.itemsize
            if nbytes * blocks >= least:
                yield Far(role, (), nbytes * (scheme.points == 1))
        elif large := [t for t in tensors if is_fetchable(t) and t.nbytes * scale >= least]:
            nbytes = math.ceil(sum(tensor.nbytes for tensor in large) * scale / blocks)
            yield Far(role, tuple(map(arguments.access, large)), nbytes)


def _goes_down(choice: Choice) -> bool:
    """It does if B is the larger operand, and would leave the cache."""
    scheme, n, sizes = choice.scheme, choice.scheme.blocks(), choice.scheme.sizes()
    nbytes = sizes.b * ceil_div(n.sums, choice.splits) * n.columns * scheme.dtype.itemsize
    return sizes.b > sizes.a and nbytes > scheme.target.l2_bytes * costs.L2_SHARE


def product_calls(
    planned: Choice, actual: Choice, a: Fragment, b: Fragment, output: Outlet
) -> list[Call]:
    """The calls of one product. A reduction in `output` must be over exactly its rows.

    The kernels follow from the `planned` choice, and only their arguments from the `actual` one.
    """
    scheme, samples, n = planned.scheme, actual.scheme.samples, actual.scheme.blocks()
    arguments, calls, goes_down = Arguments(), [], _goes_down(planned)

    def staged(side: Side, fragment: Fragment) -> int:
        room, blocks, pieces = _room(scheme, side, samples)
        own = Arguments()
        about = own.samples(samples), side, own.source(fragment), own.add(room), pieces
        is_large = room.nbytes > output.cached_bytes * costs.STAGED_SHARE
        # Narrower vectors would leave too many lines half written.
        is_large &= scheme.points > 1 and scheme.target.vector_bytes >= CACHE_LINE // 2
        call = own.call(
            StagingKernel(scheme, *about, is_large), blocks * pieces, f"stage {side.upper()}"
        )
        calls.append(replace(call, made=room))
        return arguments.add(room)

    # B comes first, since a filter need not wait for the layer before.
    second = staged("b", b) if planned.share_b else arguments.source(b)
    first = staged("a", a) if planned.share_a else arguments.source(a)
    kernel: Kernel
    if planned.by_points:
        assert isinstance(first, int)
        assert isinstance(second, int)
        (room, blocks, pieces), own = _room(scheme, "c", samples), Arguments()
        places = first, second, arguments.add(room)
        kernel = PointKernel(scheme, arguments.samples(samples), places)
        about = (
            own.samples(samples),
            own.add(room),
            own.aligned_sink(output, n.rows * pieces),
            pieces,
        )
        items = blocks * scheme.points
        after = [own.call(DrainingKernel(scheme, *about), blocks * pieces, "drain")]
    else:
        made, after, splits = output, [], cast(Dim, 1)
        if max(planned.splits, actual.splits) > 1:
            made, parts = output.split(actual.splits, scheme.result_type)
            after, splits = sum_calls(output, parts, actual.splits), arguments.number(actual.splits)
        far = tuple(_far(planned, samples, arguments, a, b, made))
        sink = arguments.aligned_sink(made, n.rows)
        work = first, second, splits, goes_down, sink, far
        kernel = ProductKernel(scheme, arguments.samples(samples), *work)
        items = n.batch * n.rows * n.columns * actual.splits
    detail = scheme.describe() + ", point by point" * planned.by_points
    call = arguments.product(kernel, items, detail, scheme.unit)
    is_split = not scheme.is_open("c") and actual.splits > 1
    by_rows = not scheme.is_open("b") and not (goes_down and n.columns > 1)
    if n.batch == 1 and not planned.by_points and (is_split or (by_rows and actual.splits == 1)):
        call = replace(call, by_samples=streamed(a, b, output.fragment))
    return [*calls, replace(call, flops=actual.scheme.flops()), *after]


def _room(scheme: Scheme, role: Role, samples: int) -> tuple[Storage, int, int]:
    """For all staged blocks of a matrix; their number; and how many items share moving one."""

    def count(n: Blocks[int]) -> int:
        sides = {"a": n.rows * n.sums, "b": n.sums * n.columns, "c": n.rows * n.columns}
        return n.batch * sides[role]

    size, lines = getattr(scheme.sizes(), role), scheme.lines(role)
    wanted = min(ceil_div(costs.MOVING_ITEMS, count(scheme.blocks())), ceil_div(size, _PIECE))
    blocks = count(scheme.with_samples(samples).blocks())
    room = Storage(blocks * size * scheme.dtype.itemsize)
    return room, blocks, ceil_div(lines, ceil_div(lines, wanted))
