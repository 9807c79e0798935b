"""Batches from a data set of Plait's."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from plait.backends.cpu import settings
from plait.core.arrays import Array
from plait.core.errors import InvalidArgument
from plait.data import lazy
from plait.data.augmentation import Augmentation, draws_for
from plait.data.changes import Changes, check_stays, is_map
from plait.data.dataset import Dataset
from plait.data.feeding import items
from plait.data.feeding.cutting import Cutter, spots_in
from plait.data.feeding.supply import Errand, Feeding, Portion, Supply, check_scale, emptied
from plait.data.options import SEGMENTATION
from plait.data.originals import Original
from plait.data.pixels.frame import Frame
from plait.data.preprocessing import Preprocessing
from plait.data.split import BATCHES_AHEAD, Split, own_parts, prepared_parts, stored_parts
from plait.data.tiles import ImageTile, Tiler
from plait.data.workers import ahead
from plait.graph import tree
from plait.ops.ranks.transfer import ALONE, Group

_EXAMPLES = 8
# An epoch takes as many patches of an image as would cover this share of it.
_COVERED = 0.25
_PIXELS_AT_ONCE = 800_000
# A smaller copy of an original is made only if that is this many times as large.
_WORTH = 1.25


def scoring_batch(size: Sequence[int]) -> int:
    """A batch size that keeps inference's memory modest, for images with these sides."""
    return min(max(_PIXELS_AT_ONCE // math.prod(size), 1), 250)


def owners_of(data: Dataset) -> Array:
    """The training image that each sample of an epoch comes from."""
    how, each = data.preprocessing, np.arange(len(data.train))
    if not (how.tiled and how.size):
        return each
    areas = lazy.sizes_of(data.train.images).prod(1) / math.prod(how.size)
    return np.repeat(each, np.maximum(np.rint(areas * _COVERED), 1).astype(np.int64))


class DatasetSupply(Supply):
    preprocessing: Preprocessing

    def __init__(self, data: Dataset, feeding: Feeding) -> None:
        super().__init__(feeding)
        self.data, self._owners, train = data, owners_of(data), data.train
        self.classes, self.preprocessing, self.task = data.classes, data.preprocessing, data.task
        self.length, self.ignore_index = len(self._owners), data.ignore_index
        self.has_validation = data.validation is not None
        self._cutter = self._cutter_for(feeding.augmentation or Augmentation())
        self._spots = functools.cache(self._find_spots)
        some = lazy.spread(self.length, _EXAMPLES)
        images, target = train.images[self._owners[some]], train.labels_of(self._owners[some])
        if self._cutter:
            errand = Errand(0, some, draws_for(len(some), np.random.default_rng(0)))
            cut, following = self._here(self._cut, errand)
            if self._function:
                check_scale(images, cut)
            images, target = (cut, following) if self.preprocessing.tiled else (images, target)
        self.example = Portion(
            self.preprocessing.prepared(images, Changes()), target, some, len(some)
        )

    def _cutter_for(self, how: Augmentation) -> Cutter | None:
        train, is_tiled = self.data.train, self.preprocessing.tiled
        if not (is_tiled or how.resized_crop or how.function):
            return None
        if len(shape := train.images.shape[1:]) != 3:
            raise InvalidArgument(
                f"fit: the images are {shape}; crops and functions need (C, H, W)"
            )
        leaves = tree.leaves(train.labels)
        are_maps = [is_map(own.shape[1:], shape) for own in leaves]
        for own, moves in zip(leaves, are_maps, strict=True):
            if not moves and (is_tiled or how.resized_crop):
                check_stays(own.shape[1:], shape)
        own = self.preprocessing
        frame = own.frame("fit") if own.size else Frame((shape[1], shape[2]))
        cutter = Cutter(how, frame, is_tiled, any(are_maps))
        longest = int(lazy.sizes_of(train.images).min(1).max())
        # Originals below a side are the same at all larger ones.
        sides = dict.fromkeys(
            side if side and side * _WORTH < longest else None for side in cutter.sides
        )
        self._images = [lazy.originals_of(train.images, side) for side in sides]
        self._targets: list[Callable[[int], Any]] = [
            lazy.originals_of(own, list(sides)[-1]) if moves else own.__getitem__
            for own, moves in zip(leaves, are_maps, strict=True)
        ]
        return cutter

    @property
    def _draws(self) -> bool:
        return super()._draws or self._cutter is not None

    def targets(self) -> Any:
        return self.data.train.labels

    def epoch(self, number: int, done: int) -> Iterator[Portion]:
        errands, counts = self._errands(number, done), self._counts(len(self._owners), done)
        for batch, errand, count, stored in zip(
            itertools.count(done), errands, counts, self._read(errands)
        ):
            x, target = self._augmented(self.preprocessing, errand, batch, *stored)
            yield Portion(x, target, self._owners[errand.numbers], count)

    def _read(self, errands: list[Errand]) -> Iterator[tuple[Array, Any]]:
        if self._function:
            return self._results(self._cut, [(errand,) for errand in errands])
        if self._cutter:
            return ahead(self._cut, errands, threads=1, depth=BATCHES_AHEAD)
        return stored_parts(self.data.train, [errand.numbers for errand in errands])

    def _cut(self, errand: Errand) -> Any:
        def one(n: int) -> tuple[Array, Any]:
            assert self._cutter is not None
            number, owner = int(errand.numbers[n]), int(self._owners[errand.numbers[n]])
            target = tree.rebuilt(self.data.train.labels, [own(owner) for own in self._targets])
            image, random = (
                [own(owner) for own in self._images],
                self._random_for(errand.epoch, number),
            )
            return self._cutter.sample(image, target, errand.draws[n], random, self._spots(owner))

        if not len(errand.numbers):
            return emptied((self.example.x, self.example.target))
        threads, each = (
            1 if self._function else settings.current().threads,
            range(len(errand.numbers)),
        )
        made = (
            map(one, each) if threads == 1 else ahead(one, each, threads=threads, depth=len(each))
        )
        images, target = (items.stacked("Augmentation", own) for own in zip(*made, strict=True))
        return images, items.as_targets(target, images)

    def _find_spots(self, owner: int) -> list[Array]:
        mask = self._targets[0](owner) if self.preprocessing.tiled else None
        is_mask = isinstance(mask, Original) and self.data.task == SEGMENTATION
        return spots_in(mask, self.ignore_index) if is_mask and mask else []

    def validation(self, tiler: Tiler | None) -> Iterator[Portion]:
        split, own = self.data.validation, self.feeding
        assert split is not None
        return portions_of(split, self.preprocessing, tiler, own.batch_size, own.group)


def portions_of(
    split: Split,
    how: Preprocessing,
    tiler: Tiler | None,
    size: int | None = None,
    group: Group = ALONE,
) -> Iterator[Portion]:
    """A split's samples in order, to be scored. With a `tiler`, an image has a sample per tile."""
    if tiler:
        yield from _tiles_of(split, how, tiler, group)
        return
    size = size or scoring_batch(split.images.shape[2:])
    parts = own_parts(np.arange(len(split)), size, group)
    for n, (samples, (x, target)) in enumerate(
        zip(parts, prepared_parts(split, parts, how), strict=True)
    ):

        def truth(n: int, samples: Array = samples) -> tuple[None, Array | None]:
            return None, split.whole_mask(samples[n])

        yield Portion(x, target, samples, min(size, len(split) - n * size), truth)


def _tiles_of(split: Split, how: Preprocessing, tiler: Tiler, group: Group) -> Iterator[Portion]:
    @functools.lru_cache(1)
    def read(n: int) -> tuple[Array, Array]:
        image, mask = (lazy.whole(own, n) for own in (split.images, split.labels))
        is_alike = mask.shape == image.shape[:2]
        return image, mask if is_alike else Frame(image.shape[:2]).fitted_exactly(mask)

    def fetch(batch: list[tuple[int, ImageTile]]) -> Portion:
        own = [batch[n] for n in np.array_split(np.arange(len(batch)), group.size)[group.rank]]
        # Copies, so that no tile keeps its whole image in memory.
        pieces = [[np.array(tile.of(x)) for x in read(n)] for n, tile in own or batch[:1]]
        images, masks = (np.stack(x)[: len(own)] for x in zip(*pieces, strict=True))

        def truth(n: int) -> tuple[Any, Array]:
            return own[n][1].kept, masks[n][own[n][1].kept]

        samples = np.array([n for n, _ in own], np.int64)
        return Portion(
            np.moveaxis(images, -1, 1), masks.astype(np.int64), samples, len(batch), truth
        )

    sizes = lazy.sizes_of(split.images).tolist()
    tiles = [(n, tile) for n, size in enumerate(sizes) for tile in tiler.tiles(size)]
    batches = []
    for shape, alike in itertools.groupby(
        sorted(tiles, key=lambda x: x[1].shape), lambda x: x[1].shape
    ):
        own, size = list(alike), scoring_batch(shape) * group.size
        batches += [own[start : start + size] for start in range(0, len(own), size)]
    for portion in ahead(fetch, batches, threads=1, depth=BATCHES_AHEAD):
        yield portion._replace(x=how.prepared(portion.x, Changes()))
