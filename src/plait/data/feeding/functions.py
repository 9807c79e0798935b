"""Calling a user's augmentation: a function, or a transform of Albumentations or torchvision."""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from plait.core.arrays import Array
from plait.core.errors import InvalidArgument
from plait.data.feeding.items import as_target
from plait.runtime.inputs import to_array

_WHO = "Augmentation"
_FOR_TENSORS = {"RandomErasing", "GaussianNoise", "LinearTransformation", "ToPILImage"}
# It takes an image of (H, W, C), its target and a generator, and gives the first two.
Augment: TypeAlias = Callable[[Array, Any, np.random.Generator], tuple[Array, Any]]


def adapted(function: Any, has_maps: bool) -> Augment:
    """With `has_maps`, the target must move with the image."""
    packages = {kind.__module__.partition(".")[0] for kind in type(function).__mro__}
    if packages & {"albumentations", "torchvision"} and "Normalize" in _steps_of(function):
        raise InvalidArgument(
            f"{_WHO}: leave out Normalize. Validation and prediction never see the transform, so "
            "it must keep the pixels' scale"
        )
    if "albumentations" in packages:
        call = _of_albumentations(function, has_maps)
    elif packages & {"torchvision", "torch"}:
        call = _of_torchvision(function, has_maps)
    else:
        call = _plain(function, has_maps)

    def augment(image: Array, target: Any, random: np.random.Generator) -> tuple[Array, Any]:
        made = call(image, target, random)
        if not isinstance(made, tuple | list) or len(made) != 2:
            raise InvalidArgument(
                f"{_WHO}: the function returned {type(made).__name__}; expected (image, target)"
            )
        return _as_image(made[0], image.shape[2]), as_target(_WHO, made[1])

    return augment


def _steps_of(transform: Any) -> Iterator[str]:
    """The names of a library's transform, and of those inside it."""
    yield type(transform).__name__
    for inner in getattr(transform, "transforms", ()):
        yield from _steps_of(inner)


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except (TypeError, ValueError):
        return False
    return True


def _plain(function: Callable[..., Any], has_maps: bool) -> Callable[..., Any]:
    if _takes(function, 1) and not has_maps:
        parameters = list(inspect.signature(function).parameters.values())
        if not any(x.kind == x.VAR_POSITIONAL or x.name == "target" for x in parameters[:2]):
            return lambda image, target, _: (function(image), target)
    if _takes(function, 3):
        return function
    if _takes(function, 2):
        return lambda image, target, _: function(image, target)
    more = ", since the masks must move with their images" * has_maps
    raise InvalidArgument(f"{_WHO}: the function must take (image, target, rng){more}")


def _of_albumentations(transform: Callable[..., Any], has_maps: bool) -> Callable[..., Any]:
    def call(image: Array, target: Any, _: object) -> tuple[Any, Any]:
        if not has_maps:
            return transform(image=image)["image"], target
        made = transform(image=image, mask=_narrow(target))
        return made["image"], made["mask"]

    return call


def _narrow(mask: Any) -> Array:
    """OpenCV has no int64."""
    if isinstance(mask, tuple):
        raise InvalidArgument(f"{_WHO}: with several targets, call the transform in a function")
    return np.asarray(mask, np.int32 if mask.dtype.kind == "i" else np.float32)


def _of_torchvision(transform: Callable[..., Any], has_maps: bool) -> Callable[..., Any]:
    torch = sys.modules["torch"]
    if has_maps and not any(".v2." in kind.__module__ for kind in type(transform).__mro__):
        raise InvalidArgument(f"{_WHO}: only torchvision.transforms.v2 moves masks with images")

    needs_tensors = not _FOR_TENSORS.isdisjoint(_steps_of(transform))

    def call(image: Array, target: Any, _: object) -> tuple[Any, Any]:
        if image.dtype == np.uint8:
            if image.shape[2] in (1, 3) and not needs_tensors:
                return apply(
                    Image.fromarray(image if image.shape[2] == 3 else image[..., 0]), target
                )
            return apply(torch.from_numpy(image).permute(2, 0, 1), target)
        # Transforms cut floats off at 1.
        white = 65535 if image.dtype == np.uint16 else max(image.max() * (image.min() >= 0), 1)
        made, target = apply(torch.from_numpy(np.float32(image / white)).permute(2, 0, 1), target)
        return _as_image(made, image.shape[2]) * np.float32(white), target

    def apply(given: Any, target: Any) -> tuple[Any, Any]:
        if not has_maps:
            return transform(given), target
        kinds, own = sys.modules["torchvision"].tv_tensors, _narrow(target)
        given = given if isinstance(given, Image.Image) else kinds.Image(given)
        made, mask = transform(given, kinds.Mask(np.atleast_3d(own).transpose(2, 0, 1)))
        return made, mask.permute(1, 2, 0) if own.ndim == 3 else mask[0]

    return call


def _as_image(made: Any, channels: int) -> Array:
    """As (H, W, C). A tensor may have its channels first."""
    image = np.asarray(made) if isinstance(made, Image.Image) else to_array(made, _WHO)
    is_first = image.ndim == 3 and len(image) == channels
    if is_first and (image.shape[2] != channels or not isinstance(made, np.ndarray | Image.Image)):
        image = np.moveaxis(image, 0, -1)
    if image.ndim not in (2, 3) or not image.size or np.atleast_3d(image).shape[2] != channels:
        raise InvalidArgument(
            f"{_WHO}: the function's image is {image.shape}; it must be (H, W, {channels})"
        )
    return np.atleast_3d(image)
