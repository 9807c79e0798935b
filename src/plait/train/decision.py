"""From a model's logits to its labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image

from plait.core.arrays import Array

_SHIFT, _UNSHIFTED = "shift", "unshifted/"


class Shift(NamedTuple):
    """What is added to the parameter `bias`, so that a rare class is named as readily as any.

    Training never sees it. A checkpoint's state has it added, and its training state has the bias
    as it was, since subtracting would not give the same bits back.
    """

    bias: str
    values: Array

    @staticmethod
    def balancing(bias: str, labels: Array, classes: int) -> Shift | None:
        """Minus the log of each class's share, beside the largest. None if all are equal."""
        counts = np.bincount(labels, minlength=classes)
        values = np.log(counts.max() / np.where(counts, counts, counts.max())).astype(np.float32)
        return Shift(bias, values) if values.any() else None

    @staticmethod
    def stored_in(training: Mapping[str, Array]) -> Shift | None:
        names = (name.removeprefix(_UNSHIFTED) for name in training if name.startswith(_UNSHIFTED))
        return next((Shift(name, training[_SHIFT]) for name in names), None)

    def store(self, state: dict[str, Array], training: dict[str, Array]) -> None:
        training |= {_SHIFT: self.values, _UNSHIFTED + self.bias: state[self.bias]}
        state[self.bias] = state[self.bias] + self.values

    def removed(
        self, state: Mapping[str, Array], training: Mapping[str, Array]
    ) -> dict[str, Array]:
        return {**state, self.bias: training[_UNSHIFTED + self.bias]}


def mask_of(chances: Array, size: tuple[int, ...]) -> Array:
    """The likeliest class of each pixel, once the (C, H, W) probabilities are resized to `size`."""
    best, top = np.zeros(size, np.int32), np.zeros(size, np.float32)
    # Probabilities add up to 1, so a class that is below the mean everywhere wins nowhere.
    for n in np.flatnonzero(chances.max((1, 2)) > 0.99 / len(chances)):
        image = Image.fromarray(np.ascontiguousarray(chances[n], np.float32))
        resized = np.asarray(image.resize((size[1], size[0]), Image.Resampling.BILINEAR))
        np.putmask(best, resized > top, n)
        np.maximum(top, resized, out=top)
    return best
