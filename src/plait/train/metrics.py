"""The scores of a batch."""

from dataclasses import dataclass
from typing import Any

from plait import nn, ops
from plait.core.dtypes import FLOAT64, FLOATS, INT64
from plait.graph.formula import Term, where
from plait.graph.kinds import mapped
from plait.graph.nodes import Value
from plait.train.objective import Objective, Traced


@dataclass(frozen=True)
class Metrics:
    """The mean loss, and the share of labels that the model ranks first if it classifies."""

    loss: float
    accuracy: float | None
    samples: int


def is_cross_entropy(loss: object) -> bool:
    return isinstance(loss, nn.CrossEntropy) or loss is ops.cross_entropy


def record_accuracy(objective: Objective, traced: Traced) -> Any:
    """That of the first cross-entropy, or None."""
    for loss, logits, target in objective.pairs(traced.inner, traced.targets):
        if is_cross_entropy(loss):
            labels: Value = target
            if target.dtype in FLOATS:
                labels = ops.reduce_positions(target, "max", axes=1)
            best = ops.reduce_positions(logits, "max", axes=1), ops.reduce(logits, "max", axes=1)
            return ops.reduce(mapped(_is_hit, *best, labels), "mean")
    return None


def _is_hit(guess: Term, top: Term, label: Term) -> Term:
    return where(guess.eq(label.cast(INT64)) & top.eq(top), top.cast(FLOAT64).like(1), 0)
