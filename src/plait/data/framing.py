"""Choosing the size that a data set is read at, and how its pictures are fitted to that."""

from __future__ import annotations

import math
import statistics
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from plait.core import options
from plait.core.errors import DataError, InvalidArgument
from plait.data import lazy
from plait.data.pixels import bands, pictures
from plait.data.pixels.frame import Frame
from plait.data.preprocessing import MAX_SIDE, Preprocessing
from plait.data.readers.reading import Part

# Files that share a size up to _KEPT_SIDE keep it. Others get at most _USUAL_SIDE**2 pixels.
_KEPT_SIDE, _USUAL_SIDE = 256, 128
# Networks halve a side several times, so a long strip is not made thinner than this.
_LEAST_SIDE = 32
_SAMPLED_FILES, _SAMPLED_TIFFS = 200, 15
# Proportions that differ by less than this factor count as the same.
_ALIKE = 1.1
AUTO = "auto"


class Wishes(NamedTuple):
    """The options of `load` that bear on the pixels."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    preprocessing: Preprocessing | None = None
    crop: bool | float | None = None
    alpha: str | None = None
    patch: tuple[int, int] | str | None = None

    @staticmethod
    def checked(
        who: str, size: Any, channels: Any, model: Any, crop: Any, alpha: Any, patch: Any = None
    ) -> Wishes:
        if model is not None:
            if not isinstance(model, Preprocessing):
                raise InvalidArgument(f"{who}: preprocessing is {model!r}; expected one")
            if channels not in (None, len(model.mean)):
                raise InvalidArgument(f"{who}: channels is {channels}, unlike the preprocessing's")
            channels = len(model.mean)
        if size is not None:
            size = options.integers(who, "size", size, 2)
        if longest := max(size or (model and model.size) or (0,)):
            options.integer(who, "size", longest, most=MAX_SIDE)
        if channels is not None:
            channels = options.integer(who, "channels", channels, most=bands.MAX_BANDS)
        if not isinstance(crop, bool | None):
            crop = options.number(who, "crop", crop, 0.01, 1)
        if alpha is not None:
            options.choice(who, "alpha", alpha, bands.ALPHAS)
        if patch is not None and patch != AUTO:
            patch = options.integers(who, "patch", patch, 2)
            options.integer(who, "patch", max(patch), most=MAX_SIDE)
            if size is not None:
                raise InvalidArgument(f"{who}: patches are cut from whole images; leave out size")
        return Wishes(size, channels, model, crop, alpha, patch)


def frame_for(part: Part, wishes: Wishes) -> Frame:
    """The frame that suits the part, as far as the caller has not chosen."""
    model, size = wishes.preprocessing, wishes.size
    crop = model.crop if model and not model.may_change and not part.has_masks else None
    if wishes.crop is not None:
        own = (model and model.crop) or 1.0
        crop = own if wishes.crop is True else wishes.crop or None
    if crop and part.has_masks and (not model or model.may_change or crop != model.crop):
        raise InvalidArgument(
            f"{part.origin}: it has masks, which cover the whole frame; leave out crop"
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        if size is None and model and model.size:
            is_free = model.may_change == "size" and crop is None
            size = _proportioned(model.size, sizes := _sizes(part)) if is_free else model.size
            if is_free and part.has_masks and not model.tiled:  # Resizing would blur their edges.
                size = _shared_size(sizes) or size
        elif size is None:
            size = _natural_size(_sizes(part)) if isinstance(part.images, list) else _sizes(part)[0]
        if model:
            alpha = wishes.alpha or model.alpha
            return replace(model, size=size, crop=crop, alpha=alpha).frame(part.origin)
        keeps_bands = wishes.channels not in (None, 1, 3)
        if wishes.channels is None and isinstance(part.images, list):
            keeps_bands = _have_data_bands(part.images)
    return Frame(size, crop, alpha=wishes.alpha, keeps_bands=keeps_bands)


def _sizes(part: Part) -> list[tuple[int, int]]:
    if not isinstance(part.images, list):
        return [(part.images.shape[2], part.images.shape[3])]
    sampled = (part.images[n] for n in lazy.spread(len(part.images), _SAMPLED_FILES))
    return list(filter(None, map(pictures.size_of, sampled))) or [(1, 1)]


def _shared_size(sizes: Sequence[tuple[int, int]]) -> tuple[int, int] | None:
    usual, count = Counter(sizes).most_common(1)[0]
    return usual if 2 * count > len(sizes) and max(usual) <= _KEPT_SIDE else None


def _natural_size(sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
    return _shared_size(sizes) or _shaped(
        min(statistics.median_low(map(math.prod, sizes)), _USUAL_SIDE**2), sizes
    )


def _proportioned(size: tuple[int, int], sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """As many pixels as `size` has, in the proportions of the images."""
    is_alike = 1 / _ALIKE < _proportions(sizes) / _proportions([size]) < _ALIKE
    return size if is_alike else _shaped(math.prod(size), sizes)


def _proportions(sizes: Sequence[tuple[int, int]]) -> float:
    """The median of width over height. Half upright and half on their side make a square."""
    return math.exp(statistics.median(math.log(max(w, 1) / max(h, 1)) for h, w in sizes))


def _shaped(pixels: int, sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
    side, ratio = math.sqrt(pixels), _proportions(sizes)
    least = min(_LEAST_SIDE, side, statistics.median_low(map(min, sizes)))
    stretch = min(max(math.sqrt(ratio), least / side), side / max(least, 1))
    step = 8 if min(side / stretch, side * stretch) >= 2 * _LEAST_SIDE else 1
    height, width = (
        min(max(round(x / step) * step, 1), MAX_SIDE) for x in (side / stretch, side * stretch)
    )
    return height, width


def _have_data_bands(paths: Sequence[Path]) -> bool:
    """Whether most files are TIFFs with a band that is no colour and no transparency."""
    sampled, found = [paths[n] for n in lazy.spread(len(paths), _SAMPLED_TIFFS)], []
    tiffs = [path for path in sampled if path.suffix.lower() in (".tif", ".tiff")]
    for path in tiffs if 2 * len(tiffs) > len(sampled) else ():
        with suppress(DataError), pictures.opened(path) as file:
            picture = pictures.read(file)
            if picture.values.shape[2] not in (1, 3):
                found.append(picture.has_data_bands)
    # A band of data looks like transparency in some files, so a quarter of them is enough.
    return 2 * len(found) > len(sampled) and 4 * sum(found) >= len(found)
