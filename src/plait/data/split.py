"""A split, and its batches. Reading runs ahead of the step, on a thread."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from plait.core import options
from plait.core.arrays import Array, as_array
from plait.core.dtypes import INTEGERS
from plait.core.errors import InvalidArgument
from plait.data import identity
from plait.data.augmentation import Augmentation, Changes, changes_for, draws_for, moved_labels
from plait.data.lazy import LazyArray, Samples, taken
from plait.data.preprocessing import Preprocessing
from plait.data.workers import ahead
from plait.ops.ranks.transfer import ALONE, Group

_BATCHES_AHEAD = 2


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
    def hashes(self) -> Array:
        """Each image's two hashes: of its pixels and of its file."""
        return identity.of_images(self.images)

    def whole_mask(self, n: int) -> Array | None:
        """A sample's mask at its original size. None if `labels` already has it at that size."""
        if isinstance(self.labels, LazyArray) and self.labels.unframed:
            return self.labels.unframed(int(self.labels.rows[n]))
        return None

    def take(self, indices: Any) -> Split:
        """The samples that a slice, a list of indices or a mask picks."""
        return Split(taken(self.images, indices), taken(self.labels, indices))

    def batches(
        self, batch_size: int, preprocessing: Preprocessing, *, order: Array | None = None
    ) -> Iterator[tuple[Array, Array]]:
        """Prepared images and their labels, in `order`. The last batch may be smaller."""
        size = options.integer("batches", "batch_size", batch_size)
        return batches(self, size, preprocessing, np.arange(len(self)) if order is None else order)


def epoch_batches(
    split: Split,
    size: int,
    preprocessing: Preprocessing,
    augmentation: Augmentation | None,
    *,
    seed: int,
    epoch: int,
    start: int = 0,
    group: Group = ALONE,
) -> Iterator[tuple[Array, Array]]:
    """The shuffled batches of an epoch, from its sample `start` on.

    The order, and what happens to each image, depend on the seed and the epoch alone.
    """
    random = np.random.default_rng([seed, epoch])
    order = random.permutation(len(split))[start:]
    drawn = (augmentation, draws_for(len(split), random)) if augmentation else None
    return batches(split, size, preprocessing, order, drawn, group)


def own_parts(order: Array, size: int, group: Group = ALONE) -> list[Array]:
    """The samples that this rank takes of each batch."""
    whole = (order[start : start + size] for start in range(0, len(order), size))
    return [np.array_split(batch, group.size)[group.rank] for batch in whole]


def batches(
    split: Split,
    size: int,
    preprocessing: Preprocessing,
    order: Array,
    drawn: tuple[Augmentation, Array] | None = None,
    group: Group = ALONE,
) -> Iterator[tuple[Array, Array]]:
    """This rank's part of each batch, which may be empty."""

    def fetch(chosen: Array) -> tuple[Array, Array, Changes]:
        images = split.images[chosen]
        changes = changes_for(drawn[0], drawn[1][chosen], images.shape) if drawn else Changes()
        return images, split.labels[chosen], changes

    parts = own_parts(order, size, group)
    is_slow = drawn is not None or isinstance(split.images, LazyArray)
    fetched = ahead(fetch, parts, threads=1, depth=_BATCHES_AHEAD) if is_slow else map(fetch, parts)
    # The kernels run here: on the other thread they would only wait for the step's threads.
    for images, labels, changes in fetched:
        yield preprocessing.prepared(images, changes), moved_labels(labels, changes)
