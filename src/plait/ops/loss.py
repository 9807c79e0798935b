"""Softmax cross-entropy on class indices."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from plait.core.dtypes import INT64, INTEGERS, widened
from plait.graph import views
from plait.graph.call import call
from plait.graph.formula import Term, where
from plait.graph.kinds import Composite, Map, Reduce, cast, mapped, sums
from plait.graph.nodes import Gradients, IndexLimit, Node, Type, Value
from plait.graph.trace import record, record_all
from plait.ops.checks import Blend, Tensor, expect_shape, float_type, only


class _OnLabels(Composite):
    """The loss and its gradient record the same sums, which a plan with both computes once."""

    def check(self, logits: Value, labels: Value) -> None:
        float_type(self.name, logits=logits)
        if logits.ndim < 2 or not logits.size:
            raise self.refuse(
                f"logits have shape {logits.shape}; it must be (N, classes, ...) and not empty"
            )
        if labels.dtype not in INTEGERS:
            raise self.refuse(f"labels are {labels.dtype}; they must be integer class indices")
        shape = (logits.shape[0], *logits.shape[2:])
        expect_shape(self.name, "labels", labels, shape, f"to match logits of {logits.shape}")

    def index_limits(self, node: Node) -> Iterable[IndexLimit]:
        logits, labels = node.inputs
        return [IndexLimit(self.name, labels, logits.shape[1])]

    def softmax_parts(self, logits: Value, labels: Value) -> tuple[list[Value], Value, Value]:
        """What `_shifted` takes; and per sample, the sum of exp and the label's shifted logit."""
        top = cast(record(Reduce(("max",), (1,)), logits), widened(logits.dtype))
        classes = views.broadcast(record(views.Positions(logits.shape[1:2])), logits.shape, [1])
        terms = [logits, _per_sample(top, logits), classes, _per_sample(labels, logits)]
        total, picked = sums([1], *record_all(Map(_exp_and_pick), *terms))
        return terms, total, mapped(_nan_unless_valid, picked, labels, constants=logits.shape[1:2])


def _per_sample(value: Value, logits: Value) -> Value:
    return views.broadcast(value, logits.shape, views.other_axes(logits.ndim, [1]))


def _exp_and_pick(x: Term, top: Term, position: Term, label: Term) -> Sequence[Term]:
    return (x - top).exp(), where(position.eq(label.cast(INT64)), x - top, 0)


def _nan_unless_valid(picked: Term, label: Term, classes: int) -> Term:
    """Labels computed inside a plan cannot be checked before it runs."""
    index = label.cast(INT64)
    return where((index >= 0) & (index < classes), picked, math.nan)


@dataclass(frozen=True)
class CrossEntropy(_OnLabels):
    def infer(self, logits: Value, labels: Value) -> Sequence[Type]:
        self.check(logits, labels)
        return [Type((), logits.dtype)]

    def expand(self, logits: Value, labels: Value) -> Sequence[Value]:
        _, total, picked = self.softmax_parts(logits, labels)
        losses = mapped(_sample_loss, total, picked, constants=(labels.size,))
        return [cast(sums(range(labels.ndim), losses)[0], logits.dtype)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(CrossEntropyBackward(), *node.inputs) * only(grads), None]


def _sample_loss(total: Term, picked: Term, count: int) -> Term:
    return (total.log() - picked) / count


@dataclass(frozen=True)
class CrossEntropyBackward(_OnLabels):
    def infer(self, logits: Value, labels: Value) -> Sequence[Type]:
        self.check(logits, labels)
        return [logits.type]

    def expand(self, logits: Value, labels: Value) -> Sequence[Value]:
        terms, total, picked = self.softmax_parts(logits, labels)
        factors = record_all(Map(_gradient_factors, (labels.size,)), total, picked)
        spread = [_per_sample(cast(factor, widened(logits.dtype)), logits) for factor in factors]
        return [cast(mapped(_logit_gradient, *terms, *spread), logits.dtype)]


def _gradient_factors(total: Term, picked: Term, count: int) -> Sequence[Term]:
    """The label's own p - 1 is formed in float64, where it does not cancel to nothing."""
    return 1 / (total * count), (picked.exp() - total) / (total * count)


def _logit_gradient(
    x: Term, top: Term, position: Term, label: Term, scale: Term, at_label: Term
) -> Term:
    return where(position.eq(label.cast(INT64)), at_label, (x - top).exp() * scale)


def cross_entropy(
    logits: Tensor, labels: Tensor, *, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """The mean of -log softmax(logits)[label], for logits (N, classes, ...) and labels (N, ...)."""
    return call(CrossEntropy(), logits, labels, out=out, blend=blend)


def cross_entropy_backward(
    logits: Tensor, labels: Tensor, *, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """The gradient of `cross_entropy` for the logits."""
    return call(CrossEntropyBackward(), logits, labels, out=out, blend=blend)
