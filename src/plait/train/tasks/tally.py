"""Counting which class was taken for which, and the scores that follow from the counts."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from plait.core.arrays import Array
from plait.core.notices import listed
from plait.core.tables import table
from plait.train.tasks.base import Scores

_FEW_CLASSES = 256
_WIDEST_MATRIX, _CONFUSIONS, _MOST_CLASSES = 20, 10, 1000


class Tally:
    """`pairs` counts (true, predicted), and has only the pairs that occur."""

    def __init__(self, classes: int = 0) -> None:
        self.classes, self.pairs = classes, Counter[tuple[int, int]]()

    def add(self, labels: Array, guesses: Array, ignored: int | None = None) -> None:
        if ignored is not None:
            labels, guesses = labels[counts := labels != ignored], guesses[counts]
        width = int(max(labels.max(initial=0), guesses.max(initial=0))) + 1
        keys = (labels.astype(np.int64) * width + guesses).ravel()
        if width <= _FEW_CLASSES:  # Masks have too many pixels to sort.
            found = np.flatnonzero(times := np.bincount(keys))
            times = times[found]
        else:
            found, times = np.unique(keys, return_counts=True)
        pairs = (divmod(key, width) for key in found.tolist())
        self.pairs.update(dict(zip(pairs, times.tolist(), strict=True)))

    def update(self, other: Tally) -> None:
        self.classes = max(self.classes, other.classes)
        self.pairs.update(other.pairs)

    def totals(self) -> Array:
        """Three rows: how often each class was found, was there, and was predicted."""
        true, guess = np.array(list(self.pairs), np.int64).reshape(-1, 2).T
        times = np.array(list(self.pairs.values()), np.float64)
        rows = (true, times * (true == guess)), (true, times), (guess, times)
        return np.array([np.bincount(label, own, self.classes) for label, own in rows], np.float64)


def _shares(parts: Array, wholes: Array) -> Array:
    shares: Array = np.divide(parts, wholes, out=np.full(len(parts), np.nan), where=wholes > 0)
    return shares


def mean(scores: Array) -> float:
    """The mean of the scores that are not NaN. Their order has no effect, so equal sets tie."""
    known = scores[~np.isnan(scores)].tolist()
    return round(math.fsum(known) / len(known), 12)


class ClassScores(Scores):
    """`totals` are those of all ranks' tallies. A class's score is NaN where it would be 0/0."""

    accuracy: float
    confusion: Counter[tuple[int, int]]
    columns: ClassVar[tuple[str, ...]] = "precision", "recall", "f1"

    def __init__(self, classes: Sequence[str], tally: Tally, totals: Array) -> None:
        self.classes, self.confusion = classes, tally.pairs
        hits, self.support, self.guessed = totals
        self.recall, self.precision = _shares(hits, self.support), _shares(hits, self.guessed)
        self.f1 = _shares(2 * hits, self.support + self.guessed)
        self.iou = _shares(hits, self.support + self.guessed - hits)
        self.accuracy = float(hits.sum() / self.support.sum())
        self.balanced_accuracy = mean(self.recall)
        self.present = int(np.count_nonzero(self.support))

    def caveats(self, figure: float, by_guessing: float, luck: float = 0) -> list[str]:
        """Always naming one class would score `by_guessing`, and chance may add `luck` to that."""
        absent = [name for name, n in zip(self.classes, self.support, strict=False) if not n]
        lines = [f"not scored, since these images have none: {listed(absent)}"] if absent else []
        warning = f"no better than always guessing one class, which scores {by_guessing:.2%}"
        if self.present > 1 and figure <= by_guessing + 1e-9:
            lines.append(f"this is {warning}")
        elif self.present > 1 and figure < min(by_guessing + luck, 1):
            lines.append(f"on so few images, this may be luck, and {warning}")
        return lines

    def report(self) -> dict[str, Any]:
        classes = self.classes
        return {
            "accuracy": self.accuracy,
            "balanced_accuracy": self.balanced_accuracy,
            "classes": list(classes),
            "per_class": self._by_class(),
            "confusion": self._matrix() if len(classes) <= _MOST_CLASSES else None,
            "confusions": [
                {"true": classes[true], "predicted": classes[guess], "count": count}
                for (true, guess), count in sorted(self.confusion.items())
            ],
        }

    def tables(self) -> list[str]:
        return [self._class_table(), self._confusion_table()]

    def _by_class(self) -> dict[str, dict[str, Any]]:
        columns = [
            [None if math.isnan(x) else x for x in getattr(self, kind).tolist()]
            for kind in self.columns
        ]
        return {
            name: dict(zip(self.columns, shares, strict=True)) | {"support": int(support)}
            for name, support, *shares in zip(self.classes, self.support, *columns, strict=True)
        }

    def _matrix(self) -> list[list[int]]:
        """A row for each true class."""
        every = range(len(self.classes))
        return [[self.confusion[true, guess] for guess in every] for true in every]

    def _class_table(self) -> str:
        """With very many classes, it has only the weakest."""
        entries = list(self._by_class().items())
        rows = [["class", *entries[0][1]]]
        if is_cut := len(entries) > _MOST_CLASSES:
            entries = [entries[n] for n in self.recall.argsort(kind="stable")[:_WIDEST_MATRIX]]
        for name, own in entries:
            *shares, support = own.values()
            rows.append([name, *("-" if x is None else f"{x:.1%}" for x in shares), f"{support:,}"])
        note = f"\nThese are the weakest of {len(self.classes):,} classes; --json has all."
        return table(rows, left=1) + note * is_cut

    def _confusion_table(self) -> str:
        """The matrix or, if that would not fit a screen, its largest mistakes."""
        if len(classes := self.classes) <= _WIDEST_MATRIX:
            letters = [f"({chr(ord('a') + n)})" for n in range(len(classes))]
            named = zip(letters, classes, self._matrix(), strict=True)
            rows = [[f"{letter} {name}", *map(str, row)] for letter, name, row in named]
            return table([["true \\ predicted", *letters], *rows], left=1)
        cells = [(-n, a, b) for (a, b), n in self.confusion.items() if a != b]
        rows = [[classes[a], classes[b], str(-n)] for n, a, b in sorted(cells)[:_CONFUSIONS]]
        return table([["true", "taken for", "times"], *rows], left=2)
