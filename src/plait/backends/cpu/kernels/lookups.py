"""Gathering and merging as streams, and adding at indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from plait.backends.cpu.jit.builder import Builder, Variable
from plait.backends.cpu.jit.pointers import Lanes, Ptr
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels.access import Dim, Site, Source, resolve
from plait.backends.cpu.kernels.boxes import LINE, Span, box_of, even_block, fill_block, sweep
from plait.backends.cpu.kernels.calls import Arguments, Call
from plait.backends.cpu.kernels.sink import Sink
from plait.backends.cpu.kernels.stream import stream_call
from plait.backends.lookups import gathered, merged, sizes_of
from plait.backends.output import Outlet
from plait.backends.symbols import dot
from plait.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT64
from plait.core.layout import Order, Shape, ceil_div, dense_strides
from plait.graph.tasks import FusedTask, memory_order
from plait.ops.lookups import Gather, ScatterSum
from plait.ops.sorting import Merge

# The sums that one item of a scatter keeps, and the most columns that share its indices.
_SUMS, _COLUMNS = 16384, 256
# Every item of a scatter reads all the indices of its columns. This many items may share a column.
_REREADS = 8


def _is_uniform(source: Source, axis: int) -> bool:
    return all(access.strides[axis] == 0 for access in source.reads)


def _shared_or_own(k: Builder, source: Source, site: Site) -> Val:
    """One number if all lanes have the same, which lets whole vectors be loaded. Else a vector."""
    if _is_uniform(source, site.axis):
        return source.load(k, replace(site, lanes=Lanes(1, 1))).lane(0)
    return source.load(k, site)


@dataclass(frozen=True)
class _VectorSeeker:
    k: Builder
    site: Site
    axis: int
    operands: Sequence[Source]

    @property
    def position(self) -> Val:
        steps = range(self.site.lanes.width)
        lanes = self.k.vector((n * (self.site.axis == self.axis) for n in steps), INT64)
        return lanes + self.site.index[self.axis]

    def index(self, number: Val) -> Val:
        return number

    def read(self, operand: int, index: Val | None = None) -> Val:
        site, source = self.site, self.operands[operand]
        if index is None:
            return _shared_or_own(self.k, source, site)
        moved = site.moved([index if a == self.axis else i for a, i in enumerate(site.index)])
        return source.load(self.k, replace(moved, step=int(site.axis != self.axis)))

    def variable(self, initial: Val) -> Variable:
        return self.k.variable(initial)

    def loop(self, count: Index) -> AbstractContextManager[object]:
        return self.k.loop(count)


@dataclass(frozen=True)
class _LookedUp:
    merges: bool
    axis: int
    sizes: tuple[Dim, ...]
    operands: tuple[Source, ...]

    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        at = _VectorSeeker(k, site, self.axis, self.operands)
        sizes = [k.index(resolve(k, size)) for size in self.sizes]
        return merged(at, *sizes) if self.merges else gathered(at, *sizes)


def lookup_calls(task: FusedTask, output: Outlet, target: Target) -> list[Call]:
    op, arguments = task.op, Arguments(dynamic=True)
    assert isinstance(op, Gather | Merge)
    merges, sizes = isinstance(op, Merge), tuple(map(arguments.size, sizes_of(task, op.axis)))
    producer = _LookedUp(merges, op.axis, sizes, tuple(map(arguments.source, task.operands)))
    detail, reads = ("merge", LINE) if merges else ("gather", 2)
    return stream_call(output, memory_order(output.fragment), arguments, producer, detail, reads)


@dataclass(frozen=True)
class ScatterKernel:
    """An item adds up one block of the result in scratch memory. Floats are added in float64."""

    shape: Shape
    block: Shape
    order: Order
    axis: int
    count: int  # Of the terms along `axis`.
    x: Source
    indices: Source
    sink: Sink

    def emit(self, k: Builder) -> None:
        axis, box = self.axis, box_of(k.item, self.shape, self.block)
        dtype = FLOAT64 if self.x.dtype in FLOATS else self.x.dtype
        strides, size = dense_strides(self.block, self.order), math.prod(self.block)
        sums, width = k.scratch(size + LINE, dtype), k.target.lanes(FLOAT32)
        with k.loop(size, LINE) as n:
            (sums + n).store(k.const(0, dtype, LINE))

        def cell(index: Sequence[Index]) -> Ptr:
            return sums + dot([i - span.start for i, span in zip(index, box, strict=True)], strides)

        def add_at(
            index: Sequence[Index], place: Val, term: Callable[[], Val], lanes: Lanes
        ) -> None:
            with k.when((place >= box[axis].start) & (place - box[axis].start < box[axis].count)):
                there = cell([*index[:axis], place, *index[axis + 1 :]])
                there.store(there.load(lanes) + term().cast(dtype), lanes)

        def add(site: Site) -> None:
            if site.axis != axis and _is_uniform(self.indices, site.axis):
                place = _shared_or_own(k, self.indices, site)
                add_at(site.index, place, lambda: self.x.load(k, site), site.lanes)
                return
            # Lanes may meet in one sum, so they are added one by one.
            places, terms = k.stack(width, INT64), k.stack(width, self.x.dtype)
            places.store(self.indices.load(k, site))
            terms.store(self.x.load(k, site))
            with k.loop(site.lanes.active) as lane:
                index = [i + lane if a == site.axis else i for a, i in enumerate(site.index)]
                add_at(index, places[lane], lambda: terms[lane].splat(1), Lanes(1, 1))

        sweep(k, [*box[:axis], Span(0, self.count), *box[axis + 1 :]], self.order, width, add)

        def results(site: Site) -> list[Val]:
            return [cell(site.index).load(site.lanes).cast(self.x.dtype)]

        self.sink.drain(k, box, self.order, results, 0)


def scatter_calls(task: FusedTask, output: Outlet, target: Target) -> list[Call]:
    op, shape, order, arguments = task.op, output.shape, memory_order(output.fragment), Arguments()
    assert isinstance(op, ScatterSum)
    if 0 in shape:
        return []
    count, (x, indices) = task.operands[0].shape[op.axis], map(arguments.source, task.operands)
    is_across = order[-1] != op.axis
    is_shared = is_across and _is_uniform(indices, order[-1])
    others = [axis for axis in order if axis != op.axis]
    wanted = max(_SUMS // op.size, _COLUMNS if is_shared else LINE if is_across else 1)
    sizes = dict(zip(others, fill_block([shape[axis] for axis in others], wanted), strict=True))
    rereads = _REREADS * (sizes[order[-1]] if is_shared else 1)
    rows = max(_SUMS // math.prod(sizes.values()), ceil_div(op.size, rereads))
    block = tuple(sizes.get(axis) or even_block(op.size, rows) for axis in range(len(shape)))
    kernel = ScatterKernel(
        shape, block, order, op.axis, count, x, indices, arguments.sink(output, 0)
    )
    return [arguments.call(kernel, math.prod(map(ceil_div, shape, block)), "sums at indices")]
