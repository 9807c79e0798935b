"""Reductions over any axes. They work in float64 and round once, or in int64."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from plait.core import options
from plait.core.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT64, UINT64, DType, largest
from plait.core.errors import InvalidArgument
from plait.graph import views
from plait.graph.call import call
from plait.graph.formula import Term, where
from plait.graph.kinds import Composite, Map, Reduce, Reducer, cast, mapped
from plait.graph.nodes import Gradients, Node, Op, Recipe, Type, Value
from plait.graph.trace import record, record_all
from plait.ops.checks import Blend, Tensor, float_type, only, pulled_back, type_of
from plait.ops.logic import Bitwise
from plait.ops.sorting import sort_key

Axes = int | Sequence[int] | None

_EXTREMES = ("min", "max", "abs_max")
_KINDS = ("sum", "mean", "product", "nonzero_product", "l1", "l2", *_EXTREMES, "any", "all")
_VALUES, _POSITIONS = 0, 1  # A reduction's results. Only an extreme has the second.


@dataclass(frozen=True)
class _Over(Composite):
    kind: str
    axes: tuple[int, ...]
    propagate_nan: bool

    def kept_shape(self, x: Value) -> tuple[int, ...]:
        return tuple(x.shape[axis] for axis in views.other_axes(x.ndim, self.axes))

    def count(self, x: Value) -> int:
        return math.prod(x.shape[axis] for axis in self.axes)

    def spread(self, reduced: Value, x: Value) -> Value:
        return views.broadcast(reduced, x.shape, views.other_axes(x.ndim, self.axes))

    def reduced(self, reducers: Sequence[Reducer], terms: Map, *inputs: Value) -> tuple[Value, ...]:
        return record_all(Reduce(tuple(reducers), self.axes), *record_all(terms, *inputs))


class Accumulation(_Over):
    """The sums and products."""

    name = "reduce"

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(self.kept_shape(x), x.dtype if x.dtype in FLOATS else INT64)]

    def _total(self, x: Value) -> Value:
        reducer: Reducer = "product" if "product" in self.kind else "sum"
        (total,) = self.reduced([reducer], Map(_term, (self.kind,)), x)
        return mapped(_result, total, constants=(self.kind, self.count(x)))

    def expand(self, x: Value) -> Sequence[Value]:
        if x.dtype not in FLOATS:
            return record_all(Reduce(("integer_sum",), self.axes), cast(x, INT64))
        return [cast(self._total(x), x.dtype)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        op = AccumulationBackward(self.kind, self.axes, self.propagate_nan)
        return [record(op, only(grads), *node.inputs)]


class AccumulationBackward(Accumulation):
    name = "reduce_backward"

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [inputs[1].type]

    def expand(self, *inputs: Value) -> Sequence[Value]:
        dy, x = inputs
        if self.kind in ("sum", "mean"):
            share = mapped(_result, dy, constants=(self.kind, max(self.count(x), 1)))
            return [self.spread(cast(share, x.dtype), x)]
        if self.kind == "l1":
            dx = mapped(_signed, x, self.spread(dy, x))
        elif self.kind == "l2":
            dx = mapped(_l2_gradient, x, self.spread(dy, x), self.spread(self._total(x), x))
        else:
            parts = self.reduced(["product", "sum"], Map(_nonzero_and_zeros), x)
            spread = (self.spread(value, x) for value in (dy, *parts))
            dx = mapped(_product_gradient, x, *spread, constants=(self.kind == "product",))
        return [cast(dx, x.dtype)]

    gradient = Op.gradient  # It has none, unlike the class above.


def _term(x: Term, kind: str) -> Term:
    x = x.cast(FLOAT64)
    return {"l1": abs(x), "l2": x * x, "nonzero_product": where(x.eq(0), 1, x)}.get(kind, x)


def _result(total: Term, kind: str, count: int) -> Term:
    return {"mean": total / count, "l2": total.sqrt()}.get(kind, total)


def _signed(x: Term, dy: Term) -> Term:
    return where(x > 0, dy, where(x < 0, -dy, x * 0))


def _l2_gradient(x: Term, dy: Term, norm: Term) -> Term:
    return where(norm.eq(0), 0, x.cast(FLOAT64) / norm * dy.cast(FLOAT64))


def _nonzero_and_zeros(x: Term) -> Sequence[Term]:
    x = x.cast(FLOAT64)
    return where(x.eq(0), 1, x), where(x.eq(0), x.like(1), 0)


def _product_gradient(x: Term, dy: Term, nonzero: Term, zeros: Term, with_zeros: bool) -> Term:
    """dy times the product of the other elements."""
    x = x.cast(FLOAT64)
    if with_zeros:
        others = where(x.eq(0), where(zeros.eq(1), nonzero, 0), where(zeros.eq(0), nonzero / x, 0))
    else:
        others = where(x.eq(0), 0, nonzero / x)
    return others * dy.cast(FLOAT64)


class Extreme(_Over):
    """The extreme, and its first position: row-major among the reduced axes."""

    name = "reduce"
    saved_state = ("position",)

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(self.kept_shape(x), x.dtype), Type(self.kept_shape(x), INT64)]

    def positions(self, x: Value) -> Value:
        shape = tuple(x.shape[axis] for axis in self.axes)
        return views.broadcast(record(views.Positions(shape)), x.shape, self.axes)

    def expand(self, x: Value) -> Sequence[Value]:
        if x.dtype not in FLOATS:
            return self._of_integers(x)
        settings = self.kind, self.propagate_nan
        top, any_real = self.reduced(["max", "max"], Map(_rank, settings), x)
        inputs = x, self.spread(top, x), self.positions(x)
        (first,) = self.reduced(["max"], Map(_negated_position, settings), *inputs)
        y = mapped(_extreme, top, any_real, constants=(*settings, -largest(x.dtype)))
        return [cast(y, x.dtype), mapped(_position, first)]

    def _of_integers(self, x: Value) -> Sequence[Value]:
        largest = self.kind == "max"
        (top,) = self.reduced(["integer_max"], Map(sort_key, (largest,)), x)
        inputs = x, self.spread(top, x), self.positions(x)
        (first,) = self.reduced(["integer_max"], Map(_flipped_position, (largest,)), *inputs)
        return record_all(Map(_integer_extreme, (largest, x.dtype)), top, first)

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (x,), (_, position) = node.inputs, node.outputs
        spread = (self.spread(value, x) for value in (only(grads), position))
        return [mapped(_extreme_backward, x, *spread, self.positions(x), constants=(self.kind,))]


def _flipped_position(x: Term, top: Term, position: Term, largest: bool) -> Term:
    return where(sort_key(x, largest).eq(top), ~position, -(2**63))


def _integer_extreme(top: Term, first: Term, largest: bool, dtype: DType) -> Sequence[Term]:
    # On 64 bits, the key of an integer is its own inverse.
    return sort_key(top.cast(dtype if dtype == UINT64 else INT64), largest).cast(dtype), ~first


def _key(x: Term, kind: str) -> Term:
    return {"min": -x, "max": x, "abs_max": abs(x)}[kind]


def _rank(x: Term, kind: str, propagate_nan: bool) -> Sequence[Term]:
    key = _key(x, kind)
    return key if propagate_nan else where(x.ne(x), -math.inf, key), where(x.ne(x), 0, x.like(1))


def _negated_position(x: Term, top: Term, position: Term, kind: str, propagate_nan: bool) -> Term:
    wins = _key(x, kind).cast(FLOAT64).eq(top)
    return where(wins | x.ne(x) if propagate_nan else wins, -position.cast(FLOAT64), -math.inf)


def _extreme(top: Term, any_real: Term, kind: str, propagate_nan: bool, lowest: float) -> Term:
    if not propagate_nan:
        top = where(any_real > 0, top, 0 if kind == "abs_max" else lowest)
    return -top if kind == "min" else top


def _position(negated: Term) -> Term:
    return where(negated > -math.inf, -negated, 0).cast(INT64)


def _extreme_backward(x: Term, dy: Term, winner: Term, position: Term, kind: str) -> Term:
    return where(winner.eq(position), _signed(x, dy) if kind == "abs_max" else dy, 0)


def _forward(who: str, which: int, op: _Over, keepdims: bool, x: Value) -> Value:
    if op.kind in ("any", "all"):
        is_all = op.kind == "all"
        found = record(Bitwise("not"), cast(x, BOOL)) if is_all else cast(x, BOOL)
        some = cast(_forward(who, which, replace(op, kind="sum"), keepdims, found), BOOL)
        return record(Bitwise("not"), some) if is_all else some
    if x.dtype not in FLOATS and op.kind == "mean":
        return cast(_forward(who, which, op, keepdims, cast(x, FLOAT64)), FLOAT32)
    if op.kind not in ("sum", "min", "max"):
        float_type(who, x=x)
    if isinstance(op, Extreme) and not op.count(x):
        raise InvalidArgument(f"{who}: x has shape {x.shape}; axes {op.axes} hold no {op.kind}")
    ones = tuple(1 if axis in op.axes else size for axis, size in enumerate(x.shape))
    return [views.reshape(y, ones if keepdims else y.shape) for y in record_all(op, x)][which]


def _backward(who: str, op: _Over, keepdims: bool, dy: Value, x: Value) -> Sequence[Value]:
    return pulled_back(who, lambda x: _forward(who, _VALUES, op, keepdims, x), dy, x)


def _options(
    who: str, x: Tensor, kind: str, axes: Any, keepdims: Any, propagate_nan: Any
) -> tuple[_Over, bool]:
    op = (Extreme if kind in _EXTREMES else Accumulation)(
        kind,
        options.axis_numbers(who, axes, len(type_of(who, x).shape)),
        options.flag(who, "propagate_nan", propagate_nan),
    )
    return op, options.flag(who, "keepdims", keepdims)


def reduce(
    x: Tensor,
    kind: str,
    *,
    axes: Axes = None,
    keepdims: bool = False,
    propagate_nan: bool = True,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """Reduces over `axes`, by default all.

    `kind` is "sum", "mean", "product", "nonzero_product", "l1", "l2", "min", "max", "abs_max",
    "any" or "all".
    """
    who = "reduce"
    kind = options.choice(who, "kind", kind, _KINDS)
    settings = _options(who, x, kind, axes, keepdims, propagate_nan)
    recipe = Recipe(who, _forward, (_VALUES, *settings), selects=kind in _EXTREMES)
    return call(recipe, x, out=out, blend=blend)


def reduce_positions(
    x: Tensor,
    kind: str,
    *,
    axes: Axes = None,
    keepdims: bool = False,
    propagate_nan: bool = True,
    out: Tensor = None,
) -> Tensor:
    """Where the "min", "max" or "abs_max" first is, counted row-major among `axes`, as int64."""
    who = "reduce_positions"
    kind = options.choice(who, "kind", kind, _EXTREMES)
    return _positions(who, x, kind, axes, keepdims, propagate_nan, out)


def argmax(
    x: Tensor, *, axis: int | None = None, keepdims: bool = False, out: Tensor = None
) -> Tensor:
    """The first position of the largest element along `axis`, or in all of x, as int64."""
    return _positions("argmax", x, "max", axis, keepdims, True, out)


def argmin(
    x: Tensor, *, axis: int | None = None, keepdims: bool = False, out: Tensor = None
) -> Tensor:
    """The first position of the least element along `axis`, or in all of x, as int64."""
    return _positions("argmin", x, "min", axis, keepdims, True, out)


def _positions(
    who: str, x: Tensor, kind: str, axes: Any, keepdims: Any, propagate_nan: Any, out: Tensor
) -> Tensor:
    settings = _options(who, x, kind, axes, keepdims, propagate_nan)
    return call(Recipe(who, _forward, (_POSITIONS, *settings)), x, out=out)


def reduce_backward(
    dy: Tensor,
    x: Tensor,
    kind: str,
    *,
    axes: Axes = None,
    keepdims: bool = False,
    propagate_nan: bool = True,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """The gradient of `reduce`. If elements tie for a minimum or maximum, the first gets it all."""
    who = "reduce_backward"
    kind = options.choice(who, "kind", kind, _KINDS)
    settings = _options(who, x, kind, axes, keepdims, propagate_nan)
    return call(Recipe(who, _backward, settings, leading_input=1), dy, x, out=out, blend=blend)
