"""What the training loop needs of its data, and what all kinds of data share."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import InvalidArgument
from plait.core.layout import ceil_div
from plait.data.augmentation import Augmentation, changes_for, draws_for
from plait.data.changes import Changes, Following
from plait.data.feeding.generators import Generators
from plait.data.feeding.processes import Processes, as_in_a_worker
from plait.data.preprocessing import Preprocessing
from plait.data.split import own_parts
from plait.data.tiles import Region, Tiler
from plait.data.workers import ahead
from plait.graph import tree
from plait.ops.ranks.transfer import ALONE, Group

# With the seed, these keep the streams of random numbers apart.
READING, AUGMENTING, MIXING, SHUFFLING = 1, 2, 3, 4
# A function that shrinks all of a few images' ranges by this factor has changed their scale.
_OTHER_SCALE = 16


class Portion(NamedTuple):
    """This rank's part of a batch, which may be empty. `total` counts the samples of all ranks.

    For masks, `truth(n)` may give the region of output n that counts, and its mask at its own size.
    """

    x: Any
    target: Any
    samples: Array
    total: int
    truth: Callable[[int], tuple[Region | None, Array | None]] | None = None


@dataclass(frozen=True)
class Feeding:
    """The order of an epoch, and what happens to each image, depend on the seed and epoch alone."""

    batch_size: int
    augmentation: Augmentation | None = None
    seed: int = 0
    workers: int = 0
    group: Group = ALONE


class Errand(NamedTuple):
    """Samples to read for an epoch. `numbers` has their places in the set."""

    epoch: int
    numbers: Array
    draws: Any = None


class Supply(ABC):
    """`length` counts an epoch's samples, and is None for an iterable of batches.

    `example` has a few prepared samples, and `task` is what their targets suggest. `preprocessing`
    is None if the inputs come ready, and nothing says how they were made.
    """

    classes: tuple[str, ...] | None
    preprocessing: Preprocessing | None
    task: str | None
    length: int | None
    example: Portion
    has_validation: bool
    ignore_index: int | None = None

    def __init__(self, feeding: Feeding, *roots: object) -> None:
        """The `roots` are the user's code, if it runs any."""
        self.feeding, self._following = feeding, Following()
        self._function = feeding.augmentation and feeding.augmentation.function
        self._roots = [root for root in (*roots, self._function) if root is not None]
        self._generators = Generators(*self._roots)
        self._processes: Processes | None = None

    @property
    def steps(self) -> int | None:
        """Of an epoch, if that is known beforehand."""
        return None if self.length is None else ceil_div(self.length, self.feeding.batch_size)

    @abstractmethod
    def epoch(self, number: int, done: int) -> Iterator[Portion]:
        """The shuffled batches of an epoch, without the first `done` ones."""

    @abstractmethod
    def validation(self, tiler: Tiler | None) -> Iterator[Portion]: ...

    @property
    def is_rereadable(self) -> bool:
        return True

    @abstractmethod
    def targets(self) -> Any:
        """Those of all training samples. This may take a pass over the data."""

    @property
    def _needs_workers(self) -> bool:
        return bool(self._roots)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Workers that start before the first step share none of the memory that steps write."""
        self._generators.search()
        if self._needs_workers and self.feeding.workers:
            self._processes = Processes(self._work, self.feeding.workers)
        try:
            yield
        finally:
            if self._processes:
                self._processes.close()
            self._processes = None

    def _work(self, method: str, *arguments: Any) -> Any:
        """The order in memory bears on the bits, so it is always the one that pickling gives."""
        return tree.mapped(np.ascontiguousarray, getattr(self, method)(*arguments))

    def _here(self, method: Callable[..., Any], *arguments: Any) -> Any:
        with self._generators.borrowed(), as_in_a_worker():
            return method(*arguments)

    def _results(
        self, method: Callable[..., Any], errands: Sequence[tuple[Any, ...]]
    ) -> Iterator[Any]:
        """Calls a method that runs the user's code, on the workers if there are any."""
        if not (processes := self._processes):
            return (self._here(self._work, method.__name__, *errand) for errand in errands)
        count = self.feeding.workers
        return ahead(
            lambda errand: processes(method.__name__, *errand),
            errands,
            threads=count,
            depth=count + 1,
        )

    def _errands(self, number: int, done: int) -> list[Errand]:
        own, length = self.feeding, self.length or 0
        random = np.random.default_rng([own.seed, number])
        order = random.permutation(length)[done * own.batch_size :]
        draws = draws_for(length, random) if self._draws else None
        parts = own_parts(order, own.batch_size, own.group)
        return [Errand(number, part, None if draws is None else draws[part]) for part in parts]

    @property
    def _draws(self) -> bool:
        return self.feeding.augmentation is not None

    def _counts(self, length: int, done: int = 0) -> Iterator[int]:
        size = self.feeding.batch_size
        return (min(size, length - start) for start in range(done * size, length, size))

    def _augmented(
        self, how: Preprocessing, errand: Errand, batch: int, images: Any, target: Any
    ) -> tuple[Array, Any]:
        """Prepares stored images of the model's size, on kernels."""
        if (augmentation := self.feeding.augmentation) is None or not len(images):
            return how.prepared(images, Changes()), target
        random = np.random.default_rng([self.feeding.seed, errand.epoch, MIXING, batch])
        changes = changes_for(augmentation, errand.draws, images.shape, random)
        return how.prepared(images, changes), self._following(target, changes, images.shape)

    def _random_for(self, epoch: int, number: int) -> np.random.Generator | None:
        """Also seeds every other generator that the user's function may draw from."""
        key = self.feeding.seed, epoch, AUGMENTING, number
        return self._generators.seed(*key) if self._function else None


def emptied(portion: tuple[Any, Any]) -> Any:
    """The same kind of batch without samples, for a rank that gets none."""
    return tree.mapped(lambda own: own[:0], portion)


def check_scale(before: Array, after: Array) -> None:
    """Validation and prediction never see the function, so it must keep the pixels' scale."""
    ranges = [np.ptp(own.reshape(len(own), -1), 1).astype(float) for own in (before, after)]
    pairs = list(itertools.compress(zip(*ranges, strict=True), ranges[0] > _OTHER_SCALE))
    is_shrunk = after.dtype.kind == "f" and pairs and all(_OTHER_SCALE * b < a for a, b in pairs)
    # Noise and brightening may take some pixels past black and white, but not many, and not far.
    low, high = (
        min(float(before.min()), 0),
        max(float(before.max()), 1 if before.dtype.kind == "f" else 255),
    )
    darker, lighter = (np.quantile(after.astype(np.float32), [0.1, 0.9]) - low) / (high - low)
    if is_shrunk or darker < -0.2 or lighter > 3:
        raise InvalidArgument(
            f"Augmentation: the function turns pixels of up to {before.max():g} into ones from "
            f"{after.min():.3g} to {after.max():.3g}; it must keep their scale, since Plait "
            "standardises them afterwards. Leave out steps such as ToTensor and Normalize"
        )
