"""CIFAR's binary batches. A record is one or two label bytes, and then three planes of 32x32."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.data.options import Options
from plait.data.readers import text
from plait.data.readers.reading import Part

_PIXELS = 3 * 32 * 32
_BATCH = re.compile(r"(data_batch_\d+|test_batch|train|test)(\.bin)?")


def is_batch(name: str) -> bool:
    return _BATCH.fullmatch(name.lower()) is not None


def read(files: Sequence[Path], options: Options) -> dict[str, Part]:
    found, pickled = defaultdict[str, list[Path]](list), list[Path]()
    for path in files:
        if match := _BATCH.fullmatch(path.name.lower()):
            (found["test" if "test" in match[1] else "train"] if match[2] else pickled).append(path)
    if pickled and not found:
        raise DataError(
            f"{pickled[0]}: this looks like CIFAR's Python version, which is pickled and could run "
            "code; download the binary version"
        )
    return {split: _part(paths, options.encoding) for split, paths in found.items()}


def _part(paths: Sequence[Path], encoding: str | None) -> Part:
    # CIFAR-100 has a coarse label before the fine one.
    is_hundred = "batch" not in paths[0].name.lower()
    size, most = (_PIXELS + 2, 100) if is_hundred else (_PIXELS + 1, 10)
    legend = paths[0].with_name("fine_label_names.txt" if is_hundred else "batches.meta.txt")
    names = _names(legend, encoding)
    records = np.concatenate([_records(path, size, len(names or ()) or most) for path in paths])
    images = records[:, -_PIXELS:].reshape(-1, 3, 32, 32)
    return Part(paths[0].parent, images, records[:, -_PIXELS - 1].astype(np.int64), names)


def _records(path: Path, size: int, classes: int) -> Array:
    content = text.read_whole(path)
    if not content or len(content) % size:
        raise DataError(f"{path}: it has {len(content):,} bytes; a CIFAR record has {size:,}")
    records = np.frombuffer(content, np.uint8).reshape(-1, size)
    if (labels := records[:, -_PIXELS - 1]).max() >= classes:
        raise DataError(
            f"{path}: sample {labels.argmax()} has label {labels.max()}; the last is {classes - 1}"
        )
    return records


def _names(path: Path, encoding: str | None) -> tuple[str, ...] | None:
    if not path.is_file():
        return None
    lines = text.read(path, encoding).splitlines()
    return tuple(filter(None, map(str.strip, lines))) or None
