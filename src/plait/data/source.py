"""Where a loaded data set came from, and how it was read."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from plait.core.arrays import Array
from plait.data.division import Division
from plait.data.options import NAMES, Options
from plait.data.readers.reading import Reading
from plait.data.readers.words import TRAIN
from plait.data.samples import Pool, Pools
from plait.data.split import Split

_BESIDE = "beside"


@dataclass(frozen=True)
class Origin:
    """What `load` found out about the files. `share` is its option `hold_out`."""

    path: Path
    options: Options
    share: float | None
    reading: Reading
    pools: Pools
    division: Division

    @property
    def skipped(self) -> tuple[str, ...]:
        return *self.reading.skipped, *self.pools.skipped

    @property
    def trained_groups(self) -> list[str]:
        pool, chosen = self.division.members[TRAIN]
        return list(itertools.compress(pool.groups, chosen))

    def remembered(self) -> dict[str, Any]:
        """The options for a run to keep, with the values that were found to be ignored.

        Paths are relative to the data set. A path that leads out of it applies later only to a data
        set of the same name.
        """
        kept = self.options.given() | self.reading.paths
        if self.pools.ignored:
            kept.setdefault("ignore", self.pools.ignored)
        return kept | ({_BESIDE: _name(self.path)} if any(map(_is_outside, kept.values())) else {})


def recalled(remembered: Mapping[str, Any], path: Path, given: Options) -> dict[str, Any]:
    """Those of a run's options that hold for this data set, and that are not given anew."""
    is_same = remembered.get(_BESIDE) == _name(path)
    return {
        name: value
        for name, value in remembered.items()
        if name in NAMES and name not in given.given() and (is_same or not _is_outside(value))
    }


def _is_outside(value: object) -> bool:
    return isinstance(value, str) and value.startswith("../")


def _name(path: Path) -> str:
    return Path(os.path.abspath(path)).name


def split_of(pool: Pool, chosen: Array) -> Split:
    files = list(map(pool.name, range(len(pool.rows))))
    groups = pool.groups if pool.part.groups else None
    split = Split(pool.images, pool.targets.labels, groups=groups, files=files)
    return split if chosen.all() else split.take(np.flatnonzero(chosen))
