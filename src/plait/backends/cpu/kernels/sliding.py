"""Depthwise convolution in 2-D, with a window that slides along the rows in registers.

Such a filter does too little work to repay staging. So a few rows of outputs are made together, for
one vector of channels. Each step loads the next columns of the input, and adds their products to
the unfinished sums of all the windows that hold them. The oldest of those sums are then finished.

Maps are indexed (image, row, column, channel), and filters (row, column, channel).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from plait.backends.correlation import Problem, Taps
from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.pointers import Lanes, Ptr
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels import costs
from plait.backends.cpu.kernels.access import Site, Source
from plait.backends.cpu.kernels.boxes import Span, even_block, sweep, vectors
from plait.backends.cpu.kernels.calls import Arguments, Call
from plait.backends.cpu.kernels.nests import Priced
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
    """An item takes `turns` bands of `rows` rows each, in `channels` of the channels."""

    down: Taps
    across: Taps
    given: Shape  # The input's size.
    rows: int
    turns: int
    channels: int
    x: Source
    w: Source
    sink: Sink

    @property
    def dtype(self) -> DType:
        """Sums of so few 8-bit products are exact in float32."""
        return FLOAT32 if self.x.dtype in BYTES else self.x.dtype

    @property
    def delays(self) -> int:
        """The steps that a window takes to pass."""
        return ceil_div(self.across.taps, self.across.stride)

    def emit(self, k: Builder) -> None:
        (images, _, _, channels), width = self.given, k.target.lanes(self.dtype)
        bands = ceil_div(self.down.positions, self.rows)
        counts = ceil_div(images * bands, self.turns), ceil_div(channels, self.channels)
        part, number = unflatten(k.item, counts)
        own, turns = (
            Span.block(number, self.channels, channels),
            Span.block(part, self.turns, images * bands),
        )
        filters, each = self._filters(k, own), even_block(self.across.positions, _COLUMNS)
        pitch = round_up(even_block(self.channels, _CHANNELS, width), width)
        # Windows that begin or end outside a block's columns land in the margins.
        line = (each + 2 * self.delays) * pitch
        made = k.scratch(self.rows * line, INT32 if self.x.dtype in BYTES else self.dtype)
        made += self.delays * pitch
        self.sink.open(k, [*[Span(0, 1)] * 3, own], _ORDER, part)
        with k.loop(turns.count) as turn, Span(0, self.across.positions).chunks(k, each) as columns:
            image, band = unflatten(turns.start + turn, [images, bands])
            rows = Span.block(band, self.rows, self.down.positions)
            with own.chunks(k, pitch) as chunk:

                def slide(channel: Index, lanes: Lanes) -> None:
                    first = Site([image, rows.start, columns.start, channel], 3, lanes)
                    taps = filters + (channel - own.start) * (self.down.taps * self.across.taps)

                    def store(row: int, column: Index, sums: Val) -> None:
                        place = made + (column * pitch + (channel - chunk.start)) + row * line
                        place.store(sums.cast(made.dtype))

                    self._slide(k, first, columns.count, taps, store)

                def results(site: Site) -> list[Val]:
                    _, row, column, channel = site.index
                    within = (row - rows.start) * line + (column - columns.start) * pitch
                    return [(made + (within + channel - chunk.start)).load(site.lanes)]

                vectors(k, chunk, width, slide)
                box = [Span(image, 1), rows, columns, chunk]
                self.sink.drain(k, box, _ORDER, results, part, self.dtype)

    def _filters(self, k: Builder, channels: Span) -> Ptr:
        """For each vector of channels, its taps in row-major order."""
        width, taps = k.target.lanes(self.dtype), (self.down.taps, self.across.taps)
        room = k.scratch(math.prod(taps) * round_up(self.channels, width), self.dtype)

        def copy(site: Site) -> None:
            row, column, channel = site.index
            place = (channel - channels.start) * math.prod(taps) + (row * taps[1] + column) * width
            (room + place).store(self.w.load(k, site).cast(self.dtype))

        sweep(k, [Span(0, taps[0]), Span(0, taps[1]), channels], (0, 1, 2), width, copy)
        return room

    def _slide(
        self,
        k: Builder,
        first: Site,
        count: Index,
        taps: Ptr,
        store: Callable[[int, Index, Val], None],
    ) -> None:
        """Makes `count` columns from `first` on. Step n loads from where window n starts."""
        down, across, (image, row, column, channel) = self.down, self.across, first.index
        (_, height, length, _), lanes = self.given, Lanes.full(first.lanes.width)
        zeros, stride = k.const(0, self.dtype, lanes.width), across.stride
        reach, top = (self.rows - 1) * down.stride + down.taps, row * down.stride + down.first
        last_top = (round_up(down.positions, self.rows) - self.rows) * down.stride + down.first
        lines = [_within(k, top + n, down.first + n, last_top + n, height) for n in range(reach)]
        # Steps that would load only padding are left out.
        left = column * stride + across.first
        start = maximum(-left, 0) // stride
        stop = minimum(count + self.delays - 1, (length - left + stride - 1) // stride)
        ends = (
            across.first + max(-across.first, 0) // stride * stride,
            length - 1 - (length - 1 - across.first) % stride,
        )
        waiting = [[k.variable(zeros) for _ in range(self.rows)] for _ in range(self.delays - 1)]

        def load(n: int, place: Index, is_real: Val | None) -> Val:
            index, keep = lines[n]
            site = first.moved([image, index, place, channel])
            if n >= reach - self.rows * down.stride:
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
                store(r, step - self.delays + 1, total)
            for totals, values in zip(waiting, sums, strict=False):
                for own, value in zip(totals, values, strict=True):
                    own.value = value
        for delay, totals in enumerate(waiting):
            for r, own in enumerate(totals):
                store(r, stop - 1 - delay, own.value)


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
        if axis.first <= -axis.taps or axis.first + (axis.positions - 1) * axis.stride >= size:
            return "a window lies wholly in the padding"
    return None


def sliding(
    problem: Problem, x: Fragment, w: Fragment, output: Outlet, target: Target
) -> Priced | str:
    """The sliding kernel for a problem with one input channel in each group, or why it has none."""
    if refusal := _refusal(problem):
        return refusal
    (down, across), (images, channels, *size) = problem.axes, problem.x
    width = target.lanes(FLOAT32 if x.dtype in BYTES else x.dtype)
    delays, per_pixel = ceil_div(across.taps, across.stride), ceil_div(channels, width)

    def reach(rows: int) -> int:
        return (rows - 1) * down.stride + down.taps

    def column_cycles(rows: int) -> float:
        products, loads = rows * down.taps * across.taps, reach(rows) * across.stride
        others = loads * (x.formula.cost + 1 + 2 * (x.dtype in BYTES)) + down.taps * across.taps
        each = (
            max(products / 2, (products + others) / costs.VECTOR_UNITS)
            + rows * costs.ACCUMULATOR_CYCLES
        )
        return ceil_div(down.positions, rows) * each

    room = target.registers - _SPARE_REGISTERS
    fitting = (n for n in range(1, _MOST_ROWS + 1) if n == 1 or n * delays + reach(n) <= room)
    rows = min(fitting, key=column_cycles)
    bands, band = images * ceil_div(down.positions, rows), rows * across.positions
    # Small maps share an item, so that it stages its filters once for all of them.
    turns = max(ceil_div(bands, _MOST_PARTS), min(_ITEM // (4 * band), bands))
    each = even_block(channels, max(_ITEM // (band * turns), _CHANNELS // width) * width, width)

    def calls() -> list[Call]:
        arguments, parts = Arguments(), ceil_div(bands, turns)
        places = [(a.output_first, {n: a.output_step}) for n, a in enumerate(problem.axes, 1)]
        taps = [(a.filter_first, {n: a.filter_step}) for n, a in enumerate(problem.axes)]
        given, made = (
            (images, *size, channels),
            (images, down.positions, across.positions, channels),
        )
        data = x.through(*reindexing(given, [(0, {n: 1}) for n in (0, 3, 1, 2)]))
        filters = w.through(
            *reindexing((down.taps, across.taps, channels), [(0, {2: 1}), (0, {}), *taps])
        )
        sink = arguments.sink(
            output.through(*reindexing(made, [(0, {0: 1}), (0, {3: 1}), *places])), parts
        )
        sources = arguments.source(data), arguments.source(filters)
        kernel = SlidingKernel(down, across, given, rows, turns, each, *sources, sink)
        call = arguments.call(
            kernel, parts * ceil_div(channels, each), f"depthwise, sliding {rows} rows"
        )
        return [replace(call, flops=2 * math.prod(made) * down.taps * across.taps)]

    return Priced(images * across.positions * per_pixel * column_cycles(rows), calls)
