"""Batch normalisation.

Everything per channel is worked out in float64. Passes over the data centre it on the mean as
rounded to the data's type, and the coefficients make up for that rounding. So a mean far larger
than the spread costs no accuracy.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from plait.core import options
from plait.core.dtypes import FLOAT64
from plait.core.errors import InvalidArgument
from plait.graph import views
from plait.graph.call import Into, Recipe, call_all
from plait.graph.formula import Term
from plait.graph.kinds import Composite, Map, Reduce, cast, mapped, sums
from plait.graph.nodes import Gradients, Node, Type, Value
from plait.graph.trace import record_all
from plait.ops.checks import Blend, Tensor, expect_shape, float_type

MODES = ("spatial", "per_activation", "spatial_persistent")


class Statistics(NamedTuple):
    """A batch's mean, and its variance with divisor m."""

    mean: Tensor
    variance: Tensor


@dataclass(frozen=True)
class _Normalization(Composite):
    eps: float
    per_activation: bool

    def kept_axes(self, x: Value) -> tuple[int, ...]:
        return tuple(range(1, x.ndim)) if self.per_activation else (1,)

    def batch_axes(self, x: Value) -> tuple[int, ...]:
        return views.other_axes(x.ndim, self.kept_axes(x))

    def count(self, x: Value) -> int:
        return math.prod(x.shape[axis] for axis in self.batch_axes(x))

    def spread(self, x: Value, *coefficients: Value) -> list[Value]:
        axes = self.kept_axes(x)
        return [views.broadcast(cast(c, x.dtype), x.shape, axes) for c in coefficients]

    def centre(self, x: Value, mean: Value, variance: Value) -> tuple[Value, ...]:
        """The rounded mean, what the rounding lost, and 1 / sqrt(variance + eps)."""
        statistics = cast(mean, FLOAT64), cast(variance, FLOAT64)
        return record_all(Map(_centre, (x.dtype, self.eps)), *statistics)

    def normalize(self, x: Value, scale: Value, bias: Value, mean: Value, variance: Value) -> Value:
        centre, residue, inverse = self.centre(x, mean, variance)
        gain = cast(scale, FLOAT64) * inverse
        shift = cast(bias, FLOAT64) - residue * gain
        return mapped(_normalize, x, *self.spread(x, centre, gain, shift))


def _centre(mean: Term, variance: Term, dtype: Any, eps: float) -> Sequence[Term]:
    centre = mean.cast(dtype)
    return centre, mean - centre.cast(FLOAT64), 1 / (variance + eps).sqrt()


def _normalize(x: Term, centre: Term, gain: Term, shift: Term) -> Term:
    return (x - centre).fma(gain, shift)


@dataclass(frozen=True)
class BatchNorm(_Normalization):
    """Normalises with the batch's own statistics, which it also returns, in float64."""

    def infer(self, x: Value, scale: Value, bias: Value) -> Sequence[Type]:
        if not self.count(x):
            raise self.refuse(f"x has shape {x.shape}; an empty batch has no statistics")
        return [x.type, Type(scale.shape, FLOAT64), Type(scale.shape, FLOAT64)]

    def expand(self, x: Value, scale: Value, bias: Value) -> Sequence[Value]:
        mean, variance = record_all(Reduce(("moments",), self.batch_axes(x)), x)
        return [self.normalize(x, scale, bias, mean, variance), mean, variance]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (x, scale, _), (_, mean, variance) = node.inputs, node.outputs
        dy, dmean, dvariance = grads
        dx = dscale = dbias = None
        if dy is not None:
            op = BatchNormBackward(self.eps, self.per_activation, through_statistics=True)
            dx, dscale, dbias = record_all(op, x, dy, scale, mean, variance)
        parts = [] if dx is None else [dx]
        if dmean is not None:
            parts += self.spread(x, dmean / self.count(x))
        if dvariance is not None:
            centre, slope = self.spread(x, mean, dvariance * (2 / self.count(x)))
            parts.append((x - centre) * slope)
        return [sum(parts[1:], parts[0]), dscale, dbias]


@dataclass(frozen=True)
class Normalize(_Normalization):
    """Normalises with given statistics."""

    name = "batch_norm"

    def infer(self, x: Value, *parameters: Value) -> Sequence[Type]:
        return [x.type]

    def expand(self, *inputs: Value) -> Sequence[Value]:
        return [self.normalize(*inputs)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        x, scale, _, mean, variance = node.inputs
        op = BatchNormBackward(self.eps, self.per_activation, through_statistics=False)
        dx, dscale, dbias = record_all(op, x, *grads, scale, mean, variance)
        to_statistics = Map(_statistics_gradient, (self.eps,))
        return [dx, dscale, dbias, *record_all(to_statistics, scale, variance, dscale, dbias)]


def _statistics_gradient(
    scale: Term, variance: Term, dscale: Term, dbias: Term, eps: float
) -> Sequence[Term]:
    return -scale * dbias / (variance + eps).sqrt(), -0.5 * scale * dscale / (variance + eps)


@dataclass(frozen=True)
class BatchNormBackward(_Normalization):
    """Gives dx, dscale and dbias. `through_statistics` says that they came from this batch."""

    through_statistics: bool

    def infer(self, x: Value, dy: Value, scale: Value, *statistics: Value) -> Sequence[Type]:
        return [x.type, scale.type, scale.type]

    def expand(
        self, x: Value, dy: Value, scale: Value, mean: Value, variance: Value
    ) -> Sequence[Value]:
        centre, residue, inverse = self.centre(x, mean, variance)
        product = mapped(_centred_product, dy, x, *self.spread(x, centre))
        dbias, dot = sums(self.batch_axes(x), dy, product)
        dscale = (dot - residue * dbias) * inverse
        gain = cast(scale, FLOAT64) * inverse
        if self.through_statistics:
            factors = Map(_data_factors, (max(self.count(x), 1),))
            slope, shift = record_all(factors, gain, dscale, dbias, residue, inverse)
            dx = mapped(_data_gradient, dy, x, *self.spread(x, centre, gain, slope, shift))
        else:
            dx = dy * self.spread(x, gain)[0]
        return [dx, cast(dscale, scale.dtype), cast(dbias, scale.dtype)]


def _centred_product(dy: Term, x: Term, centre: Term) -> Term:
    return dy * (x - centre)


def _data_factors(
    gain: Term, dscale: Term, dbias: Term, residue: Term, inverse: Term, count: int
) -> Sequence[Term]:
    slope = gain * inverse * dscale * (-1 / count)
    return slope, gain * dbias * (-1 / count) - residue * slope


def _data_gradient(dy: Term, x: Term, centre: Term, gain: Term, slope: Term, shift: Term) -> Term:
    return dy.fma(gain, (x - centre).fma(slope, shift))


@dataclass(frozen=True)
class _Checked(Recipe):
    """Checks the arguments of a public call, then records `op` with results in the public type."""

    op: _Normalization
    names: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.op.name

    def record(self, *inputs: Value) -> Sequence[Value]:
        named = dict(zip(self.names, inputs, strict=True))
        x, dtype = inputs[0], float_type(self.name, **named)
        if x.ndim < 2:
            raise self.op.refuse(f"x has shape {x.shape}; it must be (N, C, ...)")
        kept = tuple(x.shape[axis] for axis in self.op.kept_axes(x))
        each = "element of a sample" if self.op.per_activation else "channel"
        for name, value in named.items():
            if name in ("x", "dy"):
                expect_shape(self.name, name, value, x.shape, "like x")
            else:
                expect_shape(self.name, name, value, kept, f"one value per {each} of x {x.shape}")
        return [cast(result, dtype) for result in record_all(self.op, *inputs)]


def _options(who: str, eps: float, mode: str) -> tuple[float, bool]:
    per_activation = options.choice(who, "mode", mode, MODES) == "per_activation"
    return options.number(who, "eps", eps, least=0), per_activation


def _statistics(who: str, stats: Any) -> Statistics:
    if not isinstance(stats, tuple | list) or len(stats) != 2:
        raise InvalidArgument(f"{who}: stats must be a pair (mean, variance)")
    return Statistics(*stats)


def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    eps: float = 1e-5,
    mode: str = "spatial",
    stats: Statistics | None = None,
    out: Tensor = None,
    blend: Blend = None,
) -> tuple[Tensor, Statistics]:
    """(x - mean) / sqrt(variance + eps) * scale + bias, and the statistics that it used.

    They are the batch's own unless `stats` gives them.
    """
    settings, into = _options("batch_norm", eps, mode), [Into(out, blend)]
    if stats is None:
        recipe = _Checked(BatchNorm(*settings), ("x", "scale", "bias"))
        y, mean, variance = call_all(recipe, (x, scale, bias), into)
        return y, Statistics(mean, variance)
    stats = _statistics("batch_norm", stats)
    recipe = _Checked(Normalize(*settings), ("x", "scale", "bias", "mean", "variance"))
    return call_all(recipe, (x, scale, bias, *stats), into)[0], stats


def batch_norm_backward(
    x: Tensor,
    dy: Tensor,
    scale: Tensor,
    stats: Statistics,
    *,
    eps: float = 1e-5,
    mode: str = "spatial",
    frozen: bool = False,
    out: Sequence[Tensor] | None = None,
    blend: Blend = None,
    parameter_blend: Blend = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """(dx, dscale, dbias). `frozen` says that `stats` did not come from this batch.

    `out` is a triple, any of which may be None. `blend` goes with dx, and `parameter_blend`
    with the other two.
    """
    who = "batch_norm_backward"
    op = BatchNormBackward(*_options(who, eps, mode), not options.flag(who, "frozen", frozen))
    outs = (None,) * 3 if out is None else out
    if not isinstance(outs, tuple | list) or len(outs) != 3:
        raise InvalidArgument(f"{who}: out must be a triple (dx, dscale, dbias)")
    into = list(map(Into, outs, (blend, parameter_blend, parameter_blend)))
    recipe = _Checked(op, ("x", "dy", "scale", "mean", "variance"))
    dx, dscale, dbias = call_all(recipe, (x, dy, scale, *_statistics(who, stats)), into)
    return dx, dscale, dbias
