"""Decoding an image file to its values, upright and at their full depth."""

from __future__ import annotations

import io
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from plait.core.arrays import Array
from plait.core.errors import DataError, DeviceError, Unsupported
from plait.data.pixels import tiff
from plait.data.pixels.bands import MAX_PIXELS, Picture, moves_of

# Pillow knows more, but some of the others start programs or are little tested.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
# The last few cannot be read, but a user should hear that they were left out.
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .pgm .ppm .pbm .pnm .avif "  # noqa: SIM905
    ".heic .heif .jxl .jp2 .dng .cr2 .nef .arw .dcm .svg .psd".split()
)
_MPO_ENTRIES = 0xB002


@contextmanager
def blaming(name: object) -> Iterator[None]:
    """Whatever goes wrong while a file is decoded becomes an error that names the file."""
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise DataError(f"{name}: it has more than {MAX_PIXELS:,} pixels, the limit") from error
    except UnidentifiedImageError as error:
        raise DataError(f"{name}: it is not an image in {', '.join(_FORMATS)}") from error
    except (MemoryError, DeviceError, Unsupported):
        raise  # No fault of the file's.
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file.
        cause = getattr(error, "strerror", None) or str(error) or "it is closed or damaged"
        raise DataError(f"{name}: {cause}") from error


def open_image(file: IO[bytes], formats: Sequence[str] = _FORMATS) -> ImageFile.ImageFile:
    """Reads the header alone."""
    Image.init()
    image = Image.open(file, formats=[name for name in formats if name in Image.OPEN])
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


class _Bounded(io.BufferedReader):
    """A read reserves what it asks for, and a damaged header may ask for gigabytes."""

    def __init__(self, raw: Any, size: int) -> None:
        super().__init__(raw)
        self._size = size

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size if size is None else min(size, self._size))


@dataclass(frozen=True)
class InMemory:
    """A file's content, and what to call it."""

    name: str
    content: bytes

    def __str__(self) -> str:
        return self.name


File: TypeAlias = Path | InMemory


def in_memory(source: Image.Image | IO[bytes], unnamed: str) -> InMemory:
    """The content of an open file, from its start; or a Pillow image, saved upright as a file."""
    name = str(getattr(source, "filename", "") or getattr(source, "name", "") or unnamed)
    with blaming(name):
        if not isinstance(source, Image.Image):
            if getattr(source, "seekable", bool)():
                source.seek(0)
            if not isinstance(content := source.read(), bytes):
                raise ValueError('it is open for text; open it with "rb"')
            return InMemory(name, content)
        if source.width * source.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        source.load()
        # The caller's image must not be turned, so a copy is, which has no other metadata.
        bare, file = Image.fromarray(np.asarray(_plain(source))), io.BytesIO()
        bare.getexif()[ExifTags.Base.Orientation] = orientation_of(source)
        bare = upright(bare)
        is_tiff = bare.mode in ("I", "F") or source.format == "TIFF"
        bare.save(file, "TIFF" if is_tiff else "PNG", compress_level=0)
        return InMemory(name, file.getvalue())


@contextmanager
def opened(path: File) -> Iterator[io.BufferedReader]:
    """Pillow needs an open file: given a name, it maps a plain TIFF and scrambles a rotated one."""
    with blaming(path):
        if isinstance(path, InMemory):
            size = len(path.content)
        elif stat.S_ISREG((status := path.stat()).st_mode):
            size = status.st_size
        else:
            raise ValueError("it is not a file")
        if not size:
            raise ValueError("it is empty")
        raw = io.FileIO(path) if isinstance(path, Path) else io.BytesIO(path.content)
        with _Bounded(raw, size) as file:
            yield file


def orientation_of(image: Image.Image) -> int:
    """EXIF's number for the turn that the image still needs, without decoding it if possible."""
    if image.format == "PNG":
        image.load()  # Its EXIF data may follow the pixels, whose faults must not be ignored.
    # Pillow turns a TIFF by itself. Damaged EXIF data does not stop a viewer.
    with suppress(Exception):
        return 1 if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation, 1)
    return 1


def upright(image: Image.Image) -> Image.Image:
    """Decodes the image, and turns it in place."""
    image.load()
    # Pillow turns the pixels first, and may then fail to rewrite damaged EXIF data.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def upright_size(image: Image.Image) -> tuple[int, int]:
    is_sideways, _ = moves_of(orientation_of(image))
    return image.size if is_sideways else (image.height, image.width)


def size_of(path: Path) -> tuple[int, int] | None:
    """None if the file cannot be opened. Finding a PNG's orientation means decoding it."""
    with suppress(DataError), opened(path) as file:
        return tiff.size_of(file) or upright_size(open_image(file))
    return None


def is_image(path: Path) -> bool:
    with suppress(DataError), opened(path) as file:
        return bool(tiff.size_of(file) or open_image(file))
    return False


def read(file: io.BufferedReader, enough: int | None = None) -> Picture:
    """A JPEG may come smaller than it is, with at least `enough` pixels a side."""
    file.seek(0)
    if found := tiff.read(file):
        return found
    with open_image(file) as image:
        if _is_deep_colour(image):
            return _deep_colour(file, image)
        size = upright_size(image)
        if enough:
            image.draft(None, (enough, enough))
        plain = _plain(upright(image))
        values = np.atleast_3d(np.asarray(plain))
        if image.format == "PPM" and plain.mode == "I":
            values = values.astype(np.uint16)
        extra = None if plain.mode not in ("LA", "RGBA") else "alpha"
        if extra and image.format == "TIFF":
            extra = "marked"
        return Picture(values.astype(values.dtype.newbyteorder("="), copy=False), size, extra)


def check_single(file: io.BufferedReader) -> None:
    """Refuses a file of several pictures, of which `read` gives only the first."""
    file.seek(0)
    if (has_frames := tiff.has_frames(file)) is None:
        with open_image(file) as image:
            has_frames = _has_frames(image)
    if has_frames:
        raise ValueError("it has several pages or frames; save each as a file of its own")


def _has_frames(image: Any) -> bool:
    if image.format != "MPO":
        return bool(getattr(image, "is_animated", False))
    # A camera adds previews and depth maps too. Only further views are marked as frames.
    return any("Multi-Frame" in x["Attribute"]["MPType"] for x in image.mpinfo[_MPO_ENTRIES])


def _plain(image: Image.Image) -> Image.Image:
    """In grey or RGB, with any alpha; or as it is, if it has one deep band."""
    if image.mode[0] in "IF":
        return image
    if image.mode == "CMYK":
        image = _by_profile(image)
    is_grey = Image.getmodebase(image.mode) == "L"
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        is_grey = palette[::3] == palette[1::3] == palette[2::3]
    mode = "L" if is_grey else "RGB"
    if image.has_transparency_data:
        return image.convert("RGBA").convert(mode + "A")
    return image if image.mode == mode else image.convert(mode)


def _by_profile(image: Image.Image) -> Image.Image:
    if profile := image.info.get("icc_profile"):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):
            inks, screen = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    return image


def _is_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Whether Pillow would keep only the high byte of each value."""
    if not image.tile or image.mode not in ("RGB", "RGBA"):
        return False
    arguments: Any = image.tile[0].args
    if image.format == "PPM":
        return image.tile[0].codec_name == "ppm" and arguments[-1] > 255
    return image.format == "PNG" and ";16" in str(arguments)


def _deep_colour(file: io.BufferedReader, image: ImageFile.ImageFile) -> Picture:
    (tile,), shape = image.tile, (image.height, image.width, -1)
    if image.format == "PPM":
        arguments: Any = tile.args
        file.seek(tile.offset)
        stored = np.frombuffer(file.read(6 * image.height * image.width), ">u2")
        # As Pillow does for grey, the file's own maximum becomes white.
        values = np.rint(stored.reshape(*shape[:2], 3) * (65535 / arguments[-1]))
        return Picture(values.clip(0, 65535).astype(np.uint16), shape[:2], None)

    def unpacked(how: str) -> Array:
        file.seek(0)
        with open_image(file) as again:
            again.tile = [tile._replace(args=how)]
            return np.asarray(upright(again), np.uint16)

    # Told that the bytes lie the other way round, Pillow gives the low ones.
    if (layout := str(tile.args)).startswith("LA"):
        high, low = np.moveaxis((both := unpacked("RGBA")).reshape(*both.shape[:2], 2, 2), -1, 0)
    else:
        high, low = unpacked(layout), unpacked(layout.replace("16B", "16L"))
    return Picture(high << 8 | low, high.shape[:2], "alpha" if image.mode == "RGBA" else None)


def shown(image: Image.Image, channels: int) -> Image.Image:
    """Decodes a file of 8 bits to the picture that a viewer shows, in grey or RGB."""
    plain = _plain(upright(image))
    if plain.has_transparency_data:
        plain = Image.alpha_composite(Image.new("RGBA", plain.size, "white"), plain.convert("RGBA"))
    return plain.convert("L" if channels == 1 else "RGB")
