"""Masks as run lengths: pairs of a first pixel, counted from 1, and a number of pixels."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError

BACKGROUND = "0"
_RUNS = re.compile(r"[0-9]{1,12}(?: +[0-9]{1,12})++")
_BLANK = "", "-1", "nan"


class Runs(NamedTuple):
    """Pixels are numbered along "rows" or down "columns". A piece is a class and its spans."""

    order: str
    pieces: list[tuple[str, Array]]

    @property
    def end(self) -> int:
        return max(int(runs.max(initial=0)) for _, runs in self.pieces)

    @property
    def names(self) -> set[str]:
        return {BACKGROUND, *(name for name, runs in self.pieces if len(runs))}


def _some(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if cell.lower() not in _BLANK][:20]


def are_rising(cells: Sequence[str]) -> bool:
    starts = [list(map(int, cell.split()[::2])) for cell in _some(cells)]
    return all(own == sorted(own) for own in starts)


def are_runs(cells: Sequence[str], title: str) -> bool:
    some = _some(cells)
    if not some or not all(_RUNS.fullmatch(x) and len(x.split()) % 2 == 0 for x in some):
        return False
    is_long = len(set(some)) == len(some) and max(len(cell.split()) for cell in some) >= 4
    is_titled = re.search("rle|encod|mask|annot|segment|pixels", title.lower()) is not None
    return is_titled or (is_long and are_rising(some))


def parsed(where: str, text: str) -> Array:
    if text.lower() in _BLANK:
        return np.empty((0, 2), np.int64)
    if not _RUNS.fullmatch(text) or len(numbers := np.array(text.split(), np.int64)) % 2:
        raise DataError(f"{where}: its mask is not pairs of a first pixel and a length")
    starts = np.maximum(numbers[::2] - 1, 0)
    return np.stack([starts, starts + numbers[1::2]], 1)


def drawn(runs: Runs, size: tuple[int, int], labels: Mapping[str, int]) -> Array:
    """The labels of an image of `size`."""
    flat = np.full(size[0] * size[1], labels[BACKGROUND], np.uint8)
    for name, spans in runs.pieces:
        for start, end in spans.tolist():
            flat[start:end] = labels[name]
    return flat.reshape(size) if runs.order == "rows" else flat.reshape(size[::-1]).T
