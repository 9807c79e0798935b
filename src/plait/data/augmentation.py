"""Random changes to training images."""

from dataclasses import dataclass

import numpy as np

from plait.core import options
from plait.core.arrays import Array
from plait.core.errors import InvalidArgument
from plait.data.pixels.frame import Frame, stored_type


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


def augmented(
    how: Augmentation, draws: Array, images: Array, labels: Array
) -> tuple[Array, Array, Array | None]:
    """The changed images and labels of a batch, and its tints for `Preprocessing.prepared`."""
    if (how.crop or how.flip or how.shrink) and images.ndim != 4:
        raise InvalidArgument(
            f"Augmentation: the images are {images.shape}; crop, flip and shrink need (N, C, H, W)"
        )
    if how.shrink:
        images = _shrunk(how, draws, images.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
        labels = _shrunk(how, draws, labels) if labels.ndim == 3 else labels
    if how.crop or how.flip:
        images = _moved(how, draws, images.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
        labels = _moved(how, draws, labels) if labels.ndim == 3 else labels
    return images, labels, (1 + how.colour * (2 * draws[:, 3:6] - 1)) if how.colour else None


def _moved(how: Augmentation, draws: Array, maps: Array) -> Array:
    """Crops and flips images or masks of (N, H, W, ...)."""
    height, width = maps.shape[1:3]
    margins = np.array([round(how.crop * height), round(how.crop * width)])
    padding = [(0, 0), *((m, m) for m in margins), *[(0, 0)] * (maps.ndim - 3)]
    extended, moved = np.pad(maps, padding, "edge"), np.empty(maps.shape, maps.dtype)
    for n, (top, left) in enumerate((draws[:, :2] * (2 * margins + 1)).astype(int).tolist()):
        piece = extended[n, top : top + height, left : left + width]
        moved[n] = piece[:, ::-1] if how.flip and draws[n, 2] < 0.5 else piece
    return moved


def _shrunk(how: Augmentation, draws: Array, maps: Array) -> Array:
    """For images of (N, H, W, C) and masks of (N, H, W). Their edges fill the frame."""
    sides, is_mask = np.array(maps.shape[1:3]), maps.ndim == 3
    spare = (draws[:, 6:8] * (np.rint(how.shrink * sides) + 1)).astype(int).clip(0, sides - 1)
    before = (draws[:, 8:10] * (spare + 1)).astype(int)
    shrunk = np.empty(maps.shape, maps.dtype if is_mask else stored_type(maps.dtype))
    places = zip((sides - spare).tolist(), before.tolist(), strict=True)
    for source, whole, ((height, width), (top, left)) in zip(maps, shrunk, places, strict=True):
        frame, bottom, right = Frame((height, width)), top + height, left + width
        whole[top:bottom, left:right] = (frame.fitted_exactly if is_mask else frame.fitted)(source)
        whole[:top], whole[bottom:] = whole[top], whole[bottom - 1]
        whole[:, :left], whole[:, right:] = whole[:, left : left + 1], whole[:, right - 1 : right]
    return shrunk
