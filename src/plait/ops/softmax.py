"""Softmax and log-softmax."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from plait.core import options
from plait.core.dtypes import widened
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape
from plait.graph import views
from plait.graph.call import call
from plait.graph.formula import Term
from plait.graph.kinds import Composite, Reduce, cast, mapped, sums
from plait.graph.nodes import Gradients, Node, Type, Value
from plait.graph.trace import record, record_all
from plait.ops.checks import Blend, PerAxis, Tensor, expect_shape, float_type, type_of


@dataclass(frozen=True)
class _Normalized(Composite):
    axes: tuple[int, ...]
    algorithm: str

    def spread(self, reduced: Value, x: Value) -> Value:
        kept = views.other_axes(x.ndim, self.axes)
        return views.broadcast(cast(reduced, widened(x.dtype)), x.shape, kept)

    def total(self, x: Value) -> Value:
        return sums(self.axes, x)[0]


class Softmax(_Normalized):
    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(x.shape, float_type(self.name, x=x))]

    def expand(self, x: Value) -> Sequence[Value]:
        if self.algorithm == "fast":
            total = self.spread(self.total(mapped(_exp, x)), x)
            return [cast(mapped(operator.truediv, mapped(_exp, x), total), x.dtype)]
        top, rest = record_all(Reduce(("exponentials",), self.axes), x)
        is_log = self.algorithm == "log"
        factor = self.spread(mapped(Term.log1p if is_log else _inverse_total, rest), x)
        return [
            cast(mapped(_log_share if is_log else _share, x, self.spread(top, x), factor), x.dtype)
        ]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(SoftmaxBackward(self.axes, self.algorithm), *node.outputs, *grads)]


def _exp(x: Term) -> Term:
    return x.exp()


def _inverse_total(rest: Term) -> Term:
    return 1 / (rest + 1)


def _share(x: Term, top: Term, inverse: Term) -> Term:
    return (x - top).exp() * inverse


def _log_share(x: Term, top: Term, log_total: Term) -> Term:
    return x - top - log_total


class SoftmaxBackward(_Normalized):
    def infer(self, y: Value, dy: Value) -> Sequence[Type]:
        expect_shape(self.name, "dy", dy, y.shape, "like y")
        return [Type(y.shape, float_type(self.name, y=y, dy=dy))]

    def expand(self, y: Value, dy: Value) -> Sequence[Value]:
        is_log = self.algorithm == "log"
        total = self.spread(self.total(dy if is_log else mapped(operator.mul, y, dy)), y)
        return [cast(mapped(_log_gradient if is_log else _gradient, y, dy, total), y.dtype)]


def _gradient(y: Term, dy: Term, total: Term) -> Term:
    return y * (dy - total)


def _log_gradient(y: Term, dy: Term, total: Term) -> Term:
    return (-y.exp()).fma(total, dy)


def _options(who: str, x: Tensor, axis: Any, mode: Any, algorithm: Any) -> tuple[Shape, str]:
    shape = type_of(who, x).shape
    algorithm = options.choice(who, "algorithm", algorithm, ("accurate", "fast", "log"))
    is_instance = options.choice(who, "mode", mode, ("channel", "instance")) == "instance"
    if axis is not None:
        if is_instance:
            raise InvalidArgument(f"{who}: give either an axis or mode 'instance', not both")
        return options.axis_numbers(who, axis, len(shape)), algorithm
    if len(shape) < 2:
        raise InvalidArgument(
            f"{who}: the input has shape {shape}; with no axis given, it must be (N, C, ...)"
        )
    return tuple(range(1, len(shape) if is_instance else 2)), algorithm


def softmax(
    x: Tensor,
    *,
    axis: PerAxis | None = None,
    mode: str = "channel",
    algorithm: str = "accurate",
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """Normalises e**x over `axis`: by default the channels or, as "instance", each whole sample.

    "accurate" subtracts the maximum first, "fast" does not, and "log" gives log-softmax.
    """
    return call(Softmax(*_options("softmax", x, axis, mode, algorithm)), x, out=out, blend=blend)


def softmax_backward(
    y: Tensor,
    dy: Tensor,
    *,
    axis: PerAxis | None = None,
    mode: str = "channel",
    algorithm: str = "accurate",
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """The gradient of `softmax`, from its result y."""
    op = SoftmaxBackward(*_options("softmax_backward", y, axis, mode, algorithm))
    return call(op, y, dy, out=out, blend=blend)
