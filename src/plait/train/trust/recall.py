"""Finding the threshold for a wanted recall on one split, and trying it on another."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.core.tables import table
from plait.train.tasks.ranking import Ranking
from plait.train.trust.intervals import LEVEL, Units, intervals

_RECALL = "recall"


class Chances(NamedTuple):
    """For each sample and class: whether it has that class, and the model's probability."""

    truths: Array
    chances: Array
    counts: Array  # Whether each sample has a label that is not ignored.

    def ranking(self, column: int) -> Ranking:
        return Ranking(self.truths[self.counts, column], self.chances[self.counts, column])

    def at(self, column: int, threshold: float) -> dict[str, Any]:
        true, given = (
            self.truths[self.counts, column],
            self.chances[self.counts, column] >= threshold,
        )
        return {
            _RECALL: _share(given[true]),
            "precision": _share(true[given]),
            "false_alarms": _share(given[~true]),
            "support": int(true.sum()),
        }


def _share(flags: Array) -> float | None:
    return float(flags.mean()) if len(flags) else None


def thresholds_for(
    wanted: Array, names: Sequence[str], validation: Chances, test: tuple[Chances, Units] | None
) -> dict[str, dict[str, Any]]:
    """`wanted` has a recall, or NaN, for each class."""
    found = dict[str, dict[str, Any]]()
    for n in np.flatnonzero(~np.isnan(wanted)).tolist():
        if not (ranking := validation.ranking(n)).positives:
            continue
        threshold = ranking.threshold_for(wanted[n])
        found[names[n]] = {
            "wanted": float(wanted[n]),
            "threshold": threshold,
            "validation": validation.at(n, threshold),
            "test": test
            and test[0].at(n, threshold) | {"recall_interval": _interval(*test, n, threshold)},
        }
    if not found:
        raise DataError("evaluate: no validation image has that class, so it can have no threshold")
    return found


def _interval(test: Chances, units: Units, column: int, threshold: float) -> Any:
    if not (true := test.truths[:, column] & test.counts).any():
        return None
    are_found = test.chances[true, column] >= threshold
    own = Units(np.unique(units.of[true], return_inverse=True)[1], units.are_groups)

    def figures(weights: Array) -> Mapping[str, float]:
        return {_RECALL: float(weights[are_found].sum() / weights.sum())}

    return intervals(figures, own, lambda _: len(are_found)).get(_RECALL)


def as_text(found: Mapping[str, Mapping[str, Any]]) -> str:
    def cell(figure: float | None) -> str:
        return "-" if figure is None or math.isnan(figure) else f"{figure:.1%}"

    is_tested = all(own["test"] for own in found.values())
    rows = [["class", "wanted recall", "threshold", "validation recall", "of"]]
    rows[0] += ["test recall", f"{LEVEL:.0%} interval", "of"] * is_tested + [
        "precision",
        "false alarms",
    ]
    for name, own in found.items():
        chosen, last = own["validation"], own["test"] or own["validation"]
        row = [
            name,
            cell(own["wanted"]),
            repr(own["threshold"]),
            cell(chosen[_RECALL]),
            f"{chosen['support']:,}",
        ]
        if is_tested:
            interval = " to ".join(map(cell, last["recall_interval"] or [None]))
            row += [cell(last[_RECALL]), interval, f"{last['support']:,}"]
        rows.append([*row, cell(last["precision"]), cell(last["false_alarms"])])
    note = "The thresholds are from validation, and the last five columns from the images above."
    if not is_tested:
        note = "No other images are there to try the thresholds on, so these figures flatter them."
    return f"{table(rows, left=1)}\n{note}"
