"""Trained weights from a file, a run or the Hugging Face Hub, as a model to use or to fine-tune."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from plait import models
from plait.core import options
from plait.core.arrays import Array
from plait.core.errors import DataError, InvalidArgument
from plait.core.extras import require
from plait.core.files import as_path, read_bytes
from plait.core.notices import listed
from plait.data import Preprocessing
from plait.data.preprocessing import as_record
from plait.models import foreign
from plait.models.registry import ends_of, takes_any_size
from plait.nn import Module
from plait.nn.parts import matches
from plait.train import checkpoint
from plait.train.history import State, history_of
from plait.train.tensor_files import read_tensors

_WEIGHTS, _CONFIG = "model.safetensors", "config.json"
_HUB_ID = re.compile(r"(?:hf[-_]hub:|hf://)?(\w[\w.-]*/\w[\w.-]*)")
_FILE_ENDINGS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".onnx")
# What torchvision's classifiers expect.
_IMAGENET: dict[str, Any] = {
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "crop_pct": 0.875,
}


@dataclass(frozen=True)
class Pretrained:
    """The weights of one of `plait.models`, and the preprocessing that they were trained with."""

    name: str
    state: Mapping[str, Array] = field(repr=False)
    preprocessing: Preprocessing | None
    classes: tuple[str, ...] | None
    _source: str = field(repr=False)

    def model(
        self, classes: Sequence[str] | None = None, *, size: int | tuple[int, int] | None = None
    ) -> Module:
        """The network with these weights. For `classes` not its own, its last layer is new."""
        if isinstance(classes, str) or not isinstance(classes, Sequence | None):
            raise InvalidArgument(f"model: classes is {classes!r}; it must be a list of names")
        if size is None and self.preprocessing:
            size = self.preprocessing.size
        state, (first, head) = dict(self.state), ends_of(self.name)
        filters, biases = (
            state.get(name, np.empty(1)) for name in (f"{first}.weight", f"{head}.bias")
        )
        channels = filters.shape[1] if filters.ndim > 1 else None
        count = len(classes) if classes else biases.size
        made = models.create(self.name, classes=count, channels=channels, size=size)
        if classes and tuple(classes) != self.classes:
            state |= {n: p.value for n, p in made.parameters().items() if matches(n, head)}
        try:
            made.load_state_dict(State(state, history_of(self.state)))
        except InvalidArgument as error:
            problems = str(error).removeprefix("load_state_dict: ")
            raise DataError(f"{self._source}: it does not fit {self.name}: {problems}") from error
        return made


def load_pretrained(source: str | PathLike[str], *, model: str | None = None) -> Pretrained:
    """Reads a safetensors file in torchvision's or timm's naming, a Hugging Face id, or a run.

    `model` is the name of the network, which is needed only if the weights do not tell it.
    """
    path = as_path("load_pretrained", source)
    if model is not None:
        options.choice("load_pretrained", "model", model, models.names())
    match = _HUB_ID.fullmatch(str(source))
    if match and not os.path.lexists(path) and not str(source).endswith(_FILE_ENDINGS):
        path = _download(match[1])
    elif os.path.isfile(path / _WEIGHTS):
        path /= _WEIGHTS
    if os.path.isdir(path):
        found = _from_checkpoint(source, checkpoint.load_checkpoint(path), model)
    else:
        arrays, metadata = read_tensors(path)
        if checkpoint.KEY in metadata:
            found = _from_checkpoint(source, checkpoint.parsed(path, arrays, metadata), model)
        else:
            found = _from_foreign(source, arrays, _config(path.with_name(_CONFIG)), model)
    if model not in (None, found.name):
        raise DataError(f"{source}: these are weights of {found.name}, not of {model}")
    return found


def _download(repository: str) -> Path:
    hub = require("huggingface_hub", "hub")
    try:
        weights = Path(hub.hf_hub_download(repository, _WEIGHTS))
        try:
            hub.hf_hub_download(repository, _CONFIG, revision=weights.parent.name)
        except hub.errors.EntryNotFoundError as error:
            if isinstance(error, hub.errors.LocalEntryNotFoundError):
                raise
    except Exception as error:  # The client passes on those of its HTTP library.
        cause = " ".join(str(error).split())[:200]
        raise DataError(
            f"{repository}: there is no such file, and its {_WEIGHTS} cannot be fetched from "
            f"Hugging Face: {cause}"
        ) from error
    return weights


def _unknown(source: object) -> DataError:
    return DataError(
        f"{source}: its parameters are not named like torchvision's or timm's "
        f"{listed(foreign.TIMM_NAMES.values())}; if it is another of Plait's models, name that"
    )


def _from_checkpoint(source: object, saved: checkpoint.Checkpoint, name: str | None) -> Pretrained:
    if (name := saved.description.name if saved.description else name) is None:
        raise _unknown(source)
    state = {key: x for key, x in saved.state.items() if not matches(key, "loss")}
    preprocessing = Preprocessing(**as_record(saved.preprocessing), _may_change=_freedom(name))
    return Pretrained(name, State(state, saved._history), preprocessing, saved.classes, str(source))


def _freedom(name: str) -> str:
    return "size" if takes_any_size(name) else "crop"


def _config(path: Path) -> dict[str, Any]:
    """timm's description of a model, flattened. Any other file of that name says nothing."""
    if not os.path.lexists(path):
        return {}
    try:
        config = json.loads(read_bytes(path))
        is_timm = isinstance(config, dict) and "architecture" in config
        return dict(config) | dict(config.get("pretrained_cfg", {})) if is_timm else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError(f"{path}: it is damaged ({error})") from error


def _from_foreign(
    source: object, arrays: Mapping[str, Array], config: Mapping[str, Any], given: str | None
) -> Pretrained:
    state = foreign.with_our_names(arrays)
    if config and (architecture := str(config["architecture"])) not in foreign.TIMM_NAMES:
        raise DataError(
            f"{source}: it is timm's {architecture}; Plait has {listed(foreign.TIMM_NAMES)}"
        )
    if (name := (known := foreign.recognized(state)) or given) is None:
        raise _unknown(source)
    found = Pretrained(name, state, None, None, str(source))
    if not known:
        return found
    about = _IMAGENET | dict(config)
    try:
        preprocessing = Preprocessing(
            about["mean"],
            about["std"],
            size=about.get("input_size", (3, 224, 224))[1:],
            crop=None if about.get("crop_mode") == "squash" else min(about["crop_pct"], 1),
            interpolation=about.get("interpolation", "bilinear"),
            white=1,
            _may_change=_freedom(name),
        )
    except (InvalidArgument, TypeError) as error:
        raise DataError(f"{source}: its {_CONFIG} is damaged ({error})") from error
    return dataclasses.replace(found, preprocessing=preprocessing)
