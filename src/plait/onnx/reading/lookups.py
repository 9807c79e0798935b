"""Reading and writing at indices. A negative index counts from the end."""

import numpy as np

from plait import ops
from plait.core.dtypes import FLOAT64, FLOATS, INT64, INTEGERS, limits
from plait.core.errors import InvalidArgument
from plait.core.layout import with_size
from plait.graph.nodes import Value
from plait.onnx.reading.table import NodeContext, Readers, along, axis_of, traced
from plait.ops.borders import padded
from plait.ops.checks import Tensor
from plait.ops.guards import InRange
from plait.ops.indexing import checked_indices

reads = Readers()


def _checked(site: NodeContext, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The indices, from 0 up. Constant ones are checked now, and others whenever the plan runs."""
    if indices.dtype not in INTEGERS:
        raise InvalidArgument(f"the indices are {indices.dtype}; they must be integers")
    size = x.shape[axis]
    rule = range(-size, size), f"axis {axis} of the data has length {size}"
    if not isinstance(indices, np.ndarray):
        return checked_indices(indices, size, site.title, rule[1])
    if indices.size:
        InRange("a bad index", *rule).check(indices)
    return np.asarray(indices.astype(INT64) % max(size, 1))


def taken(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """x's slices at valid indices. Constant ones that are evenly spaced make a view."""
    source, count = traced(x), int(np.prod(indices.shape))
    steps = np.unique(np.diff(indices.ravel())) if isinstance(indices, np.ndarray) else None
    if count and steps is not None and len(steps) <= 1 and steps.all():
        first, step = int(indices.flat[0]), int(steps[0]) if len(steps) else 1
        y = along(along(source, axis, slice(first, None, step)), axis, slice(count))
        return y.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return ops.take(source, indices, axis=axis)


@reads("Gather")
def gather(site: NodeContext, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, len(x.shape))
    return taken(x, axis, _checked(site, x, indices, axis))


def _check_shape(x: Tensor, indices: Tensor, axis: int) -> None:
    shape = indices.shape
    if len(shape) != len(x.shape) or any(np.greater(with_size(shape, axis, 0), x.shape)):
        raise InvalidArgument(
            f"the indices have shape {shape} and the data {x.shape}; the indices must have as "
            f"many axes, and none longer, except along axis {axis}"
        )


@reads("GatherElements")
def gather_elements(site: NodeContext, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    _check_shape(x, indices, axis := axis_of(axis, len(x.shape)))
    return ops.gather(x, _checked(site, x, indices, axis), axis=axis)


@reads("ScatterElements", "Scatter", reduction=("none", "add", "mean", "mul", "max", "min"))
def scatter_elements(
    site: NodeContext,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    _check_shape(x, indices, axis := axis_of(axis, len(x.shape)))
    if updates.shape != indices.shape:
        raise InvalidArgument(
            f"the updates have shape {updates.shape} and the indices {indices.shape}; they must "
            "have the same"
        )
    valid = _checked(site, x, indices, axis)
    if 0 in indices.shape:
        return x
    if reduction == "add":
        return ops.scatter_add(x, valid, updates, axis=axis)
    if reduction == "mean":
        return _mean(traced(x), valid, traced(updates), axis)
    gaps = np.subtract(with_size(x.shape, axis, indices.shape[axis]), indices.shape).tolist()
    pairs = tuple((0, gap) for gap in gaps)
    valid, updates = padded(valid, pairs, "constant", -1.0), padded(updates, pairs, "constant", 0.0)
    return _combined(traced(x), valid, updates, axis, reduction)


def _mean(x: Value, indices: Tensor, updates: Value, axis: int) -> Tensor:
    """Each element of x counts as one of its own terms. Integers are rounded down."""
    wide = FLOAT64 if x.dtype in FLOATS else INT64
    total = ops.scatter_add(x.astype(wide), indices, updates.astype(wide), axis=axis)
    one, each = (ops.broadcast_to(np.ones((), wide), own.shape) for own in (x, updates))
    count = ops.scatter_add(one, indices, each, axis=axis)
    return (total / count if x.dtype in FLOATS else total // count).astype(x.dtype)


def _combined(x: Value, indices: Value, updates: Value, axis: int, reduction: str) -> Tensor:
    """Only sums have a kernel. For the rest, each place along the axis looks at every index."""
    column = (-1, *[1] * (x.ndim - axis - 1))
    places = np.arange(x.shape[axis]).reshape(-1, 1, *column[1:])
    # From here on, `axis` has the places, and the next axis the updates.
    hits, terms = along(indices, axis, None) == places, along(updates, axis, None)
    if reduction == "none":
        last = ops.where(hits, np.arange(indices.shape[axis]).reshape(column), -1).max(axis + 1)
        return ops.where(last < 0, x, ops.gather(updates, ops.maximum(last, 0), axis=axis))
    if reduction == "mul":
        return x * ops.where(hits, terms, 1).prod(axis + 1)
    least, most = (-np.inf, np.inf) if x.dtype in FLOATS else limits(x.dtype)
    if reduction == "max":
        return ops.maximum(x, ops.where(hits, terms, least).max(axis + 1))
    return ops.minimum(x, ops.where(hits, terms, most).min(axis + 1))
