"""Random changes to training images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from plait.core import options
from plait.core.arrays import Array
from plait.core.dtypes import FLOAT32, FLOAT64
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape, ceil_div, with_size
from plait.graph import views
from plait.graph.call import call
from plait.graph.formula import Term
from plait.graph.kinds import mapped
from plait.graph.nodes import Value
from plait.graph.trace import record
from plait.ops.lookups import Gather

# Along one axis, as (tap, image, position): the positions that each is made from, and their
# weights. A single tap has no weights.
Mixes: TypeAlias = tuple[Array, Array | None]


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """What may happen to a training image each time that it is used.

    `shrink` shortens each side by up to that share and places the whole picture anywhere in the
    frame. `crop` shifts the picture by up to that share of each side. Both fill the gap by
    extending its edge. `flip` mirrors half the images, left to right. `colour` scales brightness,
    saturation and contrast, each by a factor within 1 +- colour. A mask moves with its image.
    """

    crop: float = 0.0
    flip: bool = False
    colour: float = 0.0
    shrink: float = 0.0

    def __post_init__(self) -> None:
        who = "Augmentation"
        object.__setattr__(self, "crop", options.number(who, "crop", self.crop, 0, 0.5))
        object.__setattr__(self, "flip", options.flag(who, "flip", self.flip))
        object.__setattr__(self, "colour", options.number(who, "colour", self.colour, 0, 1))
        object.__setattr__(self, "shrink", options.number(who, "shrink", self.shrink, 0, 0.5))


def draws_for(count: int, random: np.random.Generator) -> Array:
    """For each image, numbers from [0, 1): 2 to crop, 1 to flip, 3 to tint and 4 to shrink.

    A new augmentation must add a block of its own, so that a resumed run draws the same numbers.
    """
    return np.hstack([random.random((count, width), np.float32) for width in (6, 4)])


class Changes(NamedTuple):
    """What happens to each image of a batch. Only these small tables are made in NumPy."""

    mixes: tuple[Mixes, ...] = ()  # For the rows and then the columns, if the picture moves.
    nearest: tuple[Array, ...] = ()  # For the same two, the one source of each pixel of a mask.
    tints: Array | None = None  # Factors for brightness, saturation and contrast.


def changes_for(how: Augmentation, draws: Array, shape: Shape) -> Changes:
    tints = (1 + how.colour * (2 * draws[:, 3:6] - 1)) if how.colour else None
    if not (how.crop or how.flip or how.shrink):
        return Changes(tints=tints)
    if len(shape) != 4:
        raise InvalidArgument(
            f"Augmentation: the images are {shape}; crop, flip and shrink need (N, C, H, W)"
        )
    mixes, nearest = zip(*(_along(how, draws, n, shape[2 + n]) for n in (0, 1)), strict=True)
    return Changes(mixes, nearest, tints)


def _along(how: Augmentation, draws: Array, axis: int, side: int) -> tuple[Mixes, Array]:
    """Follows each position back through the flip, the crop and the shrinking."""
    shifts, flips, shrinks, places = (draws[:, n, None] for n in (axis, 2, 6 + axis, 8 + axis))
    margin, most = round(how.crop * side), round(how.shrink * side)
    length = np.maximum(side - _up_to(most, shrinks), 1)
    position = np.arange(side)
    if how.flip and axis == 1:
        position = np.where(flips < 0.5, position[::-1], position)
    position = position + _up_to(2 * margin, shifts) - margin - _up_to(side - length, places)
    scale = side / length
    halves = 2 * position.clip(0, length - 1) + 1
    centre, nearest = halves * scale / 2, halves * side // (2 * length)
    if not most:
        return (nearest[None], None), nearest
    # The triangle widens with the scale, so that no thin line falls between two samples.
    taps = np.arange(ceil_div(2 * side, max(side - most, 1)))[:, None, None]
    sources = np.floor(centre - scale + 0.5).astype(np.int64) + taps
    weights = np.maximum(scale - abs(sources + 0.5 - centre), 0) * (sources >= 0) * (sources < side)
    sources = np.where(weights > 0, sources, nearest)  # Else 0 * inf would spoil the neighbours.
    return (sources, (weights / weights.sum(0)).astype(FLOAT32)), nearest


def _up_to(most: int | Array, draws: Array) -> Array:
    return np.asarray(draws.astype(FLOAT64) * (most + 1), np.int64)


def moved_images(images: Value, mixes: Sequence[tuple[Value, Value | None]]) -> Value:
    """Records the move. Columns come first, while the pixels are still in their narrow type."""
    for axis, (sources, weights) in reversed(list(enumerate(mixes, 2))):
        shape = with_size((images.shape[0], 1, 1, 1), axis, images.shape[axis])
        taps = range(sources.shape[0])
        picked = [record(Gather(axis), images, views.reshape(sources[n], shape)) for n in taps]
        if weights is None:
            (images,) = picked
        else:
            images = mapped(_mixed, *picked, *(views.reshape(weights[n], shape) for n in taps))
    return images


def _mixed(*terms: Term) -> Term:
    """Of some pixels and then their weights."""
    taps = len(terms) // 2
    total = terms[0].cast(FLOAT32) * terms[taps]
    for pixel, weight in zip(terms[1:taps], terms[taps + 1 :], strict=True):
        total = pixel.cast(FLOAT32).fma(weight, total)
    return total


def moved_labels(labels: Array, changes: Changes) -> Array:
    """Masks follow their images, and no two of their values are mixed."""
    if labels.ndim == 3 and changes.nearest:
        rows, columns = changes.nearest
        labels = call(Gather(2), call(Gather(1), labels, rows[:, :, None]), columns[:, None])
    return labels
