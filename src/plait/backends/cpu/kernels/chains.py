"""A chain as one kernel. It runs all passes on a block of slabs before it takes the next block."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels.access import Access, Dim, Site, resolve
from plait.backends.cpu.kernels.boxes import LINE, Box, Span, block_counts, even_block
from plait.backends.cpu.kernels.calls import Arguments, Call, working_type
from plait.backends.cpu.kernels.lookahead import is_fetchable
from plait.backends.cpu.kernels.merging import MergedParts, finish_calls
from plait.backends.cpu.kernels.sink import Sink
from plait.backends.output import Outlet
from plait.backends.reducers import RUN
from plait.backends.slabs import Sweep, sweeps_of
from plait.backends.symbols import unflatten
from plait.core.dtypes import DType
from plait.core.layout import Order, ceil_div
from plait.graph.chains import INNER_BLOCK
from plait.graph.tasks import FusedTask
from plait.graph.tensors import Storage

# The elements of a block, and of an item, which takes several blocks in turn.
_BLOCK, _ITEM = 8192, 32768
_MOST_ITEMS = 256
# Two blocks of this size fit in L2: the present one, and the one that is prefetched.
_LARGE_BLOCK = 32768


class _Link(NamedTuple):
    shape: tuple[Dim, ...]
    outer: int
    inner: int
    order: Order
    dtype: DType
    merged: MergedParts | None
    sink: Sink
    is_across: bool
    fresh: tuple[Access, ...]  # The streamed tensors that no earlier pass touches.

    def box(self, k: Builder, numbers: Sequence[Index], spans: Sequence[Span]) -> list[Span]:
        """`numbers` count through the outer and the inner axes that are not cut into `spans`."""
        shape = [resolve(k, size) for size in self.shape]
        first_inner = len(shape) - self.inner
        before, after = (
            [Span(index, 1) for index in unflatten(number, sizes)]
            for number, sizes in zip(
                numbers, (shape[: self.outer - 1], shape[first_inner:-1]), strict=True
            )
        )
        middle = (Span(0, size) for size in shape[self.outer : first_inner])
        return [*before, spans[0], *middle, *after, spans[1]]

    def run(self, k: Builder, box: Box, coming: Box) -> None:
        """Meanwhile it prefetches its part of the `coming` block, so that memory is never idle."""
        leads = [then.start - now.start for now, then in zip(box, coming, strict=True)]

        def results(site: Site) -> Sequence[Val]:
            for tensor in self.fresh:
                tensor.prefetch(k, site.moved(list(map(operator.add, site.index, leads))), level=2)
            return self.merged.results(k, site) if self.merged else ()

        if not self.is_across:
            self.sink.open(k, box, self.order, 0)
        self.sink.drain(k, box, self.order, results, k.item if self.is_across else 0, self.dtype)


@dataclass(frozen=True)
class ChainKernel:
    """`sizes` and `block` have two entries for the outer axes and two for the inner ones."""

    sizes: tuple[Dim, ...]
    block: tuple[Dim, ...]
    turns: Dim  # The blocks of one item.
    passes: tuple[_Link, ...]

    def emit(self, k: Builder) -> None:
        sizes, block = ([resolve(k, dim) for dim in dims] for dims in (self.sizes, self.block))
        counts, last = block_counts(sizes, block), self.passes[-1]
        turns = Span.block(k.item, resolve(k, self.turns), math.prod(counts))
        if last.is_across:
            last.sink.open(k, [Span(0, resolve(k, n)) for n in last.shape], last.order, k.item)

        def boxes(number: Index) -> list[Box]:
            numbers = unflatten(number, counts)
            spans = [Span.block(numbers[n], block[n], sizes[n]) for n in (1, 3)]
            return [one.box(k, numbers[::2], spans) for one in self.passes]

        with k.loop(turns.count) as turn:
            now, is_last = turns.start + turn, k.index(turn + 1).eq(turns.count)
            then = is_last.where(k.next_item * resolve(k, self.turns), now + 1)
            for one, box, coming in zip(self.passes, boxes(now), boxes(then), strict=True):
                one.run(k, box, coming)


def chain_calls(task: FusedTask, output: Outlet) -> list[Call]:
    assert task.chain is not None
    chain, sweeps, arguments = task.chain, sweeps_of(task, output), Arguments(dynamic=True)
    outer, inner = (sweeps[0].output.shape[axis] for axis in sweeps[0].cut_axes)
    slab = max(math.prod(sweep.output.shape) for sweep in sweeps) // (chain.outer * chain.inner)
    columns = even_block(inner, max(_BLOCK // slab, INNER_BLOCK), LINE)
    across = min(max(_LARGE_BLOCK // (slab * columns), 1), RUN) if sweeps[-1].is_across else 1
    rows = even_block(outer, max(_BLOCK // (slab * columns) // across, 1) * across, across)
    sizes, block = (chain.outer // outer, outer, chain.inner // inner, inner), (1, rows, 1, columns)
    blocks, elements = math.prod(map(ceil_div, sizes, block)), rows * slab * columns
    turns = max(_ITEM // elements, ceil_div(blocks, _MOST_ITEMS))
    items, touched = ceil_div(blocks, turns), set[Storage | None]()

    def dims(numbers: Sequence[int]) -> tuple[Dim, ...]:
        return tuple(n if n == 1 else arguments.size(n) for n in numbers)

    def described(sweep: Sweep) -> _Link:
        shape, fragment = sweep.output.shape, sweep.output.fragment
        order = tuple(sorted(range(len(shape)), key=lambda axis: shape[axis] > 1))
        # Rows shorter than a cache line would be all tail, and masked tails are slow.
        own = tuple(n if a == order[-1] and n < LINE else dims([n])[0] for a, n in enumerate(shape))
        merged = None
        if sweep.source:
            merged = MergedParts(arguments.partials(sweep.source.reducers, sweep.fields), 1)
        sink = arguments.sink(sweep.output, items if sweep.is_across else 1)
        # A sum across slabs goes down the columns, and its sink prefetches in a better order.
        is_fetching = elements <= _LARGE_BLOCK and not sweep.is_across
        large = filter(is_fetchable, fragment.reads + fragment.stores)
        fresh = [t for t in large if t.storage not in touched and is_fetching]
        touched.update(tensor.storage for tensor in fresh)
        how = order, working_type(fragment), merged, sink, sweep.is_across
        return _Link(own, sweep.outer, sweep.inner, *how, tuple(map(arguments.access, fresh)))

    kernel = ChainKernel(
        dims(sizes), dims(block), arguments.size(turns), tuple(map(described, sweeps))
    )
    call = arguments.call(kernel, items, f"chain of {len(sweeps)} passes over blocks of {elements}")
    if task.reduction and sweeps[-1].is_across:
        return [call, *finish_calls(output, task.reduction)]
    return [call]
