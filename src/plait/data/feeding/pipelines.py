"""Batches from a user's own pipeline: something indexable, or an iterable of batches."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from plait.core.arrays import Array
from plait.core.dtypes import UINT8, UINT16
from plait.core.errors import InvalidArgument
from plait.core.notices import listed
from plait.data import lazy
from plait.data.augmentation import draws_for
from plait.data.changes import Changes, check_stays, is_map
from plait.data.feeding import items
from plait.data.feeding.cutting import Cutter
from plait.data.feeding.supply import (
    READING,
    SHUFFLING,
    Errand,
    Feeding,
    Portion,
    Supply,
    check_scale,
    emptied,
)
from plait.data.originals import Original
from plait.data.pixels.frame import Frame
from plait.data.preprocessing import Preprocessing
from plait.data.split import own_parts, task_for
from plait.data.tiles import Tiler
from plait.graph import tree

TRAIN, VALIDATION = "data", "validation"
_EXAMPLES, _END = 32, object()


class Pipeline(Supply):
    """Inputs go to the model as they are, unless they are pictures: Pillow's, or of 8 or 16 bits.

    Those are standardised. `epochs` has the first and the last epoch that are to run.
    """

    def __init__(
        self,
        train: Any,
        validation: Any,
        classes: Sequence[str] | None,
        preprocessing: Preprocessing | None,
        feeding: Feeding,
        epochs: tuple[int, int],
        wants_classes: bool,
    ) -> None:
        super().__init__(feeding, train, validation)
        self._wants_classes = wants_classes
        self._first_kind: tuple[bool, str] | None = None
        self._sets = {TRAIN: train} | ({} if validation is None else {VALIDATION: validation})
        self._cutter: Cutter | None = None
        self._frame: Frame | None = None
        self._lengths = {name: self._length(name, epochs[1]) for name in self._sets}
        self.length, self.has_validation = self._lengths[TRAIN], validation is not None
        self.classes = _classes_of(train) if classes is None else tuple(classes)
        self._begun: dict[int, Iterator[tuple[Any, Any]]] = {}
        x, target = self._first_samples(epochs[0], preprocessing)
        self.task, self.preprocessing = task_for(target, tree.leaves(x)[0].shape), preprocessing
        self._applied = self._preprocessing_for(x)
        self.example = Portion(self._prepared(x), target, np.arange(_count(x)), _count(x))
        if feeding.augmentation:
            self._check_augmentation(x, target)
        if validation is not None:
            self._check_validation(train, validation)

    def _check_validation(self, train: Any, validation: Any) -> None:
        ours, theirs = _classes_of(train), _classes_of(validation)
        if ours and theirs and ours[: len(theirs)] != theirs:
            raise InvalidArgument(
                f"fit: validation numbers the classes {listed(theirs)}, and data {listed(ours)}; "
                "give both the same classes, in the same order"
            )
        if not isinstance(validation, Iterator):  # Better now than after an epoch.
            if self._lengths[VALIDATION] is None:
                next(self._stream(VALIDATION, 0))
            else:
                self._here(self._read, VALIDATION, Errand(0, np.zeros(1, np.int64)))

    def _check_kind(self, x: Any) -> None:
        """Only pictures are standardised, so they cannot be mixed with ready inputs."""
        kind = " and ".join(own.dtype.name for own in tree.leaves(x))
        self._first_kind = self._first_kind or (_are_pictures(x), kind)
        if self._first_kind[0] != _are_pictures(x):
            raise InvalidArgument(
                f"fit: some inputs are {self._first_kind[1]} and others {kind}; prepare data and "
                "validation in the same way"
            )

    def _as_targets(self, target: Any, x: Any) -> Any:
        return items.as_targets(items.as_classes(target) if self._wants_classes else target, x)

    def _length(self, name: str, epochs: int) -> int | None:
        """None for an iterable of batches."""
        given = self._sets[name]
        is_streamed = any(kind.__name__ == "IterableDataset" for kind in type(given).__mro__)
        if isinstance(given, str | bytes | np.ndarray | dict) or hasattr(given, "__fspath__"):
            raise _unknown(name, given)
        if hasattr(given, "__getitem__") and hasattr(given, "__len__") and not is_streamed:
            if not len(given):
                raise InvalidArgument(f"fit: {name} is empty")
            if not items.is_batch(*self._here(self._item, name, 0, 0)):
                return len(given)
        elif not (hasattr(given, "__iter__") or callable(given)):
            raise _unknown(name, given)
        if isinstance(given, Iterator) and epochs > 1:
            raise InvalidArgument(
                f"fit: {name} can be gone through only once; pass the function that makes it"
            )
        if self.feeding.group.size > 1:
            raise InvalidArgument(
                f"fit: with a mesh, {name} must be indexable, so that each rank can read its own "
                "share; pass a loader's data set in its place"
            )
        return None

    @property
    def steps(self) -> int | None:
        try:
            return len(self._sets[TRAIN]) if self.length is None else super().steps
        except TypeError:
            return None

    @property
    def _needs_workers(self) -> bool:
        return bool(self._function or any(self._lengths.values()))

    def _item(self, name: str, epoch: int, number: int) -> tuple[Any, Any]:
        self._generators.seed(self.feeding.seed, epoch, READING, number)
        return items.as_pair(
            f"fit: item {number} of {name}", self._sets[name][number], is_batched=False
        )

    def _first_samples(self, epoch: int, given: Preprocessing | None) -> tuple[Any, Any]:
        self._generators.search()
        if self.length is None:
            stream = self._stream(TRAIN, epoch)
            self._begun[epoch] = itertools.chain([first := next(stream)], stream)
            x = first[0]
        else:
            x = tree.mapped(lambda own: own[None], self._here(self._item, TRAIN, 0, 0)[0])
        if _are_pictures(x):
            own = given or Preprocessing((0,) * x.shape[1], (1,) * x.shape[1], crop=None)
            self._channels, self._frame = (
                len(own.mean),
                replace(own, size=own.size or x.shape[2:]).frame("fit"),
            )
        if self.length is None:
            return self._framed(*first)
        found: tuple[Any, Any] = self._here(
            self._read, TRAIN, Errand(0, lazy.spread(self.length, _EXAMPLES))
        )
        return found

    def _preprocessing_for(self, x: Any) -> Preprocessing | None:
        """What the inputs go through. For ready ones it changes nothing, and only augments."""
        if self._frame:
            self.preprocessing = (self.preprocessing or Preprocessing.measure(x)).suited_to(x)
            return self.preprocessing
        if not self.feeding.augmentation:
            return None
        if isinstance(x, tuple) or x.ndim < 2:
            raise InvalidArgument("fit: augmentation needs one batch of images as the input")
        return Preprocessing((0,) * x.shape[1], (1,) * x.shape[1], white=None)

    def _check_augmentation(self, x: Array, target: Any) -> None:
        how = self.feeding.augmentation
        if not how or not (how.resized_crop or how.function):
            return
        if x.ndim != 4:
            raise InvalidArgument(
                f"fit: the images are {x.shape[1:]}; crops and functions need (C, H, W)"
            )
        shapes = [own.shape[1:] for own in tree.leaves(target)]
        for shape in (own for own in shapes if how.resized_crop and not is_map(own, x.shape[1:])):
            check_stays(shape, x.shape[1:])
        frame = self._frame or Frame((x.shape[2], x.shape[3]))
        self._cutter = Cutter(how, frame, False, any(is_map(own, x.shape[1:]) for own in shapes))
        errand = Errand(0, np.arange(len(x)), draws_for(len(x), np.random.default_rng(0)))
        check_scale(x, self._here(self._cut, errand, x, target)[0])

    def _prepared(self, x: Any) -> Any:
        return self._applied.prepared(x, Changes()) if self._applied and self._frame else x

    def _framed(self, x: Any, target: Any) -> tuple[Any, Any]:
        """Pictures get the model's size and channels, and their masks that size too."""
        if not self._frame or x.shape[1:] == (self._channels, *self._frame.size):
            return x, target
        frame = self._frame

        def fitted(own: Array) -> Array:
            if not is_map(own.shape[1:], x.shape[1:]):
                return own
            if own.dtype.kind != "f" and own.ndim == 3:
                return np.array(list(map(frame.fitted_exactly, own)), np.int64)
            maps = frame.refitted(
                own.reshape(len(own), -1, *x.shape[2:]), own[0].size // x[0, 0].size
            )
            return maps.reshape(*own.shape[:-2], *frame.size)

        return frame.refitted(self._with_channels(x), self._channels), tree.mapped(fitted, target)

    def _with_channels(self, x: Array) -> Array:
        if x.shape[1] != self._channels and {x.shape[1], self._channels} != {1, 3}:
            raise InvalidArgument(
                f"fit: an image has {x.shape[1]} channels, and others {self._channels}"
            )
        return x

    def _read(self, name: str, errand: Errand) -> Any:
        if not len(errand.numbers):
            return emptied(self._read(name, Errand(errand.epoch, np.zeros(1, np.int64))))
        made = []
        for n, number in enumerate(errand.numbers.tolist()):
            x, target = tree.mapped(lambda own: own[None], self._item(name, errand.epoch, number))
            one = x, self._as_targets(target, x)
            self._check_kind(x)
            if self._cutter and errand.draws is not None:
                one = self._cut(
                    Errand(errand.epoch, errand.numbers[n : n + 1], errand.draws[n : n + 1]), *one
                )
            made.append(tree.mapped(lambda own: own[0, ...], self._framed(*one)))
        return tuple(items.stacked(f"fit: {name}", own) for own in zip(*made, strict=True))

    def _cut(self, errand: Errand, x: Array, target: Any) -> tuple[Array, Any]:
        assert self._cutter is not None
        made = []
        for n, number in enumerate(errand.numbers.tolist()):
            parts = [own[n] for own in tree.leaves(target)]
            parts = [Original.of(own) if is_map(own.shape, x.shape[1:]) else own for own in parts]
            random = self._random_for(errand.epoch, number)
            own = [Original.of(x[n])], tree.rebuilt(target, parts), errand.draws[n], random
            made.append(self._cutter.sample(*own))
        images, target = (items.stacked("Augmentation", own) for own in zip(*made, strict=True))
        return images, items.as_targets(target, images)

    def _stream(self, name: str, epoch: int) -> Iterator[tuple[Any, Any]]:
        """The generators are seeded for the epoch, and nothing else draws from them meanwhile."""
        given, generators = self._sets[name], self._generators
        if name == TRAIN and hasattr(sampler := getattr(given, "sampler", None), "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
        with generators.borrowed():
            generators.seed(self.feeding.seed, epoch, SHUFFLING)
            batches, states = _iterator(given), generators.states()
        for n in itertools.count():
            with generators.borrowed():
                generators.restore(states)
                item, states = next(batches, _END), generators.states()
            if item is _END:
                break
            x, target = items.as_pair(who := f"fit: batch {n} of {name}", item, is_batched=True)
            shapes = [own.shape for own in tree.leaves((x, target))]
            if len({shape[:1] for shape in shapes}) > 1 or shapes[0][:1] in ((), (0,)):
                raise InvalidArgument(
                    f"{who} is {', '.join(map(str, shapes))}; all must start with the number of "
                    "samples. An iterable of single samples needs a loader that batches them"
                )
            self._check_kind(x)
            # The iterable may fill the same arrays again, and targets are kept for the scores.
            yield x, self._as_targets(tree.mapped(np.array, target), x)
        if not n:
            raise InvalidArgument(
                f"fit: {name} gives no batch" + f" in epoch {epoch}" * (epoch > 1)
            )

    def epoch(self, number: int, done: int) -> Iterator[Portion]:
        if self.length is None:
            read = self._streamed(number, done)
        else:
            errands = self._errands(number, done)
            results = self._results(self._read, [(TRAIN, errand) for errand in errands])
            read = zip(errands, self._counts(self.length, done), results, strict=True)
        for batch, (errand, count, (x, target)) in enumerate(read, done):
            if self._applied:
                x, target = self._augmented(self._applied, errand, batch, x, target)
            yield Portion(x, target, errand.numbers, count)

    def _streamed(self, number: int, done: int) -> Iterator[tuple[Errand, int, Any]]:
        """The batches that a resumed run has trained on are read again, and passed over."""
        random, start = np.random.default_rng([self.feeding.seed, number]), 0
        batches = self._begun.pop(number, self._stream(TRAIN, number))
        for n, (x, target) in enumerate(batches):
            count = _count(x)
            errand = Errand(number, start + np.arange(count), draws_for(count, random))
            start += count
            if n >= done:
                yield (
                    errand,
                    count,
                    self._framed(
                        *(self._shared_out(errand, x, target) if self._cutter else (x, target))
                    ),
                )

    def _shared_out(self, errand: Errand, x: Array, target: Any) -> Any:
        def piece(rows: Array) -> tuple[Any, ...]:
            numbers, draws, *arrays = tree.mapped(lambda own: own[rows], (*errand[1:], x, target))
            return Errand(errand.epoch, numbers, draws), *arrays

        shares = np.array_split(np.arange(len(x)), min(self.feeding.workers or 1, len(x)))
        return _joined(list(self._results(self._cut, list(map(piece, shares)))))

    def _in_order(self, name: str) -> Iterator[Portion]:
        if (length := self._lengths[name]) is None:
            start = 0
            for x, target in itertools.starmap(self._framed, self._stream(name, 0)):
                yield Portion(x, target, start + np.arange(_count(x)), _count(x))
                start += _count(x)
            return
        parts = own_parts(np.arange(length), self.feeding.batch_size, self.feeding.group)
        results = self._results(self._read, [(name, Errand(0, part)) for part in parts])
        for part, count, (x, target) in zip(parts, self._counts(length), results, strict=True):
            yield Portion(x, target, part, count)

    def validation(self, tiler: Tiler | None) -> Iterator[Portion]:
        return (own._replace(x=self._prepared(own.x)) for own in self._in_order(VALIDATION))

    @property
    def is_rereadable(self) -> bool:
        return not isinstance(self._sets[TRAIN], Iterator)

    def targets(self) -> Any:
        if self.length is not None:
            parts = own_parts(np.arange(self.length), self.feeding.batch_size)
            with self.working():
                return _joined(
                    [
                        own
                        for _, own in self._results(
                            self._read, [(TRAIN, Errand(0, x)) for x in parts]
                        )
                    ]
                )
        if not self.is_rereadable:
            raise InvalidArgument("fit: balance and standardize need to go through the data twice")
        self._begun.clear()  # A loader with lasting workers has only one iterator at a time.
        return _joined([own.target for own in self._in_order(TRAIN)])


def _unknown(name: str, given: object) -> InvalidArgument:
    return InvalidArgument(
        f"fit: {name} is {type(given).__name__}; expected a plait.data.Dataset, such as "
        "plait.data.load gives, an indexable data set, or an iterable of batches"
    )


def _iterator(given: Any) -> Iterator[Any]:
    if not hasattr(given, "__iter__"):
        given = map(given.__getitem__, range(len(given))) if hasattr(given, "__len__") else given()
    found: Iterator[Any] = iter(given)
    return found


def _count(x: Any) -> int:
    return len(tree.leaves(x)[0])


def _joined(parts: Sequence[Any]) -> Any:
    leaves = zip(*map(tree.leaves, parts), strict=True)
    return tree.rebuilt(parts[0], map(np.concatenate, leaves))


def _are_pictures(x: Any) -> bool:
    return not isinstance(x, tuple) and x.ndim == 4 and x.dtype in (UINT8, UINT16)


def _classes_of(given: Any) -> tuple[str, ...] | None:
    """Those of an ImageFolder or the like, also inside a subset or a loader."""
    for _ in range(8):
        if isinstance(names := getattr(given, "classes", None), list | tuple) and names:
            is_recoded = getattr(given, "target_transform", None) is not None
            return None if is_recoded else tuple(map(str, names))
        given = getattr(given, "dataset", None)
    return None
