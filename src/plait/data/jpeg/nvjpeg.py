"""Decoding with NVIDIA's nvJPEG, through torchvision."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from PIL.JpegImagePlugin import JpegImageFile

from plait.backends.gpu.device import Gpu, failing
from plait.core.device_array import DeviceArray
from plait.core.dtypes import UINT8
from plait.core.extras import require
from plait.core.notices import notify
from plait.data.jpeg.markers import BASELINE, HUFFMAN_TABLES, Structure
from plait.data.pixels import pictures
from plait.data.pixels.bands import moves_of

_LEAST_SIDE, _MOST_SIDE = 16, 16384
_ALL_COEFFICIENTS = bytes([0, 63, 0])
# Each component's number and sampling factors: grey, and YCbCr at 4:4:4, 4:2:2 and 4:2:0.
_SAMPLINGS = [
    [(1, 1, 1)],
    *([(1, *luma), (2, 1, 1), (3, 1, 1)] for luma in [(1, 1), (2, 1), (2, 2)]),
]


class Job(NamedTuple):
    file: bytearray
    orientation: int


def suits(gpu: Gpu, structure: Structure, image: JpegImageFile) -> bool:
    """Whether nvJPEG should decode it. On unusual files it fails, has other colours or is slow."""
    sampling = [layer[:3] for layer in image.layer]
    if gpu.torch.version.hip or sampling not in _SAMPLINGS:
        return False
    _, across, down = sampling[0]
    groups = math.ceil(image.width / (8 * across)) * math.ceil(image.height / (8 * down))
    return (
        structure.frame == BASELINE
        and structure.is_one_pass
        and structure.scans[0].endswith(_ALL_COEFFICIENTS)
        and structure.restarts == (groups - 1) // (structure.interval or groups)
        and any(marker == HUFFMAN_TABLES for marker, _ in structure.segments)
        and (len(sampling) == 1 or image.info.get("adobe_transform", 1) == 1)
        and _LEAST_SIDE <= min(image.size) <= max(image.size) <= _MOST_SIDE
    )


def job(structure: Structure, image: JpegImageFile) -> Job:
    """nvJPEG decodes a short scan without a word, and has crashed on damaged EXIF data.

    So libjpeg reads the codes first, at its smallest scale, and the metadata stays behind.
    """
    image.draft("L", (1, 1))
    image.load()
    return Job(structure.without_metadata(), pictures.orientation_of(image))


def decode(gpu: Gpu, jobs: Sequence[Job], channels: int) -> list[DeviceArray] | None:
    """None if nvJPEG declines the batch."""
    with failing(gpu.name):
        modes = require("torchvision", "gpu").io.ImageReadMode
        mode = (modes.GRAY if channels == 1 else modes.RGB).value
        files = [gpu.torch.frombuffer(own.file, dtype=gpu.torch.uint8) for own in jobs]
        with gpu.working():
            # The results get memory that queued kernels may still use, and nvJPEG waits for none.
            gpu.synchronize()
            try:
                decoded = _run(gpu, files, mode)
            except gpu.torch.OutOfMemoryError:
                raise
            except (RuntimeError, AttributeError) as error:
                if not gpu.chip.is_interpreted:
                    gpu.torch.cuda.synchronize()  # It may still be writing to memory that is free.
                notify(f"decode_jpeg: the CPU decodes this batch, since nvJPEG failed: {error}")
                return None
            return [_upright(gpu, x, own.orientation) for x, own in zip(decoded, jobs, strict=True)]


def _run(gpu: Gpu, files: list[Any], mode: int) -> Any:
    """The operators behind `torchvision.io.decode_jpeg`, which itself warns at every call."""
    operators = gpu.torch.ops.image
    if gpu.chip.is_interpreted:
        return [operators.decode_jpeg(file, mode, False) for file in files]
    return operators.decode_jpegs_cuda(files, mode, gpu.place)


def _upright(gpu: Gpu, stored: Any, orientation: int) -> DeviceArray:
    is_sideways, flips = moves_of(orientation)
    tensor = stored.transpose(1, 2) if is_sideways else stored
    tensor = (tensor.flip([1 + axis for axis in flips]) if flips else tensor).contiguous()
    # Not by DLPack, which would hide the memory from the allocator that tracks its streams.
    return gpu.region_of(tensor.view(-1)).window(0, tuple(tensor.shape), UINT8, tensor.stride())
