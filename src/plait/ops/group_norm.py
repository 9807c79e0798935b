"""Group and instance normalisation.

A pass over the data works on each map by itself, as batch norm's does on each channel. Only the
small float64 results of the maps are combined into groups. So the data is never reshaped, and its
vectors are full in any memory order, however few channels a group has.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from plait.core import options
from plait.core.dtypes import FLOAT64, widened
from plait.core.errors import InvalidArgument
from plait.graph import views
from plait.graph.call import call
from plait.graph.formula import Term
from plait.graph.kinds import Composite, Map, Reduce, cast, mapped, sums
from plait.graph.nodes import Gradients, Node, Recipe, Type, Value
from plait.graph.trace import record_all
from plait.ops.affine import call_backward, given_parameters, norm_gradients
from plait.ops.checks import Blend, Tensor, only, type_of
from plait.ops.normalization import (
    centre_of,
    centred_product,
    data_factors,
    data_gradient,
    normalized,
)


@dataclass(frozen=True)
class _OnGroups(Composite):
    groups: int
    eps: float
    is_smooth = True

    def grouped(self, value: Value) -> Value:
        """Splits the last axis, the channels, into groups and their members."""
        *others, channels = value.shape
        return views.reshape(value, (*others, self.groups, channels // self.groups))

    def per_member(self, x: Value, *values: Value) -> list[Value]:
        """From (N, groups) to (N, groups, members)."""
        shape = x.shape[0], self.groups, x.shape[1] // self.groups
        return [views.broadcast(value, shape, (0, 1)) for value in values]

    def per_element(self, x: Value, *values: Value) -> list[Value]:
        """From (N, groups, members) to the shape of x."""
        maps = (views.reshape(value, x.shape[:2]) for value in values)
        return [views.broadcast(value, x.shape, (0, 1)) for value in maps]


class GroupNorm(_OnGroups):
    """Each group's float64 mean and variance follow its result."""

    saved_state = ("mean", "variance")

    def infer(self, x: Value, scale: Value, bias: Value) -> Sequence[Type]:
        return [x.type, *[Type((x.shape[0], self.groups), FLOAT64)] * 2]

    def expand(self, x: Value, scale: Value, bias: Value) -> Sequence[Value]:
        of_maps = map(self.grouped, record_all(Reduce(("moments",), tuple(range(2, x.ndim))), x))
        mean, between, within = record_all(Reduce(("moments", "sum"), (2,)), *of_maps)
        variance = mapped(_variance, between, within, constants=(x.shape[1] // self.groups,))
        inputs = *self.per_member(x, mean, variance), *map(self.grouped, (scale, bias))
        coefficients = record_all(Map(_coefficients, (self.eps,)), *inputs)
        y = mapped(normalized, x, *self.per_element(x, *coefficients))
        return [cast(y, x.dtype), mean, variance]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (x, scale, _), op = node.inputs, GroupNormBackward(self.groups, self.eps)
        return record_all(op, x, only(grads), scale, *node.outputs[1:])


def _variance(between: Term, within: Term, members: int) -> Term:
    return within.fma(1 / max(members, 1), between)


def _coefficients(
    mean: Term, variance: Term, scale: Term, bias: Term, eps: float
) -> Sequence[Term]:
    centre, residue, inverse = centre_of(mean, variance, scale.dtype, eps)
    gain = scale.cast(FLOAT64) * inverse
    return centre, gain.cast(scale.dtype), (bias.cast(FLOAT64) - residue * gain).cast(scale.dtype)


class GroupNormBackward(_OnGroups):
    def infer(self, x: Value, dy: Value, scale: Value, *statistics: Value) -> Sequence[Type]:
        return [x.type, scale.type, scale.type]

    def expand(self, x: Value, dy: Value, scale: Value, *statistics: Value) -> Sequence[Value]:
        if not x.size:  # The statistics of an empty group are NaN.
            return [views.full(like.shape, 0, like.dtype) for like in (x, scale, scale)]
        dtype, count = widened(x.dtype), math.prod(x.shape[1:]) // self.groups
        centre, *rest = record_all(
            Map(centre_of, (dtype, self.eps)), *self.per_member(x, *statistics)
        )
        product = mapped(centred_product, dy, x, *self.per_element(x, centre))
        of_maps = map(self.grouped, sums(range(2, x.ndim), dy, product))
        inputs = self.grouped(scale), *rest
        dscale, dbias, *scaled = record_all(Map(_map_terms), *of_maps, *inputs)
        of_groups = self.per_member(x, *sums([2], *scaled))
        factors = record_all(Map(_factors, (count,)), *of_groups, *inputs)
        dx = mapped(data_gradient, dy, x, *self.per_element(x, centre, *factors))
        totals = (cast(total, scale.dtype) for total in sums([0], dscale, dbias))
        return [cast(dx, x.dtype), *(views.reshape(total, scale.shape) for total in totals)]


def _map_terms(total: Term, dot: Term, scale: Term, residue: Term, inverse: Term) -> Sequence[Term]:
    """One map's share of dscale and dbias, and each of those times the scale."""
    dscale, factor = (dot - residue * total) * inverse, scale.cast(FLOAT64)
    return dscale, total, dscale * factor, total * factor


def _factors(
    along: Term, level: Term, scale: Term, residue: Term, inverse: Term, count: int
) -> Sequence[Term]:
    slope, shift = data_factors(inverse, along, level, residue, inverse, count)
    return [factor.cast(scale.dtype) for factor in (scale.cast(FLOAT64) * inverse, slope, shift)]


def _forward(
    who: str, op: GroupNorm, x: Value, scale: Value | None = None, bias: Value | None = None
) -> Value:
    reason = f"one value per channel of x {x.shape}"
    return record_all(op, x, *given_parameters(who, x, x.shape[1:2], reason, scale, bias))[0]


def _backward(
    who: str, op: GroupNorm, x: Value, dy: Value, scale: Value | None = None
) -> Sequence[Value]:
    return norm_gradients(who, partial(_forward, who, op), True, x, dy, scale)


def _op(who: str, x: Tensor, groups: Any, eps: Any) -> GroupNorm:
    shape, eps = type_of(who, x).shape, options.number(who, "eps", eps, least=0)
    if who.startswith("instance"):
        if len(shape) < 3 or math.prod(shape[2:]) == 1:
            raise InvalidArgument(
                f"{who}: x has shape {shape}; it must be (N, C, spatial...), with more than one "
                "position in a map"
            )
        return GroupNorm(max(shape[1], 1), eps)
    if len(shape) < 2 or shape[1] % options.integer(who, "groups", groups):
        raise InvalidArgument(
            f"{who}: x has shape {shape} and groups is {groups}; x must be (N, C, ...), and groups "
            "must divide C"
        )
    return GroupNorm(int(groups), eps)


def group_norm(
    x: Tensor,
    scale: Tensor = None,
    bias: Tensor = None,
    *,
    groups: int,
    eps: float = 1e-5,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """Normalises each group of each sample's channels, and then scales and shifts each channel."""
    recipe = Recipe("group_norm", _forward, (_op("group_norm", x, groups, eps),))
    return call(recipe, x, optional={"scale": scale, "bias": bias}, out=out, blend=blend)


def group_norm_backward(
    x: Tensor,
    dy: Tensor,
    scale: Tensor = None,
    *,
    groups: int,
    eps: float = 1e-5,
    out: Sequence[Tensor] | None = None,
    blend: Blend = None,
    parameter_blend: Blend = None,
) -> tuple[Tensor, ...]:
    """(dx, dscale, dbias), or without a scale (dx,)."""
    recipe = Recipe(who := "group_norm_backward", _backward, (_op(who, x, groups, eps),))
    return call_backward(recipe, x, dy, scale, out, [blend, parameter_blend, parameter_blend])


def instance_norm(
    x: Tensor,
    scale: Tensor = None,
    bias: Tensor = None,
    *,
    eps: float = 1e-5,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """Normalises each map by itself, and then scales and shifts each channel."""
    recipe = Recipe("instance_norm", _forward, (_op("instance_norm", x, None, eps),))
    return call(recipe, x, optional={"scale": scale, "bias": bias}, out=out, blend=blend)


def instance_norm_backward(
    x: Tensor,
    dy: Tensor,
    scale: Tensor = None,
    *,
    eps: float = 1e-5,
    out: Sequence[Tensor] | None = None,
    blend: Blend = None,
    parameter_blend: Blend = None,
) -> tuple[Tensor, ...]:
    """(dx, dscale, dbias), or without a scale (dx,)."""
    recipe = Recipe(who := "instance_norm_backward", _backward, (_op(who, x, None, eps),))
    return call_backward(recipe, x, dy, scale, out, [blend, parameter_blend, parameter_blend])
