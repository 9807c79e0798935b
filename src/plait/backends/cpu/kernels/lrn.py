"""Sums over neighbouring channels, in whichever memory order the input has."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import add, sub

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.pointers import Lanes
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels.access import Site, Source
from plait.backends.cpu.kernels.boxes import LINE, Box, Span, even_block, fill_block, sweep
from plait.backends.cpu.kernels.calls import Arguments, Call
from plait.backends.cpu.kernels.sink import Results
from plait.backends.cpu.kernels.stream import BlockProducer, Producer, stream_call
from plait.backends.output import Outlet
from plait.backends.spaces import joinable_runs, joining
from plait.backends.symbols import dot, maximum, minimum
from plait.core.layout import Order, Shape, dense_strides, with_size
from plait.graph.tasks import FusedTask, memory_order
from plait.ops.lrn import ChannelShares, ChannelSums

_UNROLLED = 9
_BLOCK, _CHANNELS = 16384, 256  # The elements of a block of the gradient, and its most channels.


@dataclass(frozen=True)
class _Squares:
    op: ChannelSums
    channels: int
    x: Source

    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        op, lanes, channel = self.op, site.lanes, k.index(site.index[1])
        size, total = (
            op.below + 1 + op.above,
            k.variable(k.const(0, self.x.dtype, lanes.width)),
        )

        def add(start: Val, real: Lanes | None = None) -> None:
            index = [site.index[0], start, *site.index[2:]]
            there = replace(site, index=index, lanes=real or lanes)
            x = self.x.load(k, there)
            x = x if real is None else real.mask(k).where(x, 0.0)
            total.value = x.fma(x, total.value)

        reach = lanes.active if site.axis == 1 else 1
        is_inside = (channel >= op.below) & (channel + reach + op.above <= self.channels)
        with k.when(is_inside), k.loop(size, unroll=size <= _UNROLLED) as step:
            add(channel + step - op.below)
        with k.when(~is_inside), k.loop(size, unroll=size <= _UNROLLED) as step:
            start = channel + step - op.below
            first, end = maximum(-start, 0), minimum(self.channels - start, reach)
            with k.when(k.index(first) < end):
                add(start, Lanes(lanes.width, end, first) if site.axis == 1 else None)
        return [total.value]


@dataclass(frozen=True)
class _Shares(BlockProducer):
    """The inverses and the terms of the second sums wait in scratch memory."""

    op: ChannelShares
    squares: _Squares
    y: Source
    dy: Source

    def prepare(self, k: Builder, box: Box, coming: Box, order: Order) -> Results:
        x, below, above = self.squares.x, self.op.squares.below, self.op.squares.above
        width, extents = (
            k.target.lanes(x.dtype),
            with_size(self.block, 1, self.block[1] + below + above),
        )
        inverses, terms = (k.scratch(math.prod(extents), x.dtype) for _ in range(2))
        strides, own = dense_strides(extents, order), box[1]
        low, high = own.start - above, own.start + own.count + below
        first, last = maximum(low, 0), minimum(high, self.squares.channels)
        corner = [low if axis == 1 else span.start for axis, span in enumerate(box)]
        leads = [then.start - now.start for now, then in zip(box, coming, strict=True)]

        def place(site: Site) -> Index:
            return dot(list(map(sub, site.index, corner)), strides)

        def visit(channels: Span, body: Callable[[Site], None]) -> None:
            sweep(k, [box[0], channels, *box[2:]], order, width, body)

        def fill(site: Site) -> None:
            base = self.squares.results(k, site)[0].fma(self.op.weight, self.op.k)
            inverse = base.like(1) / base
            (inverses + place(site)).store(inverse, site.lanes)
            term = inverse * self.y.load(k, site) * self.dy.load(k, site)
            (terms + place(site)).store(term, site.lanes)

        def results(site: Site) -> Sequence[Val]:
            for tensor in (t for source in (x, self.y, self.dy) for t in source.reads if t.is_far):
                tensor.prefetch(k, site.moved(list(map(add, site.index, leads))), level=2)
            total, size = k.variable(k.const(0, x.dtype, site.lanes.width)), below + 1 + above
            with k.loop(size, unroll=size <= _UNROLLED) as step:
                total.value += (terms + place(site) + (step - above) * strides[1]).load(site.lanes)
            return [(inverses + place(site)).load(site.lanes), total.value]

        zeros = k.const(0, x.dtype, width)
        for outside in Span(low, first - low), Span(last, high - last):
            visit(outside, lambda site: (terms + place(site)).store(zeros, site.lanes))
        visit(own if self.block[1] == self.squares.channels else Span(first, last - first), fill)
        return results


def lrn_calls(task: FusedTask, output: Outlet, target: Target) -> list[Call]:
    op, arguments, shape = task.op, Arguments(), output.shape
    tensors = [*output.tensors, *(tensor for x in task.operands for tensor in x.reads)]
    # A map's axes are joined where possible, so that only its last vector is partly empty.
    shape, joined = joining(shape, [[0], [1], *joinable_runs(tensors, shape, range(2, len(shape)))])
    factors = [x.through(joined, shape) for x in task.operands]
    sources, order = tuple(map(arguments.source, factors)), memory_order(factors[0])
    producer: Producer | BlockProducer
    if isinstance(op, ChannelShares):
        squares = _Squares(op.squares, shape[1], sources[0])
        producer = _Shares(_block(shape, order), op, squares, *sources[1:])
    else:
        assert isinstance(op, ChannelSums)
        assert op.squares, "only a GPU takes the gradient's sums apart"
        producer = _Squares(op, shape[1], *sources)
    return stream_call(output.through(joined, shape), order, arguments, producer, "channel windows")


def _block(shape: Shape, order: Order) -> Shape:
    """It has many channels, since those at its edges are worked out twice."""
    channels, others = even_block(shape[1], _CHANNELS, LINE), [a for a in order if a != 1]
    sizes = fill_block([shape[axis] for axis in others], _BLOCK // channels, 4 * LINE)
    block = dict(zip(others, sizes, strict=True))
    return tuple(block.get(axis, channels) for axis in range(len(shape)))
