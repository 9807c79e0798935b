"""A vision transformer's table of positions: one row for its class token, then one per patch."""

import math
from collections.abc import Mapping

import numpy as np

from plait.core.arrays import Array
from plait.core.layout import Shape
from plait.models.modern import PATCH, grid_of
from plait.ops.interpolation import smoothing

_TABLE = "pos_embed"


def patches_in(state: Mapping[str, Array]) -> int | None:
    """The number of patches that the weights have positions for. None without such a table."""
    table = state.get(_TABLE)
    return table.shape[1] - 1 if table is not None and table.ndim == 3 and table.size else None


def square_size(patches: int) -> tuple[int, int] | None:
    """The size of the square images that have this many patches, if there are any."""
    side = math.isqrt(patches)
    return (side * PATCH, side * PATCH) if side and side * side == patches else None


def resized(state: Mapping[str, Array], old: Shape, new: Shape) -> dict[str, Array]:
    """The entries to replace in weights for images of size `old`, so that they suit `new`."""
    before, after = grid_of(old), grid_of(new)
    if before == after or patches_in(state) != math.prod(before):
        return {}
    first, rows = np.split(state[_TABLE].astype(np.float64), [1], axis=1)
    grid = rows.reshape(len(rows), *before, -1)
    # Not by BLAS, whose sums depend on the machine.
    grid = np.einsum("yi,nijc->nyjc", _mixes(before[0], after[0]), grid)
    grid = np.einsum("xj,nyjc->nyxc", _mixes(before[1], after[1]), grid)
    return {_TABLE: np.concatenate([first, grid.reshape(len(rows), math.prod(after), -1)], axis=1)}


def _mixes(old: int, new: int) -> Array:
    """Each new position's bicubic weights for the old ones, antialiased as in timm."""
    mixes = np.zeros((new, old))
    for row, (start, weights) in zip(
        mixes, smoothing(old, new, old / new, is_cubic=True), strict=True
    ):
        row[start : start + len(weights)] = weights
    return mixes
