"""The settings that a checkpoint keeps, and which of them a resumed run may change."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.core.notices import notify
from plait.data import Dataset, Preprocessing, Split, identity
from plait.data.feeding.supply import Supply
from plait.data.lazy import LazyArray, Samples, spread
from plait.graph import tree
from plait.train.step.ranks import BATCH_NORM

# The key under which `plait train` keeps its options in a run's notes.
COMMAND = "plait train"
# In place of a preprocessing, for inputs that came ready from the user's own pipeline.
READY = "your own"
PIPELINE = "pipeline"
# With another value of one of these, the saved position or state would mean something else.
_FIXED = (
    "batch size", "seed", "optimiser", "classes", "task",
    "training images", "training labels", "training pixels", "training contents",
)  # fmt: skip
_NEWER = BATCH_NORM, "batch norm warm-up", "training contents", "task"
_NOT_COMPARED = "notes", "reading", "measured", PIPELINE
_SAMPLED_IMAGES = 16
# The settings that are looked into. The others are only compared, so any value will do.
_KINDS = {"notes": dict, "reading": dict, "measured": dict, "task": str, "training images": list}
_COMMAND_KINDS = dict.fromkeys(("model", "weights", "augment"), str | None)


def _check_kinds(values: Mapping[str, Any], kinds: Mapping[str, Any]) -> None:
    for name, kind in kinds.items():
        if name in values and not isinstance(values[name], kind):
            raise TypeError(f"{name!r} cannot be of type {type(values[name]).__name__}")


def check_notes(notes: Mapping[str, Any]) -> None:
    _check_kinds(notes, {COMMAND: dict})
    _check_kinds(notes.get(COMMAND, {}), _COMMAND_KINDS)


def checked_settings(stored: Any) -> dict[str, Any]:
    _check_kinds(settings := dict(stored), _KINDS)
    check_notes(settings.get("notes", {}))
    return settings


def fingerprint(split: Split, how: Preprocessing) -> dict[str, Any]:
    """The settings that tell one training split from another."""
    sample, labels = split.take(spread(len(split), _SAMPLED_IMAGES)), tree.several(split.labels)
    contents = _checksum(np.concatenate([split.hashes[:, 0], *map(_marks, labels)]))
    if how.tiled:  # The size that its images are shrunk to plays no part.
        return {
            "training images": [len(split), len(how.mean), *(how.size or ())],
            "training contents": contents,
        }
    return {
        "training images": list(split.images.shape),
        "training labels": _checksum(
            tree.several((split if labels[0].ndim == 1 else sample).labels)[0]
        ),
        "training pixels": _checksum(sample.images),
        "training contents": contents,
    }


def pipelines_fingerprint(supply: Supply) -> dict[str, Any]:
    """An iterable has only its shapes to tell by. Something indexable also has a few samples."""
    x, target = map(tree.leaves, supply.example[:2])
    found: dict[str, Any] = {PIPELINE: True, "training images": [supply.length, *x[0].shape[1:]]}
    # A pipeline's own augmentation is seeded, but its last bits may differ between machines.
    if supply.length is not None and all(own.ndim < 3 for own in target):
        found["training labels"] = _checksum(np.concatenate([own.ravel() for own in target]))
    return found


def _marks(labels: Samples) -> Array:
    """Hashes of the labels or masks."""
    if isinstance(labels, LazyArray):
        return identity.of_images(labels)[:, 0]
    return np.array([zlib.crc32(labels.tobytes())], np.uint64)


def was_trained_on(settings: Mapping[str, Any], data: Dataset) -> bool:
    own = fingerprint(data.train, data.preprocessing)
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
