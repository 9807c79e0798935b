"""How a run trains, and which of that must stay the same when it is resumed."""

from __future__ import annotations

import dataclasses
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from plait.core import options
from plait.core.arrays import Array
from plait.core.errors import DataError, InvalidArgument
from plait.core.notices import notify
from plait.core.seeding import as_seed
from plait.data import Augmentation, Dataset, Split, identity
from plait.data.lazy import LazyArray, Samples, spread
from plait.data.preprocessing import as_record
from plait.optim.schedules import Schedule, check_schedule
from plait.train.network import Network
from plait.train.ranks import BATCH_NORM, BY_BATCH, BY_RANK
from plait.train.tally import background_of

SAVE_EVERY = 300.0
# With another value of one of these, the saved position or state would mean something else.
_FIXED = (
    "batch size", "seed", "optimiser", "classes",
    "training images", "training labels", "training pixels", "training contents",
)  # fmt: skip
_NEWER = BATCH_NORM, "training contents", "background"
_SAMPLED_IMAGES = 16


@dataclass
class Recipe:
    """The options of `fit`, checked."""

    epochs: int
    batch_size: int
    schedule: Schedule | None
    augmentation: Augmentation | None
    patience: int | None
    seed: int
    save_every: float

    def __post_init__(self) -> None:
        self.epochs = options.integer("fit", "epochs", self.epochs)
        self.batch_size = options.integer("fit", "batch_size", self.batch_size)
        self.seed = as_seed("fit", "seed", self.seed)
        self.save_every = options.number("fit", "save_every", self.save_every, least=0)
        if self.schedule is not None:
            check_schedule("fit", "schedule", self.schedule)
        if self.patience is not None:
            self.patience = options.integer("fit", "patience", self.patience)
        if not isinstance(self.augmentation, Augmentation | None):
            raise InvalidArgument(
                f"fit: augmentation is {self.augmentation!r}; expected plait.data.Augmentation"
            )


def settings_of(net: Network, data: Dataset, recipe: Recipe) -> dict[str, Any]:
    """What decides a run's course, as JSON holds it. Large things are there as checksums."""
    assert net.optimizer is not None
    parameters, ranks = net._objective.parameters(), net._objective.ranks
    settings = {
        "batch size": recipe.batch_size,
        "seed": recipe.seed,
        "optimiser": type(net.optimizer).__name__,
        "classes": data.classes,
        **_fingerprint(data.train),
        "reading": data._source.remembered() if data._source else {},
        "preprocessing": as_record(data.preprocessing),
        "background": background_of(data.train, data.classes),
        "epochs": recipe.epochs,
        "ranks": net._world.size,
        BATCH_NORM: BY_RANK if ranks and not ranks.syncs_batch_norm else BY_BATCH,
        "optimiser settings": net.optimizer._settings(),
        "schedule": recipe.schedule and [float(recipe.schedule(n / 5)) for n in range(5)],
        "augmentation": recipe.augmentation and dataclasses.asdict(recipe.augmentation),
        "frozen parameters": sum(parameter.frozen for parameter in parameters.values()),
        "precision": net._objective.mixed and net._objective.mixed.dtype.name,
        "accumulation": net._steps_per_update,
        "clipping": dataclasses.astuple(net._clipping),
    }
    plain: dict[str, Any] = json.loads(json.dumps(settings))
    return plain


def _fingerprint(split: Split) -> dict[str, Any]:
    sample = split.take(spread(len(split), _SAMPLED_IMAGES))
    return {
        "training images": list(split.images.shape),
        "training labels": _checksum((split if split.labels.ndim == 1 else sample).labels),
        "training pixels": _checksum(sample.images),
        "training contents": _checksum(np.append(split._hashes[:, 0], _marks(split.labels))),
    }


def _marks(labels: Samples) -> Array:
    """Equal for equal labels or masks."""
    if isinstance(labels, LazyArray):
        return identity.of_images(labels)[:, 0]
    return np.array([zlib.crc32(labels.tobytes())], np.uint64)


def was_trained_on(settings: Mapping[str, Any], split: Split) -> bool:
    own = _fingerprint(split)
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
    changed = [
        name for name in now if name not in ("command", "reading") and saved.get(name) != now[name]
    ]
    for name in changed:
        change = f"{name} {saved.get(name)}, and now {now[name]}"
        if name in _FIXED:
            raise DataError(
                f"{folder}: cannot resume: the run had {change}{hint * ('training' in name)}"
            )
        notify(f"{folder}: the run had {change}")
