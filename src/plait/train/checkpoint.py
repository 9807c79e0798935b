"""Checkpoints: a safetensors file of the state dict, with one JSON entry in its metadata."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from plait import models
from plait.core import seeding
from plait.core.arrays import Array
from plait.core.dtypes import bfloat16
from plait.core.errors import DataError, InvalidArgument
from plait.core.files import as_path, write_atomically
from plait.data.dataset import Preprocessing
from plait.models.registry import Description
from plait.nn import Module
from plait.nn.parts import matches

FORMAT = 1
BEST, LAST = "best.safetensors", "last.safetensors"
_KEY = "plait"


@dataclass(frozen=True)
class Checkpoint:
    """A trained network's state, and what is needed to use it on new images."""

    state: Mapping[str, Array]
    description: Description | None
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    epoch: int

    def model(self) -> Module:
        """The model with its trained state, if it came from `plait.models.create`."""
        if self.description is None:
            raise DataError(
                "checkpoint: the model is not one of plait.models; make it in Python and call "
                "model.load_state_dict(plait.load_checkpoint(path).state)"
            )
        try:
            with seeding.drawing_from(np.random.default_rng(0)):
                model = models.create(**dataclasses.asdict(self.description))
            # The loss may have had parameters of its own.
            model.load_state_dict({k: v for k, v in self.state.items() if not matches(k, "loss")})
        except InvalidArgument as error:
            raise DataError(f"checkpoint: it does not fit its own model: {error}") from error
        return model

    def save(self, path: str | PathLike[str]) -> None:
        """Replaces the file in one step, so a kill or a full disk leaves the old one whole."""
        about = {
            "format": FORMAT,
            "model": self.description and dataclasses.asdict(self.description),
            "classes": self.classes,
            "preprocessing": {"mean": self.preprocessing.mean, "std": self.preprocessing.std},
            "epoch": self.epoch,
        }
        content = safetensors.numpy.save(dict(self.state), {_KEY: json.dumps(about)})
        try:
            write_atomically(as_path("save", path), content, durable=True)
        except OSError as error:
            raise DataError(f"{path}: cannot write it: {error.strerror or error}") from error


def load_checkpoint(path: str | PathLike[str]) -> Checkpoint:
    """Reads a checkpoint file, or the best one in a run folder."""
    file = as_path("load_checkpoint", path)
    if os.path.isdir(file):  # noqa: PTH112 - Path.is_dir raises on some unreadable paths.
        saved = [file / name for name in (BEST, LAST) if os.path.lexists(file / name)]
        if not saved:
            raise DataError(f"{file}: there is no {BEST} or {LAST} here; is it a run folder?")
        file = saved[0]
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            about = (stored.metadata() or {}).get(_KEY)
            if any(stored.get_slice(name).get_dtype() == "BF16" for name in stored.keys()):  # noqa: SIM118
                bfloat16()  # Teaches NumPy the type.
            state = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    except FileNotFoundError as error:
        raise DataError(f"{file}: there is no such run folder or checkpoint") from error
    except (OSError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise DataError(f"{file}: it is damaged, or not a checkpoint ({error})") from error
    if about is None:
        raise DataError(f"{file}: this safetensors file is not a Plait checkpoint")
    try:
        return _parsed(file, json.loads(about), state)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise DataError(f"{file}: its description is damaged ({error!r})") from error


def _parsed(file: Path, about: dict[str, Any], state: dict[str, Array]) -> Checkpoint:
    if about["format"] != FORMAT:
        raise DataError(
            f"{file}: its format is {about['format']!r}; this Plait reads format {FORMAT}, "
            "so upgrade Plait"
        )
    model = about["model"]
    description = model and Description(**{**model, "size": tuple(model["size"])})
    classes = tuple(map(str, about["classes"]))
    preprocessing = Preprocessing(**about["preprocessing"])
    return Checkpoint(state, description, classes, preprocessing, int(about["epoch"]))
