"""One label for each image."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from plait import ops
from plait.core.arrays import Array
from plait.data import Split
from plait.data.lazy import Samples
from plait.data.options import CLASSIFICATION
from plait.train.tasks.base import Answer, Restore, Scores, Shown, are_images
from plait.train.tasks.classes import GOLDEN, ClassPictures, ClassTask
from plait.train.tasks.tally import ClassScores, Tally

_SHOWN = 16


class Classification(ClassTask):
    reads_as, targets, gives_maps = CLASSIFICATION, "one label for each image", False

    @staticmethod
    def suits(targets: Samples) -> bool:
        return targets.ndim == 1

    def balancing(self, train: Split) -> Array | None:
        """The log of how many times rarer each class is than the commonest. None if none is."""
        labels = np.asarray(train.labels)
        counts = np.bincount(labels[labels != self.ignore_index], minlength=len(self.classes))
        if not counts.any():
            return None
        shift = np.log(counts.max() / np.where(counts, counts, counts.max())).astype(np.float32)
        return shift if shift.any() else None

    def decide(self, logits: Array) -> Array:
        """The label of each row."""
        labels: Array = logits.argmax(1)
        return labels

    def count(self, split: Split, samples: Array, target: Array, outputs: Array) -> Tally:
        tally = Tally(outputs.shape[1])
        tally.add(target, self.decide(outputs), self.ignore_index)
        return tally

    def judged(self, tally: Tally, totals: Array) -> Scores:
        return LabelScores(self.classes, tally, totals)

    def answers(self, outputs: Array) -> list[Answer]:
        return list(map(self.answer, self.decide(outputs), ops.softmax(self.unshifted(outputs))))

    def pictures(self, restore: Restore) -> ClassPictures:
        return _LabelPictures(self, restore)


class LabelScores(ClassScores):
    def __init__(self, classes: Sequence[str], tally: Tally, totals: Array) -> None:
        super().__init__(classes, tally, totals)
        balanced = self.balanced_accuracy
        self.figures = {"accuracy": round(self.accuracy, 12), "balanced accuracy": balanced}
        # If the split has only one class, a model that names no other must not win by that.
        self.merit = balanced if self.present > 1 else 0.0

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


class _Sample(NamedTuple):
    rank: float
    place: int
    image: Array
    caption: str
    is_wrong: bool


class _LabelPictures(ClassPictures):
    """Some predictions from all over the split, and the mistakes that the model is surest of."""

    task: Classification

    def __init__(self, task: Classification, restore: Restore) -> None:
        super().__init__(task, restore)
        self._heaps: dict[str, list[_Sample]] = {"predictions": [], "worst mistakes": []}
        self._seen = 0

    def add_logits(self, x: Callable[[], Array], labels: Array, logits: Array) -> None:
        size, rows = len(labels), np.flatnonzero(labels != self.task.ignore_index)
        places, self._seen = self._seen + rows, self._seen + size
        labels, logits, each = labels[rows], logits[rows].astype(np.float64), np.arange(len(rows))
        shifted = logits if self.task.shift is None else logits + self.task.shift
        self.tally.add(labels, guesses := self.task.decide(shifted))
        with np.errstate(all="ignore"):
            sureness = np.nan_to_num(1 / np.exp(logits - logits[each, guesses, None]).sum(1))
            margins = np.nan_to_num(shifted[each, guesses] - shifted[each, labels])
        is_wrong = guesses != labels
        # Sets are often sorted by class. These ranks pick the same samples each time, well spread.
        ranks = places * GOLDEN % 1, np.where(is_wrong, margins, -np.inf)
        wanted = [
            (heap, own[n], n)
            for heap, own in zip(self._heaps.values(), ranks, strict=True)
            for n in np.argsort(-own, kind="stable")[:_SHOWN]
            if own[n] > (heap[0].rank if len(heap) == _SHOWN else -np.inf)
        ]
        if not wanted or not are_images(images := x()) or len(images) != size:
            return
        for heap, rank, n in wanted:
            truth = f"\nis {self.task.name_of(labels[n])}" if is_wrong[n] else ""
            caption = f"{self.task.name_of(guesses[n])} · {sureness[n]:.0%}{truth}"
            sample = _Sample(rank, places[n], images[rows[n]].copy(), caption, bool(is_wrong[n]))
            (heapq.heappushpop if len(heap) == _SHOWN else heapq.heappush)(heap, sample)

    def chosen(self) -> dict[str, list[Shown]]:
        def shown(own: _Sample) -> Shown:
            return Shown(self.restore(own.image[None])[0], own.caption, {"wrong": own.is_wrong})

        heaps = self._heaps if self._heaps["predictions"] else {}
        return {name: list(map(shown, sorted(own, reverse=True))) for name, own in heaps.items()}
