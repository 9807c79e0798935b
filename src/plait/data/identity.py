"""Hashes that identify a picture, whatever its name and whatever size it is read at.

An image has two. The hash of its pixels is shared by copies in other formats. The hash of its file
stays the same even if a later decoder rounds differently. An array has the pixels' hash twice.
"""

import hashlib
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from plait.core.arrays import Array
from plait.data.lazy import LazyArray, Samples

NOTHING = np.empty(0, np.uint64)
_VALUES_AT_ONCE = 1 << 22


def shortened(digest: Any) -> int:
    return int.from_bytes(digest.digest()[:8])


def of_file(file: Any) -> int:
    file.seek(0)
    return shortened(hashlib.file_digest(file, "sha256"))


def of_text(text: str) -> int:
    return shortened(hashlib.sha256(text.encode(errors="backslashreplace")))


def of_picture(values: Array) -> int:
    """For (H, W, C). The type, grey saved as RGB, and a band that is all opaque do not matter."""
    if values.dtype != np.uint8:
        wide = values.astype(np.float32) + np.float32(0)
        values = wide.astype(np.uint8) if (wide == wide.clip(0, 255).round()).all() else wide
    if values.shape[2] in (2, 4) and (values[..., -1] == 255).all():
        values = values[..., :-1]
    # Checking the middle row first rules out most colour pictures cheaply.
    if values.shape[2] == 3 and all(
        (own[..., :1] == own[..., 1:]).all() for own in (values[len(values) // 2], values)
    ):
        values = values[..., :1]
    digest = hashlib.sha256(b"%d %d %d " % values.shape)
    digest.update(np.ascontiguousarray(values).data)
    return shortened(digest)


def of_images(images: Samples) -> Array:
    """The two hashes of each image, as (N, 2), for images of (N, C, ...)."""
    if isinstance(images, LazyArray) and images.hashes is not None:
        known: Array = images.hashes[images.rows]
        return known
    step, found = _VALUES_AT_ONCE // int(np.prod(images.shape[1:])) + 1, list[int]()
    for start in range(0, len(images), step):
        some = np.moveaxis(images[start : start + step], 1, -1)
        some = some if some.ndim == 4 else some.reshape(len(some), 1, -1, some.shape[-1])
        found += map(of_picture, some)
    return np.array([found, found], np.uint64).T


def marks_of(labels: Array) -> Array:
    """A checksum of each sample's label, or row of labels."""
    return np.array([zlib.crc32(own.tobytes()) for own in labels], np.uint64)


def recorded(record: Array, hashes: Array) -> Array:
    """Which images are in a record, which is a sorted array of hashes of any kind."""
    return np.asarray(np.isin(hashes, record).any(1))


def record_of(hashes: Array, groups: Iterable[str] = ()) -> Array:
    of_groups = np.array([of_text(group) for group in set(groups) if group], np.uint64)
    return np.union1d(hashes, of_groups)
