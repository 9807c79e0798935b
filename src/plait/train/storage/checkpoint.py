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
from plait.core import options, seeding, showing
from plait.core.arrays import Array, format_bytes
from plait.core.errors import DataError, InvalidArgument, Unsupported
from plait.core.files import as_path, write_result
from plait.core.notices import listed, muted, notify, printable
from plait.data.options import MULTILABEL, REGRESSION
from plait.data.preprocessing import Preprocessing, as_record
from plait.models.registry import Description, classifiers
from plait.nn import Module
from plait.nn.parts import matches, pass_history
from plait.stored import format
from plait.stored.format import StoredGraph
from plait.stored.model import GraphModel
from plait.train.step.state import Position
from plait.train.storage import migration
from plait.train.storage.history import History, StateDict
from plait.train.storage.migration import FirstPreprocessing
from plait.train.storage.settings import COMMAND, READY, checked_settings
from plait.train.storage.shift import Shift, as_trained
from plait.train.storage.tensor_files import read_tensors
from plait.train.tasks import OTHER, TASKS
from plait.train.tasks.base import Task
from plait.train.tasks.prediction import Prediction
from plait.train.use.predictor import Predictions, Predictor, network_for, tiler_for
from plait.train.use.sources import images_in

FORMAT = 2
BEST, LAST = "best.safetensors", "last.safetensors"
KEY = "plait"
_TRAINING = "training/"
_RECORD, _CONSTANT = _TRAINING + "images", _TRAINING + "constant/"
# The optimiser's state at the best epoch lies apart. It is read only if LAST is damaged.
MOMENTS = "best-optimizer.safetensors"
# With an average of the weights, the state is that average. These keep the weights and its count.
LATEST, AVERAGED = "latest/", "averaged updates"
THRESHOLDS = "thresholds"
_OF_THE_OPTIMIZER = "optimizer/", "gradient/", LATEST
_IS_APART = "optimizer apart"
_MOST_TEXT = 32 << 20


@dataclass(frozen=True, repr=False)
class Checkpoint:
    """A network's state, and what it takes to use it on new images or to go on training it.

    `training` has the other arrays of its `TrainState`, and `record` the hashes of its images.
    `stored` is the model's graph, or the reason why it has none.
    """

    state: Mapping[str, Array] = field(repr=False)
    description: Description | None
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    position: Position = field(default_factory=Position, repr=False)
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)
    training: Mapping[str, Array] = field(default_factory=dict, repr=False)
    record: Array | None = field(default=None, repr=False)
    stored: StoredGraph | str = field(default="it was saved without its graph", repr=False)
    _predictors: dict[object, Predictor] = field(default_factory=dict, init=False, compare=False)

    def __repr__(self) -> str:
        task, shape = task_of(self), "x".join(map(str, self.input_shape))
        kind = {MULTILABEL: "tags", REGRESSION: "values"}.get(task.reads_as or "", "classes")
        how = (
            "ready inputs"
            if self.takes_ready_inputs
            else "patches"
            if self.preprocessing.tiled
            else "images"
        )
        lines = [
            f"{self.model_name} for {task.reads_as or 'targets of your own'}, after {self.epoch} "
            f"epochs on {how} of {shape}"
        ]
        lines += [f"{len(self.classes):,} {kind}: {listed(self.classes, 20)}"] * bool(self.classes)
        if own := self.thresholds:
            lines.append(f"thresholds: {listed((f'{name} {x:g}' for name, x in own.items()), 20)}")
        if (
            (merit := self.position.best_merit)
            and self.position.best_epoch == self.epoch
            and not self.position.samples
        ):
            lines.append(
                f"it is the run's best epoch so far, with a validation loss of {-merit[-1]:.4f}"
            )
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        return showing.html(repr(self))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_predictors": {}}

    @property
    def takes_ready_inputs(self) -> bool:
        return self.settings.get("preprocessing") == READY

    @property
    def input_shape(self) -> tuple[int, ...]:
        how = self.preprocessing
        return (
            (len(how.mean), *how.size)
            if how.size
            else tuple(self.settings.get("training images", [0, len(how.mean)])[1:])
        )

    @property
    def thresholds(self) -> dict[str, float] | None:
        """For tags, the probability from which each is given, as chosen on the validation split."""
        own = self.training.get(THRESHOLDS)
        return None if own is None else dict(zip(self.classes, own.tolist(), strict=False))

    def predict(
        self,
        images: Any,
        *,
        thresholds: float | Mapping[str, float] | None = None,
        precision: str = "float32",
        device: str = "cpu",
    ) -> list[Prediction]:
        """What `plait predict` gives, for each image: a path, a Pillow image or an array.

        It takes one, a list of them, a batch in one array, or a folder. A class with one of the
        `thresholds` is named whenever its probability reaches that.
        """
        own, found = (
            self.predictor(device, precision).with_thresholds("predict", thresholds),
            Predictions(),
        )
        given = list(images_in("predict", images, own.shape))
        for source, answer in zip(given, own.predict(given, with_masks=True), strict=True):
            if not isinstance(answer, DataError):
                found.append(answer)
            elif source.below is None:
                raise answer
            else:
                notify(f"skipped {answer}")
        return found

    def predictor(self, device: str = "cpu", precision: Any = "float32") -> Predictor:
        if (key := (str(device), str(precision))) not in self._predictors:
            model, task = self.model(), task_of(self)
            # In 16 bits, values such as years would lose their last digits to the user's units.
            if is_unscaled := task.scale is not None and precision != "float32":
                model.load_state_dict({**model_state(self), **as_trained(self.training)})
            net, how = network_for(model, task, device, precision), self.preprocessing
            self._predictors[key] = Predictor(
                net,
                task,
                how,
                self.input_shape,
                tiler_for(how, model),
                self.takes_ready_inputs,
                is_unscaled,
            )
        return self._predictors[key]

    @property
    def graph(self) -> StoredGraph | None:
        return None if isinstance(self.stored, str) else self.stored

    @property
    def model_name(self) -> str:
        command = self.notes.get(COMMAND) or {}
        return str(self.description.name if self.description else command.get("model", "a model"))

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
        return found.values if found and found.scale is None else None

    @property
    def trained_state(self) -> StateDict:
        """`state` without the shift."""
        return StateDict({**self.state, **as_trained(self.training)}, self.history)

    def model(self) -> Module:
        """The model with its trained state: one of `plait.models`, or else its stored graph."""
        if self.description is None:
            return self.graph_model(self.state)
        try:
            # Notices about the model's size were given when it was first made.
            with seeding.drawing_from(np.random.default_rng(0)), muted():
                model = models.create(**dataclasses.asdict(self.description))
            model.load_state_dict(model_state(self))
        except InvalidArgument as error:
            raise DataError(f"checkpoint: it does not fit its own model: {error}") from error
        return model

    def graph_model(self, state: Mapping[str, Array]) -> GraphModel:
        if isinstance(self.stored, str):
            raise DataError(
                f"checkpoint: it holds only the model's weights, since {self.stored}; make the "
                "model in Python and call model.load_state_dict(plait.load_checkpoint(path).state)"
            )
        try:
            with seeding.drawing_from(np.random.default_rng(0)):
                model = GraphModel(self.stored, state)
            model.check()
        except (InvalidArgument, Unsupported) as error:
            raise DataError(f"checkpoint: its graph is damaged: {error}") from error
        pass_history(state, model)
        return model

    def apart(self) -> tuple[bytes, bytes]:
        """The contents of two files: one without the optimiser's state, and one with only that."""
        moments = {n: x for n, x in self.training.items() if n.startswith(_OF_THE_OPTIMIZER)}
        rest = {name: x for name, x in self.training.items() if name not in moments}
        rest[_IS_APART] = np.ones((), bool)
        tie = {KEY + " optimizer": str(_checksum({}, {**self.state, **moments}))}
        return dataclasses.replace(self, training=rest).content(), safetensors.numpy.save(
            moments, tie
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Replaces the file in one step, so a kill or a full disk leaves the old one whole."""
        write_result(as_path("save", path), self.content())

    def content(self) -> bytes:
        arrays = {**self.state, **{_TRAINING + name: x for name, x in self.training.items()}}
        arrays |= {} if self.record is None else {_RECORD: self.record}
        constants = self.graph.constants if self.graph else ()
        arrays |= {f"{_CONSTANT}{n}": x for n, x in enumerate(constants)}
        # safetensors writes an array's memory as it lies, whatever the strides.
        arrays = {name: np.asarray(x, order="C") for name, x in arrays.items()}
        about = {
            "format": FORMAT,
            "model": self.description and dataclasses.asdict(self.description),
            "graph": self.graph.as_json() if self.graph else self.stored,
            "classes": self.classes,
            "preprocessing": as_record(self.preprocessing),
            "first_rules": isinstance(self.preprocessing, FirstPreprocessing),
            "position": dataclasses.asdict(self.position),
            "settings": self.settings,
        }
        about["checksum"] = _checksum(about, arrays)
        return safetensors.numpy.save(
            arrays, {KEY: json.dumps(about, sort_keys=True, separators=(",", ":"))}
        )


def model_state(saved: Checkpoint) -> StateDict:
    """Its state without the parameters that the loss may have had."""
    own = {name: x for name, x in saved.state.items() if not matches(name, "loss")}
    return StateDict(own, saved.history)


def task_of(saved: Checkpoint) -> Task:
    """If the checkpoint names no task, or one that does not suit its model, the model decides."""
    name = saved.settings.get("task")
    if name is not None and name not in TASKS:
        raise DataError(f"checkpoint: this Plait does not know its task, {name!r}; upgrade Plait")
    if saved.description:
        gives_maps = saved.description.name not in classifiers()
    else:
        gives_maps = name is not None and TASKS[name].gives_maps
    kinds = [*([TASKS[name]] if name else []), *TASKS.values()]
    kind = next(kind for kind in kinds if kind.gives_maps == gives_maps or name == OTHER)
    task = kind(
        saved.classes,
        measured=saved.settings.get("measured", {}),
        thresholds=saved.training.get(THRESHOLDS),
    )
    shift = Shift.stored_in(saved.training)
    return dataclasses.replace(task, shift=shift.values, scale=shift.scale) if shift else task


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


def to_resume(folder: Path) -> Checkpoint | None:
    """The last checkpoint or, if that is damaged, the best one with its optimiser's state."""
    found = first_whole(folder, (LAST, BEST))
    if found is None or _IS_APART not in found.training:
        return found
    with suppress(DataError):
        moments, tie = read_tensors(folder / MOMENTS)
        if tie.get(KEY + " optimizer") == str(_checksum({}, {**found.state, **moments})):
            return dataclasses.replace(found, training={**found.training, **moments})
    notify(f"{folder / MOMENTS} is missing or damaged too, so the optimiser starts afresh")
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
    if len(metadata[KEY]) > _MOST_TEXT:
        raise DataError(f"{file}: its description is over {format_bytes(_MOST_TEXT)}, the limit")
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
        count = sum(name.startswith(_CONSTANT) for name in arrays)
        constants = [arrays.pop(f"{_CONSTANT}{n}") for n in range(count)]
        graph = about.get("graph", Checkpoint.stored)
        model, position = about["model"], Position(**about["position"])
        for name in "epoch", "samples", "best_epoch", "batches", "steps":
            options.integer("position", name, getattr(position, name), 0)
        for figure in position.loss_sum, *position.best_merit:
            options.number("position", "a score", figure)
        return Checkpoint(
            {name: x for name, x in arrays.items() if not name.startswith(_TRAINING)},
            None if model is None else Description(**{**model, "size": tuple(model["size"])}),
            tuple(map(str, about["classes"])),
            migration.preprocessing_of(about),
            position,
            checked_settings(about["settings"]),
            {n.removeprefix(_TRAINING): x for n, x in arrays.items() if n.startswith(_TRAINING)},
            record,
            graph if isinstance(graph, str) else format.parsed(graph, constants),
        )
    except format.NewerVocabularyError as error:
        raise _NewerFormatError(f"{file}: {error}") from error
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise DataError(f"{file}: its description is damaged ({error!r})") from error
