"""Pooling, resizing, tiling and sums over channels, as streams.

The backward kernels gather: each position of dx looks at the windows that hold it. So nothing is
added into memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from plait.backends.axes import Axis, axes_of
from plait.backends.gpu.chips import Chip
from plait.backends.gpu.kernels.builder import Builder, Launch, Val, Variable
from plait.backends.gpu.kernels.stream import Producer, stream
from plait.backends.gpu.kernels.tiles import Site, read
from plait.backends.gpu.kernels.windows import Sliding, Tabled
from plait.backends.output import Outlet
from plait.backends.spaces import memory_order
from plait.backends.symbols import dot, unflatten
from plait.core.dtypes import FLOAT64, INT32, DType, largest
from plait.core.layout import channels_last, dense_strides
from plait.graph.tasks import Fragment, Task
from plait.ops import pool, resample, tiles
from plait.ops.lrn import ChannelSums

# A longer sum would lose accuracy in float32.
_SHORT_SUM = 64


def _total(k: Builder, site: Site, dtype: DType, terms: int) -> tuple[Variable, DType]:
    dtype = dtype if terms <= _SHORT_SUM else FLOAT64
    return k.variable(0, dtype, site.shape), dtype


def _max(windows: Sliding | Tabled, task: Task, skips: bool, k: Builder, site: Site) -> list[Val]:
    (x,) = task.operands
    # Where NaN is skipped, NaN stands for "nothing seen yet".
    nothing = math.nan if skips else -math.inf
    best, winner = k.variable(nothing, x.dtype, site.shape), k.variable(0, INT32, site.shape)
    winner.value = k.index(windows.first_member(k, site)).cast(INT32)
    with windows.members(k, site) as met:
        new, old = met.site.masked(read(k, met.site, x), nothing), best.value
        wins = ~(new <= old) & new.eq(new) if skips else (new > old) | new.ne(new)
        best.value = wins.where(new, old)
        winner.value = wins.where(k.index(met.number).cast(INT32), winner.value)
    y = best.value
    y = y.ne(y).where(-largest(task.types[0]), y) if skips else y
    return [y, winner.value.cast(task.types[1])]


def _max_backward(windows: Sliding | Tabled, task: Task, k: Builder, site: Site) -> list[Val]:
    dy, winners = task.operands
    total, dtype = _total(k, site, dy.dtype, windows.longest(True))
    with windows.holders(k, site) as met:
        won = read(k, met.site, winners).cast(INT32).eq(k.index(met.number).cast(INT32))
        total.value += met.site.masked(won.where(read(k, met.site, dy), 0.0), 0.0).cast(dtype)
    return [total.value.cast(dy.dtype)]


def _average(windows: Sliding, x: Fragment, padded: bool, k: Builder, site: Site) -> list[Val]:
    total, dtype = _total(k, site, x.dtype, windows.longest(False))
    with windows.members(k, site) as met:
        total.value += met.site.masked(read(k, met.site, x), 0.0).cast(dtype)
    return [(total.value / windows.divisor(k, site, padded, dtype)).cast(x.dtype)]


def _average_backward(
    windows: Sliding, dy: Fragment, padded: bool, k: Builder, site: Site
) -> list[Val]:
    total, dtype = _total(k, site, dy.dtype, windows.longest(True))
    with windows.holders(k, site) as met:
        share = k.const(1, dtype) / windows.divisor(k, met.site, padded, dtype)
        total.value += met.site.masked(read(k, met.site, dy).cast(dtype) * share, 0.0)
    return [total.value.cast(dy.dtype)]


def _mixed(windows: Tabled, x: Fragment, adjoint: bool, k: Builder, site: Site) -> list[Val]:
    total, dtype = _total(k, site, x.dtype, windows.longest(adjoint))
    with windows.weighted(k, site, adjoint, dtype) as (other, weight):
        total.value = other.masked(read(k, other, x), 0.0).cast(dtype).fma(weight, total.value)
    return [total.value.cast(x.dtype)]


def _tiles(op: tiles.Tiling, x: Fragment, k: Builder, site: Site) -> list[Val]:
    windows = Sliding(tuple(map(Axis, op.shape[2:], op.grid, op.tile, op.stride)))
    grid = (op.shape[0], *op.grid)
    if isinstance(op, tiles.SpaceToBatch):
        number, channel, *taps = site.index
        image, *place = unflatten(number, [k.size(size) for size in grid])
        there = windows.member(k, site.moved([image, channel, *place]), taps).site
        return [there.masked(read(k, there, x), 0.0)]
    total, dtype = _total(k, site, x.dtype, windows.longest(True))
    with windows.holders(k, site) as met:
        image, channel, *place = met.site.index
        number = dot([image, *place], [k.size(stride) for stride in dense_strides(grid)])
        there = met.site.moved([number, channel, *met.taps])
        total.value += there.masked(read(k, there, x), 0.0).cast(dtype)
    return [total.value.cast(x.dtype)]


def _producer(task: Task) -> Producer:
    op, x, made = task.op, task.operands[0], task.epilogue.shape
    if isinstance(op, pool.MaxPool):
        return partial(_max, Sliding(axes_of(op.window, x.shape, made)), task, not op.propagate_nan)
    if isinstance(op, resample.AdaptiveMaxPool):
        return partial(_max, Tabled("area", x.shape[2:], made[2:]), task, not op.propagate_nan)
    if isinstance(op, pool.MaxPoolBackward):
        return partial(_max_backward, Sliding(axes_of(op.window, made, x.shape)), task)
    if isinstance(op, resample.AdaptiveMaxPoolBackward):
        return partial(_max_backward, Tabled("area", made[2:], x.shape[2:]), task)
    if isinstance(op, pool.AvgPool):
        return partial(_average, Sliding(axes_of(op.window, x.shape, made)), x, op.count_padding)
    if isinstance(op, pool.AvgPoolBackward):
        windows = Sliding(axes_of(op.window, made, x.shape))
        return partial(_average_backward, windows, x, op.count_padding)
    if isinstance(op, resample.Resample):
        return partial(_mixed, Tabled(op.kind, op.old, op.new), x, op.adjoint)
    assert isinstance(op, tiles.Tiling)
    return partial(_tiles, op, x)


def pool_launches(chip: Chip, task: Task, output: Outlet) -> list[Launch]:
    return stream(chip, output, channels_last(len(output.shape)), _producer(task), "windows")


def channel_launches(chip: Chip, task: Task, output: Outlet) -> list[Launch]:
    op, (x,) = task.op, task.operands
    assert isinstance(op, ChannelSums)
    below, above = (min(reach, x.shape[1]) for reach in (op.below, op.above))

    def sums(k: Builder, site: Site) -> Sequence[Val]:
        total, (image, channel, *place) = k.variable(0, x.dtype, site.shape), site.index
        with k.loop(below + 1 + above) as step:
            other = k.index(channel + step - below)
            there = site.moved([image, other, *place], other.is_within(k.size(x.shape[1])))
            value = there.masked(read(k, there, x), 0.0)
            total.value = value.fma(value, total.value) if op.squares else total.value + value
        return [total.value]

    return stream(chip, output, memory_order(x), sums, "channel windows")
