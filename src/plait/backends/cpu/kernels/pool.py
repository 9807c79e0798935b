"""Pooling as streams, with vectors along the channels.

The backward kernels gather: each position of dx looks at the windows that hold it. So nothing
is added into memory, and windows that overlap need no order among threads.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.jit.values import Index, Val, dot, maximum, minimum
from plait.backends.cpu.kernels.access import Site, Source
from plait.backends.cpu.kernels.calls import Arguments, Call, Output
from plait.backends.cpu.kernels.stream import Producer, stream_call
from plait.core.dtypes import BOOL, FLOAT64, INT32, DType
from plait.core.layout import Shape, ceil_div, channels_last
from plait.graph.tasks import Task
from plait.ops import pool

# Windows of up to this many positions are unrolled.
_UNROLLED = 16


@dataclass(frozen=True)
class _Axis:
    size: int
    pooled: int
    window: int
    stride: int
    before: int
    after: int

    @property
    def overhangs(self) -> bool:
        return self.before > 0 or (self.pooled - 1) * self.stride + self.window > self.size

    def count(self, position: Index, count_padding: bool) -> Index:
        """The number of elements that the average of a window divides by."""
        if not self.overhangs:
            return self.window
        start = position * self.stride - self.before
        low, high = (-self.before, self.size + self.after) if count_padding else (0, self.size)
        return minimum(start + self.window, high) - maximum(start, low)


@dataclass(frozen=True)
class _Windows:
    axes: tuple[_Axis, ...]
    dtype: DType

    def _number(self, taps: Sequence[Index]) -> Index:
        sizes = [axis.window for axis in self.axes]
        return dot(taps, [math.prod(sizes[n + 1 :]) for n in range(len(sizes))])

    @contextmanager
    def members(self, k: Builder, site: Site) -> Iterator[tuple[Site, Index]]:
        """Loops over the real elements of the site's window, with each one's number in it."""
        sizes = [axis.window for axis in self.axes]
        with k.loops(sizes, unroll=math.prod(sizes) <= _UNROLLED) as taps:
            index, inside = list(site.index[:2]), k.const(True, BOOL)
            for axis, position, tap in zip(self.axes, site.index[2:], taps, strict=True):
                index.append(k.index(position * axis.stride + tap - axis.before))
                if axis.overhangs:
                    inside = inside & (index[-1] >= 0) & (index[-1] < axis.size)
            with k.when(inside):
                yield site.moved(index), self._number(taps)

    def first_member(self, site: Site) -> Index:
        pairs = zip(self.axes, site.index[2:], strict=True)
        return self._number(
            [maximum(a.before - p * a.stride, 0) if a.before else 0 for a, p in pairs]
        )

    @contextmanager
    def holders(self, k: Builder, site: Site) -> Iterator[tuple[Site, Index]]:
        """Loops over the windows that hold the site, with its number in each."""
        counts = [ceil_div(axis.window, axis.stride) for axis in self.axes]
        with k.loops(counts, unroll=math.prod(counts) <= _UNROLLED) as steps:
            index, taps, inside = list(site.index[:2]), [], k.const(True, BOOL)
            for axis, position, back in zip(self.axes, site.index[2:], steps, strict=True):
                shifted = k.index(position + axis.before)
                window = shifted // axis.stride - back
                index.append(window)
                taps.append(shifted % axis.stride + back * axis.stride)
                if (
                    axis.window != axis.stride
                    or axis.pooled * axis.stride < axis.before + axis.size
                ):
                    inside &= (window >= 0) & (window < axis.pooled) & (taps[-1] < axis.window)
            with k.when(inside):
                yield site.moved(index), self._number(taps)

    def divisor(self, k: Builder, site: Site, count_padding: bool) -> Val:
        counts = (a.count(p, count_padding) for a, p in zip(self.axes, site.index[2:], strict=True))
        return k.index(math.prod(counts)).cast(self.dtype)


@dataclass(frozen=True)
class _Max:
    windows: _Windows
    x: Source
    propagate_nan: bool
    winner_type: DType

    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        dtype, width = self.windows.dtype, site.lanes.width
        # Where NaN is skipped, NaN stands for "nothing seen yet".
        best = k.variable(k.const(-math.inf if self.propagate_nan else math.nan, dtype, width))
        winner = k.variable(k.index(self.windows.first_member(site)).cast(INT32).splat(width))
        with self.windows.members(k, site) as (member, number):
            x = self.x.load(k, member)
            wins = (
                (x > best.value) | x.ne(x) if self.propagate_nan else ~(x <= best.value) & x.eq(x)
            )
            best.value = wins.where(x, best.value)
            winner.value = wins.where(k.index(number).cast(INT32), winner.value)
        y = best.value
        if not self.propagate_nan:
            y = y.ne(y).where(float(np.finfo(dtype).min), y)
        return [y, winner.value.cast(self.winner_type)]


@dataclass(frozen=True)
class _MaxBackward:
    windows: _Windows
    dy: Source
    winners: Source

    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        total = k.variable(k.const(0, self.windows.dtype, site.lanes.width))
        with self.windows.holders(k, site) as (holder, number):
            won = self.winners.load(k, holder).cast(INT32).eq(k.index(number).cast(INT32))
            total.value += won.where(self.dy.load(k, holder), 0.0)
        return [total.value]


@dataclass(frozen=True)
class _Average:
    windows: _Windows
    x: Source
    count_padding: bool

    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        dtype = self.windows.dtype
        # A long sum would lose accuracy in float32.
        is_long = math.prod(axis.window for axis in self.windows.axes) > 64
        wide = FLOAT64 if is_long else dtype
        total = k.variable(k.const(0, wide, site.lanes.width))
        with self.windows.members(k, site) as (member, _):
            total.value += self.x.load(k, member).cast(wide)
        return [total.value.cast(dtype) / self.windows.divisor(k, site, self.count_padding)]


@dataclass(frozen=True)
class _AverageBackward:
    windows: _Windows
    dy: Source
    count_padding: bool

    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        total = k.variable(k.const(0, self.windows.dtype, site.lanes.width))
        with self.windows.holders(k, site) as (holder, _):
            divisor = self.windows.divisor(k, holder, self.count_padding)
            total.value += self.dy.load(k, holder) * (divisor.like(1.0) / divisor)
        return [total.value]


def pool_calls(task: Task, output: Output, target: Target) -> list[Call]:
    op, arguments = task.op, Arguments()
    assert isinstance(op, pool.Pooling)
    window, given = op.window, task.operands[0]
    is_forward = isinstance(op, pool.MaxPool | pool.AvgPool)
    shapes: tuple[Shape, Shape] = (
        (given.shape, output.shape) if is_forward else (output.shape, given.shape)
    )
    axes = zip(
        shapes[0][2:], shapes[1][2:], window.size, window.stride, window.padding, strict=True
    )
    windows = _Windows(
        tuple(_Axis(n, p, w, s, *padding) for n, p, w, s, padding in axes), given.dtype
    )
    first, *rest = map(arguments.source, task.operands)
    producer: Producer
    if isinstance(op, pool.MaxPool):
        producer = _Max(windows, first, op.propagate_nan, window.winner_type)
    elif isinstance(op, pool.MaxPoolBackward):
        producer = _MaxBackward(windows, first, *rest)
    elif isinstance(op, pool.AvgPool):
        producer = _Average(windows, first, op.count_padding)
    else:
        assert isinstance(op, pool.AvgPoolBackward)
        producer = _AverageBackward(windows, first, op.count_padding)
    weight = math.prod(window.size) if is_forward else 1
    order = channels_last(len(output.shape))
    return stream_call(output, order, arguments, producer, "windows", weight)
