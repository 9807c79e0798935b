"""Decoding a mask, and noting which values it has and how they lie.

A value's *code* is the grey or the whole number itself, and for a colour `COLOUR` + 0xRRGGBB.
"""

import io
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from plait.core.arrays import Array
from plait.data.pixels import pictures, tiff
from plait.data.pixels.frame import Frame, Note, within

MAX_CLASSES = 200
COLOUR = 1 << 24
# In a JPEG, a flat area varies by at most _FLAT_IN_JPEG, and levels within NEAR count as one.
_FLAT_IN_JPEG, NEAR = 10, 20
_LEAST_FLAT = 6


class MaskNote(NamedTuple):
    """What a mask holds. `values` is None if there are too many. `solid` ones fill a 3x3 square.

    `ends` has the commonest dark code and the commonest bright one. `shades` counts the dark,
    middling and bright pixels. `thin` counts the pixels that have no solid value, and how many of
    them lie on a slope. `palette` pairs indices with codes.
    """

    size: tuple[int, int]
    checksum: int
    values: list[int] | None
    solid: list[int]
    ends: tuple[int, int]
    shades: tuple[int, int, int]
    thin: tuple[int, int]
    is_lossy: bool
    palette: list[tuple[int, int]] | None = None


def decode(path: Path, frame: Frame) -> tuple[Array, MaskNote]:
    """Codes as (H, W, 1); or indices, if the note has a palette."""
    with pictures.opened(path) as file:
        stored, table, is_lossy = read(file)
        if type(frame) is Frame:  # An older run has a frame of its own, and takes the first page.
            pictures.check_single(file)
        note = surveyed(stored if table is None else table[stored], is_lossy)
        if table is not None:
            note = note._replace(palette=[(n, int(table[n])) for n in distinct(stored).tolist()])
        return frame.fitted_exactly(stored)[..., None], note


def whole(path: Path) -> Array:
    """What `decode` gives, but as (H, W) in the file's own size."""
    with pictures.opened(path) as file:
        return read(file)[0]


def unfitted(path: Path, side: int | None) -> tuple[Array, Note]:
    """What `decode` gives, but at its own size, unless its shorter side is beyond `side`."""
    codes = whole(path)
    return Frame(within(codes.shape, side)).fitted_exactly(codes)[..., None], Note(codes.shape[:2])


def read(file: io.BufferedReader, enough: int | None = None) -> tuple[Array, Array | None, bool]:
    """Returns (codes, None, is_lossy), or for a palette file (indices, their codes, False)."""
    is_lossy = False
    if not (picture := tiff.read(file)):
        with pictures.open_image(file) as image:
            # A lossless WebP file has this chunk first, or after its header.
            file.seek(0)
            is_lossy = image.format in ("JPEG", "MPO", "AVIF") or (
                image.format == "WEBP" and b"VP8L" not in file.read(1024)
            )
            if image.mode == "P":
                image.load()
                ramp = image.resize((256, 1), Image.Resampling.NEAREST)
                ramp.putdata(range(256))
                table = _codes(np.asarray(ramp.convert("RGBA")))[0]
                return np.asarray(pictures.upright(image)), table, False
        picture = pictures.read(file, enough)
    return _codes(picture.values), None, is_lossy


def _codes(values: Array) -> Array:
    """From (H, W, C). What is transparent is black, unless all that is drawn is black too."""
    if values.shape[2] in (2, 4) and values.dtype == np.uint8:
        values, alpha = values[..., :-1], values[..., -1:]
        if alpha.any() and alpha.min() < 255:
            blended = ((values * alpha.astype(np.uint16) + 127) // 255).astype(np.uint8)
            # A palette's colours come as one row.
            values = blended if blended.any() or len(values) == 1 else alpha
    first: Array = values[..., 0]
    if values.shape[2] > 1 and not (values == first[..., None]).all():
        if values.dtype != np.uint8 or values.shape[2] != 3:
            raise ValueError(
                "it has several channels of 16 bits, or over three; save masks in grey"
            )
        red, green, blue = (values[..., n].astype(np.int32) for n in range(3))
        return np.where((red == green) & (red == blue), red, COLOUR | red << 16 | green << 8 | blue)
    if first.dtype == np.uint8:
        return first
    if first.dtype.kind == "f" and (first != first.round()).any():
        first = np.rint(first * 255) if first.min() >= 0 and first.max() <= 1 else first
    elif first.max() == 65535 and (distinct(first) > 255).sum() > _LEAST_FLAT:
        first = np.rint(first / 257)  # Soft edges, in 16 bits.
    if not (np.abs(first) < COLOUR).all() or (first != first.round()).any():
        raise ValueError("a mask's values must be whole numbers")
    return np.where(first == 65535, 255, first).astype(np.int32)


def distinct(codes: Array) -> Array:
    """`np.unique`, but faster on masks, since it sorts only one value of each run."""
    flat = codes.ravel()
    return np.unique(np.concatenate([flat[:1], flat[1:][flat[1:] != flat[:-1]]]))


def colours(codes: Array) -> Array:
    """The red, green and blue of each code, as (..., 3)."""
    codes = np.asarray(codes, np.int32)[..., None]
    return np.where(codes < COLOUR, codes, codes >> np.array([16, 8, 0]) & 255)


def distance(codes: Array, others: Array) -> Array:
    """From each code to each of the others, in the channel that differs most."""
    found: Array = np.abs(colours(codes)[..., None, :] - colours(others)).max(-1)
    return found


def _lightness(codes: Array) -> Array:
    """For colours, the channel that varies most."""
    if codes.max() < COLOUR:
        return codes
    shift = 8 * (2 - int(np.ptp(colours(distinct(codes)), axis=0).argmax()))
    return np.where(codes < COLOUR, codes, codes >> shift & 255)


def _around(values: Array, combine: np.ufunc) -> Array:
    """Combines each 3x3 square."""
    rows = combine(combine(values[:-2], values[1:-1]), values[2:])
    squares: Array = combine(combine(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])
    return squares


def _commonest(codes: Array) -> int:
    values, counts = np.unique(codes[:: len(codes) // 4096 + 1], return_counts=True)
    return int(values[counts.argmax()])


def surveyed(codes: Array, is_lossy: bool = False) -> MaskNote:
    """The note for a mask's codes of (H, W)."""
    values, light, inner = distinct(codes), _lightness(codes), codes[1:-1, 1:-1]
    least, most = _around(light, np.minimum), _around(light, np.maximum)
    if is_lossy:
        solid = levels(inner[most - least <= _FLAT_IN_JPEG], max(_LEAST_FLAT, codes.size // 500))
    else:
        if light is codes:
            is_flat = least == most
        else:
            is_flat = _around(codes, np.minimum) == _around(codes, np.maximum)
        solid = distinct(inner[is_flat])[: MAX_CLASSES + 2].tolist()
    is_thin = ~np.isin(inner, solid) if len(solid) < len(values) else np.zeros(inner.shape, bool)
    on_slopes = is_thin & (least < light[1:-1, 1:-1]) & (light[1:-1, 1:-1] < most)
    low, high = int(light.min()), int(light.max())
    dark, bright = light <= low + (high - low) // 4, light >= high - (high - low) // 4
    counts = int(dark.sum()), int((~dark & ~bright).sum()), int(bright.sum())
    return MaskNote(
        (codes.shape[0], codes.shape[1]),
        zlib.crc32(codes.astype(np.int32).tobytes()),
        values.tolist() if len(values) <= MAX_CLASSES + 1 else None,
        solid,
        (_commonest(codes[dark]), _commonest(codes[bright])),
        counts if high - low > NEAR * is_lossy else (0, 0, 0),
        (int(is_thin.sum()), int(on_slopes.sum())),
        is_lossy,
    )


def levels(codes: Array, least: int = 1, near: int = NEAR) -> list[int]:
    """The commonest code of each cluster that has at least `least` members, commonest first."""
    values, counts = np.unique(codes, return_counts=True)
    found = list[int]()
    for _ in range(MAX_CLASSES + 1):
        if not len(values):
            break
        members = distance(values, values[counts.argmax()][None])[:, 0] <= near
        found += [int(values[counts.argmax()])] * bool(counts[members].sum() >= least)
        values, counts = values[~members], counts[~members]
    return found


def has_two_levels(shades: Sequence[int], edges: float = 1.5) -> bool:
    """Whether what lies between the dark pixels and the bright ones is just their edges."""
    dark, between, bright = shades
    return bright > 0 and between <= min(edges * min(dark, bright), 0.3 * sum(shades))


def name_of(code: int) -> str:
    """A grey goes by its value, and a colour as in "#800040"."""
    return str(code) if code < COLOUR else f"#{code - COLOUR:06x}"


def code_of(name: str) -> int | None:
    """The opposite of `name_of`."""
    if re.fullmatch("#[0-9a-fA-F]{6}", name):
        return int(_codes(np.frombuffer(bytes.fromhex(name[1:]), np.uint8).reshape(1, 1, 3))[0, 0])
    if re.fullmatch("-?[0-9]{1,7}", name):
        return 255 if name == "65535" else int(name)
    return None
