"""Telling by their content whether files could be masks."""

import enum
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.data.pixels import masks, pictures
from plait.data.pixels.frame import Frame
from plait.data.pixels.masks import MAX_CLASSES

_FEW_VALUES, _FLAT_SHARE = 32, 0.5
_LOOKED_AT_SIDE, _COMPARED_SIDE = 256, 48
# Thin soft lines have far more edge than middle, and leave nearly all of the mask dark.
_EDGES_OF_LINES, _DARK_AROUND_LINES = 4, 0.85
# An image is this much steeper at the edges of its mask than elsewhere.
_STEEPER = 1.2
# An image whose neighbouring pixels correlate less than this is noise, with no shapes to follow.
_LEAST_CORRELATION = 0.5


class Look(enum.Enum):
    """`BLANK` is one grey and `TINT` one colour. `SOFT` has two levels, blurred.

    `CRISP` has flat regions, and `GRAINY` just few values.
    """

    BLANK = enum.auto()
    TINT = enum.auto()
    CRISP = enum.auto()
    GRAINY = enum.auto()
    SOFT = enum.auto()
    OTHER = enum.auto()


class Fit(enum.Enum):
    """Whether masks' edges follow their images' edges. `MISSHAPEN` masks have other proportions."""

    FOLLOWS = enum.auto()
    STRAYS = enum.auto()
    UNKNOWN = enum.auto()
    MISSHAPEN = enum.auto()


def _codes(path: Path) -> tuple[Array, bool]:
    with pictures.opened(path) as file:
        stored, table, is_lossy = masks.read(file, _LOOKED_AT_SIDE)
    return stored if table is None else table[stored], is_lossy


def look_of(path: Path) -> Look:
    try:
        codes, is_lossy = _codes(path)
    except DataError:
        return Look.OTHER
    # A few rows of a photo have too many values already.
    if len(masks.distinct(codes[:: len(codes) // 16 + 1])) > 16 * MAX_CLASSES:
        return Look.OTHER
    note = masks.surveyed(codes, is_lossy)
    count = len(note.values or range(MAX_CLASSES + 1))
    is_flat = max((x[1:] == x[:-1]).sum() / x.size for x in (codes, codes.T)) > _FLAT_SHARE
    if count == 1:
        return Look.BLANK if codes.max() < masks.COLOUR else Look.TINT
    is_few = count <= min(_FEW_VALUES, codes.size**0.5 / 2)
    is_solid = count <= MAX_CLASSES and is_flat and 2 * len(note.solid) > count
    if not is_lossy and (is_few or is_solid):
        return Look.CRISP if is_flat else Look.GRAINY
    is_dark = is_lossy and not any(note.shades) and max(note.ends) < masks.NEAR
    is_lines = note.shades[0] > _DARK_AROUND_LINES * codes.size
    has_two = masks.has_two_levels(note.shades, _EDGES_OF_LINES if is_lines else 1.5)
    return Look.SOFT if is_dark or (has_two and (is_lossy or is_flat)) else Look.OTHER


def fit_of(pairs: Sequence[tuple[Path, Path]]) -> Fit:
    """Judges by a few pairs of an image and its mask."""
    ratios, is_resized = [], False
    for image, mask in pairs:
        with suppress(DataError):
            (height, width), own = (pictures.size_of(path) or (1, 1) for path in (image, mask))
            if not is_alike((height, width), own):
                return Fit.MISSHAPEN
            is_resized |= own != (height, width)
            frame = Frame((min(height, _COMPARED_SIDE), min(width, _COMPARED_SIDE)))
            light = frame.decode(image)[0].astype(np.float64)
            drawn = frame.fitted(masks.colours(_codes(mask)[0]).astype(np.float32))
            slope, edges = _slope(light), _slope(drawn) > np.ptp(drawn) / 4
            has_shapes = np.mean(slope**2) < 4 * (1 - _LEAST_CORRELATION) * light.var((0, 1)).mean()
            if edges.any() and not edges.all() and slope.any():
                ratios.append((slope[edges].mean() / (slope[~edges].mean() + 1e-9), has_shapes))
    if ratios and np.median([ratio for ratio, _ in ratios]) > _STEEPER:
        return Fit.FOLLOWS
    is_told = 2 * sum(has_shapes for _, has_shapes in ratios) > len(pairs)
    return Fit.STRAYS if is_told or is_resized else Fit.UNKNOWN


def _slope(values: Array) -> Array:
    down, across = values[1:, :-1] - values[:-1, :-1], values[:-1, 1:] - values[:-1, :-1]
    slope: Array = np.sqrt((down**2 + across**2).mean(2))
    return slope


def is_alike(image: Sequence[int], mask: Sequence[int]) -> bool:
    """A mask may have another size than its image, but not other proportions."""
    return abs(image[0] * mask[1] / (image[1] * mask[0]) - 1) < 0.02
