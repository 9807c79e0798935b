"""Data sets in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from plait.core import options
from plait.core.arrays import Array, as_array
from plait.core.dtypes import FLOAT32, INTEGERS
from plait.core.errors import InvalidArgument
from plait.graph import views
from plait.graph.formula import Term
from plait.graph.kinds import mapped
from plait.graph.nodes import Value
from plait.graph.trace import record
from plait.runtime.plan_cache import PlanCache

# Far above any real data set; it keeps a damaged label from sizing a huge model.
MAX_LABEL = 999_999
_MEASURED_AT_ONCE = 1 << 22


@dataclass(frozen=True, eq=False)
class Split:
    """Images as (N, C, spatial...), of any real type, and one class index for each."""

    images: Array
    labels: Array

    def __post_init__(self) -> None:
        images, labels = as_array(self.images, "Split"), as_array(self.labels, "Split")
        if images.ndim < 2 or not images.size:
            raise InvalidArgument(
                f"Split: images have shape {images.shape}; it must be (N, C, ...) and not empty"
            )
        if labels.shape != images.shape[:1] or labels.dtype not in INTEGERS:
            raise InvalidArgument(
                f"Split: labels are {labels.dtype} {labels.shape}; they must be integers, one for "
                f"each of the {len(images)} images"
            )
        object.__setattr__(self, "images", images)
        object.__setattr__(self, "labels", labels.astype(np.int64, copy=False))

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Array | slice) -> Split:
        return Split(self.images[indices], self.labels[indices])

    def batches(
        self, size: int, preprocessing: Preprocessing, order: Array | None = None
    ) -> Iterator[tuple[Array, Array]]:
        """Prepared images and their labels, in `order`. The last batch may be smaller."""
        for start in range(0, len(self), options.integer("batches", "the batch size", size)):
            chosen = slice(start, start + size) if order is None else order[start : start + size]
            yield preprocessing(self.images[chosen]), self.labels[chosen]


@dataclass(frozen=True)
class Preprocessing:
    """Turns stored images into a network's input: float32 (x - mean) / std, per channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    _plans: PlanCache = field(default_factory=PlanCache, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        who = "Preprocessing"
        if not all(
            isinstance(x, tuple | list | np.ndarray) and np.ndim(x) == 1
            for x in (self.mean, self.std)
        ):
            raise InvalidArgument(f"{who}: mean and std must each have one number per channel")
        mean = tuple(options.number(who, "a mean", value) for value in self.mean)
        std = tuple(options.number(who, "a std", value, least=1e-30) for value in self.std)
        if len(mean) != len(std):
            raise InvalidArgument(f"{who}: there are {len(mean)} means and {len(std)} stds")
        object.__setattr__(self, "mean", mean)
        object.__setattr__(self, "std", std)

    @staticmethod
    def measure(images: Array) -> Preprocessing:
        """The one that gives these images mean 0 and, unless they are flat, deviation 1."""
        axes, step = (0, *range(2, images.ndim)), max(_MEASURED_AT_ONCE // images[0].size, 1)
        mean = images.mean(axes, np.float64, keepdims=True)
        pieces = (images[start : start + step] - mean for start in range(0, len(images), step))
        squares = np.sum([np.square(piece).sum(axes) for piece in pieces], 0)
        std = np.sqrt(squares / (images.size // images.shape[1]))
        return Preprocessing(tuple(mean.ravel()), tuple(np.where(std > 1e-30, std, 1.0)))

    def __call__(self, images: Array) -> Array:
        prepared: Array = self._plans.run("preprocessing", self._record, (images,))
        return prepared

    def _record(self, images: Value) -> Value:
        if images.shape[1:2] != (len(self.mean),):
            raise InvalidArgument(
                f"preprocessing: the images have shape {images.shape}; it must be "
                f"(N, {len(self.mean)}, ...)"
            )
        mean, scale = np.array(self.mean, FLOAT32), (1 / np.array(self.std)).astype(FLOAT32)
        spread = views.Broadcast(images.shape, (1,))
        return mapped(_standardize, images, record(spread, mean), record(spread, scale))


def _standardize(x: Term, mean: Term, scale: Term) -> Term:
    return (x.cast(FLOAT32) - mean) * scale


class Dataset:
    """Images to train on and, optionally, others to validate and to test on.

    `classes` names the class indices; by default they are their own names. `preprocessing` is by
    default measured on the training images.
    """

    def __init__(
        self,
        train: Split,
        *,
        validation: Split | None = None,
        test: Split | None = None,
        classes: Sequence[str] | None = None,
        preprocessing: Preprocessing | None = None,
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
        count = (
            options.integer("Dataset", "the largest label", train.labels.max(), 0, MAX_LABEL) + 1
        )
        self.classes = tuple(map(str, range(count) if classes is None else classes))
        for name, split in given.items():
            assert split is not None
            check_split(f"Dataset: {name}", split, train.images.shape[1:], len(self.classes))
        self.preprocessing = preprocessing or Preprocessing.measure(train.images)


def check_split(who: str, split: Split, shape: tuple[int, ...], classes: int) -> None:
    """Refuses images of another shape, pixels that are not finite, and labels out of range."""
    if split.images.shape[1:] != shape:
        raise InvalidArgument(f"{who}: the images are {split.images.shape[1:]}; expected {shape}")
    if len(wrong := np.flatnonzero((split.labels < 0) | (split.labels >= classes))):
        raise InvalidArgument(
            f"{who}: sample {wrong[0]} has label {split.labels[wrong[0]]}; with {classes} classes, "
            f"labels run from 0 to {classes - 1}"
        )
    if split.images.dtype not in INTEGERS:
        finite = np.isfinite(split.images).all(tuple(range(1, split.images.ndim)))
        if not finite.all():
            raise InvalidArgument(f"{who}: sample {finite.argmin()} has a NaN or infinite pixel")
