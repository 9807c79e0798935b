"""TIFF files that Pillow would not read in full: those with many bits or many bands."""

import io
import itertools
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from plait.core.arrays import Array
from plait.core.extras import missing
from plait.data.pixels.bands import MAX_BANDS, MAX_PIXELS, Picture, moves_of

_STARTS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_PREMULTIPLIED, _ALPHA = 1, 2
_ORIENTATION = 274
_MAX_VALUES = 4 * MAX_PIXELS


@contextmanager
def _opened(file: io.BufferedReader) -> Iterator[Any]:
    """None for another format. The file is left at its start."""
    if file.peek(4)[:4] not in _STARTS:
        yield None
        return
    import tifffile  # Only here, since importing it takes a while.

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # A fault is raised, or harmless.
    try:
        with tifffile.TiffFile(file, name="image.tif", _multifile=False) as tiff:
            yield tiff
    finally:
        file.seek(0)


def _is_described(tiff: Any) -> bool:
    """Whether the file says what its pages are."""
    return bool(tiff.is_shaped or tiff.is_imagej or tiff.is_ome)


def _stack(tiff: Any) -> tuple[Any, tuple[int, int, int]] | None:
    """Pages that are the bands of a picture, with the axes of its rows, columns and bands.

    Other pages are frames.
    """
    if not _is_described(tiff) or tiff.pages.first.samplesperpixel > 1:
        return None
    series = tiff.series[0]
    if "C" in series.axes:
        rows, columns, bands = map(series.axes.index, "YXC")
        return series, (rows, columns, bands)
    axes = [n for n, length in enumerate(series.shape) if length > 1]
    if len(axes) != 3 or series.axes[axes[0]] not in "QS":
        return None
    # An array that was saved as it is, with its bands first or last. Pictures tend to be square.
    (a, b, c), (first, middle, last) = axes, (series.shape[n] for n in axes)
    is_last = first == middle != last or (middle != last and last < first)
    return series, (a, b, c) if is_last else (b, c, a)


def _size(tiff: Any) -> tuple[int, int]:
    page, stack = tiff.pages.first, _stack(tiff)
    size = (
        [stack[0].shape[n] for n in stack[1][:2]] if stack else [page.imagelength, page.imagewidth]
    )
    height, width = map(int, size[::-1] if _orientation(page) > 4 else size)
    return height, width


def _orientation(page: Any) -> int:
    value = page.tags.valueof(_ORIENTATION, 1)
    return int(value) if value in range(1, 9) else 1


def size_of(file: io.BufferedReader) -> tuple[int, int] | None:
    with _opened(file) as tiff:
        return tiff and _size(tiff)


def has_frames(file: io.BufferedReader) -> bool | None:
    """Whether it holds more than one picture, previews aside. None for another format."""
    with _opened(file) as tiff:
        if tiff is None:
            return None
        first = tiff.pages.first
        stack = _stack(tiff) if first.photometric <= _RGB else None
        plane = first.size // first.imagedepth
        values = math.prod(stack[0].shape[n] for n in stack[1]) if stack else plane
        # A volume, or a long series, may lie behind a single page.
        if (tiff.series[0] if _is_described(tiff) else first).size > values:
            return True
        others = itertools.islice(tiff.pages, math.ceil(values / max(first.size, 1)), None)
        return not all(_is_preview(page.keyframe, first) for page in others)


def _is_preview(page: Any, first: Any) -> bool:
    """Thumbnails and the levels of a pyramid are not always marked as such."""
    sides = (page.imagelength, first.imagelength), (page.imagewidth, first.imagewidth)
    return page.is_reduced or page.is_mask or all(2 * own <= whole + 1 for own, whole in sides)


def read(file: io.BufferedReader) -> Picture | None:
    """None for another format, and for a TIFF that Pillow reads just as well."""
    with _opened(file) as tiff:
        if tiff is None:
            return None
        page, stack = tiff.pages.first, _stack(tiff)
        samples, marks = page.samplesperpixel, tuple(map(int, page.extrasamples))
        is_marked = samples in (2, 4) and marks in ((_ALPHA,), (_PREMULTIPLIED,))
        is_plain = samples == 1 or (
            page.photometric == _RGB and marks in ((), (_ALPHA,)) and samples == 3 + len(marks)
        )
        is_shallow = np.max(page.bitspersample) <= 8 and page.sampleformat == 1
        is_ordinary = is_plain and is_shallow and not stack
        if page.photometric > _RGB or (is_ordinary and not tiff.is_bigtiff):
            return None
        size, source = _size(tiff), stack[0] if stack else page
        pixels = math.prod(size)
        if pixels > MAX_PIXELS or source.size > min(_MAX_VALUES, MAX_BANDS * pixels):
            raise ValueError(
                f"its shape is {source.shape}; the limits are {MAX_PIXELS:,} pixels, {MAX_BANDS} "
                f"bands and {_MAX_VALUES:,} values"
            )
        values = _decoded(file, page, stack)
        has_data = page.photometric == _RGB and samples > 3
        extra = "marked" if is_marked else "data" if has_data else None
        if page.photometric == _WHITE_IS_ZERO:
            white = {"f": 1, "i": -1}.get(values.dtype.kind, 2**page.bitspersample - 1)
            values = values.copy()
            values[..., : samples - is_marked] = white - values[..., : samples - is_marked]
        return Picture(values, size, extra)


def _decoded(file: io.BufferedReader, page: Any, stack: Any) -> Array:
    """Upright, as (H, W, C)."""
    from tifffile import TIFF

    has_codec = page.compression in TIFF.DECOMPRESSORS and page.predictor in TIFF.UNPREDICTORS
    if not has_codec or page.bitspersample % 8:
        return _by_pillow(file, page, stack)
    if stack:
        values = np.moveaxis(stack[0].asarray(maxworkers=1), stack[1], (-3, -2, -1))
        values = values[(0,) * (values.ndim - 3)]
    else:
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # Planes, rows, columns, samples.
        values = np.concatenate(list(planes), -1)
    if values.dtype.kind not in "uif":
        raise ValueError(f"its values are {values.dtype}")
    is_sideways, flips = moves_of(_orientation(page))
    upright: Array = np.flip(values.transpose(1, 0, 2) if is_sideways else values, flips)
    return upright


def _by_pillow(file: io.BufferedReader, page: Any, stack: object) -> Array:
    """For compressions that tifffile needs a large package for. Pillow does the usual bands."""
    from PIL import Image

    is_deep = page.samplesperpixel == 1 and page.dtype.str[1:] in ("u2", "i2", "i4", "f4")
    is_shallow = (
        page.dtype == np.uint8
        and page.photometric != _WHITE_IS_ZERO
        and (page.samplesperpixel in (1, 3) or page.extrasamples == (_ALPHA,))
    )
    if not all(x == 1 or hasattr(x, "name") for x in (page.compression, page.predictor)):
        raise ValueError("its compression is unknown")
    if stack or not (is_deep or is_shallow):
        raise missing("imagecodecs", "tiff")
    file.seek(0)
    with Image.open(file, formats=["TIFF"]) as image:
        return np.atleast_3d(np.asarray(image)).astype(page.dtype.newbyteorder("="))
