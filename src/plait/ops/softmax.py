"""Softmax and log-softmax."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from plait.core import options
from plait.core.dtypes import widened
from plait.graph import views
from plait.graph.call import call
from plait.graph.formula import Term, where
from plait.graph.kinds import Composite, Map, Reduce, cast, mapped, sums
from plait.graph.nodes import Gradients, Node, Type, Value
from plait.graph.trace import record, record_all
from plait.ops.checks import Blend, Tensor, expect_shape, float_type


@dataclass(frozen=True)
class _Normalized(Composite):
    mode: str
    algorithm: str

    def axes(self, x: Value) -> tuple[int, ...]:
        if x.ndim < 2:
            raise self.refuse(f"the input has shape {x.shape}; it must be (N, C, ...)")
        return (1,) if self.mode == "channel" else tuple(range(1, x.ndim))

    def spread(self, reduced: Value, x: Value) -> Value:
        kept = views.other_axes(x.ndim, self.axes(x))
        return views.broadcast(cast(reduced, widened(x.dtype)), x.shape, kept)

    def total(self, x: Value) -> Value:
        return sums(self.axes(x), x)[0]


class Softmax(_Normalized):
    def infer(self, x: Value) -> Sequence[Type]:
        self.axes(x)
        return [Type(x.shape, float_type(self.name, x=x))]

    def expand(self, x: Value) -> Sequence[Value]:
        if self.algorithm == "fast":
            top = views.full(x.shape, 0, widened(x.dtype))
        else:
            top = self.spread(record(Reduce(("max",), self.axes(x)), x), x)
        if self.algorithm == "log":
            parts = sums(self.axes(x), *record_all(Map(_tops_and_rest), x, top))
            y = mapped(_log_share, x, top, self.spread(mapped(_log, *parts), x))
        else:
            y = mapped(_share, x, top, self.spread(self.total(mapped(_exp, x, top)), x))
        return [cast(y, x.dtype)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(SoftmaxBackward(self.mode, self.algorithm), *node.outputs, *grads)]


def _exp(x: Term, top: Term) -> Term:
    return (x - top).exp()


def _tops_and_rest(x: Term, top: Term) -> Sequence[Term]:
    """The maxima are summed apart from the rest, so that a tiny log-probability is not lost."""
    return where(x.eq(top), x.like(1), 0), where(x.eq(top), 0, _exp(x, top))


def _log(tops: Term, rest: Term) -> Term:
    return (tops - 1 + rest).log1p()


def _share(x: Term, top: Term, total: Term) -> Term:
    return _exp(x, top) / total


def _log_share(x: Term, top: Term, log_total: Term) -> Term:
    return x - top - log_total


class SoftmaxBackward(_Normalized):
    def infer(self, y: Value, dy: Value) -> Sequence[Type]:
        self.axes(y)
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


def _options(who: str, mode: Any, algorithm: Any) -> tuple[str, str]:
    return (
        options.choice(who, "mode", mode, ("channel", "instance")),
        options.choice(who, "algorithm", algorithm, ("accurate", "fast", "log")),
    )


def softmax(
    x: Tensor,
    *,
    mode: str = "channel",
    algorithm: str = "accurate",
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """Normalises e**x over the channels at each position or, as "instance", over each sample.

    "accurate" subtracts the maximum first, "fast" does not, and "log" gives log-softmax.
    """
    return call(Softmax(*_options("softmax", mode, algorithm)), x, out=out, blend=blend)


def softmax_backward(
    y: Tensor,
    dy: Tensor,
    *,
    mode: str = "channel",
    algorithm: str = "accurate",
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """The gradient of `softmax`, from its result y."""
    op = SoftmaxBackward(*_options("softmax_backward", mode, algorithm))
    return call(op, y, dy, out=out, blend=blend)
