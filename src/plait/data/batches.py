"""Feeding a split to a network. Reading and augmenting run ahead of the step, on a thread."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from plait.core.arrays import Array
from plait.data.augmentation import Augmentation, augmented, draws_for
from plait.data.lazy import LazyArray
from plait.data.preprocessing import Preprocessing
from plait.data.workers import ahead
from plait.ops.ranks.transfer import ALONE, Group

if TYPE_CHECKING:
    from plait.data.dataset import Split

_BATCHES_AHEAD = 2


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
    draws = augmentation and (augmentation, draws_for(len(split), random))
    return batches(split, size, preprocessing, order, draws or None, group)


def own_parts(order: Array, size: int, group: Group = ALONE) -> list[Array]:
    """The samples that this rank takes of each batch."""
    whole = (order[start : start + size] for start in range(0, len(order), size))
    return [np.array_split(batch, group.size)[group.rank] for batch in whole]


def batches(
    split: Split,
    size: int,
    preprocessing: Preprocessing,
    order: Array,
    changes: tuple[Augmentation, Array] | None = None,
    group: Group = ALONE,
) -> Iterator[tuple[Array, Array]]:
    """This rank's part of each batch, which may be empty."""

    def fetch(chosen: Array) -> tuple[Array, Array, Array | None]:
        images, labels = split.images[chosen], split.labels[chosen]
        if changes is None:
            return images, labels, None
        return augmented(changes[0], changes[1][chosen], images, labels)

    parts = own_parts(order, size, group)
    is_slow = changes is not None or isinstance(split.images, LazyArray)
    fetched = ahead(fetch, parts, threads=1, depth=_BATCHES_AHEAD) if is_slow else map(fetch, parts)
    # The kernel runs here: on the other thread it would only wait for the step's threads.
    for images, labels, tints in fetched:
        yield preprocessing._prepared(images, tints), labels
