"""Counting which class was taken for which, and the scores that follow from the counts."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from plait.core.arrays import Array
from plait.core.notices import listed
from plait.core.tables import table
from plait.train.tasks.base import Breakdown, Confusion, Scores, as_keys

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

    def totals(self) -> Array:
        """Three rows: how often each class was found, was there, and was predicted."""
        true, guess = np.array(list(self.pairs), np.int64).reshape(-1, 2).T
        times = np.array(list(self.pairs.values()), np.float64)
        rows = (true, times * (true == guess)), (true, times), (guess, times)
        return np.array([np.bincount(label, own, self.classes) for label, own in rows], np.float64)


def shares(parts: Array, wholes: Array) -> Array:
    found: Array = np.divide(parts, wholes, out=np.full(len(parts), np.nan), where=wholes > 0)
    return found


def mean(scores: Array) -> float:
    """The mean of the scores that are not NaN. Their order has no effect, so equal sets tie."""
    known = scores[~np.isnan(scores)].tolist()
    return round(math.fsum(known) / len(known), 12)


def by_name(names: Sequence[str], columns: Mapping[str, Array]) -> dict[str, dict[str, Any]]:
    """Each class's figures, with None for NaN."""
    values = [[None if math.isnan(x) else x for x in own.tolist()] for own in columns.values()]
    rows = zip(names, *values, strict=True)
    return {name: dict(zip(columns, row, strict=True)) for name, *row in rows}


def as_keyed(figures: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    return {name: as_keys(own) for name, own in figures.items()}


def class_table(kind: str, figures: Mapping[str, Mapping[str, Any]], strengths: Array) -> str:
    """With very many classes, it has only the weakest."""

    def cell(title: str, x: Any) -> str:
        return "-" if x is None else format(x, {"support": ",", "threshold": "g"}.get(title, ".1%"))

    entries = list(figures.items())
    rows = [[kind, *entries[0][1]]]
    if is_cut := len(entries) > _MOST_CLASSES:
        entries = [entries[n] for n in strengths.argsort(kind="stable")[:_WIDEST_MATRIX]]
    rows += [[name, *(cell(*pair) for pair in own.items())] for name, own in entries]
    note = f"\nThese are the weakest of {len(figures):,} classes; --json has all."
    return table(rows, left=1) + note * is_cut


class ClassScores(Scores):
    """`totals` are a tally's, for all ranks. A class's score is NaN where it would be 0/0."""

    accuracy: float
    confusion: Confusion
    columns: ClassVar[tuple[str, ...]] = "precision", "recall", "f1"

    def __init__(self, classes: Sequence[str], confusion: Confusion, totals: Array) -> None:
        self.classes, self.confusion = classes, confusion
        hits, self.support, self.guessed = totals
        self.recall, self.precision = shares(hits, self.support), shares(hits, self.guessed)
        self.f1 = shares(2 * hits, self.support + self.guessed)
        self.iou = shares(hits, self.support + self.guessed - hits)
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

    def report(self, more: Mapping[str, Array]) -> dict[str, Any]:
        classes = self.classes
        return {
            "accuracy": self.accuracy,
            "balanced_accuracy": self.balanced_accuracy,
            "classes": list(classes),
            "per_class": as_keyed(self._by_class(more)),
            "confusion": self._matrix() if len(classes) <= _MOST_CLASSES else None,
            "confusions": [
                {"true": classes[true], "predicted": classes[guess], "count": count}
                for (true, guess), count in sorted(self.confusion.items())
            ],
        }

    def tables(self, more: Mapping[str, Array]) -> list[str]:
        return [class_table("class", self._by_class(more), self.recall), self._confusion_table()]

    def breakdown(self) -> Breakdown:
        return Breakdown("class", "iou" if "iou" in self.columns else "recall", self._by_class({}))

    def _by_class(self, more: Mapping[str, Array]) -> dict[str, dict[str, Any]]:
        own = {kind: getattr(self, kind) for kind in self.columns}
        return by_name(self.classes, {**own, **more, "support": self.support.astype(np.int64)})

    def _matrix(self) -> list[list[int]]:
        """A row for each true class."""
        every = range(len(self.classes))
        return [[self.confusion.get((true, guess), 0) for guess in every] for true in every]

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
