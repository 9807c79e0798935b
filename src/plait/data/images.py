"""Decoding an image file to the pixels that a viewer shows, and fitting it to a size."""

from __future__ import annotations

import io
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from plait.core.arrays import Array
from plait.core.errors import DataError, DeviceError
from plait.data.preprocessing import Preprocessing

MAX_PIXELS = 80_000_000
MAX_MASK_CLASSES = 200
# Pillow knows more, but some of the others start programs or are little tested.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
# The last few cannot be read, but a user should hear that they were left out.
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .pgm .ppm .pbm .pnm .avif "  # noqa: SIM905
    ".heic .heif .jxl .jp2 .dng .cr2 .nef .arw .dcm .svg .psd".split()
)
_ORIENTATION = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Frame(NamedTuple):
    """What images are made into. The fields are those of `Preprocessing`."""

    channels: int
    size: tuple[int, int]
    crop: float | None = 1.0
    interpolation: str = "bilinear"

    @staticmethod
    def of(preprocessing: Preprocessing, who: object) -> Frame:
        if preprocessing.size is None:
            raise DataError(f"{who}: the model's input is not a 2-D image of a known size")
        fields = preprocessing.size, preprocessing.crop, preprocessing.interpolation
        return Frame(len(preprocessing.mean), *fields)


class Header(NamedTuple):
    size: tuple[int, int]
    is_grey: bool


@contextmanager
def blaming(name: object) -> Iterator[None]:
    """Whatever goes wrong while a file is decoded becomes an error that names the file."""
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise DataError(f"{name}: it has more than {MAX_PIXELS:,} pixels, the limit") from error
    except UnidentifiedImageError as error:
        raise DataError(f"{name}: it is not an image in {', '.join(_FORMATS)}") from error
    except (MemoryError, DeviceError):
        raise  # No fault of the file's.
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file.
        raise DataError(f"{name}: {getattr(error, 'strerror', None) or error}") from error


def open_image(file: IO[bytes], formats: Sequence[str] = _FORMATS) -> ImageFile.ImageFile:
    """Reads the header alone."""
    Image.init()
    image = Image.open(file, formats=[name for name in formats if name in Image.OPEN])
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    with blaming(path):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or not status.st_size:
            raise ValueError("it is empty" if stat.S_ISREG(status.st_mode) else "it is not a file")
        # Given a name, Pillow would map a plain TIFF, and scramble one that lies on its side.
        with path.open("rb") as file, open_image(file) as image:
            yield image


def turn_of(image: Image.Image) -> Image.Transpose | None:
    if image.format == "PNG":
        image.load()  # Its EXIF data may follow the pixels, whose faults must not be ignored.
    # Pillow turns a TIFF by itself. Damaged EXIF data does not stop a viewer.
    with suppress(Exception):
        return None if image.format == "TIFF" else _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    return None


def _upright_size(image: Image.Image) -> tuple[int, int]:
    is_sideways = turn_of(image) in [_TURNS[n] for n in range(5, 9)]
    return image.size if is_sideways else (image.height, image.width)


def header(path: Path, *, with_size: bool = True) -> Header | None:
    """None if the file cannot be opened. Finding a PNG's orientation means decoding it."""
    with suppress(DataError), _opened(path) as image:
        is_grey = Image.getmodebase(image.mode) == "L"
        if image.mode in ("P", "PA"):
            palette = image.getpalette() or []
            is_grey = palette[::3] == palette[1::3] == palette[2::3]
        return Header(_upright_size(image) if with_size else (0, 0), is_grey)
    return None


def decode(path: Path, frame: Frame) -> tuple[Array, tuple[int, int]]:
    """The pixels as uint8 (H, W, C), and the upright image's own size."""
    with _opened(path) as image:
        size = _upright_size(image)
        # A JPEG can skip most of its work. Twice the size that is needed keeps its sharpness.
        image.draft(None, (round(2 * max(frame.size) / (frame.crop or 1)),) * 2)
        pixels = np.asarray(_fitted(upright(image, frame.channels), frame))
    return pixels.reshape(*frame.size, frame.channels), size


def upright(image: Image.Image, channels: int) -> Image.Image:
    """Decodes it to the picture that a viewer shows, in grey or RGB."""
    image.load()
    return _turned(_as_shown(image).convert("L" if channels == 1 else "RGB"), turn_of(image))


def _turned(image: Image.Image, turn: Image.Transpose | None) -> Image.Image:
    return image if turn is None else image.transpose(turn)


def _as_shown(image: Image.Image) -> Image.Image:
    """With 8 bits per channel, and on white where it is transparent."""
    if image.mode[0] in "IF":
        values = np.asarray(image, np.float32)
        low, high = values.min(), values.max()
        # 32 bits have no set range. Pillow gives 16-bit PGM files as such integers.
        is_open = image.mode == "I" and image.format == "TIFF"
        tops = [1, 255] if image.mode == "F" else [255, 65535] if is_open else [65535]
        if not (low >= 0 and high <= tops[-1]):
            raise ValueError(f"its pixels run from {low} to {high}; expected 0 to {tops[-1]}")
        factor = 255 / next(top for top in tops if high <= top)
        return Image.fromarray(np.rint(values * factor).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):
            inks, screen = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _fitted(image: Image.Image, frame: Frame) -> Image.Image:
    (height, width), across, down = frame.size, float(image.width), float(image.height)
    if frame.crop is not None:
        zoom = min(across / width, down / height) * frame.crop
        across, down = min(width * zoom, across), min(height * zoom, down)
    left, top = (image.width - across) / 2, (image.height - down) / 2
    box = left, top, image.width - left, image.height - top
    return image.resize((width, height), Image.Resampling[frame.interpolation.upper()], box)


def decode_mask(path: Path, frame: Frame) -> tuple[Array, tuple[tuple[int, int], list[int]]]:
    """The colours as uint8 (H, W, 3); and the mask's own size, with its colours as 0xRRGGBB."""
    with _opened(path) as image:
        if image.format in ("JPEG", "MPO"):
            raise ValueError("JPEG changes a mask's values; save masks as PNG")
        if len(image.getbands()) > 1 and any(";16" in str(tile.args) for tile in image.tile):
            raise ValueError("it has several channels of 16 bits; save masks with 8, or in grey")
        image.load()
        mask = _mask_colours(image)
        if (found := mask.getcolors(MAX_MASK_CLASSES)) is None:
            raise ValueError(f"it has over {MAX_MASK_CLASSES} values; a mask has one per class")
        colours = colour_codes(np.array([colour for _, colour in found])).tolist()
        fitted = _fitted(_turned(mask, turn_of(image)), frame._replace(interpolation="nearest"))
        return np.asarray(fitted), (_upright_size(image), colours)


def _mask_colours(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF" or (image.mode == "P" and _merges_indices(image)):
        values = np.asarray(image)
        values = np.where(values == 65535, 255, values) if values.itemsize > 1 else values
        if not np.array_equal(values, values.clip(0, 255).round()):
            raise ValueError("a mask's values must be whole numbers from 0 to 255")
        image = Image.fromarray(values.astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image.convert("RGB")


def _merges_indices(image: Image.Image) -> bool:
    """Whether the palette is a dummy, which shows different classes alike."""
    return len(image.convert("RGBA").getcolors() or ()) < len(image.getcolors() or ())


def colour_codes(colours: Array) -> Array:
    codes: Array = colours.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)
    return codes


def colour_name(code: int) -> str:
    """A grey goes by its value."""
    return str(code & 255) if code == (code & 255) * 0x010101 else f"#{code:06x}"


def colour_of(name: str, index: int) -> tuple[int, ...]:
    """The opposite of `colour_name`. A class with any other name has its index as its grey."""
    if re.fullmatch("#[0-9a-f]{6}", name):
        return tuple(bytes.fromhex(name[1:]))
    return (int(name) if name.isdecimal() and int(name) < 256 else index % 256,) * 3


def refitted(images: Array, frame: Frame) -> Array:
    """Images of (N, C, H, W) in memory, as they would come from files."""
    planes: Array = images.astype(np.uint8 if images.dtype == np.uint8 else np.float32, copy=False)
    if images.shape[1] == 3 and frame.channels == 1:
        grey = np.tensordot(planes, np.array([0.299, 0.587, 0.114], np.float32), (1, 0))[:, None]
        planes = np.rint(grey).astype(np.uint8) if images.dtype == np.uint8 else grey
    fitted = np.empty((len(images), *frame.size, frame.channels), planes.dtype)
    for source, image in zip(planes, fitted, strict=True):
        image[...] = np.stack([np.asarray(_fitted(Image.fromarray(x), frame)) for x in source], -1)
    return fitted.transpose(0, 3, 1, 2)
