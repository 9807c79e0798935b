"""Rules that read and write at indices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from plait import ops
from plait.core.dtypes import BOOL, INT64, UINT8
from plait.core.errors import Unsupported
from plait.ops.checks import Tensor
from plait.ops.indexing import checked_indices
from plait.pytorch.table import as_type, axis_of, rule


@rule()
def _embedding(weight: Tensor, indices: Tensor, padding_idx: Any) -> Tensor:
    return ops.embedding(indices, weight, padding_index=None if padding_idx < 0 else padding_idx)


@rule()
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Unlike in `take`, a negative index is an error."""
    indices = as_type(index, INT64).reshape(-1)
    if not x.shape:
        return _index_select(x.reshape(1), 0, index).reshape(())
    return ops.take(x, ops.where(indices < 0, indices - x.shape[dim], indices), axis=dim)


@rule()
def _gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return ops.gather(x, index, axis=dim)


@rule()
def _scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return ops.scatter_add(x, index, src, axis=dim)


@rule()
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any) -> Tensor:
    column = index.reshape(-1, *[1] * (len(x.shape) - axis_of(dim, x) - 1))
    return ops.scatter_add(x, ops.broadcast_to(column, source.shape), source * alpha, axis=dim)


@rule()
def _scatter(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """Of one number. With a tensor, PyTorch does not say which of two equal indices wins."""
    zeros, ones = (ops.broadcast_to(np.array(n), own.shape) for n, own in enumerate((x, index)))
    return ops.where(ops.scatter_add(zeros, index, ones, axis=dim) > 0, as_type(value, x.dtype), x)


@rule()
def _one_hot(x: Tensor, num_classes: int) -> Tensor:
    if num_classes < 0:
        raise Unsupported("without num_classes")
    zeros = ops.broadcast_to(np.array(0), (*x.shape, num_classes))
    return _scatter(zeros, -1, x[..., None], 1)


@rule()
def _index(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """The indexed axes are joined into one, so that a single `take` reads them."""
    axes = [axis for axis, own in enumerate(indices) if own is not None]
    if any(indices[axis].dtype in (BOOL, UINT8) for axis in axes):
        raise Unsupported("with a mask, which makes a shape depend on data")
    if len(axes) == 1:
        return ops.take(x, indices[axes[0]], axis=axes[0])
    place: Tensor = 0
    for axis in axes:
        size, subject = x.shape[axis], f"it indexes axis {axis}"
        place = checked_indices(indices[axis], size, "index", subject) + place * size
    # Indexed axes that are not neighbours go to the front.
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    rest = [axis for axis in range(len(x.shape)) if axis not in axes]
    moved = x.transpose(*rest[:first], *axes, *rest[first:])
    sizes = [x.shape[axis] for axis in rest]
    joined = moved.reshape(*sizes[:first], math.prod(x.shape[a] for a in axes), *sizes[first:])
    return ops.take(joined, place, axis=first)


@rule()
def _index_put(x: Tensor, indices: Sequence[Tensor], values: Tensor) -> Tensor:
    """Only `x[mask] = number`."""
    *skipped, mask = indices
    if any(own is not None for own in skipped) or mask.dtype != BOOL or values.shape:
        raise Unsupported("with other than one mask and one number")
    rest = [1] * (len(x.shape) - len(skipped) - len(mask.shape))
    return ops.where(mask.reshape(*mask.shape, *rest), as_type(values, x.dtype), x)


@rule()
def _repeat_interleave(x: Tensor = None, repeats: Any = None, dim: Any = None) -> Tensor:
    if x is None or hasattr(repeats, "shape"):
        raise Unsupported("with a tensor of repeats")
    x, axis = (x.reshape(-1), 0) if dim is None else (x, axis_of(dim, x))
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    copies = ops.broadcast_to(x.reshape(*before, 1, *after), (*before, repeats, *after))
    return copies.reshape(*before[:-1], before[-1] * repeats, *after)
