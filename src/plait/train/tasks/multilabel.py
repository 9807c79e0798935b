"""Any number of tags for each image."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plait import ops
from plait.core.arrays import Array
from plait.core.layout import Shape
from plait.core.notices import listed
from plait.data.feeding.supply import Portion
from plait.data.options import MULTILABEL
from plait.data.split import are_tags
from plait.train.step.logits import BINARY, expecting_logits
from plait.train.tasks.base import Breakdown, Counted, Scores
from plait.train.tasks.prediction import Prediction
from plait.train.tasks.ranking import Ranking
from plait.train.tasks.rows import RowTask, as_rows, like_outputs
from plait.train.tasks.tally import as_keyed, by_name, class_table, mean, shares

MEAN_PRECISION = "mean average precision"
_USUAL_THRESHOLD = 0.5
# A tag gets a threshold of its own if the validation split has this many images with it, and
# without.
_ENOUGH = 3


class Multilabel(RowTask):
    reads_as, titles, loss, logits_for = MULTILABEL, (MEAN_PRECISION,), BINARY, BINARY

    @staticmethod
    def suits(targets: Any, kind: str | None) -> bool:
        return kind is not None and are_tags(targets)

    @staticmethod
    def can_score(loss: object) -> bool:
        return expecting_logits(loss) == BINARY

    def taught(self, target: Any, output: Shape | None) -> Any:
        return like_outputs(target.astype(np.float32), output)

    def mean_loss(self, outputs: Array, target: Array) -> tuple[float, int]:
        return float(ops.binary_cross_entropy(outputs, target)), len(target)

    def chances(self, outputs: Array) -> Array:
        found: Array = ops.sigmoid(as_rows(outputs).astype(np.float64))
        return found

    def _thresholds(self, width: int) -> Array:
        own = np.full(width, np.nan) if self.thresholds is None else self.thresholds
        return np.where(np.isnan(own), _USUAL_THRESHOLD, own)

    def count(self, portion: Portion, outputs: Array) -> Counted:
        return Counted(np.hstack([as_rows(portion.target), as_rows(outputs)], dtype=np.float32))

    def scores(self, counted: Counted) -> Scores | None:
        truths, logits = np.hsplit(counted.facts, 2)
        if not truths.any():
            return None
        names = list(map(self.name_of, range(width := logits.shape[1])))
        return TagScores(names, truths > 0, self.chances(logits), self._thresholds(width))

    def answers(self, outputs: Array) -> list[Prediction]:
        chances = self.chances(outputs)
        names = list(map(self.name_of, range(chances.shape[1])))
        return [
            Prediction(
                tags=[names[n] for n in np.flatnonzero(row >= self._thresholds(len(row)))],
                probabilities=dict(zip(names, row.tolist(), strict=True)),
            )
            for row in chances
        ]

    def _against(self, target: Array, outputs: Array) -> Array:
        """How far each logit lies on the wrong side of its threshold."""
        limits = self._thresholds(outputs.shape[-1]).clip(1e-300, 1 - 1e-16)
        beyond = outputs - np.log(limits / (1 - limits))
        found: Array = np.where(target.reshape(outputs.shape) > 0, -beyond, beyond)
        return found

    def mistakes(self, target: Array, outputs: Array) -> Array:
        worst = self._against(target, as_rows(outputs)).max(1)
        return np.where(worst > 0, worst, -np.inf)

    def cells(self, target: Array, outputs: Array) -> list[list[tuple[int, int]]]:
        truths = as_rows(target) > 0
        return [
            [
                (n if true[n] else -1, n if given[n] else -1)
                for n in np.flatnonzero(true | given).tolist()
            ]
            for true, given in zip(
                truths, self._against(np.zeros_like(outputs), outputs) >= 0, strict=True
            )
        ]

    def told(self, target: Array) -> str:
        return listed(map(self.name_of, np.flatnonzero(target).tolist())) or "no tag"

    def said(self, outputs: Array) -> str:
        return self.told(self._against(np.zeros_like(outputs), outputs) >= 0)

    def suggested(self, target: Array, outputs: Array) -> str:
        tag = int(self._against(target, outputs).argmax())
        return f"{'without' if target.ravel()[tag] else 'with'} {self.name_of(tag)}"

    def support(self, outputs: Array, column: int) -> Array:
        return as_rows(outputs)[:, column]


class TagScores(Scores):
    """Tags are given from the thresholds `used`. A tag that no image has is not scored."""

    thresholds: Array

    def __init__(self, tags: Sequence[str], truths: Array, chances: Array, used: Array) -> None:
        self._tags, self._used, self._support = tags, used, truths.sum(0)
        self._rankings = list(map(Ranking, truths.T, chances.T))
        self._precisions = np.array([own.average_precision() for own in self._rankings])
        given = chances >= used
        hits, self._count = (given & truths).sum(0), len(truths)
        self._columns = {
            "precision": shares(hits, given.sum(0)),
            "recall": shares(hits, self._support),
            "f1": shares(2 * hits, given.sum(0) + self._support),
            "average precision": self._precisions,
        }
        self.merit = mean(self._precisions)
        self.figures = {MEAN_PRECISION: self.merit}
        self.thresholds = np.array(
            [
                own.best_threshold()
                if min(own.positives, own.negatives) >= _ENOUGH
                else _USUAL_THRESHOLD
                for own in self._rankings
            ]
        )

    def weighted(self, weights: Array) -> Mapping[str, float]:
        found = np.array(
            [own.average_precision(weights) for own in self._rankings if own.positives]
        )
        return {} if np.isnan(found).all() else {MEAN_PRECISION: mean(found)}

    def verdict(self, split: str, where: str) -> list[str]:
        weakest, sizes = int(np.nanargmin(self._precisions)), self._support[self._support > 0]
        # The expected average precision of a random order, which is above the tag's share.
        count, harmonic = self._count, (1 / np.arange(1, self._count + 1)).sum()
        others = (sizes - 1) / max(count - 1, 1)
        by_chance = np.mean(others + (1 - others) * harmonic / count)
        absent = [tag for tag, n in zip(self._tags, self._support, strict=True) if not n]
        lines = [
            f"{split} {MEAN_PRECISION} {self.merit:.2%} {where}",
            f"chance scores {by_chance:.2%}; weakest tag: {self._tags[weakest]}, with an average "
            f"precision of {self._precisions[weakest]:.1%} on its {self._support[weakest]:,} "
            "images",
        ]
        lines += [f"not scored, since these images have none: {listed(absent)}"] * bool(absent)
        return lines + ["this is no better than chance"] * bool(self.merit <= by_chance)

    def _by_tag(self, more: Mapping[str, Array]) -> dict[str, dict[str, Any]]:
        last = {"threshold": self._used, "support": self._support}
        return by_name(self._tags, {**self._columns, **more, **last})

    def breakdown(self) -> Breakdown:
        return Breakdown("tag", "average precision", self._by_tag({}))

    def tables(self, more: Mapping[str, Array]) -> list[str]:
        return [class_table("tag", self._by_tag(more), self._precisions)]

    def report(self, more: Mapping[str, Array]) -> dict[str, Any]:
        return {"classes": list(self._tags), "per_class": as_keyed(self._by_tag(more))}
