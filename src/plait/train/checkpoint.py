"""Checkpoints: a safetensors file of a run's arrays, with one JSON entry in its metadata."""

from __future__ import annotations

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
from plait.core.notices import notify
from plait.data.preprocessing import Preprocessing, as_record
from plait.models.registry import Description
from plait.nn import Module
from plait.nn.parts import matches
from plait.train import migration
from plait.train.decision import Shift
from plait.train.history import History, StateDict
from plait.train.migration import FirstPreprocessing
from plait.train.tensor_files import read_tensors

FORMAT = 2
BEST, LAST = "best.safetensors", "last.safetensors"
KEY = "plait"
_TRAINING = "training/"
_RECORD = _TRAINING + "images"


@dataclass
class Position:
    """How far a run has come: `epoch` whole epochs, and `samples` more, with their summed loss."""

    epoch: int = 0
    samples: int = 0
    loss_sum: float = 0.0
    best_epoch: int = 0
    best_merit: Sequence[float] = ()


@dataclass(frozen=True)
class Checkpoint:
    """A network's state, and what it takes to use it on new images or to go on training it."""

    state: Mapping[str, Array] = field(repr=False)
    description: Description | None
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    _position: Position = field(default_factory=Position, repr=False)
    _settings: Mapping[str, Any] = field(default_factory=dict, repr=False)
    _training: Mapping[str, Array] = field(default_factory=dict, repr=False)
    _record: Array | None = field(default=None, repr=False)

    @property
    def _history(self) -> History:
        first = self.preprocessing if isinstance(self.preprocessing, FirstPreprocessing) else None
        return History(self._record, self._settings.get("reading", {}), first)

    def __post_init__(self) -> None:
        object.__setattr__(self, "state", StateDict(self.state, self._history))

    @property
    def epoch(self) -> int:
        """The number of whole epochs that it has been trained for."""
        return self._position.epoch

    @property
    def shift(self) -> Array | None:
        """What `plait train` has added to each class's logit, in the last layer's bias.

        Subtract it before a softmax, for probabilities that are true to the data's shares.
        """
        found = Shift.stored_in(self._training)
        return found.values if found else None

    @property
    def _trained_state(self) -> StateDict:
        """Without the shift."""
        found = Shift.stored_in(self._training)
        return StateDict(
            found.removed(self.state, self._training) if found else self.state, self._history
        )

    def model(self) -> Module:
        """The model with its trained state, if it came from `plait.models.create`."""
        if self.description is None:
            raise DataError(
                "checkpoint: the model is not one of plait.models, or has other layers; make it in "
                "Python and call model.load_state_dict(plait.load_checkpoint(path).state)"
            )
        try:
            with seeding.drawing_from(np.random.default_rng(0)):
                model = models.create(**dataclasses.asdict(self.description))
            # The loss may have had parameters of its own.
            own = {name: x for name, x in self.state.items() if not matches(name, "loss")}
            model.load_state_dict(StateDict(own, self._history))
        except InvalidArgument as error:
            raise DataError(f"checkpoint: it does not fit its own model: {error}") from error
        return model

    def save(self, path: str | PathLike[str]) -> None:
        """Replaces the file in one step, so a kill or a full disk leaves the old one whole."""
        write_result(as_path("save", path), self._content())

    def _content(self) -> bytes:
        arrays = {**self.state, **{_TRAINING + name: x for name, x in self._training.items()}}
        arrays |= {} if self._record is None else {_RECORD: self._record}
        # safetensors writes an array's memory as it lies, whatever the strides.
        arrays = {name: np.asarray(x, order="C") for name, x in arrays.items()}
        about = {
            "format": FORMAT,
            "model": self.description and dataclasses.asdict(self.description),
            "classes": self.classes,
            "preprocessing": as_record(self.preprocessing),
            "first_rules": isinstance(self.preprocessing, FirstPreprocessing),
            "position": dataclasses.asdict(self._position),
            "settings": self._settings,
        }
        about["checksum"] = _checksum(about, arrays)
        return safetensors.numpy.save(arrays, {KEY: json.dumps(about, sort_keys=True)})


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
    if found._record is None:  # A run of format 1 may have gone on since its best epoch.
        with suppress(DataError):
            last = parsed(file / LAST, *read_tensors(file / LAST))
            found = dataclasses.replace(found, _record=last._record, _settings=last._settings)
    return found


def first_whole(folder: Path, names: Sequence[str]) -> Checkpoint | None:
    """The first of these files that loads. One that does not is named."""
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
