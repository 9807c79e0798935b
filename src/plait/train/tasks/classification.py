"""One label for each image."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from plait import ops
from plait.core.arrays import Array
from plait.data.feeding.supply import Portion
from plait.data.options import CLASSIFICATION
from plait.train.tasks.base import Counted, Pictures, Restore, Scores, Shown
from plait.train.tasks.classes import ClassTask
from plait.train.tasks.prediction import Prediction
from plait.train.tasks.rows import RowPictures, RowTask
from plait.train.tasks.tally import ClassScores, Tally, mean, shares

ACCURACY, BALANCED = "accuracy", "balanced accuracy"


class Classification(ClassTask, RowTask):
    reads_as, titles = CLASSIFICATION, (ACCURACY, BALANCED)

    @staticmethod
    def suits(targets: Any, kind: str | None) -> bool:
        return kind == CLASSIFICATION

    def balancing(self, targets: Any) -> Array | None:
        """The log of how many times rarer each class is than the commonest. None if none is."""
        labels = np.asarray(targets)
        counts = np.bincount(labels[labels != self.ignore_index], minlength=len(self.classes))
        if not counts.any():
            return None
        shift = np.log(counts.max() / np.where(counts, counts, counts.max())).astype(np.float32)
        return shift if shift.any() else None

    def decide(self, logits: Array) -> Array:
        """The label of each row."""
        labels: Array = logits.argmax(1)
        return labels

    def labels(self, outputs: Array) -> Array:
        """A class with a threshold is named whenever it reaches that, and otherwise never."""
        if self.thresholds is None:
            return self.decide(outputs)
        chances, is_free = self.chances(outputs), np.isnan(self.thresholds)
        reaches = chances >= self.thresholds
        others = self.decide(np.where(is_free | ~is_free.any(), outputs, -np.inf))
        return np.where(reaches.any(1), np.where(reaches, chances, -1).argmax(1), others)

    def chances(self, outputs: Array) -> Array:
        shift = 0 if self.shift is None else self.shift
        found: Array = ops.softmax(outputs.astype(np.float64) - shift)
        return found

    def truths(self, target: Array, width: int) -> tuple[Array, Array]:
        return target[:, None] == np.arange(width), target != self.ignore_index

    def count(self, portion: Portion, outputs: Array) -> Counted:
        width = np.full(len(outputs), outputs.shape[1])
        return Counted(
            np.stack([portion.target, self.labels(outputs), width], 1).astype(np.float64)
        )

    def scores(self, counted: Counted) -> Scores | None:
        labels, guesses, widths = counted.facts.T.astype(np.int64)
        labels = np.where(labels == self.ignore_index, -1, labels)
        return self.judged(self.names(widths[0]), labels, guesses) if (labels >= 0).any() else None

    def judged(self, classes: Sequence[str], labels: Array, guesses: Array) -> Scores:
        """A label of -1 does not count."""
        return LabelScores(classes, labels, guesses)

    def answers(self, outputs: Array) -> list[Prediction]:
        return list(map(self.answer, self.labels(outputs), self.chances(outputs)))

    def mistakes(self, target: Array, outputs: Array) -> Array:
        each, guesses = np.arange(len(target)), self.labels(outputs)
        margins = outputs[each, guesses] - outputs[each, target]
        return np.where((guesses != target) & (target != self.ignore_index), margins, -np.inf)

    def cells(self, target: Array, outputs: Array) -> list[list[tuple[int, int]]]:
        return [[pair] for pair in zip(target.tolist(), self.labels(outputs).tolist(), strict=True)]

    def told(self, target: Array) -> str:
        return self.name_of(int(target))

    def said(self, outputs: Array) -> str:
        label = self.labels(outputs[None])[0]
        logits = outputs - (0 if self.shift is None else self.shift)
        with np.errstate(all="ignore"):
            chance = np.nan_to_num(1 / np.exp(logits - logits[label]).sum())
        return f"{self.name_of(label)} · {chance:.0%}"

    def suggested(self, target: Array, outputs: Array) -> str:
        return self.name_of(
            int(np.where(np.arange(len(outputs)) == target, -np.inf, outputs).argmax())
        )

    def support(self, outputs: Array, column: int) -> Array:
        """The log of its odds, which unlike a probability does not level off."""
        found: Array = outputs[:, column] - np.logaddexp.reduce(np.delete(outputs, column, 1), 1)
        return found

    def pictures(self, restore: Restore) -> Pictures:
        return _LabelPictures(self, restore)


class LabelScores(ClassScores):
    def __init__(self, classes: Sequence[str], labels: Array, guesses: Array) -> None:
        self.labels, self.guesses, tally = labels, guesses, Tally(len(classes))
        tally.add(labels, guesses, -1)
        super().__init__(classes, tally.pairs, tally.totals())
        balanced = self.balanced_accuracy
        self.figures = {ACCURACY: round(self.accuracy, 12), BALANCED: balanced}
        # If the split has only one class, a model that names no other must not win by that.
        self.merit = balanced if self.present > 1 else 0.0

    def weighted(self, weights: Array) -> Mapping[str, float]:
        hits, support = (
            np.bincount(self.labels + 1, own)[1:]
            for own in (weights * (self.labels == self.guesses), weights)
        )
        if not support.any():
            return {}
        return {ACCURACY: hits.sum() / support.sum(), BALANCED: mean(shares(hits, support))}

    def trials(self, title: str) -> float | None:
        sizes = self.support[self.support > 0]
        return {ACCURACY: sizes.sum(), BALANCED: len(sizes) ** 2 / (1 / sizes).sum()}.get(title)

    def verdict(self, split: str, where: str) -> list[str]:
        weakest = int(np.nanargmin(self.recall))
        return [
            f"{split} accuracy {self.accuracy:.2%} {where}",
            f"balanced accuracy {self.balanced_accuracy:.2%}; weakest class: "
            f"{self.classes[weakest]}, with {self.recall[weakest]:.1%} of its "
            f"{int(self.support[weakest]):,} found",
            *self.caveats(self.balanced_accuracy, 1 / self.present, self._luck()),
        ]

    def _luck(self) -> float:
        """Two standard errors of the balanced accuracy of predictions that ignore the images."""
        present = self.support > 0
        chances = self.guessed[present] / self.support.sum()
        variance = (chances * (1 - chances) / self.support[present]).sum()
        return 2 * math.sqrt(variance) / len(chances)


class _LabelPictures(RowPictures):
    task: Classification

    def __init__(self, task: Classification, restore: Restore) -> None:
        super().__init__(task, restore)
        self._tally = Tally()
        self.confusion = self._tally.pairs

    def add(self, x: Callable[[], Array], target: Array, outputs: Array) -> None:
        if not self.task.are_logits(target, outputs):
            self.confusion = None
            return
        rows, shift = np.flatnonzero(target != self.task.ignore_index), self.task.shift
        self._tally.add(
            target[rows], self.task.labels(outputs[rows] + (0 if shift is None else shift))
        )
        self.add_rows(x, rows, target, outputs)

    def galleries(self) -> dict[str, list[Shown]]:
        return {} if self.confusion is None else super().galleries()
