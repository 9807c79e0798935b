"""Networks by name."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from plait.core import options
from plait.core.errors import InvalidArgument
from plait.core.layout import ceil_div
from plait.models import classic, compact, dense, modern, resnet
from plait.nn import Identity, Module
from plait.nn.noise import Random
from plait.nn.parts import walk

_DESCRIPTION = "_plait_description"


@dataclass(frozen=True)
class Description:
    """All that it takes to make a network again."""

    name: str
    classes: int
    channels: int
    size: tuple[int, int]


@dataclass(frozen=True)
class _Design:
    build: Callable[[int, int, tuple[int, int]], Module]
    ends: tuple[str, str] = ("conv1", "fc")
    classes: int = 1000
    channels: int = 3
    size: int = 224
    least_size: int = 1
    patch: int = 1
    takes_any_size: bool = True


_RESNETS: dict[str, dict[str, Any]] = {
    "resnet18": {"depths": (2, 2, 2, 2)},
    "resnet34": {"depths": (3, 4, 6, 3)},
    "resnet50": {"depths": (3, 4, 6, 3), "bottleneck": True},
}
_MODELS = {
    "small": _Design(
        compact.small,
        ("0.0", "8"),
        classes=10,
        channels=1,
        size=28,
        least_size=4,
        takes_any_size=False,
    ),
    "resnet9": _Design(compact.resnet9, ("0.0", "8"), classes=10, size=32, least_size=8),
    **{name: _Design(partial(resnet.ResNet, **own)) for name, own in _RESNETS.items()},
    "alexnet": _Design(classic.alexnet, ("0", "22"), size=227, least_size=67, takes_any_size=False),
    "vgg16": _Design(classic.vgg16, ("features.0", "classifier.6"), least_size=32),
    "mobilenet_v2": _Design(classic.mobilenet_v2, ("features.0.0", "classifier.1")),
    "convnext_tiny": _Design(modern.ConvNeXt, ("stem.0", "head.fc"), least_size=32),
    "vit_small": _Design(
        modern.VisionTransformer,
        ("patch_embed.proj", "head"),
        least_size=modern.PATCH,
        patch=modern.PATCH,
        takes_any_size=False,
    ),
    "autoencoder": _Design(
        dense.autoencoder, ("0.convs.0", "6"), classes=3, size=65, takes_any_size=False
    ),
    "unet": _Design(dense.UNet, ("down.0.0.0", "head"), classes=2, size=128, least_size=16),
}
# The U-Net on each encoder.
UNETS = {name: f"unet_{name}" for name in _RESNETS}
_MODELS |= {
    UNETS[name]: _Design(partial(dense.ResNetUNet, **own), ("conv1", "head"), classes=2, size=128)
    for name, own in _RESNETS.items()
}


def names() -> list[str]:
    """The names that `create` knows."""
    return list(_MODELS)


def create(
    name: str,
    *,
    classes: int | None = None,
    channels: int | None = None,
    size: int | tuple[int, int] | None = None,
) -> Module:
    """A new network for images of `channels` and `size`, by default its usual ones."""
    entry = _MODELS[options.choice("models.create", "the model", name, _MODELS)]
    classes = options.integer(name, "classes", entry.classes if classes is None else classes)
    channels = options.integer(name, "channels", entry.channels if channels is None else channels)
    height, width = options.integers(name, "size", entry.size if size is None else size, 2)
    if min(height, width) < entry.least_size:
        least = f"{entry.least_size}x{entry.least_size}"
        raise InvalidArgument(f"{name}: the images are {height}x{width}; it needs at least {least}")
    model = entry.build(classes, channels, (height, width))
    describe(model, Description(name, classes, channels, (height, width)))
    return model


def classifiers() -> list[str]:
    """The names of the networks that give one row of logits per image."""
    return [name for name in _MODELS if name not in ("autoencoder", "unet", *UNETS.values())]


def ends_of(name: str) -> tuple[str, str]:
    """The layers whose shapes follow the channels and the classes: the first, and the head."""
    return _MODELS[name].ends


def takes_any_size(name: str) -> bool:
    """Whether weights that were trained at one size work at others as they are."""
    return _MODELS[name].takes_any_size


def fitting_size(name: str, size: tuple[int, int]) -> tuple[int, int]:
    """The least size from `size` on that the network takes, and sees all of."""
    least, patch = _MODELS[name].least_size, _MODELS[name].patch
    height, width = (ceil_div(max(side, least), patch) * patch for side in size)
    return height, width


def _layers(model: Module) -> int:
    """A checksum of the layers' names and kinds, without those that do nothing in inference."""
    layers = (
        (name, x) for name, x in walk(model) if callable(x) and not isinstance(x, Random | Identity)
    )
    kinds = (f"{name} {getattr(x, '__qualname__', type(x).__qualname__)}" for name, x in layers)
    return zlib.crc32(" ".join(sorted(kinds)).encode())


def describe(model: Module, description: Description | None) -> None:
    setattr(model, _DESCRIPTION, description and (description, _layers(model)))


def description_of(model: Module) -> Description | None:
    """None unless `create` made the model, and would make the same kinds of layer again."""
    description: Description | None
    description, layers = getattr(model, _DESCRIPTION, None) or (None, 0)
    return description if description and layers == _layers(model) else None
