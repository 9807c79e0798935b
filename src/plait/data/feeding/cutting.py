"""What happens to a training image before it has the model's size: a crop or a patch of its
original, and the user's function."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import InvalidArgument
from plait.data.augmentation import BOX, Augmentation
from plait.data.feeding.functions import adapted
from plait.data.originals import Original, padded
from plait.data.pixels.frame import Frame
from plait.graph import tree

# The top, left, height and width of a box, as shares of its picture's sides.
_Shares: TypeAlias = tuple[float, float, float, float]
# A random crop is stretched by up to this factor.
_STRETCH = 4 / 3
# A function gets a picture whose shorter side is at most this many times the model's longer one.
_FUNCTIONS_ZOOM = 4
# This share of the patches are placed on a pixel of a class that is rare in their image.
_AIMED = 0.5
_SPOTS, _SEARCHED_PIXELS = 256, 1 << 22


def spots_in(mask: Original, ignored: int | None) -> list[Array]:
    """For each class but the commonest, some of its pixels, as shares of the sides."""
    step = math.ceil(math.sqrt(math.prod(mask.size) / _SEARCHED_PIXELS))
    labels = np.concatenate(
        [mask.rows(n, n + 1) for n in range(0, mask.size[0], step)] if step > 1 else [mask.whole()]
    )
    labels = labels[:, ::step]
    classes, counts = np.unique(labels[labels != ignored], return_counts=True)
    found = (
        np.argwhere(labels == label) for label in classes[np.argsort(-counts, kind="stable")[1:]]
    )
    return [(own[:: len(own) // _SPOTS + 1] * step + 0.5) / mask.size for own in found]


class Cutter:
    """With `takes_patches`, the frame's size is that of a patch."""

    def __init__(
        self, how: Augmentation, frame: Frame, takes_patches: bool, has_maps: bool
    ) -> None:
        self._area, self._frame, self._takes_patches = how.resized_crop, frame, takes_patches
        self._function = how.function and adapted(how.function, has_maps)

    @property
    def sides(self) -> list[int | None]:
        """The shorter sides at which to keep a large original, from the least. None is its own.

        The last has a pixel for each pixel of the smallest crop. The others are quicker to resize.
        """
        if self._takes_patches:
            return [None]
        side = max(self._frame.size) / (self._frame.crop or 1)
        if not self._area:
            return [round(side * _FUNCTIONS_ZOOM)]
        zoom = math.sqrt(_STRETCH / self._area)
        return [
            math.ceil(side * zoom / 2**n) for n in range(int(math.log2(zoom / 1.2)), -1, -1)
        ] or [math.ceil(side * zoom)]

    def sample(
        self,
        image: Sequence[Original],
        target: Any,
        draws: Array,
        random: np.random.Generator | None,
        spots: Sequence[Array] = (),
    ) -> tuple[Array, Any]:
        """An image of (C, H, W) and its target. `image` has the same picture at growing sizes.

        The parts of the target that are maps come as originals too.
        """
        are_maps = [isinstance(own, Original) for own in tree.leaves(target)]
        if self._area or self._takes_patches:
            box, size = self._box(image[-1].size, draws[BOX].tolist(), spots)
            is_sharp = (np.multiply(own.size, box[2:]) >= size for own in image)
            source = next((x for x, ok in zip(image, is_sharp, strict=True) if ok.all()), image[-1])
            full = self._frame.size
        else:
            source, box = image[-1], (0.0, 0.0, 1.0, 1.0)
            size = full = source.size

        def cut(own: Any) -> Any:
            return padded(self._cut(own, box, size), full) if isinstance(own, Original) else own

        pixels, target = cut(source), tree.mapped(cut, target)
        if self._function:
            assert random is not None
            pixels, target = self._function(np.array(pixels), tree.mapped(np.array, target), random)
            pixels, target = self._fitted(pixels, target, are_maps)
        pairs = zip(tree.leaves(target), are_maps, strict=False)
        leaves = [
            np.moveaxis(own, -1, 0) if is_map and own.ndim == 3 else own for own, is_map in pairs
        ]
        return np.moveaxis(pixels, -1, 0), tree.rebuilt(target, leaves)

    def _box(
        self, sides: tuple[int, int], draws: list[float], spots: Sequence[Array]
    ) -> tuple[_Shares, tuple[int, int]]:
        """Also returns the size that it gets, which is less than a patch's for a small picture."""
        area, stretch, *places, aim, spot = draws
        size, view = np.array(self._frame.size), np.array(sides, float)
        if self._takes_patches:
            size = view = np.minimum(size, sides)
        elif self._frame.crop is not None:
            view = size * min(view / size)
        if self._area:
            zoom = (self._area + area * (1 - self._area)) * _STRETCH ** (
                (2 * stretch - 1) * np.array([1, -1])
            )
            view = np.minimum(view * np.sqrt(zoom), sides)
        spare = sides - view
        start = np.multiply(places, spare + 1)
        if spots and aim < _AIMED:
            own = spots[int(aim / _AIMED * len(spots))]
            start = own[int(spot * len(own))] * sides - np.multiply(places, view - 1)
        top, left = np.floor(start).clip(0, spare) / sides
        return (top, left, view[0] / sides[0], view[1] / sides[1]), (int(size[0]), int(size[1]))

    def _cut(self, source: Original, box: _Shares, size: tuple[int, int]) -> Array:
        top, left, height, width = np.round(np.multiply(box, source.size * 2), 6).tolist()
        if (height, width) == size and top.is_integer() and left.is_integer():
            return source.rows(int(top), int(top + height))[:, int(left) : int(left + width)]
        first = max(math.floor(top) - 1, 0)
        values = source.rows(first, min(math.ceil(top + height) + 1, source.size[0]))
        # Pillow converts all that it is given, and slicing columns costs a copy.
        margin = max(math.floor(left) - 1, 0) if 2 * width < source.size[1] else 0
        values = values[:, margin : math.ceil(left + width) + 1] if margin else values
        bottom, right = (
            min(top + height - first, len(values)),
            min(left + width - margin, values.shape[1]),
        )
        frame = replace(self._frame, size=size, crop=None)
        return _resized(frame, values, (left - margin, top - first, right, bottom))

    def _fitted(self, pixels: Array, target: Any, are_maps: list[bool]) -> tuple[Array, Any]:
        """The function's results, at the model's size."""
        leaves = tree.leaves(target)
        if len(leaves) != len(are_maps) or any(
            is_map and own.shape[:2] != pixels.shape[:2]
            for own, is_map in zip(leaves, are_maps, strict=True)
        ):
            raise InvalidArgument(
                f"Augmentation: the function gave an image of {pixels.shape}, and a target of "
                f"{', '.join(str(own.shape) for own in leaves)} that does not go with it"
            )
        if pixels.shape[:2] == self._frame.size:
            return pixels, target
        pairs = zip(leaves, are_maps, strict=True)
        leaves = [_resized(self._frame, own) if is_map else own for own, is_map in pairs]
        return _resized(self._frame, pixels), tree.rebuilt(target, leaves)


def _resized(
    frame: Frame, values: Array, box: tuple[float, float, float, float] | None = None
) -> Array:
    if values.ndim == 3:
        return frame.fitted(values, box)
    if values.dtype.kind == "f":
        return frame.fitted(values[..., None], box)[..., 0]
    return frame.fitted_exactly(values, box)
