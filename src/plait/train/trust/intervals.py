"""How far a figure might move on other images of the same kind."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from plait.core.arrays import Array
from plait.data import Split

LEVEL = 0.95
_Z = NormalDist().inv_cdf((1 + LEVEL) / 2)
# A large set is resampled less often, for about this many values in all.
_FEWEST, _MOST, _VALUES = 200, 2000, 50_000_000


class Units(NamedTuple):
    """What is resampled: each group, and each sample that is in none. `of` has each sample's."""

    of: Array
    are_groups: bool

    @staticmethod
    def in_split(split: Split) -> "Units":
        numbers = dict[object, int]()
        groups = [""] * len(split) if split.groups is None else split.groups
        keys = ((n,) if group in ("", None) else group for n, group in enumerate(groups))
        found = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
        return Units(found, len(numbers) < len(split))

    @property
    def size(self) -> int:
        return int(self.of.max()) + 1


def intervals(
    figures: Callable[[Array], Mapping[str, float]],
    units: Units,
    trials: Callable[[str], float | None],
    amounts: Collection[str] = (),
    width: int = 1,
) -> dict[str, tuple[float, float]]:
    """`figures` takes a weight for each sample. `trials` and `amounts` are as `Scores` has them.

    Resampling finds no spread where nothing was wrong, and too little among few samples. So a share
    gets at least Wilson's interval. `width` is the number of values that a sample's figures take.
    """
    if (count := units.size) < 2:
        return {}
    random, drawn = np.random.default_rng(0), defaultdict[str, list[float]](list)
    for _ in range(min(max(_VALUES // (len(units.of) * width), _FEWEST), _MOST)):
        times = np.bincount(random.integers(count, size=count), minlength=count)
        for title, figure in figures(times[units.of].astype(np.float64)).items():
            drawn[title].append(figure)
    found, tail = {}, _tail(count)
    for title, figure in figures(np.ones(len(units.of))).items():
        low, high = np.quantile([figure, *drawn[title]], [tail, 1 - tail]).tolist()
        worth = trials(title)
        if low == high and title not in amounts and figure in (0, 1):
            worth = min(worth or count, count)
        wilson = _wilson(figure, worth) if worth else (figure, figure)
        found[title] = float(min(low, wilson[0])), float(max(high, wilson[1]))
    return found


def _tail(count: int) -> float:
    """The share to cut at each end. It is less among few units (Hesterberg's expanded interval)."""
    free = count - 1
    student = _Z + (_Z**3 + _Z) / (4 * free) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * free**2)
    return NormalDist().cdf(-math.sqrt(count / free) * student)


def _wilson(share: float, trials: float) -> tuple[float, float]:
    more = _Z**2 / trials
    half = math.sqrt(max(share * (1 - share), 0) * more + more**2 / 4)
    middle = share + more / 2
    return max((middle - half) / (1 + more), 0), min((middle + half) / (1 + more), 1)
