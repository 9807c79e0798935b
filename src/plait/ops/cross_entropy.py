"""Softmax cross-entropy. Plain class indices have a form of their own, which stores no softmax."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from plait.core import options
from plait.core.dtypes import FLOAT64, FLOATS, INT64, INTEGERS, DType, widened
from plait.core.errors import InvalidArgument
from plait.graph import views
from plait.graph.call import call
from plait.graph.formula import Term, where
from plait.graph.kinds import Composite, Elementwise, Map, Reduce, cast, mapped, sums, wide
from plait.graph.nodes import Gradients, IndexLimit, Node, Recipe, Type, Value
from plait.graph.trace import current, record, record_all
from plait.ops.checks import Blend, Tensor, expect_shape, float_type, only, pulled_back
from plait.ops.ranks.collectives import AllReduce
from plait.ops.softmax import Softmax


class LossOptions(NamedTuple):
    smoothing: float
    ignored: int | None

    @staticmethod
    def checked(who: str, label_smoothing: Any, ignore_index: Any) -> "LossOptions":
        if ignore_index is not None:
            ignore_index = options.integer(who, "ignore_index", ignore_index, -(2**63), 2**63 - 1)
        smoothing = options.number(who, "label_smoothing", label_smoothing, 0, 1)
        return LossOptions(smoothing, ignore_index)


@dataclass(frozen=True)
class _OnLabels(Composite):
    """The loss and its gradient record the same sums, which a plan with both computes once.

    A position whose label is `ignored` gives 0, and still counts in the mean.
    """

    ignored: int | None

    def index_limits(self, node: Node) -> Iterable[IndexLimit]:
        logits, labels = node.inputs
        return [IndexLimit(self.name, labels, logits.shape[1], self.ignored)]

    def softmax_parts(self, logits: Value, labels: Value) -> tuple[list[Value], Value, Value]:
        """The inputs of `_exp_and_pick`, then each sample's sum of exp(x - top) and its label's
        x - top. `top` is the sample's largest logit."""
        top = cast(record(Reduce(("max",), (1,)), logits), widened(logits.dtype))
        terms = [logits, _per_sample(top, logits), _classes(logits), _per_sample(labels, logits)]
        total, picked = sums([1], *record_all(Map(_exp_and_pick), *terms))
        return terms, total, mapped(_nan_unless_valid, picked, labels, constants=logits.shape[1:2])


def _per_sample(value: Value, logits: Value) -> Value:
    return views.broadcast(value, logits.shape, views.other_axes(logits.ndim, [1]))


def _classes(logits: Value) -> Value:
    return views.broadcast(record(views.Positions(logits.shape[1:2])), logits.shape, [1])


def _exp_and_pick(x: Term, top: Term, position: Term, label: Term) -> Sequence[Term]:
    """Added in float32, the top's 1 would swallow the terms that a small loss consists of."""
    return (x - top).exp().cast(FLOAT64), where(position.eq(label.cast(INT64)), x - top, 0)


def unless_ignored(x: Term, label: Term, ignored: int | None) -> Term:
    return x if ignored is None else where(label.cast(INT64).eq(ignored), 0, x)


def _is_counted(label: Term, ignored: int | None, dtype: DType) -> Term:
    return unless_ignored(label.cast(dtype).like(1), label, ignored)


def counted_share(labels: Value, ignored: int) -> Value:
    """The share of the labels that are not ignored, in float64."""
    counted = mapped(_is_counted, labels, constants=(ignored, FLOAT64))
    share: Value = record(views.Sum(tuple(range(labels.ndim))), counted) / labels.size
    return share


def _nan_unless_valid(picked: Term, label: Term, classes: int) -> Term:
    """Labels computed inside a plan cannot be checked before it runs."""
    index = label.cast(INT64)
    return where((index >= 0) & (index < classes), picked, math.nan)


class CrossEntropy(_OnLabels):
    def infer(self, logits: Value, labels: Value) -> Sequence[Type]:
        return [Type((), logits.dtype)]

    def expand(self, logits: Value, labels: Value) -> Sequence[Value]:
        _, total, picked = self.softmax_parts(logits, labels)
        losses = mapped(_sample_loss, total, picked, labels, constants=(labels.size, self.ignored))
        return [cast(sums(range(labels.ndim), losses)[0], logits.dtype)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(CrossEntropyBackward(self.ignored), *node.inputs) * only(grads), None]


def _sample_loss(total: Term, picked: Term, label: Term, count: int, ignored: int | None) -> Term:
    return unless_ignored((total.log() - picked) / count, label, ignored)


class CrossEntropyBackward(_OnLabels):
    def expand(self, logits: Value, labels: Value) -> Sequence[Value]:
        terms, total, picked = self.softmax_parts(logits, labels)
        factors = record_all(Map(_gradient_factors, (labels.size,)), total, picked)
        spread = [_per_sample(cast(factor, widened(logits.dtype)), logits) for factor in factors]
        gradient = mapped(_logit_gradient, *terms, *spread, constants=(self.ignored,))
        return [cast(gradient, logits.dtype)]


def _gradient_factors(total: Term, picked: Term, count: int) -> Sequence[Term]:
    """At the label the gradient is (p - 1) / count. In float32, p - 1 could cancel to 0."""
    return 1 / (total * count), (picked.exp() - total) / (total * count)


def _logit_gradient(
    x: Term,
    top: Term,
    position: Term,
    label: Term,
    scale: Term,
    at_label: Term,
    ignored: int | None,
) -> Term:
    slope = where(position.eq(label.cast(INT64)), at_label, (x - top).exp() * scale)
    return unless_ignored(slope, label, ignored)


class OneHot(_OnLabels):
    """The labels as probabilities, in the shape of the logits."""

    name = "cross_entropy"

    def infer(self, logits: Value, labels: Value) -> Sequence[Type]:
        return [Type(logits.shape, widened(logits.dtype))]

    def expand(self, logits: Value, labels: Value) -> Sequence[Value]:
        constants = logits.shape[1], widened(logits.dtype), self.ignored
        return [record(Map(_one_hot, constants), _classes(logits), _per_sample(labels, logits))]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [None, None]


def _one_hot(position: Term, label: Term, classes: int, dtype: DType, ignored: int | None) -> Term:
    share = where(position.eq(label.cast(INT64)), position.cast(dtype).like(1), 0)
    return unless_ignored(_nan_unless_valid(share, label, classes), label, ignored)


@dataclass(frozen=True)
class Surprise(Elementwise):
    """-share * log_p. A share of 0 always gives 0, so that a logit of -inf can mask a class."""

    def formula(self, share: Term, log_p: Term) -> Term:
        return where(share.eq(0), 0, -share * log_p)

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        share, log_p = node.inputs
        return [-only(grads) * log_p, -only(grads) * share]


def _check(
    who: str, settings: LossOptions, logits: Value, target: Value, weight: Value | None
) -> None:
    float_type(who, logits=logits)
    if logits.ndim < 2 or not logits.size:
        raise InvalidArgument(
            f"{who}: logits have shape {logits.shape}; it must be (N, classes, ...) and not empty"
        )
    shape = (logits.shape[0], *logits.shape[2:])
    if target.dtype in INTEGERS:
        expect_shape(who, "labels", target, shape, f"to match logits of {logits.shape}")
    elif target.dtype not in FLOATS or target.shape != logits.shape:
        raise InvalidArgument(
            f"{who}: labels are {target.dtype} {target.shape}; they must be integer class indices "
            f"of {shape}, or float probabilities of {logits.shape}"
        )
    elif settings.ignored is not None:
        raise InvalidArgument(
            f"{who}: ignore_index needs class indices, and these are probabilities"
        )
    if weight is not None:
        float_type(who, weight=weight)
        expect_shape(who, "weight", weight, logits.shape[1:2], "one value per class")


def _fraction(
    who: str, settings: LossOptions, logits: Value, target: Value, weight: Value | None = None
) -> tuple[Value, Value | None]:
    """The loss's numerator and its divisor, or None for a divisor of 1. Both are means over all
    positions, so they can be averaged over the parts of a batch."""
    _check(who, settings, logits, target, weight)
    is_indices, dtype, classes = target.dtype not in FLOATS, widened(logits.dtype), logits.shape[1]
    smoothing, ignored = settings
    divisor = None if ignored is None else cast(counted_share(target, ignored), dtype)
    if is_indices and not smoothing and weight is None:
        x = logits if divisor is None else wide(logits)
        return record(CrossEntropy(ignored), x, target), divisor
    given = record(OneHot(ignored), logits, target) if is_indices else cast(target, dtype)
    shares = given * (1 - smoothing) + smoothing / classes if smoothing else given
    if smoothing and ignored is not None:
        shares *= _per_sample(mapped(_is_counted, target, constants=(ignored, dtype)), logits)
    total, count = views.Sum(tuple(range(logits.ndim))), logits.size // classes
    if weight is not None:
        spread = views.broadcast(cast(weight, dtype), logits.shape, [1])
        shares = shares * spread
        divisor = record(total, given * spread) / count if is_indices else None
    surprise = record(Surprise(), shares, record(Softmax((1,), "log"), wide(logits)))
    return record(total, surprise) / count, divisor


@dataclass(frozen=True)
class _OneForZero(Elementwise):
    def formula(self, x: Term) -> Term:
        return where(x.eq(0), 1, x)

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return grads


def _forward(
    who: str, settings: LossOptions, logits: Value, target: Value, weight: Value | None = None
) -> Value:
    numerator, divisor = _fraction(who, settings, logits, target, weight)
    if divisor is None:
        return cast(numerator, logits.dtype)
    if spread := current().spread:
        # The divisor must cover all ranks' labels: this rank's alone may even be 0.
        divisor = record(AllReduce(spread.group), spread.counted(divisor) * spread.share)
    if settings.ignored is not None:
        # If every label is ignored, the loss is 0 rather than 0 / 0.
        divisor = record(_OneForZero(), divisor)
    return cast(numerator / divisor, logits.dtype)


def _backward(
    who: str, settings: LossOptions, logits: Value, target: Value, weight: Value | None = None
) -> Value:
    _check(who, settings, logits, target, weight)
    one = views.full((), 1, logits.dtype)
    return pulled_back(who, lambda x: _forward(who, settings, x, target, weight), one, logits)[0]


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """The mean of -log softmax(logits)[label], for logits of (N, classes, ...).

    `target` is class indices of (N, ...), or probabilities in the shape of the logits. `weight` has
    a factor for each class; with indices, the sum is then divided by the labels' total weight.
    Labels equal to `ignore_index` are left out of the mean. If all are, the loss is 0.
    """
    who = "cross_entropy"
    recipe = Recipe(who, _forward, (LossOptions.checked(who, label_smoothing, ignore_index),))
    return call(recipe, logits, target, optional={"weight": weight}, out=out, blend=blend)


def cross_entropy_backward(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """The gradient of `cross_entropy` for the logits."""
    who = "cross_entropy_backward"
    recipe = Recipe(who, _backward, (LossOptions.checked(who, label_smoothing, ignore_index),))
    return call(recipe, logits, target, optional={"weight": weight}, out=out, blend=blend)
