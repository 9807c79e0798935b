"""A picture's bands, and what becomes of one that may be transparency."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from plait.core.arrays import Array

MAX_PIXELS, MAX_BANDS = 80_000_000, 512
LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)
ALPHAS = "blend", "drop", "band"
# Transparency is mostly all or nothing, and a measured band is not.
_SHARE_AT_THE_ENDS = 0.8


class Picture(NamedTuple):
    """`values` is (H, W, C), of the file's own type. `size` is the file's, upright.

    `extra` describes the bands after grey or RGB: "alpha" for transparency, "marked" for a TIFF's
    band that is marked as transparency but may be infrared, and "data" for unmarked bands.
    """

    values: Array
    size: tuple[int, int]
    extra: str | None

    @property
    def has_data_bands(self) -> bool:
        if self.extra != "marked":
            return self.extra == "data" or (not self.extra and self.values.shape[2] not in (1, 3))
        clear, opaque = (np.mean(self.values[..., -1] == x) for x in (0, _opaque(self.values)))
        return not opaque or bool(clear + opaque < _SHARE_AT_THE_ENDS)


def _opaque(values: Array) -> int:
    return 1 if values.dtype.kind == "f" else int(np.iinfo(values.dtype).max)


def flattened(picture: Picture, alpha: str | None, keeps_bands: bool) -> Array:
    """With `keeps_bands`, a TIFF's further bands are data. `alpha` overrules that for all files."""
    values, extra = picture.values, picture.extra
    has_last = values.shape[2] in (2, 4)
    if alpha == "band":
        if values.shape[2] not in (1, 3):
            return values
        return np.dstack([values, np.full_like(values[..., 0], _opaque(values))])
    if alpha is None and extra != "alpha" and (keeps_bands or not extra):
        return values
    if has_last and (alpha == "blend" or (alpha is None and not picture.has_data_bands)):
        return _on_white(values)
    return values[..., :-1] if has_last else values[..., :3] if extra else values


def _on_white(values: Array) -> Array:
    if values.dtype == np.uint8:
        image = Image.fromarray(values).convert("RGBA")
        blended = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        return np.asarray(blended)[..., : values.shape[2] - 1]
    cover = values[..., -1:].astype(np.float32) / _opaque(values)
    mixed: Array = values[..., :-1] * cover + _opaque(values) * (1 - cover)
    return (mixed if values.dtype.kind == "f" else np.rint(mixed)).astype(values.dtype)


def fits(own: int, channels: int) -> bool:
    return own == channels or {own, channels} == {1, 3} or (own, channels) == (2, 4)


def with_channels(values: Array, channels: int) -> Array:
    """Converts (H, W, C) between grey and colour. The two counts must pass `fits`."""
    own = values.shape[-1]
    if own == channels:
        return values
    if own < channels:
        return values[..., [0, 0, 0, 1][:channels]]
    if values.dtype == np.uint8:
        return np.asarray(Image.fromarray(values).convert("L"))[..., None]
    grey: Array = (values @ LUMINANCE)[..., None]
    return (grey if values.dtype.kind == "f" else np.rint(grey)).astype(values.dtype)


def moves_of(orientation: object) -> tuple[bool, tuple[int, ...]]:
    """How to make an array upright, given EXIF's number. Pillow does this only for its own images.

    It tells whether rows and columns change places, and which of the two axes are then reversed.
    """
    flips = [axis for axis, own in enumerate([(3, 4, 7, 8), (2, 3, 6, 7)]) if orientation in own]
    return orientation in (5, 6, 7, 8), tuple(flips)
