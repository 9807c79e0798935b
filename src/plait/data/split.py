"""A split, and its batches. Reading runs ahead of the step, on a thread."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from plait.core import options
from plait.core.arrays import Array, as_array
from plait.core.dtypes import BOOL, FLOATS, INTEGERS
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape
from plait.data import identity
from plait.data.changes import Changes
from plait.data.lazy import LazyArray, Samples, taken
from plait.data.options import CLASSIFICATION, MULTILABEL, REGRESSION, SEGMENTATION
from plait.data.preprocessing import Preprocessing
from plait.data.workers import ahead
from plait.graph import tree
from plait.ops.ranks.transfer import ALONE, Group

BATCHES_AHEAD = 2


@dataclass(frozen=True, eq=False)
class Split:
    """Images as (N, C, spatial...), of any real type, and what a model should make of each.

    `labels` has a class index for each image or pixel, or a row of tags (0 or 1) or of values for
    each image. It may be any other array with a sample along its first axis, or a tuple of arrays.
    Images from files stay on disk: indexing `images` reads those samples and gives an array.
    Samples with the same entry in `groups` belong together, and `files` has each one's name.
    """

    images: Samples
    labels: Any
    _: KW_ONLY
    groups: Any = None
    files: Any = None

    def __post_init__(self) -> None:
        images = self.images
        images = images if isinstance(images, LazyArray) else as_array(images, "Split")
        if images.ndim < 2 or not math.prod(images.shape):
            raise InvalidArgument(
                f"Split: images have shape {images.shape}; it must be (N, C, ...) and not empty"
            )
        is_several = isinstance(self.labels, tuple) and self.labels
        labels = [
            _checked(own, images.shape) for own in (self.labels if is_several else [self.labels])
        ]
        object.__setattr__(self, "images", images)
        object.__setattr__(self, "labels", tuple(labels) if is_several else labels[0])
        for name in "groups", "files":
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, own := np.array(given, object))
                if own.shape != images.shape[:1]:
                    raise InvalidArgument(f"Split: {name} must have one entry for each image")

    def __len__(self) -> int:
        return len(self.images)

    def __repr__(self) -> str:
        images, *labels = (
            f"{own.dtype} {'x'.join(map(str, own.shape))}"
            for own in (self.images, *tree.several(self.labels))
        )
        return f"Split(images: {images}, labels: {' and '.join(labels)})"

    @functools.cached_property
    def hashes(self) -> Array:
        """Each image's two hashes: of its pixels and of its file."""
        return identity.of_images(self.images)

    def labels_of(self, samples: Array) -> Any:
        return tree.mapped(lambda own: own[samples], self.labels)

    def name(self, n: int) -> str:
        return f"sample {n}" if self.files is None else str(self.files[n])

    def whole_mask(self, n: int) -> Array | None:
        """A sample's mask at its original size. None if `labels` already has it at that size."""
        if isinstance(self.labels, LazyArray) and self.labels.unframed:
            return self.labels.unframed(int(self.labels.rows[n]))
        return None

    def take(self, indices: Any) -> Split:
        """The samples that a slice, a list of indices or a mask picks."""
        images, labels, groups, files = tree.mapped(
            lambda own: taken(own, indices), (self.images, self.labels, self.groups, self.files)
        )
        return Split(images, labels, groups=groups, files=files)

    def batches(
        self, batch_size: int, preprocessing: Preprocessing, *, order: Array | None = None
    ) -> Iterator[tuple[Array, Any]]:
        """Prepared images and their labels, in `order`. The last batch may be smaller."""
        size = options.integer("batches", "batch_size", batch_size)
        parts = own_parts(np.arange(len(self)) if order is None else order, size)
        return prepared_parts(self, parts, preprocessing)


def _checked(labels: Any, images: Shape) -> Samples:
    own = labels if isinstance(labels, LazyArray) else as_array(labels, "Split")
    if own.shape[:1] != images[:1] or not math.prod(own.shape):
        raise InvalidArgument(
            f"Split: labels are {own.dtype} {own.shape}; their first axis must have one for each "
            f"of the {images[0]} images"
        )
    return own if isinstance(own, LazyArray) else as_labels(own)


def as_labels(labels: Array) -> Array:
    """Whole numbers become int64. Rows of booleans are tags, and stay as they are."""
    is_whole = labels.dtype in INTEGERS or (labels.dtype == BOOL and labels.ndim != 2)
    return labels.astype(np.int64, copy=False) if is_whole else labels


def task_for(labels: Any, images: Shape) -> str | None:
    """The task that such labels suggest, for images of (N, C, ...). None for other targets."""
    if isinstance(labels, tuple):
        return None
    if labels.dtype in INTEGERS and labels.shape[1:] in ((), images[2:]):
        return CLASSIFICATION if labels.ndim == 1 else SEGMENTATION
    if labels.ndim == 2 and are_tags(labels):
        return MULTILABEL
    return REGRESSION if labels.ndim < 3 and labels.dtype != BOOL else None


def are_tags(labels: Samples) -> bool:
    if labels.ndim > 2 or labels.dtype == BOOL:
        return labels.ndim < 3
    own = np.asarray(labels)
    return (own.dtype in FLOATS or own.dtype in INTEGERS) and bool(((own == 0) | (own == 1)).all())


def own_parts(order: Array, size: int, group: Group = ALONE) -> list[Array]:
    """The samples that this rank takes of each batch."""
    whole = (order[start : start + size] for start in range(0, len(order), size))
    return [np.array_split(batch, group.size)[group.rank] for batch in whole]


def stored_parts(split: Split, parts: list[Array]) -> Iterator[tuple[Array, Any]]:
    def fetch(chosen: Array) -> tuple[Array, Any]:
        return split.images[chosen], split.labels_of(chosen)

    is_slow = isinstance(split.images, LazyArray)
    return ahead(fetch, parts, threads=1, depth=BATCHES_AHEAD) if is_slow else map(fetch, parts)


def prepared_parts(
    split: Split, parts: list[Array], preprocessing: Preprocessing
) -> Iterator[tuple[Array, Any]]:
    # The kernels run here: on the other thread they would only wait for the step's threads.
    for images, labels in stored_parts(split, parts):
        yield preprocessing.prepared(images, Changes()), labels
