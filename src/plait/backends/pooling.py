"""The arithmetic of pooling, resizing and tiling, for either back end.

The backward kernels gather: each position of dx looks at the windows that hold it. So nothing
is added into memory, and windows that overlap need no order among threads.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from plait.backends.symbols import S, dot, unflatten
from plait.backends.windows import Axis, Cursor, Sliding, Tabled
from plait.core.dtypes import BYTES, FLOAT64, INT32, DType, largest, limits
from plait.core.layout import dense_strides
from plait.graph.tasks import FusedTask
from plait.ops import pool, resample, tiles

# A longer sum would lose accuracy in float32.
_SHORT_SUM = 64


@dataclass(frozen=True)
class Pooler:
    """Computes an operator on maps. Its repr is part of a CPU kernel's key in the caches."""

    op: pool.OnMaps
    windows: Sliding | Tabled
    adjoint: bool  # Whether a result comes from an element's holders, not a window's members.
    dtype: DType  # Of the first operand.
    types: tuple[DType, ...]  # Of the results.

    @staticmethod
    def of(task: FusedTask) -> Pooler:
        op, x, made = task.op, task.operands[0], task.epilogue.shape
        windows: Sliding | Tabled
        if isinstance(op, resample.Resample):
            windows, adjoint = Tabled(op.kind, op.old, op.new), op.adjoint
        elif isinstance(op, resample.AdaptiveMaxPool):
            windows, adjoint = Tabled("area", x.shape[2:], made[2:]), False
        elif isinstance(op, resample.AdaptiveMaxPoolBackward):
            windows, adjoint = Tabled("area", made[2:], x.shape[2:]), True
        elif isinstance(op, pool.MaxPool | pool.AvgPool):
            windows, adjoint = Sliding.of(op.window, x.shape, made), False
        elif isinstance(op, pool.MaxPoolBackward | pool.AvgPoolBackward):
            windows, adjoint = Sliding.of(op.window, made, x.shape), True
        else:
            assert isinstance(op, tiles.Tiling)
            windows = Sliding(tuple(map(Axis, op.shape[2:], op.grid, op.tile, op.stride)))
            adjoint = isinstance(op, tiles.BatchToSpace)
        if isinstance(
            op, pool.MaxPoolBackward | pool.AvgPoolBackward | resample.AdaptiveMaxPoolBackward
        ):
            op = replace(op, input_shape=())  # It would tie the kernel to the batch size.
        return Pooler(op, windows, adjoint, x.dtype, tuple(task.types))

    def results(self, at: Cursor[S]) -> list[S]:
        op, windows = self.op, self.windows
        if isinstance(op, pool.MaxPool | resample.AdaptiveMaxPool):
            return self._max(at, skips_nan=not op.propagate_nan)
        if isinstance(op, tiles.SpaceToBatch) and isinstance(windows, Sliding):
            return [_cut_tiles(at, windows, op, self.dtype)]
        dtype = self.dtype if windows.longest(self.adjoint) <= _SHORT_SUM else FLOAT64
        if isinstance(op, pool.MaxPoolBackward | resample.AdaptiveMaxPoolBackward):
            total = _max_backward(at, windows, dtype)
        elif isinstance(windows, Tabled):
            total = _resampled(at, windows, self.adjoint, dtype)
        elif isinstance(op, pool.AvgPool):
            total = _average(at, windows, op.count_padding, dtype)
        elif isinstance(op, pool.AvgPoolBackward):
            total = _average_backward(at, windows, op.count_padding, dtype)
        else:
            assert isinstance(op, tiles.BatchToSpace)
            total = _added_tiles(at, windows, op, dtype)
        return [total.cast(self.dtype)]

    def _max(self, at: Cursor[S], *, skips_nan: bool) -> list[S]:
        """The largest member, and its number."""
        # Where NaN is skipped, NaN stands for "nothing seen yet".
        least = limits(self.dtype)[0] if self.dtype in BYTES else -math.inf
        nothing = math.nan if skips_nan else least
        best, winner = at.variable(nothing, self.dtype), at.variable(0, INT32)
        winner.value = at.integer(self.windows.first_member(at)).cast(INT32)
        with self.windows.members(at) as met:
            new, old = met.at.masked(met.at.read(), nothing), best.value
            wins = ~(new <= old) & new.eq(new) if skips_nan else (new > old) | new.ne(new)
            best.value = wins.where(new, old)
            winner.value = wins.where(at.integer(met.number).cast(INT32), winner.value)
        y = best.value
        if skips_nan:
            y = y.ne(y).where(-largest(self.types[0]), y)
        return [y, winner.value.cast(self.types[1])]


def _max_backward(at: Cursor[S], windows: Sliding | Tabled, dtype: DType) -> S:
    """The operands are dy, and the number of each window's largest member."""
    total = at.variable(0, dtype)
    with windows.holders(at) as met:
        won = met.at.read(1).cast(INT32).eq(at.integer(met.number).cast(INT32))
        total.value += met.at.masked(won.where(met.at.read(), 0.0), 0.0).cast(dtype)
    return total.value


def _average(at: Cursor[S], windows: Sliding, count_padding: bool, dtype: DType) -> S:
    total = at.variable(0, dtype)
    with windows.members(at) as met:
        total.value += met.at.masked(met.at.read(), 0.0).cast(dtype)
    return total.value / windows.divisor(at, count_padding).cast(dtype)


def _average_backward(at: Cursor[S], windows: Sliding, count_padding: bool, dtype: DType) -> S:
    total = at.variable(0, dtype)
    with windows.holders(at) as met:
        divisor = windows.divisor(met.at, count_padding).cast(dtype)
        share = divisor.like(1.0) / divisor
        total.value += met.at.masked(met.at.read().cast(dtype) * share, 0.0)
    return total.value


def _resampled(at: Cursor[S], windows: Tabled, adjoint: bool, dtype: DType) -> S:
    total = at.variable(0, dtype)
    with at.weighted(windows.mixes(adjoint), dtype) as (there, weight):
        total.value = there.masked(there.read(), 0.0).cast(dtype).fma(weight, total.value)
    return total.value


def _cut_tiles(at: Cursor[S], windows: Sliding, op: tiles.Tiling, dtype: DType) -> S:
    result, (number, channel, *taps) = at.variable(0, dtype), at.index
    image, *place = unflatten(number, [at.size(size) for size in (op.shape[0], *op.grid)])
    with at.moved([image, channel, *place]) as tile, windows.member(tile, taps) as met:
        result.value = met.at.masked(met.at.read(), 0.0)
    return result.value


def _added_tiles(at: Cursor[S], windows: Sliding, op: tiles.Tiling, dtype: DType) -> S:
    total, strides = at.variable(0, dtype), dense_strides((op.shape[0], *op.grid))
    with windows.holders(at) as met:
        image, channel, *place = met.at.index
        number = dot([image, *place], [at.size(stride) for stride in strides])
        with met.at.moved([number, channel, *met.taps]) as tile:
            total.value += tile.masked(tile.read(), 0.0).cast(dtype)
    return total.value
