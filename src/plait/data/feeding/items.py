"""Making arrays of the samples and batches that a user's code gives."""

import numbers
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from plait.core.arrays import Array
from plait.core.errors import InvalidArgument
from plait.data.pixels import pictures
from plait.data.split import as_labels
from plait.graph import tree
from plait.runtime.inputs import to_array

_INPUTS = "image", "images", "img", "pixel_values", "input", "inputs", "x"
_TARGETS = "label", "labels", "target", "targets", "mask", "masks", "y"


def as_pair(who: str, item: Any, *, is_batched: bool) -> tuple[Any, Any]:
    """The input and the target. Each is an array, or a tuple of arrays."""
    if isinstance(item, Mapping):
        found = [[key for key in keys if key in item] for keys in (_INPUTS, _TARGETS)]
        if list(map(len, found)) != [1, 1]:
            raise InvalidArgument(
                f"{who} has the keys {reprlib.repr(list(item))}; it must have one such as 'image' "
                "and one such as 'label', or be a pair (input, target)"
            )
        item = [item[key] for (key,) in found]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InvalidArgument(f"{who} is {type(item).__name__}; it must be a pair (input, target)")
    x, target = item[0], item[1] if len(item) == 2 else tuple(item[1:])
    return _with_channels_first(_arrays(who, x), as_target(who, target), 3 + is_batched)


def _with_channels_first(x: Any, target: Any, rank: int) -> tuple[Any, Any]:
    """Images that end in 1, 3 or 4 channels are turned, and so are targets that lie as they do."""

    def is_last(own: Array) -> bool:
        return own.ndim == rank and own.shape[-1] in (1, 3, 4) and min(own.shape[-3:-1]) > 4

    sides = {own.shape[:-1] for own in tree.leaves(x) if is_last(own)}

    def turned(own: Array) -> Array:
        return np.moveaxis(own, -1, -3) if own.shape[:-1] in sides else own

    return tree.mapped(turned, x), tree.mapped(turned, target)


def as_target(who: str, target: Any) -> Any:
    if isinstance(target, Image.Image):  # A mask, whose palette does not matter.
        return np.asarray(target)
    return _arrays(who, target, is_input=False)


def _arrays(who: str, given: Any, *, is_input: bool = True) -> Any:
    if isinstance(given, Image.Image):
        is_deep = given.mode[0] in "IF"
        channels = 1 if Image.getmodebase(given.mode) == "L" else 3
        shown = given if is_deep else pictures.shown(given.copy(), channels)
        return np.moveaxis(np.atleast_3d(np.asarray(shown)), -1, 0)
    is_numbers = isinstance(given, list) and all(isinstance(x, numbers.Number) for x in given)
    if isinstance(given, tuple | list) and given and not is_numbers:
        return tuple(_arrays(who, x) if is_input else as_target(who, x) for x in given)
    if isinstance(given, str | bytes | Mapping | None):
        raise InvalidArgument(f"{who} has {reprlib.repr(given)}; expected numbers or an array")
    if is_numbers or isinstance(given, numbers.Number | np.generic):
        return np.asarray(given)
    return to_array(given.detach() if hasattr(given, "detach") else given, who)


def is_batch(x: Any, target: Any) -> bool:
    """Whether an item of something indexable has several samples, rather than one."""
    first = tree.leaves(x)[0]
    if first.ndim in (0, 1, 3) or (
        first.ndim == 2 and np.shape(tree.leaves(target)[0]) == first.shape
    ):
        return False
    return all(own.shape[:1] == first.shape[:1] for own in tree.leaves(target))


def stacked(who: str, samples: Sequence[Any]) -> Any:
    """Each sample is an array, or a tuple of arrays."""
    leaves = [tree.leaves(own) for own in samples]
    shapes = [[x.shape for x in own] for own in leaves]
    if odd := next((own for own in shapes if own != shapes[0]), None):
        raise InvalidArgument(
            f"{who}: one sample is {', '.join(map(str, shapes[0]))} and another "
            f"{', '.join(map(str, odd))}; all must have the same shape"
        )
    return tree.rebuilt(samples[0], map(_stacked, zip(*leaves, strict=True)))


def _stacked(arrays: Sequence[Array]) -> Array:
    """Images that have their channels last in memory keep them there, which is a plain copy."""
    if arrays[0].ndim == 3 and arrays[0].strides[0] < arrays[0].strides[2]:
        return np.moveaxis(np.stack([np.moveaxis(own, 0, -1) for own in arrays]), -1, 1)
    return np.stack(arrays)


def as_targets(target: Any, images: Any) -> Any:
    """A batch's targets, with whole numbers in int64, and masks without an axis of one channel."""

    def one(own: Array) -> Array:
        is_mask = own.dtype.kind in "iu" and own.ndim == 4 and own.shape[1] == 1
        is_mask = is_mask and own.shape[2:] == tree.leaves(images)[0].shape[2:]
        return as_labels(own[:, 0] if is_mask else own)

    return tree.mapped(one, target)


def as_classes(target: Any) -> Any:
    """For a cross-entropy: a class may come as a float, or on an axis of its own."""
    if isinstance(target, tuple) or target.shape[1:] not in ((), (1,)):
        return target
    return (
        target.astype(np.int64).ravel()
        if (np.isfinite(target) & (target % 1 == 0)).all()
        else target
    )
