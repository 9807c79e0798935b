"""Trained weights from a file, a run or the Hugging Face Hub, as a model to use or to fine-tune."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from plait import models
from plait.core import options
from plait.core.arrays import Array
from plait.core.errors import DataError, InvalidArgument, Unsupported
from plait.core.files import as_path
from plait.core.notices import listed, notify, printable
from plait.data import Preprocessing
from plait.data.preprocessing import as_record
from plait.models import foreign, positions
from plait.models.registry import UNETS, description_of, ends_of, takes_any_size
from plait.nn import Module
from plait.nn.parts import matches, pass_history
from plait.pytorch import libraries_for, timm_defaults
from plait.stored.heads import with_new_heads
from plait.stored.model import GraphModel
from plait.train.storage import checkpoint, hub, timm_config, transformers_config
from plait.train.storage.checkpoint import Checkpoint
from plait.train.storage.history import StateDict, history_of
from plait.train.storage.shift import as_trained
from plait.train.storage.tensor_files import read_tensors
from plait.train.storage.timm_config import CONFIG, classes_of, preprocessing_of, read_config
from plait.train.storage.transformers_config import PROCESSOR

_HUB_ID = re.compile(r"(?:hf[-_]hub:|hf://)?(\w[\w.-]*/\w[\w.-]*)")
_FILE_ENDINGS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".onnx")

Size: TypeAlias = tuple[int, int]
# Makes the model from a state dict, the number of classes if its last layer is new, and a size.
Maker: TypeAlias = Callable[[Mapping[str, Array], int | None, Size | None], Module]


@dataclass(frozen=True, repr=False)
class Pretrained:
    """A network's weights, and the preprocessing that they were trained with."""

    name: str
    state: Mapping[str, Array] = field(repr=False)
    preprocessing: Preprocessing | None
    classes: tuple[str, ...] | None
    _make: Maker = field(repr=False)
    # A run's bias as it was trained, without the shift that its state has.
    _unshifted: Mapping[str, Array] = field(default_factory=dict, repr=False)

    def __repr__(self) -> str:
        count, how = sum(x.size for x in self.state.values()), self.preprocessing
        size = f", for images of {how.size[0]}x{how.size[1]}" if how and how.size else ""
        classes = (
            f"; {len(self.classes):,} classes: {listed(self.classes, 5)}" if self.classes else ""
        )
        return printable(f"weights of {self.name}, {count:,} numbers{size}{classes}")

    def model(
        self, classes: Sequence[str] | None = None, *, size: int | tuple[int, int] | None = None
    ) -> Module:
        """The network with these weights. If `classes` differ from theirs, the last layer is new.

        With any `classes`, the model is meant for training, so a run's shift is taken out.
        For another `size`, a vision transformer's table of positions is resized.
        """
        if isinstance(classes, str) or not isinstance(classes, Sequence | None):
            raise InvalidArgument(f"model: classes is {classes!r}; it must be a list of names")
        sides: Any = self.preprocessing and self.preprocessing.size
        sides = sides if size is None else options.integers("model", "size", size, 2)
        state = {**self.state, **(self._unshifted if classes else {})}
        count = len(classes) if classes and tuple(classes) != self.classes else None
        made = self._make(state, count, sides)
        pass_history(StateDict({}, history_of(self.state)), made)
        return made

    def unet(self, classes: Sequence[str], *, size: int | tuple[int, int] | None = None) -> Module:
        """A U-Net for masks with these classes, whose encoder has these weights of a ResNet."""
        if self.name not in UNETS:
            raise InvalidArgument(
                f"unet: these are weights of {self.name}; a U-Net's encoder can be "
                f"{listed(UNETS)}, such as timm/resnet18.a1_in1k"
            )
        if isinstance(classes, str) or not isinstance(classes, Sequence):
            raise InvalidArgument(f"unet: classes is {classes!r}; it must be a list of names")
        channels = _ends(self.name, self.state)[0]
        made = models.create(UNETS[self.name], classes=len(classes), channels=channels, size=size)
        encoder = {
            name: x for name, x in self.state.items() if not matches(name, ends_of(self.name)[1])
        }
        made.load_state_dict(StateDict(made.state_dict() | encoder, history_of(self.state)))
        return made


def load_pretrained(source: str | PathLike[str], *, model: str | None = None) -> Pretrained:
    """Reads a safetensors file, a folder with one, a Hugging Face id, or a run.

    `model` is one of Plait's or timm's names. It is needed only if the files do not tell it.
    """
    path = as_path("load_pretrained", source)
    if not isinstance(model, str | None):
        raise InvalidArgument(f"load_pretrained: model is {model!r}; it must be a name")
    timms = (
        {}
        if model is None or model in models.names()
        else timm_defaults("load_pretrained: model", model)
    )
    match = _HUB_ID.fullmatch(str(source))
    if match and not os.path.lexists(path) and not str(source).endswith(_FILE_ENDINGS):
        path = hub.download(match[1])
    elif os.path.isfile(path / hub.WEIGHTS):
        path /= hub.WEIGHTS
    if os.path.isdir(path):
        found = _from_checkpoint(source, checkpoint.load_checkpoint(path), model)
    else:
        arrays, metadata = read_tensors(path)
        if checkpoint.KEY in metadata:
            found = _from_checkpoint(source, checkpoint.parsed(path, arrays, metadata), model)
        else:
            config = read_config(path.with_name(CONFIG)) or timms
            found = _from_foreign(source, path.parent, arrays, config, model)
    if model is not None and found.name not in (
        name := model.partition(".")[0],
        foreign.TIMM_NAMES.get(name),
    ):
        raise DataError(f"{source}: these are weights of {found.name}, not of {model}")
    return found


def _unknown(source: object) -> DataError:
    known = ", ".join(dict.fromkeys(foreign.TIMM_NAMES.values()))
    return DataError(
        f"{source}: its parameters are not named like torchvision's or timm's {known}; "
        "if it is another of Plait's or timm's models, name that"
    )


def _from_checkpoint(source: object, saved: Checkpoint, name: str | None) -> Pretrained:
    state = checkpoint.model_state(saved)
    bias = {} if saved.shift is None else as_trained(saved.training)
    if saved.description or name in models.names():
        name = saved.description.name if saved.description else str(name)
        preprocessing = Preprocessing(**as_record(saved.preprocessing), may_change=_freedom(name))
        make: Maker = partial(_native, source, name, preprocessing.size)
    elif saved.graph:
        name, make = saved.model_name, partial(_from_graph, source, saved)
        preprocessing = Preprocessing(**as_record(saved.preprocessing), may_change="crop")
    else:
        raise _unknown(source)
    return Pretrained(name, state, preprocessing, saved.classes, make, bias)


def _from_graph(
    source: object, saved: Checkpoint, state: Mapping[str, Array], classes: int | None, _: Any
) -> GraphModel:
    made = saved.graph_model(state)
    if classes is None:
        return made
    if (renewed := with_new_heads(made.graph, state, classes)) is None:
        raise DataError(f"{source}: it does not end in a layer that could get other classes")
    return renewed


def _freedom(name: str) -> str:
    return "size" if takes_any_size(name) else "crop"


def _native(
    source: object,
    name: str,
    own: Size | None,
    given: Mapping[str, Array],
    classes: int | None,
    size: Size | None,
) -> Module:
    """One of `plait.models`, whose weights were trained at the size `own`."""
    state, head = dict(given), ends_of(name)[1]
    channels, count = _ends(name, state)
    made = models.create(name, classes=classes or count or 1, channels=channels, size=size)
    if own and (about := description_of(made)):
        state |= positions.resized(state, own, about.size)
    if classes:
        state |= {n: p.value for n, p in made.parameters().items() if matches(n, head)}
    try:
        made.load_state_dict(state)
    except InvalidArgument as error:
        problems = str(error).removeprefix("load_state_dict: ")
        raise DataError(f"{source}: it does not fit {name}: {problems}") from error
    return made


def _from_foreign(
    source: object,
    folder: Path,
    arrays: Mapping[str, Array],
    config: Mapping[str, Any],
    given: str | None,
) -> Pretrained:
    state = foreign.with_our_names(arrays)
    known = foreign.recognized(state)
    if "model_type" in config:
        if not known:
            return _from_transformers(source, folder, arrays, config)
        notify(f"{folder / CONFIG} is not timm's, so it is not followed")
        config = {}
    if config and config["architecture"] not in foreign.TIMM_NAMES:
        return _from_timm(source, arrays, config, f"it is timm's {config['architecture']}")
    timm_config.check_architecture(source, config, known)
    if (name := known or given) not in models.names():
        raise _unknown(source)
    assert name is not None
    if not known:
        return Pretrained(name, state, None, None, partial(_native, source, name, None))
    channels, count = _ends(name, state)
    weights = timm_config.Weights(name, channels or 3, count, positions.patches_in(state))
    if differences := timm_config.differences(source, config, weights):
        return _from_timm(source, arrays, config, f"Plait's {name} differs from it: {differences}")
    preprocessing = preprocessing_of(source, config, name, weights.channels, _freedom(name))
    if not config and weights.patches is not None:
        preprocessing = replace(preprocessing, size=_guessed_size(source, weights.patches))
    make = partial(_native, source, name, preprocessing.size)
    return Pretrained(name, state, preprocessing, classes_of(config, count), make)


def _from_timm(
    source: object, state: Mapping[str, Array], config: Mapping[str, Any], reason: str
) -> Pretrained:
    try:
        libraries = libraries_for("timm")
    except Unsupported as error:
        raise DataError(f"{source}: {reason}; {error}") from error
    name, arguments = config["architecture"], timm_config.arguments_of(config)
    usual = libraries.timm_config(name) or {}
    heads = [state.get(f"{own}.weight") for own in np.atleast_1d(usual.get("classifier", []))]
    count = len(heads[0]) if heads and heads[0] is not None else config.get("num_classes", 0)
    channels = arguments.get("in_chans", config.get("input_size", [3])[0])
    preprocessing = preprocessing_of(source, config, name, channels, "crop")
    arguments |= {"num_classes": count, "in_chans": channels}

    def make(state: Mapping[str, Array], classes: int | None, size: Size | None) -> Module:
        made: Module = libraries.timm_model(source, name, arguments, size, state, classes)
        return made

    return Pretrained(name, state, preprocessing, classes_of(config, count), make)


def _from_transformers(
    source: object, folder: Path, state: Mapping[str, Array], config: Mapping[str, Any]
) -> Pretrained:
    if not os.path.isfile(folder / PROCESSOR):
        raise DataError(f"{source}: it has no {PROCESSOR}, which says how to prepare its images")
    libraries = libraries_for("transformers")
    found = libraries.image_processor(source, folder)
    preprocessing, flips = transformers_config.preprocessing_of(source, *found)
    has_head = "Classification" in str(config.get("architectures"))

    def make(state: Mapping[str, Array], classes: int | None, size: Any) -> Module:
        made: Module = libraries.transformers_model(
            source, config, state, (3, *size), classes, flips_channels=flips
        )
        return made

    classes = transformers_config.classes_of(config) if has_head else None
    return Pretrained(str(config["model_type"]), state, preprocessing, classes, make)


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
