"""Covering a large image with overlapping tiles, of which only the middles count."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from plait.core.arrays import Array
from plait.core.layout import ceil_div, round_up
from plait.data.originals import padded

Region: TypeAlias = tuple[slice, slice]
# A network that takes any size gets tiles this large, so that less of its work is overlap.
_LARGE_SIDE, _STEP = 512, 64


class ImageTile(NamedTuple):
    """It is `cut` from the image. Its part `kept` gives the answers for the image's `place`."""

    shape: tuple[int, int]
    cut: Region
    kept: Region
    place: Region

    def of(self, values: Array) -> Array:
        """For (H, W, ...)."""
        return padded(values[self.cut], self.shape)


@dataclass(frozen=True)
class Tiler:
    """For a model that has learned from patches of this size."""

    patch: tuple[int, int]
    takes_any_size: bool

    def tiles(self, size: tuple[int, ...]) -> list[ImageTile]:
        along: list[Any] = list(map(self._along, size, self.patch))
        return [ImageTile(*zip(*both, strict=True)) for both in itertools.product(*along)]

    def _along(self, length: int, patch: int) -> list[tuple[int, slice, slice, slice]]:
        side = patch
        if self.takes_any_size:
            side = min(max(patch, _LARGE_SIDE), max(round_up(length, _STEP), patch))
        overlap = 2 * min(patch // 4, side // 8)
        count = max(ceil_div(length - overlap, side - overlap), 1)
        starts = np.linspace(0, max(length - side, 0), count).astype(int).tolist()
        borders = [0, *((a + b + side) // 2 for a, b in itertools.pairwise(starts)), length]
        return [
            (side, slice(at, at + side), slice(low - at, high - at), slice(low, high))
            for at, (low, high) in zip(starts, itertools.pairwise(borders), strict=True)
        ]
