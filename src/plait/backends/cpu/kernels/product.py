"""The kernels and calls of a product, once its scheme and the division of its work are chosen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from plait.backends.cpu.jit.builder import Builder, Kernel
from plait.backends.cpu.jit.pointers import Ptr
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels import core, costs
from plait.backends.cpu.kernels.access import Access, Source
from plait.backends.cpu.kernels.boxes import Span
from plait.backends.cpu.kernels.by_points import DrainingKernel, PointKernel
from plait.backends.cpu.kernels.calls import Arguments, Call
from plait.backends.cpu.kernels.choices import Choice
from plait.backends.cpu.kernels.lookahead import LEAST_BYTES, Lookahead, is_worth_fetching
from plait.backends.cpu.kernels.scheme import At, Role, Scheme, Side, Sizes
from plait.backends.cpu.kernels.sink import Sink
from plait.backends.cpu.kernels.stream import sum_calls
from plait.backends.output import Outlet
from plait.backends.symbols import unflatten
from plait.core.layout import ceil_div
from plait.graph.tasks import Fragment
from plait.graph.tensors import Storage, Tensor

# The fewest staged elements that are worth an item.
_PIECE = 16384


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
        at = at._replace(piece=(piece, self.pieces), is_shared=True)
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
            with k.loop(scheme.points) as point:
                sizes = Sizes(*(size // scheme.points for size in scheme.sizes()))
                own_a, own_b, own_c = a + point * sizes.a, b + point * sizes.b, c + point * sizes.c
                for role in (far.role for far in self.far if not far.nbytes):
                    assert ahead is not None
                    plane, size = (own_a, sizes.a) if role == "a" else (own_b, sizes.b)
                    ahead.follow(plane + size, size)
                core.multiply(k, scheme.layout(at), own_a, own_b, own_c, step > 0, ahead)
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
                yield Far(role, (), nbytes * (scheme.points == 1))
        elif large := list(filter(is_worth_fetching, tensors)):
            nbytes = ceil_div(sum(tensor.nbytes for tensor in large), blocks)
            yield Far(role, tuple(map(arguments.access, large)), nbytes)


def product_calls(choice: Choice, a: Fragment, b: Fragment, output: Outlet) -> list[Call]:
    """The calls of one product. A reduction in `output` must be over exactly its rows."""
    scheme, splits, calls = choice.scheme, choice.splits, []
    n, arguments = scheme.blocks(), Arguments()

    def operand(side: Side, fragment: Fragment, share: bool, others: int) -> Source | int:
        if not share:
            return arguments.source(fragment)
        blocks, own = n.batch * n.sums * others, Arguments()
        staged, pieces = _room(scheme, side, blocks)
        kernel = StagingKernel(scheme, side, own.source(fragment), own.add(staged), pieces)
        call = own.call(kernel, blocks * pieces, f"stage {side.upper()}")
        calls.append(replace(call, made=staged))
        return arguments.add(staged)

    # B comes first, since a filter need not wait for the layer before.
    second = operand("b", b, choice.share_b, n.columns)
    operands = operand("a", a, choice.share_a, n.rows), second
    blocks, made, after = n.batch * n.rows * n.columns, output, []
    kernel: Kernel
    if choice.by_points:
        (staged, pieces), own = _room(scheme, "c", blocks), Arguments()
        arguments.add(staged)
        kernel, items = PointKernel(scheme), blocks * scheme.points
        draining = DrainingKernel(
            scheme, own.add(staged), own.sink(output, n.rows * pieces), pieces
        )
        after = [own.call(draining, blocks * pieces, "drain")]
    else:
        if splits > 1:
            made, parts = output.split(splits, scheme.result_type)
            after = sum_calls(output, parts, splits)
        far = tuple(_far(choice, arguments, a, b, made.fragment))
        kernel = ProductKernel(scheme, *operands, splits, arguments.sink(made, n.rows), far)
        items = blocks * splits
    detail = scheme.describe() + ", point by point" * choice.by_points
    call = arguments.product(kernel, items, detail, scheme.unit)
    return [*calls, replace(call, flops=scheme.flops(), flops_saved=scheme.flops_saved()), *after]


def _room(scheme: Scheme, role: Role, blocks: int) -> tuple[Storage, int]:
    """For all staged blocks of a matrix, and how many items share the moving of one."""
    size, lines = getattr(scheme.sizes(), role), scheme.lines(role)
    wanted = min(ceil_div(costs.MOVING_ITEMS, blocks), ceil_div(size, _PIECE))
    pieces = ceil_div(lines, ceil_div(lines, wanted))
    return Storage(blocks * size * scheme.dtype.itemsize), pieces
