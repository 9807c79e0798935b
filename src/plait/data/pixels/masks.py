"""Decoding a mask, and noting which values it has and how they lie.

A value's *code* is the grey or the whole number itself, and for a colour `COLOUR` + 0xRRGGBB.
"""

from __future__ import annotations

import enum
import io
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.data.pixels import pictures, tiff
from plait.data.pixels.frame import Frame

MAX_CLASSES = 200
COLOUR = 1 << 24
# Colours that differ by up to this in each channel may be one colour with JPEG's noise.
NOISE = 48
_FLAT_IN_JPEG, _LEAST_FLAT = 24, 6
_FEW_VALUES, _FLAT_SHARE = 32, 0.5
_LOOKED_AT_SIDE = 256


class MaskNote(NamedTuple):
    """`values` is None if there are too many. `solid` has those that fill 3x3 pixels somewhere.

    `ends` has the commonest dark code and the commonest bright one, and `shades` counts the pixels
    near the one, between them, and near the other. `palette` pairs indices with codes.
    """

    size: tuple[int, int]
    checksum: int
    values: list[int] | None
    solid: list[int]
    ends: tuple[int, int]
    shades: tuple[int, int, int]
    is_lossy: bool
    palette: list[tuple[int, int]] | None = None


class Look(enum.Enum):
    BLANK = enum.auto()
    CRISP = enum.auto()
    SOFT = enum.auto()
    OTHER = enum.auto()


def decode(path: Path, frame: Frame) -> tuple[Array, MaskNote]:
    """Codes as (H, W, 1); or indices, if the note has a palette."""
    with pictures.opened(path) as file:
        stored, table, is_lossy = _read(file)
        note = surveyed(stored if table is None else table[stored], is_lossy)
        if table is not None:
            note = note._replace(palette=[(n, int(table[n])) for n in distinct(stored).tolist()])
        return frame.fitted_exactly(stored)[..., None], note


def _read(file: io.BufferedReader, enough: int | None = None) -> tuple[Array, Array | None, bool]:
    """Its codes; or its indices, with the code of each. And whether its format blurs them."""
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
                return np.asarray(pictures.turned(image, pictures.turn_of(image))), table, False
        picture = pictures.read(file, enough)
    return _codes(picture.values), None, is_lossy


def _codes(values: Array) -> Array:
    """From (H, W, C). What is transparent is black, unless only that tells the pixels apart."""
    if values.shape[2] in (2, 4) and values.dtype == np.uint8:
        colours, alpha = values[..., :-1], values[..., -1:]
        is_cut_out = not colours.any() and alpha.min() < 255 and values.shape[0] > 1
        values = (
            alpha
            if is_cut_out
            else ((colours * alpha.astype(np.uint16) + 127) // 255).astype(np.uint8)
        )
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
    if not (np.abs(first) < COLOUR).all() or (first != first.round()).any():
        raise ValueError("a mask's values must be whole numbers")
    return np.where(first == 65535, 255, first).astype(np.int32)


def distinct(codes: Array) -> Array:
    """Masks have long runs, which need no sorting."""
    flat = codes.ravel()
    return np.unique(np.concatenate([flat[:1], flat[1:][flat[1:] != flat[:-1]]]))


def colours(codes: Array) -> Array:
    """As (..., 3)."""
    codes = np.asarray(codes, np.int32)[..., None]
    return np.where(codes < COLOUR, codes, codes >> np.array([16, 8, 0]) & 255)


def distance(codes: Array, others: Array) -> Array:
    """From each code to each of the others, in the channel that differs most."""
    found: Array = np.abs(colours(codes)[..., None, :] - colours(others)).max(-1)
    return found


def _brightness(codes: Array) -> Array:
    if codes.max() < COLOUR:
        return codes
    brightest = np.maximum(np.maximum(codes >> 16 & 255, codes >> 8 & 255), codes & 255)
    return np.where(codes < COLOUR, codes, brightest)


def _around(values: Array, combine: np.ufunc) -> Array:
    """Combines each 3x3 square."""
    rows = combine(combine(values[:-2], values[1:-1]), values[2:])
    squares: Array = combine(combine(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])
    return squares


def _commonest(codes: Array) -> int:
    values, counts = np.unique(codes[:: len(codes) // 4096 + 1], return_counts=True)
    return int(values[counts.argmax()])


def surveyed(codes: Array, is_lossy: bool = False) -> MaskNote:
    """For (H, W)."""
    values, light = distinct(codes), _brightness(codes)
    compared = light if is_lossy else codes
    spread = _around(compared, np.maximum) - _around(compared, np.minimum)
    flat = codes[1:-1, 1:-1][spread <= _FLAT_IN_JPEG * is_lossy]
    low, high = int(light.min()), int(light.max())
    dark, bright = light <= low + (high - low) // 4, light >= high - (high - low) // 4
    counts = np.count_nonzero(dark), np.count_nonzero(bright)
    return MaskNote(
        (codes.shape[0], codes.shape[1]),
        zlib.crc32(codes.astype(np.int32).tobytes()),
        values.tolist() if len(values) <= MAX_CLASSES + 1 else None,
        levels(flat, _LEAST_FLAT) if is_lossy else distinct(flat)[: MAX_CLASSES + 2].tolist(),
        (_commonest(codes[dark]), _commonest(codes[bright])),
        (int(counts[0]), codes.size - int(sum(counts)), int(counts[1]))
        if high - low > NOISE
        else (0, 0, 0),
        is_lossy,
    )


def levels(codes: Array, least: int = 1) -> list[int]:
    """The commonest of each cluster of codes that has `least` members, commonest first."""
    values, counts = np.unique(codes, return_counts=True)
    found = list[int]()
    while len(values) and len(found) <= MAX_CLASSES:
        near = distance(values, values[counts.argmax()][None])[:, 0] <= NOISE
        found += [int(values[counts.argmax()])] * bool(counts[near].sum() >= least)
        if counts.max() == 1 and not counts[near].sum() >= least:
            break
        values, counts = values[~near], counts[~near]
    return found


def has_two_levels(shades: tuple[int, int, int]) -> bool:
    """Whether what lies between the dark pixels and the bright ones is just their edges."""
    dark, between, bright = shades
    return 0 < bright and between <= min(1.5 * min(dark, bright), 0.3 * sum(shades))  # noqa: SIM300


def look_of(path: Path) -> Look:
    """Whether a file looks like a mask: few values, or two with noise or soft edges."""
    with suppress(DataError), pictures.opened(path) as file:
        stored, table, is_lossy = _read(file, _LOOKED_AT_SIDE)
        codes = stored if table is None else table[stored]
        # A photo's first rows have many values already.
        if len(distinct(codes[:: len(codes) // 16 + 1])) > 16 * MAX_CLASSES:
            return Look.OTHER
        note = surveyed(codes, is_lossy)
        count, flat = (
            len(note.values or range(MAX_CLASSES + 1)),
            np.mean(codes[1:] == codes[:-1]) if len(codes) > 1 else 0,
        )
        if count == 1 or (is_lossy and not any(note.shades) and max(note.ends) < NOISE):
            return Look.BLANK
        is_solid = count <= MAX_CLASSES and flat > _FLAT_SHARE and 2 * len(note.solid) > count
        is_few = count <= min(_FEW_VALUES, codes.size**0.5 / 2)
        if not is_lossy and (is_few or is_solid):
            return Look.CRISP
        if has_two_levels(note.shades) and (is_lossy or flat > _FLAT_SHARE):
            return Look.SOFT
    return Look.OTHER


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
