"""Data sets: splits with their classes and preprocessing."""

import copy
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from plait.core import options
from plait.core.arrays import Array
from plait.core.dtypes import INTEGERS
from plait.core.errors import InvalidArgument
from plait.data import identity, report
from plait.data.division import divided
from plait.data.lazy import LazyArray
from plait.data.options import MAX_LABEL
from plait.data.preprocessing import Preprocessing
from plait.data.readers.words import TEST, TRAIN, VALIDATION
from plait.data.source import Origin, split_of
from plait.data.split import Split


class Dataset:
    """Images to train on and, optionally, others to validate and to test on.

    `classes` names the class indices; by default they are "0", "1" and so on. `preprocessing` is by
    default measured on the training images. A label equal to `ignore_index` is neither learned nor
    scored. `skipped` names the files that `load` could not use. Print a data set for a full report.
    """

    skipped: tuple[str, ...] = ()
    loaded_from: Origin | None = None
    loaded_splits: tuple[Split | None, ...] = ()

    def __init__(
        self,
        train: Split,
        *,
        validation: Split | None = None,
        test: Split | None = None,
        classes: Sequence[str] | None = None,
        preprocessing: Preprocessing | None = None,
        ignore_index: int | None = None,
    ) -> None:
        splits = {"train": train, "validation": validation, "test": test}
        given = {name: s for name, s in splits.items() if s is not None or name == "train"}
        for name, split in given.items():
            if not isinstance(split, Split):
                raise InvalidArgument(f"Dataset: {name} is {type(split).__name__}; expected Split")
        if classes is not None and (isinstance(classes, str) or not isinstance(classes, Iterable)):
            raise InvalidArgument(f"Dataset: classes is {classes!r}; it must be a list of names")
        if preprocessing is not None and not isinstance(preprocessing, Preprocessing):
            raise InvalidArgument(
                f"Dataset: preprocessing is {preprocessing!r}; expected Preprocessing"
            )
        self.train, self.validation, self.test = train, validation, test
        if ignore_index is not None:
            ignore_index = options.integer("Dataset", "ignore_index", ignore_index, None)
        self.ignore_index = ignore_index
        if classes is None:
            labels = np.asarray(train.labels)
            largest = labels.max(initial=0, where=labels != ignore_index)
            most = options.integer("Dataset", "the largest label", largest, 0, MAX_LABEL)
            classes = [str(n) for n in range(most + 1)]
        self.classes = tuple(map(str, classes))
        if len(set(self.classes)) < len(self.classes):
            raise InvalidArgument(f"Dataset: a name occurs twice among the classes {self.classes}")
        for name, split in given.items():
            assert split is not None
            shape, count = train.images.shape[1:], len(self.classes)
            _check_split(f"Dataset: {name}", split, shape, count, ignore_index)
        preprocessing = preprocessing or Preprocessing.measure(train.images)
        self.preprocessing = preprocessing.suited_to(train.images)

    def __str__(self) -> str:
        return report.text(facts(self))


def dataset_of(origin: Origin) -> Dataset:
    splits = {name: split_of(*own) for name, own in origin.division.members.items()}
    data = Dataset(
        splits[TRAIN],
        validation=splits.get(VALIDATION),
        test=splits.get(TEST),
        classes=origin.pools.classes,
        preprocessing=origin.pools.preprocessing,
        ignore_index=origin.pools.ignore_index,
    )
    data.skipped, data.loaded_from = origin.skipped, origin
    data.loaded_splits = data.train, data.validation, data.test
    return data


def intact_origin(data: Dataset) -> Origin | None:
    """The origin, if `load` made the data set and none of its splits has been replaced since."""
    return (
        data.loaded_from if data.loaded_splits == (data.train, data.validation, data.test) else None
    )


def record_of(data: Dataset) -> Array:
    """The hashes of the training images, and of their groups."""
    origin = intact_origin(data)
    return identity.record_of(data.train.hashes, origin.trained_groups if origin else ())


def without(data: Dataset, record: Array) -> Dataset:
    """A copy whose validation and test splits lack the images whose hashes are in `record`."""
    if origin := intact_origin(data):
        division = divided(origin.pools.by_split, origin.share, record)
        made = dataset_of(dataclasses.replace(origin, division=division))
        made.classes, made.preprocessing = data.classes, data.preprocessing
        return made
    # A caller who scores their own training images does so on purpose, so those stay.
    made, record = copy.copy(data), np.setdiff1d(record, record_of(data))
    for name in VALIDATION, TEST:
        split = getattr(data, name)
        if split and len(record) and (known := identity.recorded(record, split.hashes)).any():
            setattr(made, name, None if known.all() else split.take(~known))
    return made


def facts(data: Dataset) -> dict[str, Any]:
    """What `plait data --json` prints."""
    given = {TRAIN: data.train, VALIDATION: data.validation, TEST: data.test}
    splits = {name: split for name, split in given.items() if split}
    return report.facts(
        splits, data.classes, data.preprocessing, data.ignore_index, data.loaded_from
    )


def _check_split(
    who: str, split: Split, shape: tuple[int, ...], classes: int, ignored: int | None
) -> None:
    """Refuses images of another shape, pixels that are not finite, and labels out of range.

    What stays on disk was checked when it was loaded.
    """
    images, labels = split.images, split.labels
    if images.shape[1:] != shape:
        raise InvalidArgument(f"{who}: the images are {images.shape[1:]}; expected {shape}")
    if not isinstance(labels, LazyArray):
        wrong = ((labels < 0) | (labels >= classes)) & (labels != ignored)
        if wrong.any():
            place = np.unravel_index(wrong.argmax(), labels.shape)
            raise InvalidArgument(
                f"{who}: sample {place[0]} has label {labels[place]}; with {classes} classes, "
                f"labels run from 0 to {classes - 1}"
            )
    if not isinstance(images, LazyArray) and images.dtype not in INTEGERS:
        finite = np.isfinite(images).all(tuple(range(1, images.ndim)))
        if not finite.all():
            raise InvalidArgument(f"{who}: sample {finite.argmin()} has a NaN or infinite pixel")
