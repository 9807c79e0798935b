"""Moving, erasing and mixing the images of a batch on kernels, with targets that follow."""

import functools
import math
import operator
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from plait import ops
from plait.core.arrays import Array
from plait.core.dtypes import FLOAT32, FLOATS, INT32, INT64, UINT8, UINT32
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape
from plait.graph import tree, views
from plait.graph.formula import Term, where
from plait.graph.kinds import Map, added, cast, mapped
from plait.graph.nodes import Value
from plait.graph.trace import record, record_all
from plait.ops.lookups import Gather
from plait.runtime.plan_cache import PlanCache

# A target with no more values than this along a side is a table, such as of points, and no map.
_FEW_VALUES = 4
_FEW_CHANNELS = 4


class Changes(NamedTuple):
    """What happens to each image of a batch. Only these small tables are made in NumPy.

    A box is (top, left, bottom, right). An image is mixed with that at the other end of the batch.
    """

    matrices: Any = None  # From a pixel's (row, column, 1) to its source's row and column.
    samples: int = 0  # Along each side of a pixel. With 0, the nearest pixel is taken.
    tints: Any = None  # Factors for brightness, saturation and contrast.
    holes: Any = None  # A box for each image.
    shares: Any = None  # How much of itself each image keeps. They are all the same.
    pasted: Any = None  # The box that is taken from the other image. Without one, they are blended.

    @property
    def tables(self) -> tuple[Any, ...]:
        return self.matrices, *self[2:]

    def traced(self, tables: Sequence[Any]) -> "Changes":
        return Changes(tables[0], self.samples, *tables[1:])


class MixedTargets(NamedTuple):
    """The targets of mixed images. The loss is the mean of both losses, weighted by `shares[0]`."""

    first: Any
    second: Any
    shares: Any


def _grid(shape: Shape) -> list[Value]:
    """Each pixel's row and column."""
    return [
        views.broadcast(record(views.Positions(shape[axis : axis + 1])), shape, [axis])
        for axis in (2, 3)
    ]


def _each(table: Value) -> list[Value]:
    """The columns of a table that has a row for each image, or one for all."""
    flat = views.reshape(table, (len(table), math.prod(table.shape[1:])))
    return [views.reshape(flat[:, n], (len(table), 1, 1, 1)) for n in range(flat.shape[1])]


def _source(row: Term, column: Term, *rest: Any) -> list[Term]:
    """Beyond the picture, its edge goes on."""
    *matrix, (down, across), sides = rest
    y, x = row.cast(FLOAT32) + down, column.cast(FLOAT32) + across
    found = (y.fma(a, x.fma(b, c)) for a, b, c in (matrix[:3], matrix[3:]))
    pairs = zip(found, sides, strict=True)
    return [where(at > 0, where(at < side - 1, at, side - 1), 0) for at, side in pairs]


def _place(y: Term, x: Term, offset: float, width: int) -> Term:
    row, column = ((at + offset).floor().cast(INT64) for at in (y, x))
    return row * width + column


def _between(*terms: Any) -> Term:
    """A corner beyond the edge is some other pixel, and has no weight."""
    *corners, y, x, byte = terms
    a, b, c, d = (_unpacked(corner, byte).cast(FLOAT32) for corner in corners)
    upper, lower = (b - a).fma(x - x.floor(), a), (d - c).fma(x - x.floor(), c)
    return (lower - upper).fma(y - y.floor(), upper)


def _packed(*channels: Term) -> Term:
    return functools.reduce(
        operator.or_, (own.cast(UINT32) << 8 * n for n, own in enumerate(channels))
    )


def _unpacked(word: Term, byte: int | None) -> Term:
    return word if byte is None else ((word >> 8 * byte) & 255).cast(INT32)


def planes_of(images: Value) -> list[Value]:
    """Each of a few channels by itself, so that vectors run along the rows. Many stay together."""
    channels = images.shape[1]
    return (
        [images[:, n : n + 1] for n in range(channels)] if channels <= _FEW_CHANNELS else [images]
    )


def moved(planes: list[Value], changes: Changes) -> list[Value]:
    """Each pixel is the mean of some bilinear samples, or the nearest pixel as it is."""
    if changes.matrices is None:
        return planes
    count, _, *sides = planes[0].shape
    area, inputs = math.prod(sides), (*_grid((count, 1, *sides)), *_each(changes.matrices))
    # Looking a pixel up costs the most, so its bytes are looked up together.
    is_packed = len(planes) > 1 and planes[0].dtype == UINT8
    sources = [mapped(_packed, *planes)] if is_packed else planes

    def picked(places: Value, step: int) -> list[Value]:
        flat = (
            views.reshape(own, (*own.shape[:2], area))[..., min(step, area - 1) :]
            for own in sources
        )
        found = [record(Gather(2), own, views.reshape(places, (count, 1, area))) for own in flat]
        return [views.reshape(own, planes[0].shape) for own in found] * (len(planes) // len(found))

    def sample(offset: tuple[float, float]) -> list[Value]:
        at = record_all(Map(_source, (offset, tuple(sides))), *inputs)
        places = mapped(_place, *at, constants=(0.0 if changes.samples else 0.5, sides[1]))
        if not changes.samples:
            nearest = picked(places, 0)
            return (
                [mapped(_unpacked, own, constants=(n,)) for n, own in enumerate(nearest)]
                if is_packed
                else nearest
            )
        corners = (picked(places, step) for step in (0, 1, sides[1], sides[1] + 1))
        every = enumerate(zip(*corners, strict=True))
        return [
            mapped(_between, *own, *at, constants=(n if is_packed else None,)) for n, own in every
        ]

    if changes.samples < 2:
        return sample((0, 0))
    offsets = [(n + 0.5) / changes.samples - 0.5 for n in range(changes.samples)]
    every = zip(*map(sample, product(offsets, offsets)), strict=True)
    return [added(own) / len(own) for own in every]


def _is_inside(row: Term, column: Term, top: Term, left: Term, bottom: Term, right: Term) -> Term:
    return (row >= top) & (row < bottom) & (column >= left) & (column < right)


def _inside(boxes: Value, shape: Shape) -> Value:
    return mapped(_is_inside, *_grid((1, 1, *shape[2:])), *_each(boxes))


def _others(x: Value) -> Value:
    places = len(x) - 1 - record(views.Positions(x.shape[:1]))
    return record(Gather(0), x, views.reshape(places, (len(x),) + (1,) * (x.ndim - 1)))


def _pasted(x: Value, box: Value) -> Value:
    found: Value = ops.where(_inside(box, x.shape), _others(x), x)
    return found


def erased_and_mixed(x: Value, changes: Changes) -> Value:
    """For standardised images, in which a hole of zeros has the mean colour."""
    if changes.holes is not None:
        x = ops.where(_inside(changes.holes, x.shape), 0.0, x)
    if changes.pasted is not None:
        return _pasted(x, changes.pasted)
    if changes.shares is not None:
        share = views.broadcast(changes.shares, x.shape, [0])
        x = x * share + _others(x) * (1 - share)
    return x


def is_map(target: Shape, image: Shape) -> bool:
    """Whether one sample's target has a value for each pixel of its image, which is (C, H, W)."""
    if len(target) < 2 or len(image) != 3:
        return False
    return len(target) < 4 and target[-2:] == image[1:]


class Following:
    """Makes the targets of a batch follow its images. Maps move; classes and values stay."""

    def __init__(self) -> None:
        self._plans = PlanCache()

    def __call__(self, target: Any, changes: Changes, images: Shape) -> Any:
        leaves = tree.leaves(target)
        are_maps = [is_map(own.shape[1:], images[1:]) for own in leaves]
        if changes.matrices is not None or changes.pasted is not None:
            for own in (own for own, fits in zip(leaves, are_maps, strict=True) if not fits):
                check_stays(own.shape[1:], images[1:])
            pairs = zip(leaves, are_maps, strict=True)
            leaves = [self._moved(own, changes) if fits else own for own, fits in pairs]
        first = tree.rebuilt(target, leaves)
        if changes.shares is None or (changes.pasted is not None and all(are_maps)):
            return first
        are_mixed = [fits and changes.pasted is not None for fits in are_maps]
        pairs = zip(leaves, are_mixed, strict=True)
        others = [own if is_mixed else own[::-1].copy() for own, is_mixed in pairs]
        return MixedTargets(first, tree.rebuilt(target, others), changes.shares)

    def _moved(self, maps: Array, changes: Changes) -> Array:
        """No two classes of a mask are mixed."""

        def follow(given: Value, tables: Any) -> Value:
            own = changes._replace(samples=changes.samples * (given.dtype in FLOATS))
            own = own.traced(tables)
            (x,) = moved([given if given.ndim == 4 else given[:, None]], own)
            x = cast(x if own.pasted is None else _pasted(x, own.pasted), given.dtype)
            return views.reshape(x, given.shape)

        made: Array = self._plans.run(
            "Augmentation", follow, (maps, changes.tables), changes.samples
        )
        return made


def check_stays(target: Shape, image: Shape) -> None:
    """Refuses a target that looks like a map, and could not follow its image."""
    if len(target) > 1 and min(target[-2:]) > _FEW_VALUES:
        raise InvalidArgument(
            f"Augmentation: a target is {target} and its image {image}, so it cannot move with the "
            "image; give it the image's height and width, or augment with a function of your own"
        )
