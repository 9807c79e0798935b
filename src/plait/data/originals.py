"""Pictures and masks at their own sizes, of which crops, patches and tiles are cut."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from plait.core.arrays import Array


@dataclass(frozen=True)
class Original:
    """`rows(top, bottom)` reads a stretch of it, as (H, W, C); or for a mask, as (H, W)."""

    size: tuple[int, int]
    rows: Callable[[int, int], Array]

    @staticmethod
    def of(sample: Array) -> "Original":
        """For one sample of a batch, which is (C, H, W) or (H, W)."""
        values = np.moveaxis(sample, 0, -1) if sample.ndim == 3 else sample
        return Original((values.shape[0], values.shape[1]), lambda top, bottom: values[top:bottom])

    def whole(self) -> Array:
        return self.rows(0, self.size[0])

    def changed(self, function: Callable[[Array], Array]) -> "Original":
        return Original(self.size, lambda top, bottom: function(self.rows(top, bottom)))


def padded(values: Array, size: tuple[int, ...]) -> Array:
    """Fills a picture up to `size` with its own mirror image."""
    missing = [(0, wanted - found) for wanted, found in zip(size, values.shape, strict=False)]
    if not any(after for _, after in missing):
        return values
    return np.pad(values, missing + [(0, 0)] * (values.ndim - 2), "symmetric")
