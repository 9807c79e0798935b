"""Norms of vectors, of any order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plait.core import options
from plait.core.dtypes import FLOAT64
from plait.core.errors import InvalidArgument
from plait.graph import views
from plait.graph.call import call
from plait.graph.formula import Term, where
from plait.graph.kinds import Composite, Reduce, cast, mapped, sums
from plait.graph.nodes import Gradients, Node, Recipe, Type, Value
from plait.graph.trace import record
from plait.ops.checks import Blend, Tensor, float_type, only, type_of
from plait.ops.elementary import raised
from plait.ops.reduce import Axes


@dataclass(frozen=True)
class VectorNorm(Composite):
    """Its result is float64."""

    order: float
    axes: tuple[int, ...]

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(tuple(x.shape[axis] for axis in views.other_axes(x.ndim, self.axes)), FLOAT64)]

    def expand(self, x: Value) -> Sequence[Value]:
        reduce = Reduce(("max" if math.isinf(self.order) else "sum",), self.axes)
        total = record(reduce, mapped(_term, x, constants=(self.order,)))
        return [mapped(_root, total, constants=(self.order,))]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (x,), dy = node.inputs, only(grads)

        def spread(value: Value) -> Value:
            return views.broadcast(value, x.shape, views.other_axes(x.ndim, self.axes))

        slopes = mapped(_slope, x, spread(node.outputs[0]), constants=(self.order,))
        if math.isinf(self.order):  # Elements that tie share the gradient.
            dy /= mapped(_at_least_one, sums(self.axes, mapped(abs, slopes))[0])
        return [slopes * spread(dy)]


def _raised(x: Term, exponent: float) -> Term:
    known = {0: x.like(1), 0.5: x.sqrt(), 1: x, 2: x * x}
    return known[exponent] if exponent in known else raised(x, x.like(exponent))


def _term(x: Term, order: float) -> Term:
    size = abs(x.cast(FLOAT64))
    if math.isinf(order):
        return size if order > 0 else -size
    return _raised(size, order) if order else x.ne(0).cast(FLOAT64)


def _root(total: Term, order: float) -> Term:
    return abs(total) if math.isinf(order) or not order else _raised(total, 1 / order)


def _slope(x: Term, norm: Term, order: float) -> Term:
    size = abs(x := x.cast(FLOAT64))
    if math.isinf(order):
        steepness = (size.eq(norm) | size.ne(size)).cast(FLOAT64)
    else:
        steepness = _raised(size / norm, order - 1) if order else x.like(0)
    return where(x.eq(0) | norm.eq(0), 0, where(x < 0, -steepness, steepness))


def _at_least_one(count: Term) -> Term:
    return where(count < 1, 1, count)


def _vector_norm(who: str, op: VectorNorm, keepdims: bool, x: Value) -> Value:
    dtype = float_type(who, x=x)
    if not 0 <= op.order < math.inf and any(not x.shape[axis] for axis in op.axes):
        raise InvalidArgument(f"{who}: x has shape {x.shape}; order {op.order} needs an element")
    y = cast(record(op, x), dtype)
    ones = tuple(1 if axis in op.axes else size for axis, size in enumerate(x.shape))
    return views.reshape(y, ones) if keepdims else y


def vector_norm(
    x: Tensor,
    *,
    order: float = 2,
    axes: Axes = None,
    keepdims: bool = False,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """(the sum of |x|**order)**(1 / order) over `axes`, by default all.

    Order 0 counts the elements that are not 0. Orders inf and -inf give the largest and the least
    magnitude.
    """
    who = "vector_norm"
    is_infinite = isinstance(order, float | np.floating) and math.isinf(order)
    order = float(order) if is_infinite else options.number(who, "order", order)
    op = VectorNorm(order, options.axis_numbers(who, axes, len(type_of(who, x).shape)))
    recipe = Recipe(who, _vector_norm, (op, options.flag(who, "keepdims", keepdims)))
    return call(recipe, x, out=out, blend=blend)
