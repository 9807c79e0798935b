"""Pooling, resizing and tiling as streams, with vectors along the channels.

The backward kernels gather: each position of dx looks at the windows that hold it. So nothing
is added into memory, and windows that overlap need no order among threads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from plait.backends.axes import Axis, axes_of
from plait.backends.cpu.jit.builder import Builder, Variable
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.jit.values import Val
from plait.backends.cpu.kernels.access import Site, Source
from plait.backends.cpu.kernels.calls import Arguments, Call
from plait.backends.cpu.kernels.stream import Producer, stream_call
from plait.backends.cpu.kernels.windows import Sliding, Tabled
from plait.backends.output import Outlet
from plait.backends.symbols import dot, unflatten
from plait.core.dtypes import FLOAT64, INT32, DType, largest
from plait.core.layout import Shape, channels_last, dense_strides
from plait.graph.tasks import Task
from plait.ops import pool, resample, tiles

# A longer sum would lose accuracy in float32.
_SHORT_SUM = 64


def _total(k: Builder, site: Site, dtype: DType, terms: int) -> Variable:
    return k.variable(k.const(0, dtype if terms <= _SHORT_SUM else FLOAT64, site.lanes.width))


@dataclass(frozen=True)
class _Max:
    windows: Sliding | Tabled
    x: Source
    all_skipped: float | None  # The result for a window of NaN, if NaN is skipped.
    winner_type: DType

    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        skips, width = self.all_skipped is not None, site.lanes.width
        # Where NaN is skipped, NaN stands for "nothing seen yet".
        best = k.variable(k.const(math.nan if skips else -math.inf, self.x.dtype, width))
        winner = k.variable(k.index(self.windows.first_member(k, site)).cast(INT32).splat(width))
        with self.windows.members(k, site) as met:
            x = self.x.load(k, met.site)
            wins = ~(x <= best.value) & x.eq(x) if skips else (x > best.value) | x.ne(x)
            best.value = wins.where(x, best.value)
            winner.value = wins.where(k.index(met.number).cast(INT32), winner.value)
        y = best.value
        if self.all_skipped is not None:
            y = y.ne(y).where(self.all_skipped, y)
        return [y, winner.value.cast(self.winner_type)]


@dataclass(frozen=True)
class _MaxBackward:
    windows: Sliding | Tabled
    terms: int
    dy: Source
    winners: Source

    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        total = _total(k, site, self.dy.dtype, self.terms)
        with self.windows.holders(k, site) as met:
            won = self.winners.load(k, met.site).cast(INT32).eq(k.index(met.number).cast(INT32))
            total.value += won.where(self.dy.load(k, met.site), 0.0).cast(total.value.dtype)
        return [total.value.cast(self.dy.dtype)]


@dataclass(frozen=True)
class _Average:
    windows: Sliding
    x: Source
    count_padding: bool

    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        total = _total(k, site, self.x.dtype, self.windows.volume)
        dtype = total.value.dtype
        with self.windows.members(k, site) as met:
            total.value += self.x.load(k, met.site).cast(dtype)
        divisor = self.windows.divisor(k, site, self.count_padding, dtype)
        return [(total.value / divisor).cast(self.x.dtype)]


@dataclass(frozen=True)
class _AverageBackward:
    windows: Sliding
    dy: Source
    count_padding: bool

    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        total = _total(k, site, self.dy.dtype, self.windows.overlap)
        dtype = total.value.dtype
        with self.windows.holders(k, site) as met:
            divisor = self.windows.divisor(k, met.site, self.count_padding, dtype)
            total.value += self.dy.load(k, met.site).cast(dtype) * (divisor.like(1.0) / divisor)
        return [total.value.cast(self.dy.dtype)]


@dataclass(frozen=True)
class _Mixed:
    windows: Tabled
    x: Source
    adjoint: bool

    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        total = _total(k, site, self.x.dtype, self.windows.longest(self.adjoint))
        dtype = total.value.dtype
        with self.windows.weighted(k, site, self.adjoint, dtype) as (other, weight):
            total.value = self.x.load(k, other).cast(dtype).fma(weight, total.value)
        return [total.value.cast(self.x.dtype)]


@dataclass(frozen=True)
class _Tiles:
    windows: Sliding
    images: int
    x: Source
    adjoint: bool

    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        grid = (self.images, *(axis.pooled for axis in self.windows.axes))
        total = _total(k, site, self.x.dtype, self.windows.overlap if self.adjoint else 1)
        if self.adjoint:
            with self.windows.holders(k, site) as met:
                image, channel, *place = met.site.index
                tile = site.moved([dot([image, *place], dense_strides(grid)), channel, *met.taps])
                total.value += self.x.load(k, tile).cast(total.value.dtype)
        else:
            tile_number, channel, *taps = site.index
            image, *place = unflatten(tile_number, grid)
            with self.windows.member(k, site.moved([image, channel, *place]), taps) as met:
                total.value = self.x.load(k, met.site)
        return [total.value.cast(self.x.dtype)]


def _producer(task: Task, made: Shape, x: Source, *rest: Source) -> tuple[Producer, int]:
    """The producer, and about how many elements it reads for each that it makes."""
    op, given = task.op, task.operands[0].shape
    if isinstance(op, pool.MaxPool | resample.AdaptiveMaxPool):
        all_skipped = None if op.propagate_nan else -largest(task.types[0])
        if isinstance(op, pool.MaxPool):
            windows = Sliding(axes_of(op.window, given, made))
            return _Max(windows, x, all_skipped, task.types[1]), windows.volume
        tabled = Tabled("area", given[2:], made[2:])
        return _Max(tabled, x, all_skipped, task.types[1]), tabled.longest(False)
    if isinstance(op, pool.MaxPoolBackward):
        windows = Sliding(axes_of(op.window, made, given))
        return _MaxBackward(windows, windows.overlap, x, *rest), 1
    if isinstance(op, resample.AdaptiveMaxPoolBackward):
        tabled = Tabled("area", made[2:], given[2:])
        return _MaxBackward(tabled, tabled.longest(True), x, *rest), 1
    if isinstance(op, pool.AvgPool):
        windows = Sliding(axes_of(op.window, given, made))
        return _Average(windows, x, op.count_padding), windows.volume
    if isinstance(op, pool.AvgPoolBackward):
        return _AverageBackward(Sliding(axes_of(op.window, made, given)), x, op.count_padding), 1
    if isinstance(op, resample.Resample):
        tabled = Tabled(op.kind, op.old, op.new)
        return _Mixed(tabled, x, op.adjoint), tabled.longest(op.adjoint)
    assert isinstance(op, tiles.Tiling)
    windows = Sliding(tuple(map(Axis, op.shape[2:], op.grid, op.tile, op.stride)))
    return _Tiles(windows, op.shape[0], x, isinstance(op, tiles.BatchToSpace)), 1


def pool_calls(task: Task, output: Outlet, target: Target) -> list[Call]:
    arguments = Arguments()
    producer, weight = _producer(task, output.shape, *map(arguments.source, task.operands))
    order = channels_last(len(output.shape))
    return stream_call(output, order, arguments, producer, "windows", max(weight, 1))
