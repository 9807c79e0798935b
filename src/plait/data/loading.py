"""From a path to a data set."""

import os
from os import PathLike
from pathlib import Path

import numpy as np

from plait.core import options
from plait.core.errors import DataError, InvalidArgument
from plait.core.files import as_path
from plait.data import idx
from plait.data.dataset import Dataset, Split

_EXPECTED = "IDX files such as train-images-idx3-ubyte and train-labels-idx1-ubyte, plain or .gz"


def load(path: str | PathLike[str], *, validation: float = 0.05) -> Dataset:
    """Reads a folder of IDX files.

    If it has no validation split, the share `validation` of each class is held out of the
    training images. The choice depends on the labels alone, so every run makes the same one.
    """
    share = options.number("data.load", "validation", validation, 0, 0.5)
    files = _find(path)
    if "train" not in files:
        raise DataError(f"{path}: there are no training images; expected {_EXPECTED}")
    splits = {name: idx.read_split(*pair) for name, pair in files.items()}
    train, held_out = splits["train"], splits.get("validation")
    try:
        # Checked before the hold-out, so that errors count samples as the files do.
        whole = Dataset(train, validation=held_out, test=splits.get("test"))
    except InvalidArgument as error:
        raise DataError(f"{path}: {str(error).removeprefix('Dataset: ')}") from error
    if held_out is None:
        whole.train, whole.validation = _hold_out(train, share)
    return whole


def load_evaluation_split(path: str | PathLike[str]) -> tuple[str, Split]:
    """The test split if there is one, else the validation split, else the training split."""
    files = _find(path)
    name = next(name for name in ("test", "validation", "train") if name in files)
    return name, idx.read_split(*files[name])


def _find(path: str | PathLike[str]) -> dict[str, tuple[Path, Path]]:
    folder = as_path("data.load", path)
    if not os.path.isdir(folder):  # noqa: PTH112 - Path.is_dir raises on some unreadable paths.
        problem = "this is a file" if os.path.lexists(folder) else "there is no such folder"
        raise DataError(f"{folder}: {problem}; expected a folder with {_EXPECTED}")
    if not (files := idx.find(folder)):
        raise DataError(f"{folder}: there is no data set here; expected {_EXPECTED}")
    return files


def _hold_out(split: Split, share: float) -> tuple[Split, Split | None]:
    shuffled = np.random.default_rng(0).permutation(len(split))
    by_class = shuffled[np.argsort(split.labels[shuffled], kind="stable")]
    held = np.zeros(len(split), bool)
    for members in np.split(by_class, np.flatnonzero(np.diff(split.labels[by_class])) + 1):
        held[members[: int(share * len(members))]] = True
    return (split.take(~held), split.take(held)) if held.any() else (split, None)
