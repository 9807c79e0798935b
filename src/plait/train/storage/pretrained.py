"""Trained weights from a file, a run or the Hugging Face Hub, as a model to use or to fine-tune."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from plait import models
from plait.core import options
from plait.core.arrays import Array
from plait.core.errors import DataError, InvalidArgument
from plait.core.extras import require
from plait.core.files import as_path
from plait.core.notices import notify
from plait.data import Preprocessing
from plait.data.preprocessing import as_record
from plait.models import foreign, positions
from plait.models.registry import description_of, ends_of, takes_any_size
from plait.nn import Module
from plait.nn.parts import matches
from plait.train.storage import checkpoint, timm_config
from plait.train.storage.history import StateDict, history_of
from plait.train.storage.shift import unshifted_bias
from plait.train.storage.tensor_files import read_tensors
from plait.train.storage.timm_config import CONFIG, classes_of, preprocessing_of, read_config

_WEIGHTS = "model.safetensors"
_HUB_ID = re.compile(r"(?:hf[-_]hub:|hf://)?(\w[\w.-]*/\w[\w.-]*)")
_FILE_ENDINGS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".onnx")


@dataclass(frozen=True)
class Pretrained:
    """The weights of one of `plait.models`, and the preprocessing that they were trained with."""

    name: str
    state: Mapping[str, Array] = field(repr=False)
    preprocessing: Preprocessing | None
    classes: tuple[str, ...] | None
    _source: str = field(repr=False)
    # A run's bias as it was trained, without the shift that its state has.
    _unshifted: Mapping[str, Array] = field(default_factory=dict, repr=False)

    def model(
        self, classes: Sequence[str] | None = None, *, size: int | tuple[int, int] | None = None
    ) -> Module:
        """The network with these weights. If `classes` differ from theirs, the last layer is new.

        With any `classes`, the model is meant for training, so a run's shift is taken out.
        For another `size`, a vision transformer's table of positions is resized.
        """
        if isinstance(classes, str) or not isinstance(classes, Sequence | None):
            raise InvalidArgument(f"model: classes is {classes!r}; it must be a list of names")
        own = self.preprocessing.size if self.preprocessing else None
        size = own if size is None else size
        state, head = dict(self.state), ends_of(self.name)[1]
        channels, count = _ends(self.name, state)
        count = len(classes) if classes else count or 1
        made = models.create(self.name, classes=count, channels=channels, size=size)
        if own and (about := description_of(made)):
            state |= positions.resized(state, own, about.size)
        state |= self._unshifted if classes else {}
        if classes and tuple(classes) != self.classes:
            state |= {n: p.value for n, p in made.parameters().items() if matches(n, head)}
        try:
            made.load_state_dict(StateDict(state, history_of(self.state)))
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
            found = _from_foreign(source, arrays, read_config(path.with_name(CONFIG)), model)
    if model not in (None, found.name):
        raise DataError(f"{source}: these are weights of {found.name}, not of {model}")
    return found


def _download(repository: str) -> Path:
    hub = require("huggingface_hub", "hub")
    try:
        weights = Path(hub.hf_hub_download(repository, _WEIGHTS))
        _download_config(hub, repository, weights.parent.name)
    except Exception as error:  # The client passes on those of its HTTP library.
        cause = " ".join(str(error).split())[:200]
        raise DataError(
            f"{repository}: there is no such file, and its {_WEIGHTS} cannot be fetched from "
            f"Hugging Face: {cause}"
        ) from error
    return weights


def _download_config(hub: Any, repository: str, revision: str) -> None:
    """The cache has the file, or a note that the repository lacks it, or knows nothing yet."""
    if hub.try_to_load_from_cache(repository, CONFIG, revision=revision) is not None:
        return
    try:
        hub.hf_hub_download(repository, CONFIG, revision=revision)
    except hub.errors.EntryNotFoundError as error:
        if isinstance(error, hub.errors.LocalEntryNotFoundError):
            notify(
                f"{repository}: its {CONFIG} is not in the cache, and Hugging Face cannot be asked "
                "whether it has one. The usual network and preprocessing are assumed; "
                "load it once online to be sure"
            )


def _unknown(source: object) -> DataError:
    known = ", ".join(dict.fromkeys(foreign.TIMM_NAMES.values()))
    return DataError(
        f"{source}: its parameters are not named like torchvision's or timm's {known}; "
        "if it is another of Plait's models, name that"
    )


def _from_checkpoint(source: object, saved: checkpoint.Checkpoint, name: str | None) -> Pretrained:
    if (name := saved.description.name if saved.description else name) is None:
        raise _unknown(source)
    preprocessing = Preprocessing(**as_record(saved.preprocessing), may_change=_freedom(name))
    state, bias = checkpoint.model_state(saved), unshifted_bias(saved.training)
    return Pretrained(name, state, preprocessing, saved.classes, str(source), bias)


def _freedom(name: str) -> str:
    return "size" if takes_any_size(name) else "crop"


def _from_foreign(
    source: object, arrays: Mapping[str, Array], config: Mapping[str, Any], given: str | None
) -> Pretrained:
    state = foreign.with_our_names(arrays)
    timm_config.check_architecture(source, config, known := foreign.recognized(state))
    if (name := known or given) is None:
        raise _unknown(source)
    if not known:
        return Pretrained(name, state, None, None, str(source))
    channels, count = _ends(name, state)
    weights = timm_config.Weights(name, channels or 3, count, positions.patches_in(state))
    preprocessing = preprocessing_of(source, config, weights, _freedom(name))
    if not config and weights.patches is not None:
        preprocessing = replace(preprocessing, size=_guessed_size(source, weights.patches))
    return Pretrained(name, state, preprocessing, classes_of(config, count), str(source))


def _guessed_size(source: object, patches: int) -> tuple[int, int]:
    """For a transformer without a configuration. The weights do not tell its heads or means."""
    if (size := positions.square_size(patches)) is None:
        raise DataError(
            f"{source}: its positions for {patches} patches make no square, and there is no "
            f"{CONFIG} of timm's beside it to tell the size of the images"
        )
    notify(
        f"{source} has no {CONFIG} of timm's beside it, so it is taken for a ViT-S/16 with 6 "
        f"heads, for {size[0]}x{size[1]} images with mean and deviation 0.5. DeiT's and DINO's "
        "weights need ImageNet's mean and deviation instead"
    )
    return size


def _ends(name: str, state: Mapping[str, Array]) -> tuple[int | None, int]:
    """The channels that the weights take, and their classes: 0 without a last layer."""
    first, head = ends_of(name)
    filters, biases = (state.get(key, np.empty(0)) for key in (f"{first}.weight", f"{head}.bias"))
    return filters.shape[1] if filters.ndim > 1 else None, biases.size
