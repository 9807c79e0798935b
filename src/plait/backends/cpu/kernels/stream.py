"""*Streams*: kernels that visit each position once, for elementwise work, reductions and pools."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels import costs
from plait.backends.cpu.kernels.access import Dim, Site, resolve
from plait.backends.cpu.kernels.boxes import LINE, Box, Span, block_counts, even_block
from plait.backends.cpu.kernels.calls import Arguments, Call, streamed, working_type
from plait.backends.cpu.kernels.sink import Results, Sink
from plait.backends.output import Outlet
from plait.backends.reducers import RUN
from plait.backends.symbols import unflatten
from plait.core.dtypes import DType
from plait.core.layout import Order, Shape, ceil_div, moving_axes, row_major
from plait.graph.tensors import Tensor

# Elements in a work item: enough to hide the cost of claiming it, and to fill the prefetchers.
_ITEM = 32768
# More partial results than this would cost more to merge than they gain in balance.
_MAX_PARTS = 256


class Producer(Protocol):
    """A frozen dataclass that computes the values which a stream's epilogue starts from."""

    def results(self, k: Builder, site: Site) -> Sequence[Val]: ...


@dataclass(frozen=True)
class BlockProducer(ABC):
    """A producer that first works on the whole of an item's box, which it gives the size of."""

    block: Shape

    @abstractmethod
    def prepare(self, k: Builder, box: Box, coming: Box, order: Order) -> Results: ...


@dataclass(frozen=True)
class StreamKernel:
    shape: tuple[Dim, ...]
    block: tuple[Dim, ...]
    order: Order
    dtype: DType
    producer: Producer | BlockProducer | None
    sink: Sink

    def emit(self, k: Builder) -> None:
        shape, block = ([resolve(k, dim) for dim in dims] for dims in (self.shape, self.block))
        counts = block_counts(shape, block)

        def located(item: Index) -> tuple[dict[int, Index], Box]:
            coordinates = unflatten(item, [counts[a] for a in self.order])
            numbers = dict(zip(self.order, coordinates, strict=True))
            return numbers, [Span.block(numbers[a], block[a], shape[a]) for a in range(len(shape))]

        numbers, box = located(k.item)
        part: Index = 0
        for axis in self.order:
            if self.sink.partials and self.sink.partials.reduces(axis):
                part = part * counts[axis] + numbers[axis]
        if isinstance(self.producer, BlockProducer):
            results = self.producer.prepare(k, box, located(k.next_item)[1], self.order)
        else:
            results = partial(self.producer.results, k) if self.producer else lambda _: ()
        self.sink.open(k, box, self.order, part)
        self.sink.drain(k, box, self.order, results, part, self.dtype)


def stream_call(
    output: Outlet,
    order: Order,
    arguments: Arguments,
    producer: Producer | BlockProducer | None,
    detail: str,
    weight: int = 1,
) -> list[Call]:
    """The call that visits all of `output`. `weight` is the producer's reads per position."""
    if 0 in output.shape:
        return []
    block = _block(output, output.shape, order, weight)
    # Rows shorter than a cache line would be all tail, and masked tails are slow.
    fixed = order[-1] if len(order) > 1 and output.shape[order[-1]] < LINE else None
    is_open = not arguments.is_dynamic and order[0] == 0 != order[-1] and output.shape[0] > 1
    if isinstance(producer, BlockProducer):
        block = producer.block
    elif is_open:  # Only the samples are arguments, so the rest of a block must not follow them.
        usual = _block(output, (costs.USUAL_SAMPLES, *output.shape[1:]), order, weight)
        block = block if block[1:] == usual[1:] else (1, *usual[1:])
    counts = list(map(ceil_div, output.shape, block))
    parts = math.prod(count for axis, count in enumerate(counts) if output.reduces(axis))

    def dims(sizes: Shape) -> tuple[Dim, ...]:
        own = [n if axis == fixed else arguments.size(n) for axis, n in enumerate(sizes)]
        return (arguments.number(sizes[0]), *own[1:]) if is_open else tuple(own)

    sizes, sink = (dims(output.shape), dims(block)), arguments.aligned_sink(output, parts)
    kernel = StreamKernel(*sizes, order, working_type(output.fragment), producer, sink)
    return [arguments.call(kernel, math.prod(counts), detail)]


def _block(output: Outlet, shape: Shape, order: Order, weight: int) -> Shape:
    # Long items stream better, as long as there are plenty of them.
    volume = min(max(math.prod(shape) * weight // 64, _ITEM), 8 * _ITEM)
    volume, inner, block = max(volume // weight, LINE), order[-1], [1] * len(shape)
    # A transposition needs whole cache lines on both sides, and a reduction whole runs.
    for tensor in output.tensors:
        if tensor.is_streamed and (moving := moving_axes(tensor.strides)) and moving[-1] != inner:
            block[moving[-1]] = min(shape[moving[-1]], 4 * LINE)
    reduced = [axis for axis in order if output.reduces(axis) and shape[axis] > 1]
    if reduced and reduced[-1] != inner:
        block[reduced[-1]] = min(shape[reduced[-1]], 2 * RUN)
    for axis in reversed(order):
        room = volume // (math.prod(block) // block[axis])
        block[axis] = even_block(shape[axis], max(room, block[axis]), LINE if axis == inner else 1)
        if block[axis] < shape[axis]:
            break
    for axis in reversed(reduced):
        parts = math.prod(ceil_div(shape[a], block[a]) for a in reduced)
        block[axis] = min(shape[axis], block[axis] * ceil_div(parts, _MAX_PARTS))
    return tuple(block)


def elementwise_calls(
    output: Outlet,
    detail: str,
    parts: Sequence[Tensor] = (),
    producer: Callable[[Arguments, Sequence[Tensor]], Producer] | None = None,
    weight: int = 1,
) -> list[Call]:
    """A stream whose sizes and strides are arguments, so that a new shape compiles nothing.

    Axes are first joined where every tensor allows it. `producer` gets `parts` with the new axes.
    """
    output, joined = output.joined(*parts)
    arguments = Arguments(dynamic=output.shape != (1,))
    made = producer and producer(arguments, joined)
    calls = stream_call(output, row_major(len(output.shape)), arguments, made, detail, weight)
    return [replace(call, by_samples=streamed(output.fragment)) for call in calls]


@dataclass(frozen=True)
class _Zeros:
    dtype: DType

    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        return [k.const(0, self.dtype, site.lanes.width)]


def zero_calls(output: Outlet, dtype: DType) -> list[Call]:
    """Runs the epilogue on the result of an empty sum."""
    return elementwise_calls(output, "zeros", (), lambda *_: _Zeros(dtype))
