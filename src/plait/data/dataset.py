"""Data sets: splits with their classes and preprocessing."""

import copy
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from plait.core import options, showing
from plait.core.arrays import Array
from plait.core.dtypes import INTEGERS
from plait.core.errors import InvalidArgument
from plait.data import identity, report, sheets
from plait.data.division import divided
from plait.data.lazy import LazyArray
from plait.data.options import (
    CLASSIFICATION,
    MAX_LABEL,
    MULTILABEL,
    REGRESSION,
    SEGMENTATION,
    TARGETS,
    TASKS,
)
from plait.data.preprocessing import Preprocessing
from plait.data.readers.reading import VALUE
from plait.data.readers.words import TEST, TRAIN, VALIDATION
from plait.data.source import Origin, split_of
from plait.data.split import Split, are_tags, task_for
from plait.graph import tree


class Dataset:
    """Images to train on and, optionally, others to validate and to test on.

    `classes` names the class indices, the tags or the values; by default they are "0", "1" and so
    on. `task` follows from the labels, and is None for targets that no task knows. `preprocessing`
    is by default measured on the training images. With `patch`, a model trains on pieces of that
    size. A label equal to `ignore_index` is neither learned nor scored. `skipped` names the files
    that `load` could not use. Print a data set for a full report.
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
        task: str | None = None,
        patch: int | tuple[int, int] | None = None,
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
        self.task = _task(task, train)
        if classes is None and self.task in (MULTILABEL, REGRESSION):
            width = math.prod(train.labels.shape[1:])
            classes = (
                [VALUE] if (self.task, width) == (REGRESSION, 1) else list(map(str, range(width)))
            )
        elif classes is None and self.task is None:
            classes = ()
        elif classes is None:
            labels = np.asarray(train.labels)
            largest = labels.max(initial=0, where=labels != ignore_index)
            most = options.integer("Dataset", "the largest label", largest, 0, MAX_LABEL)
            classes = [str(n) for n in range(most + 1)]
        self.classes = tuple(map(str, classes))
        if len(set(self.classes)) < len(self.classes):
            raise InvalidArgument(f"Dataset: a name occurs twice among the classes {self.classes}")
        for name, split in given.items():
            assert split is not None
            _check_split(f"Dataset: {name}", split, self)
        preprocessing = preprocessing or Preprocessing.measure(train.images)
        if patch is not None:
            size: Any = options.integers("Dataset", "patch", patch, 2)
            preprocessing = dataclasses.replace(preprocessing, size=size, crop=None, tiled=True)
        if preprocessing.tiled and (self.task != SEGMENTATION or train.images.ndim != 4):
            raise InvalidArgument("Dataset: patches need images of (N, C, H, W) with masks")
        self.preprocessing = preprocessing.suited_to(train.images)

    def __str__(self) -> str:
        return report.text(facts(self))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return showing.html(str(self), samples_drawn(self) if self.train.images.ndim == 4 else None)


def samples_drawn(data: Dataset) -> bytes:
    return sheets.of_samples(
        data.train, data.classes, data.task, data.preprocessing, data.ignore_index
    )


def _task(given: str | None, train: Split) -> str | None:
    labels, usual = train.labels, task_for(train.labels, train.images.shape)
    if given is None or options.choice("Dataset", "task", given, TASKS) == usual:
        return usual
    if (
        usual
        and labels.ndim < 3
        and (given == REGRESSION or (given == MULTILABEL and are_tags(labels)))
    ):
        return given
    raise InvalidArgument(f"Dataset: the task {given!r} needs {TARGETS[given]}, unlike {train!r}")


def sample_shape(data: Dataset) -> tuple[int, ...]:
    """That of one image as a model trains on it."""
    shape, how = data.train.images.shape[1:], data.preprocessing
    return (shape[0], *how.size) if how.tiled and how.size else shape


def dataset_of(origin: Origin) -> Dataset:
    splits = {name: split_of(*own) for name, own in origin.division.members.items()}
    data = Dataset(
        splits[TRAIN],
        validation=splits.get(VALIDATION),
        test=splits.get(TEST),
        classes=origin.pools.classes,
        preprocessing=origin.pools.preprocessing,
        ignore_index=origin.pools.ignore_index,
        task=origin.reading.task,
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
        splits, data.task, data.classes, data.preprocessing, data.ignore_index, data.loaded_from
    )


def _check_split(who: str, split: Split, data: Dataset) -> None:
    """Refuses images of another shape, numbers that are not finite, and labels out of range.

    What stays on disk was checked when it was loaded.
    """
    images, labels, shape = split.images, split.labels, data.train.images.shape[1:]
    classes, ignored = len(data.classes), data.ignore_index
    if images.shape[1:] != shape:
        raise InvalidArgument(f"{who}: the images are {images.shape[1:]}; expected {shape}")
    ours, theirs = ([x.shape[1:] for x in tree.several(own)] for own in (labels, data.train.labels))
    is_indices = data.task in (CLASSIFICATION, SEGMENTATION)
    if (
        ours != theirs
        or (is_indices and labels.dtype not in INTEGERS)
        or (data.task == MULTILABEL and not are_tags(labels))
    ):
        raise InvalidArgument(f"{who}: its labels are unlike those of the training split")
    if data.task in (MULTILABEL, REGRESSION) and math.prod(ours[0]) != classes:
        raise InvalidArgument(
            f"{who}: each image has {math.prod(ours[0])} labels, and {classes} are named"
        )
    if is_indices and not isinstance(labels, LazyArray):
        wrong = ((labels < 0) | (labels >= classes)) & (labels != ignored)
        if wrong.any():
            place = np.unravel_index(wrong.argmax(), labels.shape)
            raise InvalidArgument(
                f"{who}: sample {place[0]} has label {labels[place]}; with {classes} classes, "
                f"labels run from 0 to {classes - 1}"
            )
    for own, what in [(images, "pixel"), *((x, "label") for x in tree.several(labels))]:
        if not isinstance(own, LazyArray) and own.dtype not in INTEGERS:
            finite = np.isfinite(own).all(tuple(range(1, own.ndim)))
            if not finite.all():
                raise InvalidArgument(
                    f"{who}: sample {finite.argmin()} has a NaN or infinite {what}"
                )
