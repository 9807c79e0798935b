"""A trained model together with a data set, read as the model needs it."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plait.core.errors import DataError, InvalidArgument
from plait.core.files import as_path
from plait.core.notices import listed, notify
from plait.data import Dataset, Preprocessing, Split, identity, scoring
from plait.data.dataset import intact_origin
from plait.data.framing import Wishes
from plait.data.options import NAMES, Options
from plait.data.readers.reading import WHOLE
from plait.data.readers.words import TEST, TRAIN, VALIDATION
from plait.train.log.events import data_of
from plait.train.storage.checkpoint import Checkpoint, load_checkpoint
from plait.train.storage.settings import PIPELINE
from plait.train.use.predictor import Predictor

_TRIED = 16
_PIXELS = "channels", "crop", "alpha"


class Subset(NamedTuple):
    """One split, and the model that knows its ignored label. `split` is None if nothing is left."""

    name: str
    split: Split | None
    how: Preprocessing
    model: Predictor
    left_out: int = 0
    skipped: int = 0


def opened(who: str, run: Any) -> tuple[Checkpoint, Path | None]:
    """Also returns the run's folder, if it was given by a path."""
    if isinstance(run, Checkpoint):
        return run, None
    path = as_path(who, run)
    return load_checkpoint(path), path if os.path.isdir(path) else path.parent


def own_data(folder: Path | None) -> Path | None:
    """Where the run's data is, if it is still there."""
    path = folder and data_of(folder)
    return path if path and os.path.lexists(path) else None


def _groups(split: Split) -> list[str]:
    given = [None] * len(split) if split.groups is None else split.groups
    return ["" if group is None else str(group) for group in given]


class Subject:
    """`data` is a path, which is read with the `options` of `load`, or a data set."""

    def __init__(
        self, who: str, saved: Checkpoint, model: Predictor, data: Any, options: Mapping[str, Any]
    ) -> None:
        if unknown := options.keys() - {*NAMES, *_PIXELS}:
            raise InvalidArgument(f"{who}: it has no option {listed(sorted(unknown))}")
        if model.task.reads_as is None:
            raise DataError(
                f"{who}: the run has targets of your own, which only its loss can score"
            )
        self._who, self._saved, self._model, self._options = who, saved, model, options
        self._given = Options.checked(who, {n: x for n, x in options.items() if n in NAMES})
        self._data: Dataset | Path = data if isinstance(data, Dataset) else as_path(who, data)
        is_own = isinstance(data, Dataset) and data.classes == saved.classes
        if isinstance(data, Dataset) and not is_own and (origin := intact_origin(data)):
            self._data, self._given = (
                origin.path,
                Options.checked(who, origin.options.given() | self._given.given()),
            )
        self.history = saved.history
        if isinstance(self._data, Path):
            model.check_takes_files(who)
            self.history = self.history.of_data(self._data, self._given)
        if saved.settings.get(PIPELINE):
            notify(
                "the run trained on your own pipeline, so it cannot tell which images it has seen"
            )

    def __str__(self) -> str:
        return str(self._data) if isinstance(self._data, Path) else self._who

    def subsets(self, names: tuple[str, ...], *, with_trained: bool) -> Iterator[Subset]:
        """First the first of these splits that has some images left, and then those after it."""
        record = None if with_trained else self.history.record
        if isinstance(data := self._data, Dataset):
            yield from self._of_arrays(data, names, record)
            return
        how, asked = self._saved.preprocessing, {name: self._options.get(name) for name in _PIXELS}
        crop = how.crop or False if asked["crop"] is None else asked["crop"]
        wishes = Wishes.checked(self._who, None, asked["channels"], how, crop, asked["alpha"])
        model = scoring.Model(
            str(self._model.task.reads_as), self._saved.classes, wishes, record, names
        )
        found = scoring.load(data, model, self._given, self.history.options)
        yield self._subset(found)
        for name in names[names.index(found.name) + 1 :]:
            if name in found.source.reading.parts:
                yield self._subset(scoring.other_part(found, model, name))

    def _subset(self, found: scoring.Scored) -> Subset:
        pools = found.pools
        model = self._with(found.split, pools.ignore_index)
        return Subset(
            found.name,
            found.split,
            pools.preprocessing,
            model,
            found.left_out,
            len(found.source.skipped),
        )

    def _with(self, split: Split | None, ignored: int | None) -> Predictor:
        task = replace(self._model.task, ignore_index=ignored)
        if split and not task.measured:  # A run of format 1 has recorded nothing.
            task = replace(task, measured=task.measure(split.labels, False))
        return replace(self._model, task=task)

    def _of_arrays(self, data: Dataset, names: tuple[str, ...], record: Any) -> Iterator[Subset]:
        own, shape, task = self._saved.preprocessing, data.train.images.shape[1:], self._model.task
        if data.classes != self._saved.classes or not task.suits(data.train.labels, data.task):
            raise InvalidArgument(
                f"{self._who}: the data has {listed(data.classes)}, and the model "
                f"{listed(self._saved.classes)}"
            )
        if (
            shape[0] != len(own.mean)
            or (shape != self._model.shape and not own.tiled)
            or (own.crop != data.preprocessing.crop and not self._model.takes_ready_inputs)
        ):
            raise InvalidArgument(
                f"{self._who}: the images are {shape}, and the model's were {self._model.shape} or "
                "cropped in another way; pass their path, or load them with its preprocessing"
            )
        self._model.check_scale(self._who, data.train.images[:_TRIED])
        found, how = [], own.suited_to(data.train.images)
        for name in (name for name in names if name != WHOLE and getattr(data, name)):
            split = getattr(data, name)
            is_new = np.ones(len(split), bool)
            if record is not None:
                avoided = identity.record_of(record, _groups(data.train) if name != TRAIN else ())
                groups = np.array(list(map(identity.of_text, _groups(split))), np.uint64)
                is_new = ~identity.recorded(avoided, np.c_[split.hashes, groups])
            left = split.take(is_new) if is_new.any() else None
            found.append(
                Subset(name, left, how, self._with(left, data.ignore_index), int((~is_new).sum()))
            )
        first = next((n for n, subset in enumerate(found) if subset.split), len(found) - 1)
        yield found[first]._replace(left_out=sum(subset.left_out for subset in found[: first + 1]))
        yield from found[first + 1 :]


TO_SCORE = TEST, VALIDATION, TRAIN, WHOLE
TYPICAL = TRAIN, WHOLE, VALIDATION, TEST
