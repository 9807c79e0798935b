"""Checkpoints: a safetensors file of a run's arrays, with one JSON entry in its metadata."""

import dataclasses
import json
import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from plait import models
from plait.core import options, seeding
from plait.core.arrays import Array
from plait.core.errors import DataError, InvalidArgument
from plait.core.files import as_path, write_result
from plait.core.notices import muted, notify
from plait.data.preprocessing import Preprocessing, as_record
from plait.models.registry import Description, classifiers
from plait.nn import Module
from plait.nn.parts import matches
from plait.train.step.state import Position
from plait.train.storage import migration
from plait.train.storage.history import History, StateDict
from plait.train.storage.migration import FirstPreprocessing
from plait.train.storage.shift import Shift, unshifted_bias
from plait.train.storage.tensor_files import read_tensors
from plait.train.tasks import TASKS
from plait.train.tasks.base import Task

FORMAT = 2
BEST, LAST = "best.safetensors", "last.safetensors"
KEY = "plait"
_TRAINING = "training/"
_RECORD = _TRAINING + "images"


@dataclass(frozen=True)
class Checkpoint:
    """A network's state, and what it takes to use it on new images or to go on training it.

    `training` has the other arrays of its `TrainState`, and `record` the hashes of its images.
    """

    state: Mapping[str, Array] = field(repr=False)
    description: Description | None
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    position: Position = field(default_factory=Position, repr=False)
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)
    training: Mapping[str, Array] = field(default_factory=dict, repr=False)
    record: Array | None = field(default=None, repr=False)

    @property
    def history(self) -> History:
        first = self.preprocessing if isinstance(self.preprocessing, FirstPreprocessing) else None
        return History(self.record, self.settings.get("reading", {}), first)

    def __post_init__(self) -> None:
        object.__setattr__(self, "state", StateDict(self.state, self.history))

    @property
    def epoch(self) -> int:
        """The number of whole epochs that it has been trained for."""
        return self.position.epoch

    @property
    def notes(self) -> Mapping[str, Any]:
        """What `fit` was given as `notes`."""
        notes: Mapping[str, Any] = self.settings.get("notes") or {}
        return notes

    @property
    def shift(self) -> Array | None:
        """What `balance` has added to each class's logit, in the last layer's bias.

        Subtract it before a softmax, for probabilities that are true to the data's shares.
        """
        found = Shift.stored_in(self.training)
        return found.values if found else None

    @property
    def trained_state(self) -> StateDict:
        """`state` without the shift."""
        return StateDict({**self.state, **unshifted_bias(self.training)}, self.history)

    def model(self) -> Module:
        """The model with its trained state, if it came from `plait.models.create`."""
        if self.description is None:
            raise DataError(
                "checkpoint: the model is not one of plait.models, or has other layers; make it in "
                "Python and call model.load_state_dict(plait.load_checkpoint(path).state)"
            )
        try:
            # Notices about the model's size were given when it was first made.
            with seeding.drawing_from(np.random.default_rng(0)), muted():
                model = models.create(**dataclasses.asdict(self.description))
            model.load_state_dict(model_state(self))
        except InvalidArgument as error:
            raise DataError(f"checkpoint: it does not fit its own model: {error}") from error
        return model

    def save(self, path: str | PathLike[str]) -> None:
        """Replaces the file in one step, so a kill or a full disk leaves the old one whole."""
        write_result(as_path("save", path), self.content())

    def content(self) -> bytes:
        arrays = {**self.state, **{_TRAINING + name: x for name, x in self.training.items()}}
        arrays |= {} if self.record is None else {_RECORD: self.record}
        # safetensors writes an array's memory as it lies, whatever the strides.
        arrays = {name: np.asarray(x, order="C") for name, x in arrays.items()}
        about = {
            "format": FORMAT,
            "model": self.description and dataclasses.asdict(self.description),
            "classes": self.classes,
            "preprocessing": as_record(self.preprocessing),
            "first_rules": isinstance(self.preprocessing, FirstPreprocessing),
            "position": dataclasses.asdict(self.position),
            "settings": self.settings,
        }
        about["checksum"] = _checksum(about, arrays)
        return safetensors.numpy.save(arrays, {KEY: json.dumps(about, sort_keys=True)})


def model_state(saved: Checkpoint) -> StateDict:
    """Its state without the parameters that the loss may have had."""
    own = {name: x for name, x in saved.state.items() if not matches(name, "loss")}
    return StateDict(own, saved.history)


def task_of(saved: Checkpoint) -> Task:
    """Needs a checkpoint of one of `plait.models`. If it names no task, the model decides."""
    assert saved.description is not None
    gives_maps, name = saved.description.name not in classifiers(), saved.settings.get("task")
    if name is not None and name not in TASKS:
        raise DataError(f"checkpoint: this Plait does not know its task, {name!r}; upgrade Plait")
    kinds = [*([TASKS[name]] if name else []), *TASKS.values()]
    kind = next(kind for kind in kinds if kind.gives_maps == gives_maps)
    return kind(saved.classes, None, saved.shift, saved.settings.get("measured", {}))


def _checksum(about: Mapping[str, Any], arrays: Mapping[str, Array]) -> int:
    total = zlib.crc32(json.dumps(about, sort_keys=True).encode())
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, total)
    return total


def load_checkpoint(path: str | PathLike[str]) -> Checkpoint:
    """Reads a checkpoint file, or the best one in a run folder."""
    file = as_path("load_checkpoint", path)
    if not os.path.isdir(file):
        return parsed(file, *read_tensors(file))
    if (found := first_whole(file, (BEST, LAST))) is None:
        raise DataError(f"{file}: there is no {BEST} or {LAST} here; is it a run folder?")
    if found.record is None:  # A run of format 1 may have gone on since its best epoch.
        with suppress(DataError):
            last = parsed(file / LAST, *read_tensors(file / LAST))
            found = dataclasses.replace(found, record=last.record, settings=last.settings)
    return found


def first_whole(folder: Path, names: Sequence[str]) -> Checkpoint | None:
    """The first of these files that loads. A damaged one before it gets a notice."""
    files = [folder / name for name in names if os.path.lexists(folder / name)]
    errors = []
    for file in files:
        try:
            found = parsed(file, *read_tensors(file))
        except _NewerFormatError:
            raise
        except DataError as error:
            errors.append(str(error))
        else:
            for problem in errors:
                notify(f"{problem}; using {file.name}, from epoch {found.epoch}")
            return found
    if errors:
        raise DataError("; ".join(errors))
    return None


class _NewerFormatError(DataError):
    pass


def parsed(file: Path, arrays: dict[str, Array], metadata: Mapping[str, str]) -> Checkpoint:
    if KEY not in metadata:
        raise DataError(f"{file}: this safetensors file is not a Plait checkpoint")
    try:
        about = json.loads(metadata[KEY])
        if about["format"] not in (1, FORMAT):
            raise _NewerFormatError(
                f"{file}: its format is {about['format']!r}; this Plait reads up to {FORMAT}, "
                "so upgrade Plait"
            )
        if about.pop("checksum") != _checksum(about, arrays):
            raise DataError(f"{file}: it is damaged: its content does not match its checksum")
        about = migration.upgraded(about) if about["format"] == 1 else about
        if (record := arrays.pop(_RECORD, None)) is not None and record.dtype != np.uint64:
            raise ValueError(f"its record of images is {record.dtype}")
        model, position = about["model"], Position(**about["position"])
        for name in "epoch", "samples", "best_epoch":
            options.integer("position", name, getattr(position, name), 0)
        for figure in position.loss_sum, *position.best_merit:
            options.number("position", "a score", figure)
        return Checkpoint(
            {name: x for name, x in arrays.items() if not name.startswith(_TRAINING)},
            None if model is None else Description(**{**model, "size": tuple(model["size"])}),
            tuple(map(str, about["classes"])),
            migration.preprocessing_of(about),
            position,
            dict(about["settings"]),
            {n.removeprefix(_TRAINING): x for n, x in arrays.items() if n.startswith(_TRAINING)},
            record,
        )
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise DataError(f"{file}: its description is damaged ({error!r})") from error
