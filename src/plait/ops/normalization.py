"""The graph's nodes for batch normalisation.

Everything per channel is worked out in float64. A pass over the data subtracts the mean, rounded to
the type that the pass works in. The per-channel coefficients make up for that rounding, so a mean
far larger than the standard deviation costs no accuracy.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from plait.core.dtypes import FLOAT64, DType, widened
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape, ceil_div, row_major
from plait.graph import views
from plait.graph.formula import Term
from plait.graph.kinds import Composite, Map, Reduce, added, cast, mapped, sums, wide
from plait.graph.nodes import Gradients, Node, Type, Value
from plait.graph.trace import record, record_all

_LONG_MAP, _CACHED_BYTES, _MOST_GROUPS = 1024, 3 << 20, 64


@dataclass(frozen=True)
class Normalization(Composite):
    eps: float
    per_activation: bool
    is_smooth = True

    def kept_axes(self, x: Value) -> tuple[int, ...]:
        return tuple(range(1, x.ndim)) if self.per_activation else (1,)

    def kept_shape(self, x: Value) -> Shape:
        return tuple(x.shape[axis] for axis in self.kept_axes(x))

    def batch_axes(self, x: Value) -> tuple[int, ...]:
        return views.other_axes(x.ndim, self.kept_axes(x))

    def count(self, x: Value) -> int:
        return math.prod(x.shape[axis] for axis in self.batch_axes(x))

    def spread(self, x: Value, *coefficients: Value) -> list[Value]:
        axes, dtype = self.kept_axes(x), widened(x.dtype)
        return [views.broadcast(cast(c, dtype), x.shape, axes) for c in coefficients]

    def centre(self, x: Value, mean: Value, variance: Value) -> tuple[Value, ...]:
        """The rounded mean, what the rounding lost, and 1 / sqrt(variance + eps)."""
        statistics = cast(mean, FLOAT64), cast(variance, FLOAT64)
        return record_all(Map(centre_of, (widened(x.dtype), self.eps)), *statistics)


def centre_of(mean: Term, variance: Term, dtype: DType, eps: float) -> Sequence[Term]:
    centre = mean.cast(dtype)
    return centre, mean - centre.cast(FLOAT64), 1 / (variance + eps).sqrt()


class BatchStatistics(Normalization):
    """The mean and the variance, in float64."""

    def infer(self, x: Value) -> Sequence[Type]:
        if not self.count(x):
            raise InvalidArgument(
                f"batch_norm: x has shape {x.shape}; an empty batch has no statistics"
            )
        return [Type(self.kept_shape(x), FLOAT64)] * 2

    def expand(self, x: Value) -> Sequence[Value]:
        return record_all(Reduce(("moments",), self.batch_axes(x)), x)

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [added(self.partials(node.inputs[0], node.outputs[0], *grads))]

    def partials(
        self, x: Value, mean: Value, dmean: Value | None, dvariance: Value | None
    ) -> list[Value]:
        parts = [] if dmean is None else self.spread(x, dmean / self.count(x))
        if dvariance is not None:
            centre, slope = self.spread(x, mean, dvariance * (2 / self.count(x)))
            parts.append((wide(x) - centre) * slope)
        return parts


class Normalize(Normalization):
    """Normalises with given statistics."""

    name = "batch_norm"

    def expand(
        self, x: Value, scale: Value, bias: Value, mean: Value, variance: Value
    ) -> Sequence[Value]:
        centre, residue, inverse = self.centre(x, mean, variance)
        gain = cast(scale, FLOAT64) * inverse
        shift = cast(bias, FLOAT64) - residue * gain
        return [cast(mapped(normalized, x, *self.spread(x, centre, gain, shift)), x.dtype)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        x, scale, _, mean, variance = node.inputs
        op = BatchNormBackward(self.eps, self.per_activation, through_statistics=False)
        dx, dscale, dbias = record_all(op, x, *grads, scale, mean, variance)
        inputs = (cast(value, FLOAT64) for value in (scale, variance, dscale, dbias))
        return [dx, dscale, dbias, *record_all(Map(_to_statistics, (self.eps,)), *inputs)]


def normalized(x: Term, centre: Term, gain: Term, shift: Term) -> Term:
    return (x - centre).fma(gain, shift)


def _to_statistics(
    scale: Term, variance: Term, dscale: Term, dbias: Term, eps: float
) -> Sequence[Term]:
    return -scale * dbias / (variance + eps).sqrt(), -0.5 * scale * dscale / (variance + eps)


class BatchNorm(Normalization):
    """Normalises with the batch's own statistics, which it also returns."""

    saved_state = ("mean", "variance")

    @property
    def _statistics(self) -> BatchStatistics:
        return BatchStatistics(self.eps, self.per_activation)

    def infer(self, x: Value, scale: Value, bias: Value) -> Sequence[Type]:
        return [x.type, *self._statistics.infer(x)]

    def expand(self, x: Value, scale: Value, bias: Value) -> Sequence[Value]:
        statistics = record_all(self._statistics, x)
        y = record(Normalize(self.eps, self.per_activation), x, scale, bias, *statistics)
        return [y, *statistics]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (x, scale, _), (_, mean, variance), (dy, *others) = node.inputs, node.outputs, grads
        parts = self._statistics.partials(x, mean, *others)
        if dy is None:
            return [added(parts), None, None]
        op = BatchNormBackward(self.eps, self.per_activation, through_statistics=True)
        dx, dscale, dbias = record_all(op, x, dy, scale, mean, variance)
        return [added([dx, *parts]), dscale, dbias]


class StatisticsGradient(Normalization):
    """The gradient's first stage: dscale and dbias, in float64."""

    def infer(self, x: Value, *others: Value) -> Sequence[Type]:
        return [Type(self.kept_shape(x), FLOAT64)] * 2

    def expand(self, x: Value, dy: Value, mean: Value, variance: Value) -> Sequence[Value]:
        centre, residue, inverse = self.centre(x, mean, variance)
        product = mapped(centred_product, dy, x, *self.spread(x, centre))
        dbias, dot = sums(self.batch_axes(x), dy, product)
        return [(dot - residue * dbias) * inverse, dbias]


def centred_product(dy: Term, x: Term, centre: Term) -> Term:
    return dy * (x - centre)


@dataclass(frozen=True)
class DataGradient(Normalization):
    """The gradient's second stage, for a part of a batch of `samples`."""

    samples: int

    def expand(
        self, x: Value, dy: Value, scale: Value, mean: Value, variance: Value, *totals: Value
    ) -> Sequence[Value]:
        centre, residue, inverse = self.centre(x, mean, variance)
        gain = cast(scale, FLOAT64) * inverse
        count = self.samples * math.prod(x.shape[axis] for axis in self.batch_axes(x)[1:])
        inputs = gain, *(cast(total, FLOAT64) for total in totals), residue, inverse
        slope, shift = record_all(Map(data_factors, (max(count, 1),)), *inputs)
        dx = mapped(data_gradient, dy, x, *self.spread(x, centre, gain, slope, shift))
        return [cast(dx, x.dtype)]


def data_factors(
    gain: Term, dscale: Term, dbias: Term, residue: Term, inverse: Term, count: int
) -> Sequence[Term]:
    slope = gain * inverse * dscale * (-1 / count)
    return slope, gain * dbias * (-1 / count) - residue * slope


def data_gradient(dy: Term, x: Term, centre: Term, gain: Term, slope: Term, shift: Term) -> Term:
    return dy.fma(gain, (x - centre).fma(slope, shift))


@dataclass(frozen=True)
class BatchNormBackward(Normalization):
    """Both stages of the gradient: dx, dscale and dbias."""

    through_statistics: bool  # Whether the mean and the variance came from this batch.

    def infer(self, x: Value, dy: Value, scale: Value, *statistics: Value) -> Sequence[Type]:
        return [x.type, scale.type, scale.type]

    def expand(self, x: Value, dy: Value, scale: Value, *statistics: Value) -> Sequence[Value]:
        groups = _channel_groups(x)
        if len(groups) < 2 or self.per_activation or not self.through_statistics:
            return self._stages(x, dy, scale, *statistics)

        def box(value: Value, channels: range) -> views.Box:
            return views.along(value.shape, 1 if value.ndim > 1 else 0, channels)

        inputs = x, dy, scale, *statistics
        parts = [self._stages(*(record(views.Slice(box(v, g)), v) for v in inputs)) for g in groups]
        return [
            record(views.Assemble(like.shape, tuple(box(like, g) for g in groups)), *pieces)
            for like, pieces in zip((x, scale, scale), zip(*parts, strict=True), strict=True)
        ]

    def _stages(self, x: Value, dy: Value, scale: Value, *statistics: Value) -> Sequence[Value]:
        settings = self.eps, self.per_activation
        totals = record_all(StatisticsGradient(*settings), x, dy, *statistics)
        if self.through_statistics:
            dx = record(DataGradient(*settings, x.shape[0]), x, dy, scale, *statistics, *totals)
        else:
            gain = cast(scale, FLOAT64) * self.centre(x, *statistics)[2]
            dx = cast(mapped(operator.mul, dy, *self.spread(x, gain)), x.dtype)
        return [dx, *(cast(total, scale.dtype) for total in totals)]


def _channel_groups(x: Value) -> list[range]:
    """Splits large channels-first data into groups that stay in cache through both stages."""
    if x.order != row_major(x.ndim) or math.prod(x.shape[2:]) < _LONG_MAP:
        return []
    channels = range(x.shape[1])
    step = max(_CACHED_BYTES * len(channels) // max(x.size * x.dtype.itemsize, 1), 1)
    step = max(step, ceil_div(len(channels), _MOST_GROUPS))
    return [channels[n : n + step] for n in channels[::step]]
