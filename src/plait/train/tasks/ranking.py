"""How well probabilities rank the images that have a class above those that lack it."""

import math

import numpy as np

from plait.core.arrays import Array

_MOST_POINTS = 200


class Ranking:
    """A *cut* is a distinct probability, from the highest down. It takes all that reach it."""

    def __init__(self, truths: Array, chances: Array) -> None:
        self._order = np.argsort(-chances, kind="stable")
        self._truths, falling = truths[self._order], chances[self._order]
        self._ends = np.flatnonzero(np.append(falling[1:] != falling[:-1], True))
        self.cuts = falling[self._ends]
        self.hits, self.taken = self._counts(np.ones(len(truths)))
        self.positives = int(self.hits[-1])
        self.negatives = len(truths) - self.positives

    def _counts(self, weights: Array) -> tuple[Array, Array]:
        return (weights * self._truths).cumsum()[self._ends], weights.cumsum()[self._ends]

    def average_precision(self, weights: Array | None = None) -> float:
        """The mean, over the images with the class, of the precision at which each is found."""
        hits, taken = (
            (self.hits, self.taken) if weights is None else self._counts(weights[self._order])
        )
        if not hits[-1]:
            return math.nan
        return float((np.diff(hits, prepend=0) * hits / np.maximum(taken, 1)).sum() / hits[-1])

    def roc_auc(self) -> float:
        """The chance that an image with the class outranks one without. A tie counts half."""
        if not (self.positives and self.negatives):
            return math.nan
        hits, misses = (np.append(0, own) for own in (self.hits, self.taken - self.hits))
        return float(np.trapezoid(hits, misses) / (self.positives * self.negatives))

    def points(self) -> dict[str, list[float]]:
        """For falling thresholds. A long curve keeps points that are evenly spaced along it."""
        hits, taken = self.hits, self.taken
        recall, alarms = hits / self.positives, (taken - hits) / max(self.negatives, 1)
        kept = np.arange(len(hits))
        if len(kept) > _MOST_POINTS:
            along = recall + alarms
            kept = np.unique(along.searchsorted(np.linspace(0, along[-1], _MOST_POINTS)))
        every = {"threshold": self.cuts, "recall": recall, "precision": hits / taken}
        return {
            name: own[kept].tolist() for name, own in (every | {"false_alarms": alarms}).items()
        }

    def threshold_for(self, recall: float) -> float:
        """The highest that finds this share of the images with the class."""
        return self._threshold(int(np.argmax(self.hits >= recall * self.positives - 1e-9)))

    def best_threshold(self) -> float:
        """The one with the highest F1."""
        return self._threshold(int(np.argmax(self.hits / (self.taken + self.positives))))

    def _threshold(self, cut: int) -> float:
        """A short decimal well inside the gap below the cut, so that no rounding crosses it."""
        high, low = self.cuts[cut], self.cuts[cut + 1] if cut + 1 < len(self.cuts) else 0.0
        short = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18))
        found = (x for x in short if abs(2 * x - low - high) <= (high - low) / 2 and x > low)
        return next(found, float(high))
