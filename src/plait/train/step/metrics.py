"""The scores of a batch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from plait import ops
from plait.core.dtypes import FLOAT64, FLOATS, INT64
from plait.graph.formula import Term, where
from plait.graph.kinds import mapped
from plait.graph.nodes import Value
from plait.ops.cross_entropy import counted_share, unless_ignored
from plait.train.step.losses import Losses, ignored_by, is_cross_entropy
from plait.train.step.objective import Traced


@dataclass(frozen=True)
class Metrics:
    """The mean loss, and the share of labels that the model ranks first if it classifies.

    `scores` has the task's own figures, by title. They need a whole split, so only the validation
    of `fit` has them.
    """

    loss: float
    accuracy: float | None
    samples: int
    _: KW_ONLY
    scores: Mapping[str, float] = field(default_factory=dict, hash=False)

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


def _is_hit(guess: Term, top: Term, label: Term, ignored: int | None) -> Term:
    is_right = guess.eq(label.cast(INT64)) & top.eq(top)
    return unless_ignored(where(is_right, top.cast(FLOAT64).like(1), 0), label, ignored)
