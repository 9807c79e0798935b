"""One or several measurements for each image."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plait import nn, ops
from plait.core.arrays import Array
from plait.core.layout import Shape
from plait.core.notices import listed
from plait.core.tables import amount, table
from plait.data.feeding.supply import Portion
from plait.data.options import REGRESSION
from plait.train.tasks.base import Breakdown, Counted, Pictures, Restore, Scores
from plait.train.tasks.prediction import Prediction
from plait.train.tasks.rows import RowPictures, RowTask, as_rows, like_outputs
from plait.train.tasks.tally import as_keyed, by_name, mean, shares

ERROR, RELATIVE = "mean absolute error", "relative error"
_GUESSING = "guessing the mean"
_TOLD_VALUES = 8


class Regression(RowTask):
    reads_as, titles, loss = REGRESSION, (ERROR, RELATIVE), "huber"
    bears_augmentation = False  # A value may be a size, a place or a brightness.

    @staticmethod
    def suits(targets: Any, kind: str | None) -> bool:
        return kind is not None and targets.ndim < 3

    @staticmethod
    def can_score(loss: object) -> bool:
        return isinstance(loss, nn.MSE | nn.Huber) or loss is ops.mse or loss is ops.huber

    def measure(self, targets: Any, are_all: bool) -> dict[str, Any]:
        rows = as_rows(np.asarray(targets, np.float64))
        return (
            {"means": rows.mean(0).tolist(), "deviations": rows.std(0).tolist()} if are_all else {}
        )

    def standardizing(self, targets: Any) -> tuple[Array, Array]:
        means, deviations = (
            np.array(own, np.float32) for own in self.measure(targets, True).values()
        )
        return means, np.where(deviations > 1e-30, deviations, np.float32(1))

    def taught(self, target: Any, output: Shape | None) -> Any:
        values = target.astype(np.float64)
        if self.shift is not None and self.scale is not None:
            values = ((as_rows(values) - self.shift) / self.scale).reshape(target.shape)
        return like_outputs(values, output)

    def mean_loss(self, outputs: Array, target: Array) -> tuple[float, int]:
        return float(ops.huber(outputs, target.astype(outputs.dtype))), len(target)

    def count(self, portion: Portion, outputs: Array) -> Counted:
        return Counted(np.hstack([as_rows(portion.target), as_rows(outputs)], dtype=np.float64))

    def scores(self, counted: Counted) -> Scores:
        truths, guesses = np.hsplit(counted.facts, 2)
        means = np.array(self.measured.get("means") or truths.mean(0))
        return ValueScores(list(map(self.name_of, range(len(means)))), truths, guesses, means)

    def answers(self, outputs: Array) -> list[Prediction]:
        rows = as_rows(outputs).tolist()
        return [Prediction(values={self.name_of(n): x for n, x in enumerate(row)}) for row in rows]

    def mistakes(self, target: Array, outputs: Array) -> Array:
        sizes = np.array(self.measured.get("deviations") or 1.0)
        errors = abs(as_rows(outputs) - as_rows(target)) / np.where(sizes > 0, sizes, 1)
        found: Array = errors.mean(1)
        return found

    def told(self, target: Array) -> str:
        return listed(map(amount, np.ravel(target).tolist()), _TOLD_VALUES)

    def said(self, outputs: Array) -> str:
        return self.told(outputs)

    def support(self, outputs: Array, column: int) -> Array:
        """The first sample is the one to stay near."""
        values = as_rows(outputs)[:, column]
        found: Array = -abs(values - values[0])
        return found

    def pictures(self, restore: Restore) -> Pictures:
        made = RowPictures(self, restore)
        made.marks_mistakes = False
        return made


class ValueScores(Scores):
    """The relative error is each value's error over that of guessing its mean, averaged."""

    amounts = frozenset([ERROR])

    def __init__(self, names: Sequence[str], truths: Array, guesses: Array, means: Array) -> None:
        self._names, self._errors, self._plain = names, abs(guesses - truths), abs(means - truths)
        squares = np.square(self._errors).mean(0)
        self._columns = {
            ERROR: self._errors.mean(0),
            _GUESSING: self._plain.mean(0),
            "root mean square error": np.sqrt(squares),
            "R2": 1 - shares(squares, truths.var(0)),
        }
        self.figures = self.weighted(np.ones(len(truths)))
        self.merit = -self.figures.get(RELATIVE, self._columns[ERROR].mean())

    def weighted(self, weights: Array) -> Mapping[str, float]:
        errors, plain = (
            (weights[:, None] * own).sum(0) / weights.sum() for own in (self._errors, self._plain)
        )
        # Errors in different units have no mean.
        found = {ERROR: float(errors[0])} if len(errors) == 1 else {}
        return found | ({RELATIVE: mean(shares(errors, plain))} if plain.any() else {})

    def verdict(self, split: str, where: str) -> list[str]:
        title, figure = next(iter(self.figures.items()), (RELATIVE, math.nan))
        lines = [f"{split} {title} {self.shown(title, figure)} {where}"]
        for name, own in list(by_name(self._names, self._columns).items())[:_TOLD_VALUES]:
            errors = f"{amount(own[ERROR])}, and {_GUESSING} by {amount(own[_GUESSING])}"
            lines.append(f"{name}: on average the model is off by {errors}")
        return lines + [f"this is no better than {_GUESSING}"] * (
            self.figures.get(RELATIVE, 1) >= 1
        )

    def breakdown(self) -> Breakdown:
        return Breakdown("value", "R2", by_name(self._names, self._columns))

    def tables(self, more: Mapping[str, Array]) -> list[str]:
        rows = [
            [name, *("-" if x is None else amount(x) for x in own.values())]
            for name, own in by_name(self._names, self._columns).items()
        ]
        return [table([["value", *self._columns], *rows], left=1)]

    def report(self, more: Mapping[str, Array]) -> dict[str, Any]:
        return {"per_value": as_keyed(by_name(self._names, self._columns))}
