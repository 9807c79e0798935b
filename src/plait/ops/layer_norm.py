"""Layer and RMS normalisation. The elements that are normalised together are called a *row*.

As in batch norm, a row's statistics are float64, and a pass over the data subtracts the rounded
mean. So a mean far larger than the standard deviation costs no accuracy.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from plait.core import options
from plait.core.dtypes import FLOAT32, FLOAT64, DType, widened
from plait.core.errors import InvalidArgument
from plait.graph import views
from plait.graph.call import call
from plait.graph.formula import Term
from plait.graph.kinds import Composite, Map, Reduce, cast, mapped, sums
from plait.graph.nodes import Gradients, Node, Recipe, Type, Value
from plait.graph.trace import record_all
from plait.ops.affine import call_backward, given_parameters, norm_gradients
from plait.ops.checks import (
    Blend,
    PerAxis,
    Tensor,
    only,
    type_of,
)
from plait.ops.normalization import centre_of, normalized


@dataclass(frozen=True)
class _OnRows(Composite):
    """A row becomes (x - centre) * inverse + shift or, unless `is_centred`, x * inverse.

    Those one or three numbers are its *coefficients*.
    """

    axes: tuple[int, ...]
    eps: float
    is_centred: bool
    is_smooth = True

    def count(self, x: Value) -> int:
        return max(math.prod(x.shape[axis] for axis in self.axes), 1)

    def per_row(self, x: Value, *values: Value) -> list[Value]:
        kept = views.other_axes(x.ndim, self.axes)
        return [views.broadcast(cast(value, widened(x.dtype)), x.shape, kept) for value in values]

    def per_column(self, x: Value, *values: Value) -> list[Value]:
        return [views.broadcast(value, x.shape, self.axes) for value in values]


class RowNorm(_OnRows):
    """Its inputs are x, a scale and a bias. The coefficients follow its result."""

    @property
    def name(self) -> str:
        return "layer_norm" if self.is_centred else "rms_norm"

    def infer(self, x: Value, *parameters: Value) -> Sequence[Type]:
        kept = tuple(x.shape[axis] for axis in views.other_axes(x.ndim, self.axes))
        return [x.type, *[Type(kept, widened(x.dtype))] * (3 if self.is_centred else 1)]

    def expand(self, x: Value, *parameters: Value) -> Sequence[Value]:
        dtype = widened(x.dtype)
        if self.is_centred:
            statistics = record_all(Reduce(("moments",), self.axes), x)
            coefficients = record_all(Map(_coefficients, (dtype, self.eps)), *statistics)
        else:
            squares = sums(self.axes, mapped(_square, x))
            coefficients = record_all(Map(_inverse, (dtype, self.count(x), self.eps)), *squares)
        inputs = *self.per_column(x, *parameters), *self.per_row(x, *coefficients)
        y = mapped(_layer_norm if self.is_centred else _rms_norm, x, *inputs)
        return [cast(y, x.dtype), *coefficients]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (x, scale, *_), op = node.inputs, RowNormBackward(self.axes, self.eps, self.is_centred)
        return record_all(op, x, only(grads), scale, *node.outputs[1:])[: len(node.inputs)]


def _coefficients(mean: Term, variance: Term, dtype: DType, eps: float) -> Sequence[Term]:
    centre, residue, inverse = centre_of(mean, variance, dtype, eps)
    return centre, inverse.cast(dtype), (-residue * inverse).cast(dtype)


def _square(x: Term) -> Term:
    return x * x


def _inverse(squares: Term, dtype: DType, count: int, eps: float) -> Term:
    return (1 / (squares * (1 / count) + eps).sqrt()).cast(dtype)


def _standardized(x: Term, *coefficients: Term) -> Term:
    return normalized(x, *coefficients) if coefficients[1:] else x * coefficients[0]


def _layer_norm(x: Term, scale: Term, bias: Term, *coefficients: Term) -> Term:
    return _standardized(x, *coefficients).fma(scale, bias)


def _rms_norm(x: Term, scale: Term, inverse: Term) -> Term:
    return x * inverse * scale


class RowNormBackward(_OnRows):
    """dx, dscale and dbias."""

    @property
    def name(self) -> str:
        return "layer_norm_backward" if self.is_centred else "rms_norm_backward"

    def infer(self, x: Value, dy: Value, scale: Value, *coefficients: Value) -> Sequence[Type]:
        return [x.type, scale.type, scale.type]

    def expand(self, x: Value, dy: Value, scale: Value, *coefficients: Value) -> Sequence[Value]:
        (spread,), own = self.per_column(x, scale), self.per_row(x, *coefficients)
        scaled = record_all(Map(_row_terms), dy, x, spread, *own)
        totals = sums(self.axes, *scaled[: 1 + self.is_centred])
        means = [mapped(_negated_mean, total, constants=(self.count(x),)) for total in totals]
        along, *level = self.per_row(x, *means)
        level = level or [views.full(x.shape, 0, along.dtype)]
        dx, *terms = record_all(Map(_gradients), dy, x, spread, along, *level, *own)
        columns = sums(views.other_axes(x.ndim, self.axes), *terms)
        return [cast(dx, x.dtype), *(cast(total, scale.dtype) for total in columns)]


def _row_terms(dy: Term, x: Term, scale: Term, *coefficients: Term) -> Sequence[Term]:
    return dy * scale * _standardized(x, *coefficients), dy * scale


def _negated_mean(total: Term, count: int) -> Term:
    return total * (-1 / count)


def _gradients(
    dy: Term, x: Term, scale: Term, along: Term, level: Term, *coefficients: Term
) -> Sequence[Term]:
    """dx, and the terms of dscale and dbias. `along` and `level` come from `_row_terms`."""
    standard, inverse = _standardized(x, *coefficients), coefficients[len(coefficients) // 2]
    return standard.fma(along, dy.fma(scale, level)) * inverse, dy * standard, dy


def _forward(
    who: str, op: RowNorm, x: Value, scale: Value | None = None, bias: Value | None = None
) -> Value:
    shape = tuple(x.shape[axis] for axis in op.axes)
    parameters = given_parameters(who, x, shape, f"like axes {op.axes} of x {x.shape}", scale, bias)
    return record_all(op, x, *parameters[: 1 + op.is_centred])[0]


def _backward(
    who: str, op: RowNorm, x: Value, dy: Value, scale: Value | None = None
) -> Sequence[Value]:
    return norm_gradients(who, partial(_forward, who, op), op.is_centred, x, dy, scale)


def _op(who: str, x: Tensor, axis: Any, eps: Any, *, is_centred: bool) -> RowNorm:
    shape, dtype = type_of(who, x)
    axes = options.axis_numbers(who, axis, len(shape)) if shape and axis is not None else ()
    if not axes:
        raise InvalidArgument(f"{who}: x has shape {shape} and axis is {axis}; it needs an axis")
    if eps is None and not is_centred:
        eps = np.finfo(FLOAT64 if dtype == FLOAT64 else FLOAT32).eps
    return RowNorm(axes, options.number(who, "eps", eps, least=0), is_centred)


def layer_norm(
    x: Tensor,
    scale: Tensor = None,
    bias: Tensor = None,
    axis: PerAxis = -1,
    *,
    eps: float = 1e-5,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * scale + bias, with statistics over one or several axes.

    `scale` and `bias` have the shape of those axes.
    """
    recipe = Recipe("layer_norm", _forward, (_op("layer_norm", x, axis, eps, is_centred=True),))
    return call(recipe, x, optional={"scale": scale, "bias": bias}, out=out, blend=blend)


def layer_norm_backward(
    x: Tensor,
    dy: Tensor,
    scale: Tensor = None,
    axis: PerAxis = -1,
    *,
    eps: float = 1e-5,
    out: Sequence[Tensor] | None = None,
    blend: Blend = None,
    parameter_blend: Blend = None,
) -> tuple[Tensor, ...]:
    """(dx, dscale, dbias), or without a scale (dx,)."""
    who = "layer_norm_backward"
    recipe = Recipe(who, _backward, (_op(who, x, axis, eps, is_centred=True),))
    return call_backward(recipe, x, dy, scale, out, [blend, parameter_blend, parameter_blend])


def rms_norm(
    x: Tensor,
    scale: Tensor = None,
    axis: PerAxis = -1,
    *,
    eps: float | None = None,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """x / sqrt(the mean of x**2 + eps) * scale, with the mean over one or several axes.

    By default `eps` is the machine epsilon of float32, or of float64 for such data.
    """
    recipe = Recipe("rms_norm", _forward, (_op("rms_norm", x, axis, eps, is_centred=False),))
    return call(recipe, x, optional={"scale": scale}, out=out, blend=blend)


def rms_norm_backward(
    x: Tensor,
    dy: Tensor,
    scale: Tensor = None,
    axis: PerAxis = -1,
    *,
    eps: float | None = None,
    out: Sequence[Tensor] | None = None,
    blend: Blend = None,
    parameter_blend: Blend = None,
) -> tuple[Tensor, ...]:
    """(dx, dscale), or without a scale (dx,)."""
    who = "rms_norm_backward"
    recipe = Recipe(who, _backward, (_op(who, x, axis, eps, is_centred=False),))
    return call_backward(recipe, x, dy, scale, out, [blend, parameter_blend])
