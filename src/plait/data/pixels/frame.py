"""Fitting pictures to the size that a model takes."""

from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from plait.core.arrays import Array
from plait.data import identity
from plait.data.pixels import bands, pictures

# The kinds of value that a file has. Each kind has its own white.
BYTES, INTEGERS, FLOATS = "bytes", "integers", "floats"
# Programs for maps mark a pixel without data by a value beyond this.
_NO_DATA = 1e30
# Left, top, right and bottom, in pixels.
Corners: TypeAlias = tuple[float, float, float, float]


class Note(NamedTuple):
    """A file's own size, the kind and range of its values, and its two hashes."""

    size: tuple[int, int]
    kind: str = BYTES
    low: float = 0
    high: float = 255
    hashes: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Frame:
    """The fields are those of `Preprocessing`. With `keeps_bands`, a TIFF's alpha is data."""

    size: tuple[int, int]
    crop: float | None = None
    interpolation: str = "bilinear"
    alpha: str | None = None
    keeps_bands: bool = False

    def decode(self, path: pictures.File, *, with_hashes: bool = False) -> tuple[Array, Note]:
        """The pixels as (H, W, C) of uint8, uint16 or float32, in the file's bands and scale."""
        with pictures.opened(path) as file:
            # A JPEG can skip most of its work. Twice the size that is needed keeps its sharpness.
            picture = pictures.read(file, round(2 * max(self.size) / (self.crop or 1)))
            pictures.check_single(file)
            values = bands.flattened(picture, self.alpha, self.keeps_bands)
            note = _note(values, picture.size)
            if with_hashes:
                is_whole = picture.values.shape[:2] == picture.size
                own = identity.of_picture((picture if is_whole else pictures.read(file)).values)
                note = note._replace(hashes=(own, identity.of_file(file)))
            return self.fitted(values), note

    def unfitted(self, path: pictures.File, side: int | None = None) -> tuple[Array, Note]:
        """What `decode` gives, but at its own size, unless its shorter side is beyond `side`."""
        with pictures.opened(path) as file:
            picture = pictures.read(file, side)
            pictures.check_single(file)
            values = bands.flattened(picture, self.alpha, self.keeps_bands)
            frame = replace(self, size=within(values.shape[:2], side), crop=None)
            return frame.fitted(values), _note(values, picture.size)

    def fitted(self, values: Array, box: Corners | None = None) -> Array:
        """Resizes values of (H, W, C) to the frame. A `box` says which part, in place of `crop`."""
        stored = values.astype(stored_type(values.dtype), copy=False)
        if stored.shape[:2] == self.size and self.crop in (None, 1) and not box:
            return stored
        if stored.dtype == np.uint8 and stored.shape[2] == 3:
            return np.asarray(self.resized(Image.fromarray(stored), box=box))
        source = stored if stored.dtype == np.uint8 else stored.astype(np.float32)
        planes = map(Image.fromarray, np.moveaxis(source, 2, 0))
        fitted = np.dstack([np.asarray(self.resized(plane, box=box)) for plane in planes])
        if stored.dtype == np.uint16:
            fitted = np.rint(fitted).clip(0, 65535).astype(np.uint16)
        return fitted

    def fitted_exactly(self, values: Array, box: Corners | None = None) -> Array:
        """Resizes a mask of (H, W) by nearest neighbours, so that no values are mixed."""
        image = Image.fromarray(values if values.dtype == np.uint8 else values.astype(np.int32))
        return np.asarray(self.resized(image, "nearest", box))

    def resized(
        self, image: Image.Image, interpolation: str | None = None, box: Corners | None = None
    ) -> Image.Image:
        (height, width), across, down = self.size, float(image.width), float(image.height)
        if self.crop is not None:
            zoom = min(across / width, down / height) * self.crop
            across, down = min(width * zoom, across), min(height * zoom, down)
        left, top = (image.width - across) / 2, (image.height - down) / 2
        box = box or (left, top, image.width - left, image.height - top)
        method = Image.Resampling[(interpolation or self.interpolation).upper()]
        return image.resize((width, height), method, box)

    def refitted(self, images: Array, channels: int) -> Array:
        """Images of (N, C, H, W) in memory, as they would come from files."""
        planes: Array = images if images.dtype == np.uint8 else images.astype(np.float32)
        if (images.shape[1], channels) == (3, 1):
            grey: Array = np.tensordot(planes, bands.LUMINANCE, (1, 0))[:, None]
            planes = np.rint(grey).astype(np.uint8) if images.dtype == np.uint8 else grey
        fitted = np.empty((len(images), *self.size, channels), planes.dtype)
        for source, image in zip(planes.transpose(0, 2, 3, 1), fitted, strict=True):
            image[...] = self.fitted(np.ascontiguousarray(source))
        return fitted.transpose(0, 3, 1, 2)


def within(size: tuple[int, ...], side: int | None) -> tuple[int, int]:
    """The size in the same proportions whose shorter side is at most `side`."""
    factor = min(side / min(size), 1) if side else 1
    return round(size[0] * factor), round(size[1] * factor)


def stored_type(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    return dtype if dtype in (np.uint8, np.uint16) else np.dtype(np.float32)


def _note(values: Array, size: tuple[int, int]) -> Note:
    if values.dtype == np.uint8:
        return Note(size)
    low, high = float(values.min()), float(values.max())
    if not max(-low, high) < _NO_DATA:
        raise ValueError("it has pixels without a value, such as NaN")
    return Note(size, FLOATS if values.dtype.kind == "f" else INTEGERS, low, high)
