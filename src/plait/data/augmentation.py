"""Random changes to training images."""

from dataclasses import dataclass

import numpy as np

from plait.core import options
from plait.core.arrays import Array
from plait.core.errors import InvalidArgument

DRAWS = 6


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """What may happen to a training image each time that it is used.

    `crop` cuts it from a copy whose edges are extended by that share of each side. `flip` mirrors
    half of them, left to right. `colour` scales brightness, saturation and contrast, each by a
    factor within 1 +- colour. A mask is cropped and flipped with its image.
    """

    crop: float = 0.0
    flip: bool = False
    colour: float = 0.0

    def __post_init__(self) -> None:
        who = "Augmentation"
        object.__setattr__(self, "crop", options.number(who, "crop", self.crop, 0, 0.5))
        object.__setattr__(self, "flip", options.flag(who, "flip", self.flip))
        object.__setattr__(self, "colour", options.number(who, "colour", self.colour, 0, 1))


def augmented(
    how: Augmentation, draws: Array, images: Array, labels: Array
) -> tuple[Array, Array, Array | None]:
    """The images, labels and tints of a batch. `draws` has a row from [0, 1) for each image."""
    if how.crop or how.flip:
        if images.ndim != 4:
            raise InvalidArgument(
                f"Augmentation: the images are {images.shape}; crop and flip need (N, C, H, W)"
            )
        images = _moved(how, draws, images.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
        labels = _moved(how, draws, labels) if labels.ndim == 3 else labels
    return images, labels, (1 + how.colour * (2 * draws[:, 3:] - 1)) if how.colour else None


def _moved(how: Augmentation, draws: Array, maps: Array) -> Array:
    """For maps of (N, H, W, ...)."""
    height, width = maps.shape[1:3]
    margins = np.array([round(how.crop * height), round(how.crop * width)])
    padding = [(0, 0), *((m, m) for m in margins), *[(0, 0)] * (maps.ndim - 3)]
    extended, moved = np.pad(maps, padding, "edge"), np.empty(maps.shape, maps.dtype)
    for n, (top, left) in enumerate((draws[:, :2] * (2 * margins + 1)).astype(int).tolist()):
        piece = extended[n, top : top + height, left : left + width]
        moved[n] = piece[:, ::-1] if how.flip and draws[n, 2] < 0.5 else piece
    return moved
