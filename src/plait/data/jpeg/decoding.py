"""From a batch of JPEG files to images, each by the decoder that suits it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from plait.backends.cpu import settings
from plait.backends.gpu.device import Gpu
from plait.core import options
from plait.core.arrays import Array, empty, strides_of
from plait.core.dtypes import UINT8
from plait.core.errors import InvalidArgument
from plait.data.jpeg import nvjpeg
from plait.data.jpeg.markers import Structure, structure_of
from plait.data.pixels import pictures
from plait.data.workers import ahead
from plait.runtime.devices import resolve

_WHO = "decode_jpeg"


def decode_jpeg(blobs: Iterable[Any], *, device: str = "cpu", channels: int = 3) -> list[Any]:
    """Each JPEG file's bytes as an upright uint8 image of (channels, H, W): RGB, or grey for 1.

    The images are NumPy arrays, or on a GPU `DeviceArray`s. A damaged file raises `DataError`.
    """
    if options.integer(_WHO, "channels", channels, least=None) not in (1, 3):
        raise InvalidArgument(f"{_WHO}: channels is {channels}; it must be 1 or 3")
    files = dict(enumerate(_as_files(blobs)))
    gpu = resolve(_WHO, device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # Damaged metadata harms no picture.
        if gpu is None:
            return [image for _, image in _read_all(files, int(channels), None)]
        return _on_gpu(files, int(channels), gpu)


def _as_files(blobs: Any) -> list[bytes]:
    is_no_list = isinstance(blobs, str | bytes | bytearray | memoryview | Mapping | Set)
    if is_no_list or not np.iterable(blobs):
        raise InvalidArgument(
            f"{_WHO}: blobs is of type {type(blobs).__name__}; it must be a list with the bytes of "
            "each file, such as [path.read_bytes()]"
        )
    return [_as_bytes(index, blob) for index, blob in enumerate(blobs)]


def _as_bytes(index: int, blob: Any) -> bytes:
    with suppress(TypeError, ValueError), memoryview(blob) as view:
        if view.ndim == view.itemsize == 1:
            return blob if type(blob) is bytes else view.tobytes()
    raise InvalidArgument(
        f"{_WHO}: blobs[{index}] is of type {type(blob).__name__}; it must be a file's bytes: "
        "bytes, a bytearray, a memoryview or a 1-D NumPy array of uint8"
    )


def _on_gpu(files: dict[int, bytes], channels: int, gpu: Gpu) -> list[Any]:
    made, jobs = {}, {}
    for index, result in _read_all(files, channels, gpu):
        if isinstance(result, nvjpeg.Job):
            jobs[index] = result
        else:
            made[index] = gpu.uploaded(result, strides_of(result))
    if jobs and (decoded := nvjpeg.decode(gpu, list(jobs.values()), channels)):
        made.update(zip(jobs, decoded, strict=True))
    elif jobs:
        for index, image in _read_all({index: files[index] for index in jobs}, channels, None):
            made[index] = gpu.uploaded(image, strides_of(image))
    return [made[index] for index in files]


def _read_all(files: dict[int, bytes], channels: int, gpu: Gpu | None) -> Iterator[tuple[int, Any]]:
    """For each index, the image; or a job, if the GPU can decode it."""

    def read(index: int) -> tuple[int, Array | nvjpeg.Job]:
        with pictures.blaming(name := f"{_WHO}: blobs[{index}]"):
            structure = structure_of(files[index])
            with _opened(structure) as image:
                if gpu and nvjpeg.suits(gpu, structure, image):
                    return index, nvjpeg.job(structure, image)
                return index, _planes(image, channels, name)

    threads = settings.current().threads
    return ahead(read, list(files), threads=threads, depth=4 * threads)


def _opened(structure: Structure) -> JpegImageFile:
    try:
        image = pictures.open_image(structure.for_pillow(), ["JPEG"])
    except UnidentifiedImageError as error:
        raise ValueError("its header is damaged, or its samples do not have 8 bits") from error
    assert isinstance(image, JpegImageFile)
    structure.check_length(image.width * image.height // 64)
    return image


def _planes(image: JpegImageFile, channels: int, name: str) -> Array:
    shown = pictures.shown(image, channels)
    width, height = shown.size
    planes = empty((channels, height, width), UINT8, (height * width, width, 1), name)
    for plane, band in zip(planes, shown.split(), strict=True):
        plane[...] = band
    return planes
