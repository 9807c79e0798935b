"""Giving a reader's images one size and one number of channels, and leaving out unreadable ones."""

from __future__ import annotations

import functools
import statistics
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.data import images, lazy
from plait.data.image_cache import DecodedFiles
from plait.data.images import Frame
from plait.data.lazy import Samples
from plait.data.preprocessing import white_of
from plait.data.readers.parts import Part

# Files of one size keep it, up to the first side. Others are made at most the second.
_KEPT_SIDE, _USUAL_SIDE = 256, 128
_SAMPLED_FILES = 200


class Framed(NamedTuple):
    """A part whose images fit a frame. The labels are indices into `names`, if it has those.

    In a part that `is_numbered`, names that are numbers may just count the classes.
    """

    origin: Path
    images: Samples
    labels: Samples
    names: tuple[str, ...] | None
    white: float | None
    is_numbered: bool
    skipped: list[str]


def has_masks(part: Part) -> bool:
    return isinstance(part.labels, list) or part.labels.ndim > 1


def natural_frame(part: Part, size: tuple[int, int] | None, channels: int | None) -> Frame:
    """The frame that suits the part, as far as the caller has not chosen."""
    crop = None if has_masks(part) else 1.0
    if not isinstance(part.images, list):
        return Frame(channels or part.images.shape[1], size or part.images.shape[2:], crop)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        if channels is None:
            headers = (images.header(path, with_size=False) for path in part.images)
            channels = 1 if all(header.is_grey for header in headers if header) else 3
        if size is None:
            sampled = (part.images[n] for n in lazy.spread(len(part.images), _SAMPLED_FILES))
            size = _natural_size([header.size for header in map(images.header, sampled) if header])
    return Frame(channels, size, crop)


def _natural_size(sizes: list[tuple[int, int]]) -> tuple[int, int]:
    usual, count = Counter(sizes or [(1, 1)]).most_common(1)[0]
    if 2 * count > len(sizes) and max(usual) <= _KEPT_SIDE:
        return usual
    side = min(statistics.median_low(map(min, sizes)), _USUAL_SIDE)
    return side, side


def framed(part: Part, frame: Frame) -> Framed:
    if isinstance(part.images, list):
        return _decoded(part, part.images, frame)
    assert not isinstance(part.labels, list)
    pixels: Samples = part.images
    labels: Samples = part.labels
    if not np.isfinite(part.images).all():
        sample = np.isfinite(part.images).all((1, 2, 3)).argmin()
        raise DataError(f"{part.origin}: sample {sample} has a NaN or infinite pixel")
    channels, is_resized = pixels.shape[1], pixels.shape[2:] != frame.size or (frame.crop or 1) < 1
    if channels != frame.channels and {channels, frame.channels} != {1, 3}:
        raise DataError(f"{part.origin}: the images have {channels} channels, not {frame.channels}")
    if is_resized or channels != frame.channels:
        pixels = lazy.transformed(pixels, functools.partial(images.refitted, frame=frame))
    if is_resized and has_masks(part):
        exact = frame._replace(channels=1, interpolation="nearest")
        labels = lazy.transformed(
            labels, lambda masks: images.refitted(masks[:, None], exact)[:, 0].astype(np.int64)
        )
    names = part.names
    if names is None and has_masks(part):
        values = np.unique(part.labels)
        names = tuple(map(str, values))
        labels = lazy.transformed(labels, values.searchsorted)
    return Framed(part.origin, pixels, labels, names, white_of(part.images), True, part.skipped)


def _decoded(part: Part, paths: list[Path], frame: Frame) -> Framed:
    if frame.channels not in (1, 3):
        raise DataError(f"{part.origin}: image files give 1 or 3 channels, not {frame.channels}")
    files = DecodedFiles(paths, frame, images.decode)
    problems = [entry.problem for entry in files.entries]
    if isinstance(part.labels, list):
        masks = DecodedFiles(part.labels, frame._replace(channels=3), images.decode_mask)
        for n, (image, mask) in enumerate(zip(files.entries, masks.entries, strict=True)):
            problems[n] = image.problem or mask.problem
            problems[n] = problems[n] or _mismatch(part.labels[n], image.note, mask.note[0])
    skipped = [*part.skipped, *filter(None, problems)]
    if not len(kept := np.flatnonzero([problem is None for problem in problems])):
        raise DataError(f"{part.origin}: none of its images can be used; for one, {problems[0]}")

    def planes(rows: Array) -> Array:
        return files.pixels_of(rows).transpose(0, 3, 1, 2)

    pixels = lazy.LazyArray(planes, kept, (frame.channels, *frame.size), np.dtype(np.uint8))
    if not isinstance(part.labels, list):
        return Framed(part.origin, pixels, part.labels[kept], part.names, 255.0, False, skipped)
    codes = np.unique([code for n in kept for code in masks.entries[n].note[1]])
    if len(codes) > images.MAX_MASK_CLASSES:
        raise DataError(
            f"{part.origin}: the masks have {len(codes)} different values; there must be one per "
            f"class, and at most {images.MAX_MASK_CLASSES}"
        )

    def indices(rows: Array) -> Array:
        return codes.searchsorted(images.colour_codes(masks.pixels_of(rows)))

    labels = lazy.LazyArray(indices, kept, frame.size, np.dtype(np.int64))
    names = tuple(map(images.colour_name, codes.tolist()))
    return Framed(part.origin, pixels, labels, names, 255.0, False, skipped)


def _mismatch(path: Path, image: tuple[int, int], mask: tuple[int, int]) -> str | None:
    """A mask may have another size than its image, but not other proportions."""
    if abs(image[0] * mask[1] / (image[1] * mask[0]) - 1) < 0.02:
        return None
    return f"{path}: it is {mask[1]}x{mask[0]}, and its image {image[1]}x{image[0]}"
