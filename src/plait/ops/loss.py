"""Losses that are the mean of a formula of each output element and its target."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from plait.core import options
from plait.core.dtypes import INTEGERS, widened
from plait.core.errors import InvalidArgument
from plait.graph import views
from plait.graph.call import call
from plait.graph.formula import Term, where
from plait.graph.kinds import Elementwise, Map, cast, wide
from plait.graph.nodes import Gradients, Node, Recipe, Value
from plait.graph.trace import record, record_all
from plait.ops.checks import Blend, Tensor, expect_shape, float_type, only, pulled_back
from plait.ops.reduce import reduce


@dataclass(frozen=True)
class Mismatch(Elementwise):
    @abstractmethod
    def slopes(self, y: Term, target: Term) -> tuple[Term, Term]:
        """The derivatives by y and by the target."""

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return record_all(Map(_loss_backward, (self,)), only(grads), *node.inputs)


def _loss_backward(dy: Term, y: Term, target: Term, op: Mismatch) -> Sequence[Term]:
    return [dy * slope for slope in op.slopes(y, target)]


class SquaredError(Mismatch):
    def formula(self, y: Term, target: Term) -> Term:
        return (y - target) * (y - target)

    def slopes(self, y: Term, target: Term) -> tuple[Term, Term]:
        return (y - target) * 2, (target - y) * 2


@dataclass(frozen=True)
class Huber(Mismatch):
    delta: float

    def formula(self, y: Term, target: Term) -> Term:
        size = abs(y - target)
        return where(size < self.delta, size * size * 0.5, (size - self.delta / 2) * self.delta)

    def slopes(self, y: Term, target: Term) -> tuple[Term, Term]:
        error, delta = y - target, self.delta
        slope = where(error > delta, delta, where(error < -delta, -delta, error))
        return slope, -slope


class BinaryCrossEntropy(Mismatch):
    """Each sign of the logit has its own form, so that tiny losses and slopes do not round to 0."""

    def formula(self, y: Term, target: Term) -> Term:
        return y * where(y > 0, 1 - target, -target) + (-abs(y)).exp().log1p()

    def slopes(self, y: Term, target: Term) -> tuple[Term, Term]:
        small = (-abs(y)).exp()
        doubt = small / (small + 1)
        return where(y > 0, 1 - target - doubt, doubt - target), -y


@dataclass(frozen=True)
class Hinge(Mismatch):
    """The target picks the side of 0 that a score should be on. A generator has no margin."""

    for_generator: bool

    def formula(self, y: Term, target: Term) -> Term:
        lead = y * (target * 2 - 1)
        return -lead if self.for_generator else where(lead >= 1, 0, 1 - lead)

    def slopes(self, y: Term, target: Term) -> tuple[Term, Term]:
        by_y, by_target = 1 - target * 2, y * -2
        if self.for_generator:
            return by_y, by_target
        is_met = y * by_y <= -1
        return where(is_met, 0, by_y), where(is_met, 0, by_target)


def _forward(who: str, op: Mismatch, y: Value, target: Value) -> Value:
    dtype = float_type(who, output=y)
    if target.dtype not in INTEGERS and target.dtype != widened(dtype):
        float_type(who, output=y, target=target)
    expect_shape(who, "the target", target, y.shape, "like the output")
    if not y.size:
        raise InvalidArgument(f"{who}: the output has shape {y.shape}; an empty batch has no loss")
    return cast(reduce(record(op, wide(y), cast(target, widened(dtype))), "mean"), dtype)


def _backward(who: str, op: Mismatch, y: Value, target: Value) -> Value:
    one = views.full((), 1, float_type(who, output=y))
    return pulled_back(who, lambda y: _forward(who, op, y, target), one, y)[0]


def _call(who: str, op: Mismatch, y: Tensor, target: Tensor, out: Tensor, blend: Blend) -> Tensor:
    recipe = Recipe(who, _backward if who.endswith("_backward") else _forward, (op,))
    return call(recipe, y, target, out=out, blend=blend)


def checked_huber(who: str, delta: Any) -> Huber:
    if not options.number(who, "delta", delta) > 0:
        raise InvalidArgument(f"{who}: delta is {delta}; it must be above 0")
    return Huber(float(delta))


def checked_gan(who: str, kind: Any, generator: Any) -> Mismatch:
    kinds = {
        "non_saturating": BinaryCrossEntropy(),
        "hinge": Hinge(options.flag(who, "generator", generator)),
        "least_squares": SquaredError(),
    }
    return kinds[options.choice(who, "kind", kind, kinds)]


def mse(y: Tensor, target: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """The mean of (y - target)**2."""
    return _call("mse", SquaredError(), y, target, out, blend)


def mse_backward(y: Tensor, target: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """The gradient of `mse` for y."""
    return _call("mse_backward", SquaredError(), y, target, out, blend)


def huber(
    y: Tensor, target: Tensor, *, delta: float = 1.0, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """The mean of e**2 / 2 where the error e is within `delta`, else delta * (|e| - delta / 2)."""
    return _call("huber", checked_huber("huber", delta), y, target, out, blend)


def huber_backward(
    y: Tensor, target: Tensor, *, delta: float = 1.0, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """The gradient of `huber` for y."""
    who = "huber_backward"
    return _call(who, checked_huber(who, delta), y, target, out, blend)


def binary_cross_entropy(
    logits: Tensor, target: Tensor, *, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """The mean of -target * log(p) - (1 - target) * log(1 - p), where p = sigmoid(logits)."""
    return _call("binary_cross_entropy", BinaryCrossEntropy(), logits, target, out, blend)


def binary_cross_entropy_backward(
    logits: Tensor, target: Tensor, *, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """The gradient of `binary_cross_entropy` for the logits."""
    return _call("binary_cross_entropy_backward", BinaryCrossEntropy(), logits, target, out, blend)


def gan_loss(
    scores: Tensor,
    target: Tensor,
    *,
    kind: str = "non_saturating",
    generator: bool = False,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """How far a discriminator's scores are from `target`: 1 for real, 0 for fake.

    `kind` is "non_saturating", "hinge" or "least_squares". A generator's target is 1.
    """
    return _call("gan_loss", checked_gan("gan_loss", kind, generator), scores, target, out, blend)


def gan_loss_backward(
    scores: Tensor,
    target: Tensor,
    *,
    kind: str = "non_saturating",
    generator: bool = False,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """The gradient of `gan_loss` for the scores."""
    who = "gan_loss_backward"
    return _call(who, checked_gan(who, kind, generator), scores, target, out, blend)
