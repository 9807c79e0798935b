"""Random changes to training images: which there are, and what each batch draws."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from plait.core import options
from plait.core.arrays import Array
from plait.core.dtypes import FLOAT32, FLOAT64
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape
from plait.data.changes import Changes

# Each number's largest value.
_LIMITS = {
    **dict.fromkeys(("crop", "shrink", "scale"), 0.5),
    **dict.fromkeys(("colour", "erase", "resized_crop"), 1),
    **dict.fromkeys(("mixup", "cutmix"), 100),
    "rotate": 180,
}
_LEAST_AREA = 0.01
# An image's draws, which are numbers from [0, 1).
_SHIFT, _FLIP, _TINTS, _SHRINK, _PLACE = 0, 2, slice(3, 6), 6, 8
_UPSIDE_DOWN, _ANGLE, _ZOOM, _ERASES, _HOLE, BOX = 10, 11, 12, 13, slice(14, 18), slice(18, 24)
_BLOCKS = 6, 4, 14
# The shares of an image that a hole covers, and the most that its sides differ by.
_HOLE_AREAS, _HOLE_STRETCH = (0.02, 1 / 3), 3.3
# Samples that lie further apart than this could miss a thin line.
_WIDEST_STEP = 1.4


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """What may happen to a training image each time that it is used. A mask follows its image.

    In this order: `resized_crop` cuts out at least that share of the original's area. `function`
    is one of your own. `shrink` shortens each side by up to that share, and `crop` shifts the
    picture by up to that share. `scale` zooms by a factor within 1 +- scale, and `rotate` turns by
    up to that many degrees. `flip` and `vertical_flip` each mirror half the images. `colour` scales
    brightness, saturation and contrast by factors within 1 +- colour. `erase` is the share of
    images that get a hole. `mixup` and `cutmix` join two images, in shares from Beta(that, that).
    """

    crop: float = 0.0
    flip: bool = False
    colour: float = 0.0
    shrink: float = 0.0
    vertical_flip: bool = False
    rotate: float = 0.0
    scale: float = 0.0
    resized_crop: float = 0.0
    erase: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0
    function: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        who = "Augmentation"
        for name, most in _LIMITS.items():
            object.__setattr__(self, name, options.number(who, name, getattr(self, name), 0, most))
        for name in "flip", "vertical_flip":
            object.__setattr__(self, name, options.flag(who, name, getattr(self, name)))
        if self.resized_crop:
            options.number(who, "resized_crop", self.resized_crop, _LEAST_AREA, 1)
        if isinstance(self.function, type) or not (
            self.function is None or callable(self.function)
        ):
            raise InvalidArgument(f"{who}: function is {self.function!r}; expected a function")


def as_settings(how: Augmentation) -> dict[str, Any]:
    """What is turned on, for a checkpoint. Of a function it has only the name."""
    found = {x.name: getattr(how, x.name) for x in fields(how) if getattr(how, x.name) != x.default}
    if how.function is not None:
        found["function"] = getattr(how.function, "__name__", type(how.function).__name__)
    return found


def draws_for(count: int, random: np.random.Generator) -> Array:
    """A new augmentation must add a block of its own, so that a resumed run draws the same."""
    return np.hstack([random.random((count, width), np.float32) for width in _BLOCKS])


def changes_for(
    how: Augmentation, draws: Array, shape: Shape, random: np.random.Generator
) -> Changes:
    """For the images of a batch, which have these `draws`. `random` is the whole batch's."""
    is_smooth = bool(how.shrink or how.rotate or how.scale)
    moves = bool(is_smooth or how.crop or how.flip or how.vertical_flip)
    if len(shape) != 4 and (moves or how.erase or how.cutmix):
        raise InvalidArgument(
            f"Augmentation: the images are {shape}; all but colour and mixup need (N, C, H, W)"
        )
    step = 1 / ((1 - how.shrink) * (1 - how.scale))
    share, pasted = _mixing(how, shape, random)
    return Changes(
        _matrices(how, draws, shape[2:]) if moves else None,
        math.ceil(step / _WIDEST_STEP) * is_smooth,
        (1 + how.colour * (2 * draws[:, _TINTS] - 1)) if how.colour else None,
        _holes(how.erase, draws, shape[2:]) if how.erase else None,
        None if share is None else np.full(len(draws), share, FLOAT32),
        pasted,
    )


def _up_to(most: int | Array, draws: Array) -> Array:
    return np.asarray(draws.astype(FLOAT64) * (most + 1), np.int64)


def _matrices(how: Augmentation, draws: Array, sides: Shape) -> Array:
    """For each image, the (2, 3) matrix that takes a pixel's (row, column, 1) to its source's."""
    centre = (np.array(sides) - 1) / 2
    flips = draws[:, [_UPSIDE_DOWN, _FLIP]] < 0.5 * np.array([how.vertical_flip, how.flip])
    angle = np.radians(how.rotate * (2 * draws[:, _ANGLE].astype(FLOAT64) - 1))
    zoom = 1 + how.scale * (2 * draws[:, _ZOOM].astype(FLOAT64) - 1)
    cos, sin = np.cos(angle) / zoom, np.sin(angle) / zoom
    linear = np.stack([cos, -sin, sin, cos], 1).reshape(-1, 2, 2) * np.where(flips, -1, 1)[:, None]
    offset = centre - (linear * centre).sum(2)
    for axis, side in enumerate(sides):
        margin, most = round(how.crop * side), round(how.shrink * side)
        length = np.maximum(side - _up_to(most, draws[:, _SHRINK + axis]), 1)
        shift = _up_to(2 * margin, draws[:, _SHIFT + axis]) - margin
        shift -= _up_to(side - length, draws[:, _PLACE + axis])
        linear[:, axis] *= (side / length)[:, None]
        offset[:, axis] = (offset[:, axis] + shift + 0.5) * (side / length) - 0.5
    return np.concatenate([linear, offset[..., None]], 2).astype(FLOAT32)


def _box(shares: Array, places: Array, sides: Shape) -> Array:
    """Boxes with these shares of the sides, as (top, left, bottom, right)."""
    sizes = np.rint(np.minimum(shares, 1) * sides).astype(np.int64)
    starts = _up_to(sides - sizes, places)
    return np.concatenate([starts, starts + sizes], -1)


def _holes(chance: float, draws: Array, sides: Shape) -> Array:
    own = draws[:, _HOLE].astype(FLOAT64)
    area = np.interp(own[:, :1], (0, 1), _HOLE_AREAS) * (draws[:, _ERASES, None] < chance)
    stretch = _HOLE_STRETCH ** ((2 * own[:, 1:2] - 1) * (1, -1))
    return _box(np.sqrt(area * stretch), own[:, 2:], sides)


def _mixing(
    how: Augmentation, shape: Shape, random: np.random.Generator
) -> tuple[float | None, Array | None]:
    """The share that an image keeps of itself, at least about half; and for cutmix, the box."""
    if not (how.mixup or how.cutmix):
        return None, None
    is_cut = not how.mixup or bool(how.cutmix and random.random() < 0.5)
    alpha = how.cutmix if is_cut else how.mixup
    share = random.beta(alpha, alpha)
    share, places = max(share, 1 - share), random.random(2)
    if not is_cut:
        return share, None
    box = _box(np.full(2, math.sqrt(1 - share)), places, shape[2:])
    return 1 - np.prod((box[2:] - box[:2]) / shape[2:]), box[None]
