"""Data sets and their splits."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.core import options
from plait.core.arrays import Array, as_array
from plait.core.dtypes import INTEGERS
from plait.core.errors import InvalidArgument
from plait.data import identity, report
from plait.data.batches import batches
from plait.data.lazy import LazyArray, Samples, taken
from plait.data.preprocessing import Preprocessing

if TYPE_CHECKING:
    from plait.data.source import Origin

# Far above any real data set; it keeps a damaged label from sizing a huge model.
MAX_LABEL = 999_999


@dataclass(frozen=True, eq=False)
class Split:
    """Images as (N, C, spatial...), of any real type, and a class index for each image or pixel.

    Images from files stay on disk: indexing `images` reads those samples and gives an array.
    """

    images: Samples
    labels: Samples

    def __post_init__(self) -> None:
        images, labels = (
            x if isinstance(x, LazyArray) else as_array(x, "Split")
            for x in (self.images, self.labels)
        )
        if images.ndim < 2 or not math.prod(images.shape):
            raise InvalidArgument(
                f"Split: images have shape {images.shape}; it must be (N, C, ...) and not empty"
            )
        shapes = images.shape[:1], images.shape[:1] + images.shape[2:]
        if labels.shape not in shapes or labels.dtype not in INTEGERS:
            raise InvalidArgument(
                f"Split: labels are {labels.dtype} {labels.shape}; they must be integers, one for "
                f"each of the {len(images)} images or for each of their pixels"
            )
        if not isinstance(labels, LazyArray):
            labels = labels.astype(np.int64, copy=False)
        object.__setattr__(self, "images", images)
        object.__setattr__(self, "labels", labels)

    def __len__(self) -> int:
        return len(self.labels)

    @functools.cached_property
    def _hashes(self) -> Array:
        return identity.of_images(self.images)

    def _unframed(self, n: int) -> Array | None:
        """A sample's mask at its own size, if `labels` may have it at another."""
        own = self.labels
        return (
            own.unframed(int(own.rows[n])) if isinstance(own, LazyArray) and own.unframed else None
        )

    def take(self, indices: Any) -> Split:
        """The samples that a slice, a list of indices or a mask picks."""
        return Split(taken(self.images, indices), taken(self.labels, indices))

    def batches(
        self, batch_size: int, preprocessing: Preprocessing, *, order: Array | None = None
    ) -> Iterator[tuple[Array, Array]]:
        """Prepared images and their labels, in `order`. The last batch may be smaller."""
        size = options.integer("batches", "batch_size", batch_size)
        return batches(self, size, preprocessing, np.arange(len(self)) if order is None else order)


class Dataset:
    """Images to train on and, optionally, others to validate and to test on.

    `classes` names the class indices; by default they are their own names. `preprocessing` is by
    default measured on the training images. A label equal to `ignore_index` is neither learned nor
    scored. `skipped` names the files that `load` could not use, and printing it tells the rest.
    """

    skipped: tuple[str, ...] = ()
    _source: Origin | None = None
    _loaded: tuple[Split | None, ...] = ()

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
        self.preprocessing = (preprocessing or Preprocessing.measure(train.images))._suited_to(
            train.images
        )

    def _is_as_loaded(self) -> bool:
        """Whether `load` made it, and its caller has put no other splits in."""
        return self._loaded == (self.train, self.validation, self.test)

    def _record(self) -> Array:
        """The hashes of the training images, and of their groups."""
        groups = self._source.trained_groups if self._source and self._is_as_loaded() else ()
        return identity.record_of(self.train._hashes, groups)

    def _without(self, record: Array) -> Dataset:
        """A copy that scores none of the record's images."""
        made = copy.copy(self)
        for name in "validation", "test":
            split = getattr(self, name)
            if split and len(record) and (known := identity.recorded(record, split._hashes)).any():
                setattr(made, name, None if known.all() else split.take(~known))
        return made

    def __str__(self) -> str:
        return report.text(report.facts(self))


def _check_split(
    who: str, split: Split, shape: tuple[int, ...], classes: int, ignored: int | None
) -> None:
    """Refuses images of another shape, pixels that are not finite, and labels out of range.

    What stays on disk was checked when it was loaded.
    """
    images, labels = split.images, split.labels
    if images.shape[1:] != shape:
        raise InvalidArgument(f"{who}: the images are {images.shape[1:]}; expected {shape}")
    if (
        not isinstance(labels, LazyArray)
        and (wrong := ((labels < 0) | (labels >= classes)) & (labels != ignored)).any()
    ):
        place = np.unravel_index(wrong.argmax(), labels.shape)
        raise InvalidArgument(
            f"{who}: sample {place[0]} has label {labels[place]}; with {classes} classes, "
            f"labels run from 0 to {classes - 1}"
        )
    if not isinstance(images, LazyArray) and images.dtype not in INTEGERS:
        finite = np.isfinite(images).all(tuple(range(1, images.ndim)))
        if not finite.all():
            raise InvalidArgument(f"{who}: sample {finite.argmin()} has a NaN or infinite pixel")
