"""The settings that a checkpoint keeps, and which of them a resumed run may change."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.core.notices import notify
from plait.data import Split, identity
from plait.data.lazy import LazyArray, Samples, spread
from plait.train.step.ranks import BATCH_NORM

# The key under which `plait train` keeps its options in a run's notes.
COMMAND = "plait train"
# With another value of one of these, the saved position or state would mean something else.
_FIXED = (
    "batch size", "seed", "optimiser", "classes", "task",
    "training images", "training labels", "training pixels", "training contents",
)  # fmt: skip
_NEWER = BATCH_NORM, "batch norm warm-up", "training contents", "task"
_NOT_COMPARED = "notes", "reading", "measured"
_SAMPLED_IMAGES = 16


def fingerprint(split: Split) -> dict[str, Any]:
    """The settings that tell one training split from another."""
    sample = split.take(spread(len(split), _SAMPLED_IMAGES))
    return {
        "training images": list(split.images.shape),
        "training labels": _checksum((split if split.labels.ndim == 1 else sample).labels),
        "training pixels": _checksum(sample.images),
        "training contents": _checksum(np.append(split.hashes[:, 0], _marks(split.labels))),
    }


def _marks(labels: Samples) -> Array:
    """Hashes of the labels or masks."""
    if isinstance(labels, LazyArray):
        return identity.of_images(labels)[:, 0]
    return np.array([zlib.crc32(labels.tobytes())], np.uint64)


def was_trained_on(settings: Mapping[str, Any], split: Split) -> bool:
    own = fingerprint(split)
    return own.items() <= _completed(settings, own).items()


def _completed(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """What a run of format 1 has not recorded counts as unchanged."""
    return {name: now[name] for name in _NEWER if name in now} | dict(saved)


def _checksum(samples: Any) -> str:
    return f"checksum {zlib.crc32(np.asarray(samples).tobytes()):08x}"


def check_resumable(
    folder: Path, saved: Mapping[str, Any], now: Mapping[str, Any], hint: str
) -> None:
    """Refuses changes that would garble the run, and names those that alter its course."""
    saved = _completed(saved, now)
    changed = [name for name in now if name not in _NOT_COMPARED and saved.get(name) != now[name]]
    for name in changed:
        change = f"{name} {saved.get(name)}, and now {now[name]}"
        if name in _FIXED:
            raise DataError(
                f"{folder}: cannot resume: the run had {change}{hint * ('training' in name)}"
            )
        notify(f"{folder}: the run had {change}")
