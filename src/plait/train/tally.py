"""Counting which class was taken for which, and the scores that follow from the counts."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from plait.core.arrays import Array
from plait.data import Split
from plait.data.lazy import spread

_FEW_CLASSES = 256
_BACKGROUNDS, _BLACK, _WHITE = ("background", "bg"), "0", "255"
# Masks drawn in black on white have at least this share of white.
_MOSTLY, _SAMPLED_MASKS = 0.75, 64


def background_of(split: Split, classes: Sequence[str]) -> int | None:
    """The label of the masks' background, by its name. A sample tells if that is white."""
    if split.labels.ndim == 1:
        return None
    places = {name.strip("_ ").lower(): n for n, name in enumerate(classes)}
    white = places.get(_WHITE)
    is_inverted = (
        white is not None
        and np.mean(split.labels[spread(len(split), _SAMPLED_MASKS)] == white) > _MOSTLY
    )
    names = *_BACKGROUNDS, _WHITE if is_inverted else _BLACK
    return next((places[name] for name in names if name in places), None)


class Tally:
    """`pairs` counts (true, predicted), and has only the pairs that occur."""

    def __init__(self) -> None:
        self.pairs = Counter[tuple[int, int]]()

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

    def totals(self, classes: int) -> Array:
        """Three rows: how often each class was found, was there, and was predicted."""
        true, guess = np.array(list(self.pairs), np.int64).reshape(-1, 2).T
        times = np.array(list(self.pairs.values()), np.float64)
        rows = (true, times * (true == guess)), (true, times), (guess, times)
        return np.array([np.bincount(label, own, classes) for label, own in rows], np.float64)


def _shares(parts: Array, wholes: Array) -> Array:
    shares: Array = np.divide(parts, wholes, out=np.full(len(parts), np.nan), where=wholes > 0)
    return shares


class Scores:
    """From `Tally.totals`, with something counted. A class's score is NaN where it would be 0/0.

    `figure` picks the best epoch: the mean IoU for masks, and otherwise the balanced accuracy.
    """

    def __init__(
        self,
        totals: Array,
        classes: Sequence[str],
        *,
        of_masks: bool,
        background: int | None = None,
    ) -> None:
        self.classes, self.of_masks = classes, of_masks
        hits, self.support, self._guessed = totals
        self.recall, self.precision = _shares(hits, self.support), _shares(hits, self._guessed)
        self.f1 = _shares(2 * hits, self.support + self._guessed)
        self.iou = _shares(hits, self.support + self._guessed - hits)
        self.accuracy = float(hits.sum() / self.support.sum())
        self.balanced_accuracy = _mean(self.recall)
        is_alone = background is not None and np.isnan(np.delete(self.iou, background)).all()
        self.background = None if is_alone else background
        self._judged = (self.iou if of_masks else self.recall).copy()
        if self.background is not None:
            self._judged[self.background] = np.nan
        self.figure = _mean(self._judged)

    @property
    def absent(self) -> list[str]:
        """The classes that nothing here belongs to."""
        return [name for name, count in zip(self.classes, self.support, strict=False) if not count]

    @property
    def weakest(self) -> int:
        return int(np.nanargmin(self._judged))

    @property
    def by_guessing(self) -> float | None:
        """The best figure that always naming one class gets. None if only one is there."""
        if (present := np.count_nonzero(self.support)) < 2:
            return None
        if not self.of_masks:
            return 1 / int(present)
        counted = self.support[~np.isnan(self._judged)]
        return float(counted.max() / self.support.sum() / (np.count_nonzero(counted) or 1))

    @property
    def luck(self) -> float:
        """Two standard errors of the balanced accuracy of predictions that ignore the images."""
        present = self.support > 0
        chances = self._guessed[present] / self.support.sum()
        variance = (chances * (1 - chances) / self.support[present]).sum()
        return 2 * math.sqrt(variance) / len(chances)


def _mean(scores: Array) -> float:
    """It does not depend on the order, so that equal scores tie."""
    known = scores[~np.isnan(scores)].tolist()
    return round(math.fsum(known) / len(known), 12)
