"""The scores of a batch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from plait import nn, ops
from plait.core.dtypes import FLOAT64, FLOATS, INT64
from plait.core.tables import amount
from plait.graph.formula import Term, where
from plait.graph.kinds import cast, mapped, wide
from plait.graph.nodes import Value
from plait.graph.trace import record
from plait.ops.cross_entropy import OneHot, Surprise, counted_share, unless_ignored
from plait.train.step.logits import CROSS_ENTROPY, expecting_logits
from plait.train.step.losses import Losses, ignored_by, is_cross_entropy
from plait.train.step.objective import Traced


@dataclass(frozen=True)
class Metrics:
    """The mean loss, and the share of labels that the model ranks first if it classifies.

    `scores` has the task's own figures, by title. They need a whole split, so only the validation
    of `fit` has them. They are shares from 0 to 1, except for those that `amounts` names.
    """

    loss: float
    accuracy: float | None
    samples: int
    _: KW_ONLY
    scores: Mapping[str, float] = field(default_factory=dict, hash=False)
    amounts: frozenset[str] = field(default=frozenset(), repr=False)

    def __str__(self) -> str:
        own = self.scores or ({} if self.accuracy is None else {"accuracy": self.accuracy})
        shown = (
            f"{t} {amount(x)}" if t in self.amounts else f"{t} {x:.2%}" for t, x in own.items()
        )
        return "  ".join([f"loss {self.loss:.4f}", *shown])

    @property
    def balanced_accuracy(self) -> float | None:
        return self.scores.get("balanced accuracy")

    @property
    def mean_iou(self) -> float | None:
        return self.scores.get("mean IoU")


@dataclass(frozen=True)
class _OfCountedLabels(Metrics):
    """Some labels were ignored, so the loss and the accuracy weigh less than `samples` say."""

    weights: tuple[float, float] = field(repr=False)


def metrics_of(losses: Losses, loss: Any, accuracy: Any, samples: int) -> Metrics:
    """`accuracy` is the result of `record_accuracy`."""
    if not isinstance(accuracy, tuple):
        return Metrics(float(loss), None if accuracy is None else float(accuracy), samples)
    hits, share = map(float, accuracy)
    weights = samples * (1 if losses.is_paired else share), samples * share
    return _OfCountedLabels(float(loss), hits / share if share else None, samples, weights)


def pooled(parts: Sequence[Metrics]) -> Metrics:
    weights = [p.weights if isinstance(p, _OfCountedLabels) else (p.samples,) * 2 for p in parts]
    weighted = list(zip(parts, weights, strict=True))
    loss = sum(p.loss * w for p, (w, _) in weighted) / (sum(w for w, _ in weights) or 1)
    scores = [(p.accuracy, w) for p, (_, w) in weighted if p.accuracy is not None]
    hits, counted = math.fsum(x * w for x, w in scores), sum(w for _, w in scores)
    accuracy = round(hits / counted, 12) if scores else None
    return Metrics(loss, accuracy, sum(p.samples for p in parts))


def record_accuracy(losses: Losses, traced: Traced) -> Any:
    """The accuracy for the first cross-entropy, or None. If that loss ignores a label, the result
    is a pair: the share of all labels that are right, and the share that are not ignored."""
    for loss, logits, target in losses.pairs(traced.inner, traced.targets):
        if is_cross_entropy(loss):
            labels: Value = target
            if target.dtype in FLOATS:
                labels = ops.reduce_positions(target, "max", axes=1)
            best = ops.reduce_positions(logits, "max", axes=1), ops.reduce(logits, "max", axes=1)
            ignored = ignored_by(loss)
            hits = ops.reduce(mapped(_is_hit, *best, labels, constants=(ignored,)), "mean")
            return hits if ignored is None else (hits, counted_share(labels, ignored))
    return None


def record_sample_losses(losses: Losses, traced: Traced) -> Value | None:
    """How far each sample is from its target, if the one loss is built in and takes rows."""
    y, target, loss = traced.inner, traced.targets, losses.each[0]
    if (
        losses.is_paired
        or not isinstance(y, Value)
        or not isinstance(target, Value)
        or y.ndim not in (1, 2)
    ):
        return None
    y, kind = wide(y), expecting_logits(loss)
    if kind == CROSS_ENTROPY:
        is_indices = target.dtype not in FLOATS
        shares = (
            record(OneHot(ignored_by(loss)), y, target) if is_indices else cast(target, y.dtype)
        )
        terms = record(Surprise(), shares, ops.softmax(y, algorithm="log"))
    elif y.shape == target.shape and (kind or isinstance(loss, nn.MSE | nn.Huber)):
        terms = mapped(_binary_surprise if kind else _distance, y, cast(target, y.dtype))
    else:
        return None
    found: Value = ops.reduce(terms, "sum", axes=1) if y.ndim == 2 else terms
    return found


def _binary_surprise(logit: Term, target: Term) -> Term:
    return where(logit > 0, logit, 0) - logit * target + (-abs(logit)).exp().log1p()


def _distance(y: Term, target: Term) -> Term:
    return abs(y - target)


def _is_hit(guess: Term, top: Term, label: Term, ignored: int | None) -> Term:
    is_right = guess.eq(label.cast(INT64)) & top.eq(top)
    return unless_ignored(where(is_right, top.cast(FLOAT64).like(1), 0), label, ignored)
