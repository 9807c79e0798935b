"""What every reader gives for each split that it finds, and the rules that they share."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from plait.core.arrays import Array, format_bytes
from plait.core.errors import DataError
from plait.core.limits import available_memory
from plait.data.dataset import MAX_LABEL

# The key of a source that is not divided into splits.
WHOLE = "all"
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("t10k", "test", "testing"), "test"),
}

MASK_WORDS = frozenset(
    "mask masks gt ground truth groundtruth segmentation segmentations segmentationclass "  # noqa: SIM905
    "label labels annotation annotations".split()
)


@dataclass
class Part:
    """`images` is (N, C, H, W), or files. `labels` is class indices, or files of masks.

    `names` names the indices. With None, each is its own name.
    """

    origin: Path
    images: Array | list[Path]
    labels: Array | list[Path]
    names: tuple[str, ...] | None = None
    skipped: list[str] = field(default_factory=list)

    @staticmethod
    def named(origin: Path, images: Array | list[Path], labels: Sequence[str]) -> Part:
        names = in_order(labels)
        index = {name: n for n, name in enumerate(names)}
        return Part(origin, images, np.array([index[name] for name in labels], np.int64), names)


def words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|[0-9]+", name.lower())


def split_in(name: str) -> str | None:
    """The split that a name such as "mnist_train" speaks of."""
    found = {SPLITS[word] for word in words(name) if word in SPLITS}
    return found.pop() if len(found) == 1 else None


def tidy(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems do not."""
    return unicodedata.normalize("NFC", name).strip()


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Each once: numbers by value, and then the others by their code points."""

    def key(name: str) -> tuple[bool, int, str]:
        is_number = re.fullmatch(r"-?[0-9]{1,18}", name) is not None
        return not is_number, int(name) if is_number else 0, name

    return tuple(sorted(set(names), key=key))


def check_fits(path: Path, what: str, nbytes: int) -> None:
    if nbytes > (free := available_memory()):
        raise DataError(
            f"{path}: {what}, which is {format_bytes(nbytes)}; {format_bytes(free)} of memory is "
            "available. Only image files can be streamed"
        )


def as_images(who: Any, images: Array) -> Array:
    """An array from a file, as (N, C, H, W)."""
    if images.ndim == 3:
        return images[:, None]
    if images.ndim == 4 and images.shape[3] <= 4:
        return images.transpose(0, 3, 1, 2)
    if images.ndim != 4 or images.shape[1] > 4:
        raise DataError(
            f"{who}: its shape is {images.shape}; images must be (N, H, W), or "
            "(N, H, W, C) or (N, C, H, W) with at most 4 channels"
        )
    return images


def unflattened(who: Any, rows: Array) -> Array:
    """Rows of pixels as square images: grey, or else with red, green and blue side by side."""
    for channels in 1, 3:
        side = round((rows.shape[1] / channels) ** 0.5)
        if side > 1 and side * side * channels == rows.shape[1]:
            return rows.reshape(len(rows), side, side, channels).transpose(0, 3, 1, 2)
    raise DataError(
        f"{who}: a row has {rows.shape[1]} pixel values, which make no square image, grey or colour"
    )


def as_labels(who: Any, labels: Array, images: Array) -> Array:
    """Class indices, one for each image or for each of its pixels."""
    count, maps = len(images), (len(images), *images.shape[2:])
    if labels.shape in ((count,), (count, 1)):
        labels = labels.reshape(count)
    elif labels.shape in (maps, (*maps, 1), (count, 1, *maps[1:])):
        labels = labels.reshape(maps)
    else:
        raise DataError(
            f"{who}: its shape is {labels.shape}; there must be one label for each of the "
            f"{count} images"
        )
    valid = (labels >= 0) & (labels <= np.int64(MAX_LABEL)) & (labels == labels.round())
    if not valid.all():
        place = np.unravel_index(valid.argmin(), labels.shape)
        raise DataError(
            f"{who}: sample {place[0]} has label {labels[place]}; labels must be whole numbers "
            f"from 0 to {MAX_LABEL}"
        )
    return labels.astype(np.int64)
