"""Depthwise convolution in 2-D, with a window that slides along the rows in registers.

Such a filter does too little work to repay staging. So a few rows of outputs are made together, for
one vector of channels. Each step loads the next columns of the input, and adds their products to
the unfinished sums of all the windows that hold them. The oldest of those sums are then finished.

A strided data gradient has several phases. Each slides in turn, into its own places among the same
results, so that memory is then walked once and in order.

Maps are indexed (image, row, column, channel), and filters (row, column, channel).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from plait.backends.correlation import Problem, Taps
from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.pointers import Lanes, Ptr
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels import costs
from plait.backends.cpu.kernels.access import Dim, Site, Source, resolve
from plait.backends.cpu.kernels.boxes import Span, blocks_in, even_block, sweep, vectors
from plait.backends.cpu.kernels.calls import Arguments, Call, streamed
from plait.backends.cpu.kernels.nests import Way
from plait.backends.cpu.kernels.sink import Sink
from plait.backends.output import Outlet
from plait.backends.spaces import reindexing
from plait.backends.symbols import maximum, minimum, unflatten
from plait.core.dtypes import BYTES, FLOAT32, INT32, DType
from plait.core.layout import Shape, ceil_div, round_up
from plait.graph.tasks import Fragment

_ORDER = 0, 1, 2, 3
_MOST_TAPS, _MOST_STRIDE, _MOST_ROWS = 7, 2, 4
# The results of this many columns and channels wait in the L1 cache to be drained.
_COLUMNS, _CHANNELS = 28, 64
# An item has about this many vectors of results, unless that would make too many parts.
_ITEM, _MOST_PARTS = 512, 256
_SPARE_REGISTERS = 5


@dataclass(frozen=True)
class SlidingKernel:
    """An item takes `turns` bands of `rows` rows of each phase, in `channels` of the channels."""

    phases: tuple[tuple[Taps, Taps], ...]  # Down and across. The first has the most positions.
    images: Dim
    given: Shape  # The size of one image of the input.
    made: Shape
    rows: int
    turns: Dim
    channels: int
    x: Source
    w: Source
    sink: Sink

    @property
    def dtype(self) -> DType:
        """Sums of so few 8-bit products are exact in float32."""
        return FLOAT32 if self.x.dtype in BYTES else self.x.dtype

    def emit(self, k: Builder) -> None:
        (height, length, channels), width = self.made, k.target.lanes(self.dtype)
        images, each_item = resolve(k, self.images), resolve(k, self.turns)
        tall, wide = (axis.output_step for axis in self.phases[0])
        bands = ceil_div(height, self.rows * tall)
        counts = blocks_in(images * bands, each_item), ceil_div(channels, self.channels)
        part, number = unflatten(k.item, counts)
        own = Span.block(number, self.channels, channels)
        turns = Span.block(part, each_item, images * bands)
        filters = [self._filters(k, *phase, own) for phase in self.phases]
        each = even_block(length, _COLUMNS, wide)
        pitch = round_up(even_block(self.channels, _CHANNELS, width), width)
        # Windows that begin or end outside a block's columns land in the margins.
        margin = (max(_delays(across) for _, across in self.phases) + 1) * wide
        line, kind = (each + 2 * margin) * pitch, INT32 if self.x.dtype in BYTES else self.dtype
        made = k.scratch(self.rows * tall * line, kind) + margin * pitch
        self.sink.open(k, [*[Span(0, 1)] * 3, own], _ORDER, part)
        with k.loop(turns.count) as turn, Span(0, length).chunks(k, each) as columns:
            image, band = unflatten(turns.start + turn, [images, bands])
            rows = Span.block(band, self.rows * tall, height)
            corner = [image, band * self.rows, columns.start // wide]
            with own.chunks(k, pitch) as chunk:

                def slide(phase: int, channel: Index, lanes: Lanes) -> None:
                    down, across = self.phases[phase]
                    taps = filters[phase] + (channel - own.start) * (down.taps * across.taps)

                    def store(row: int, column: Index, sums: Val) -> None:
                        i, j = row * tall + down.output_first, column * wide + across.output_first
                        place = made + (j * pitch + (channel - chunk.start)) + i * line
                        place.store(sums.cast(made.dtype))
                        index = [image, rows.start + i, columns.start + j, channel]
                        self.sink.prefetch(k, Site(index, 3, lanes))

                    first, count = Site([*corner, channel], 3, lanes), columns.count + wide - 1
                    self._slide(k, phase, first, count // wide, taps, store)

                def results(site: Site) -> list[Val]:
                    _, row, column, channel = site.index
                    within = (row - rows.start) * line + (column - columns.start) * pitch
                    return [(made + (within + channel - chunk.start)).load(site.lanes)]

                for phase in range(len(self.phases)):
                    vectors(k, chunk, width, functools.partial(slide, phase))
                box = [Span(image, 1), rows, columns, chunk]
                self.sink.drain(k, box, _ORDER, results, part, self.dtype)

    def _filters(self, k: Builder, down: Taps, across: Taps, channels: Span) -> Ptr:
        """For each vector of channels, its taps in row-major order."""
        width, taps = k.target.lanes(self.dtype), (down.taps, across.taps)
        room = k.scratch(math.prod(taps) * round_up(self.channels, width), self.dtype)

        def copy(site: Site) -> None:
            row, column, channel = site.index
            place = (channel - channels.start) * math.prod(taps) + (row * taps[1] + column) * width
            tap = (a.filter_first + n * a.filter_step for a, n in ((down, row), (across, column)))
            (room + place).store(self.w.load(k, site.moved([*tap, channel])).cast(self.dtype))

        sweep(k, [Span(0, taps[0]), Span(0, taps[1]), channels], (0, 1, 2), width, copy)
        return room

    def _slide(
        self,
        k: Builder,
        number: int,
        first: Site,
        count: Index,
        taps: Ptr,
        store: Callable[[int, Index, Val], None],
    ) -> None:
        """Makes `count` columns from `first` on. Step n loads from where window n starts."""
        (down, across), (image, row, column, channel) = self.phases[number], first.index
        delays, positions = _delays(across), self.phases[0][0].positions
        (height, length, _), lanes = self.given, Lanes.full(first.lanes.width)
        zeros, stride = k.const(0, self.dtype, lanes.width), across.stride
        reach, top = (self.rows - 1) * down.stride + down.taps, row * down.stride + down.first
        last_top = (round_up(positions, self.rows) - self.rows) * down.stride + down.first
        lines = [_within(k, top + n, down.first + n, last_top + n, height) for n in range(reach)]
        # Steps that would load only padding are left out.
        left = column * stride + across.first
        start = maximum(-left, 0) // stride
        stop = minimum(count + delays - 1, blocks_in(length - left, stride))
        ends = (
            across.first + max(-across.first, 0) // stride * stride,
            length - 1 - (length - 1 - across.first) % stride,
        )
        waiting = [[k.variable(zeros) for _ in range(self.rows)] for _ in range(delays - 1)]

        def load(n: int, place: Index, is_real: Val | None) -> Val:
            index, keep = lines[n]
            site = first.moved([image, index, place, channel])
            if n >= reach - self.rows * down.stride and number == 0:
                site = replace(
                    site, ahead=[image, top + n + self.rows * down.stride, place, channel]
                )
            value = self.x.load(k, site).cast(self.dtype)
            for condition in keep, is_real:
                value = (
                    value if condition is None else condition.splat(lanes.width).where(value, 0.0)
                )
            return value

        with k.loop(stop - start) as done:
            step, phases = start + done, range(min(stride, across.taps))
            sums = [[zeros] * self.rows, *([own.value for own in totals] for totals in waiting)]
            for phase in phases:
                place = _within(
                    k, left + step * stride + phase, ends[0] + phase, ends[1] + phase, length
                )
                loaded = {n: load(n, *place) for n in range(reach) if n % down.stride < down.taps}
                for delay, tap in enumerate(range(phase, across.taps, stride)):
                    for n in range(down.taps):
                        weight = (taps + (n * across.taps + tap) * lanes.width).load(lanes)
                        sums[delay] = [
                            loaded[r * down.stride + n].fma(weight, total)
                            for r, total in enumerate(sums[delay])
                        ]
            for r, total in enumerate(sums[-1]):
                store(r, step - delays + 1, total)
            for totals, values in zip(waiting, sums, strict=False):
                for own, value in zip(totals, values, strict=True):
                    own.value = value
        for delay, totals in enumerate(waiting):
            for r, own in enumerate(totals):
                store(r, stop - 1 - delay, own.value)


def _delays(across: Taps) -> int:
    """The steps that a window takes to pass."""
    return ceil_div(across.taps, across.stride)


def _within(k: Builder, index: Index, least: int, most: int, size: int) -> tuple[Index, Val | None]:
    """An index of `least` to `most` clamped to an axis, and if in doubt whether it was inside."""
    if least >= 0 and most < size:
        return index, None
    inside = minimum(maximum(index, 0), size - 1)
    return inside, k.index(inside).eq(index)


def _refusal(problem: Problem) -> str | None:
    if len(problem.axes) != 2 or problem.outputs != 1 or 0 in problem.x + problem.y:
        return "needs 2-D maps and one filter for each channel"
    for axis, size in zip(problem.axes, problem.x[2:], strict=True):
        if not 0 < axis.taps <= _MOST_TAPS or axis.stride > _MOST_STRIDE or axis.dilation != 1:
            return f"needs up to {_MOST_TAPS} taps, stride up to {_MOST_STRIDE} and dilation 1"
        if axis.output_step > _MOST_ROWS:
            return f"needs a stride up to {_MOST_ROWS}"
        if axis.first <= -axis.taps or axis.first + (axis.positions - 1) * axis.stride >= size:
            return "a window lies wholly in the padding"
    return None


def sliding(
    problems: Sequence[Problem], x: Fragment, w: Fragment, output: Outlet, target: Target
) -> Way | str:
    """The kernel for all phases of a filter with one input in each group, or why there is none."""
    if refusal := next(filter(None, map(_refusal, problems)), None):
        return refusal
    phases = tuple((problem.axes[0], problem.axes[1]) for problem in problems)
    (images, channels, *size), (height, length) = problems[0].x, (a.positions for a in phases[0])
    width = target.lanes(FLOAT32 if x.dtype in BYTES else x.dtype)

    def reach(down: Taps, rows: int) -> int:
        return (rows - 1) * down.stride + down.taps

    def column_cycles(rows: int) -> float:
        each = 0.0
        for down, across in phases:
            products, loads = rows * down.taps * across.taps, reach(down, rows) * across.stride
            others = loads * (x.formula.cost + 1 + 2 * (x.dtype in BYTES)) + down.taps * across.taps
            each += max(products / 2, (products + others) / costs.VECTOR_UNITS)
            each += rows * costs.ACCUMULATOR_CYCLES
        return ceil_div(height, rows) * each

    def fits(rows: int) -> bool:
        needed = max(rows * _delays(across) + reach(down, rows) for down, across in phases)
        return rows == 1 or needed <= target.registers - _SPARE_REGISTERS

    most = _MOST_ROWS // phases[0][0].output_step
    rows = min(filter(fits, range(1, most + 1)), key=column_cycles)
    bands, band = images * ceil_div(height, rows), rows * length * len(phases)
    # Small maps share an item, so that it stages its filters once for all of them.
    fewest = max(min(_ITEM // (4 * band), bands if images == 1 else _ITEM), 1)
    turns = max(ceil_div(bands, _MOST_PARTS), fewest)
    each = even_block(channels, max(_ITEM // (band * fewest), _CHANNELS // width) * width, width)

    def calls() -> list[Call]:
        arguments, parts = Arguments(), ceil_div(bands, turns)
        given, made = (images, *size, channels), (images, *output.shape[2:], channels)
        as_maps = [(0, {n: 1}) for n in (0, 3, 1, 2)]
        as_filter = [(0, {2: 1}), (0, {}), (0, {0: 1}), (0, {1: 1})]
        sink = arguments.aligned_sink(output.through(*reindexing(made, as_maps)), parts)
        data = arguments.source(x.through(*reindexing(given, as_maps)))
        filters = arguments.source(w.through(*reindexing((*w.shape[2:], channels), as_filter)))
        sizes = arguments.samples(images), given[1:], made[1:], rows, arguments.number(turns), each
        kernel = SlidingKernel(phases, *sizes, data, filters, sink)
        items = parts * ceil_div(channels, each)
        call = arguments.call(kernel, items, f"depthwise, sliding {rows} rows")
        flops = sum(problem.flops for problem in problems)
        return [replace(call, flops=flops, by_samples=streamed(x, output.fragment))]

    cycles = images * length * ceil_div(channels, width) * column_cycles(rows)
    return Way(cycles, lambda: cycles, calls)
