"""Reading and adding at indices that are tensors. Every index is checked before it is used."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from plait.core import options
from plait.core.dtypes import BOOL, INT64, INTEGERS
from plait.core.errors import InvalidArgument
from plait.core.layout import with_size
from plait.graph import views
from plait.graph.call import call
from plait.graph.formula import Term, where
from plait.graph.kinds import Elementwise, cast, wide
from plait.graph.nodes import Recipe, Value
from plait.graph.state import State
from plait.graph.trace import current, record
from plait.graph.vocabulary import word
from plait.ops import pieces
from plait.ops.checks import Blend, Tensor, axis_number, float_type, type_of
from plait.ops.guards import Guarded, InRange
from plait.ops.logic import where as chosen
from plait.ops.lookups import Gather, Scatter


@dataclass(frozen=True)
class FromTheEnd(Elementwise):
    """Counts negative indices back from `size`."""

    size: int

    def formula(self, index: Term) -> Term:
        return where(index < 0, index + self.size, index)


def _checked(who: str, indices: Value, size: int, subject: str, *, wraps: bool = False) -> Value:
    if indices.dtype not in INTEGERS:
        raise InvalidArgument(f"{who}: indices are {indices.dtype}; they must be integers")
    rule = InRange(who, range(-size if wraps else 0, size), subject)
    valid = cast(record(Guarded(rule), indices), INT64)
    return record(FromTheEnd(size), valid) if wraps else valid


@word
def checked_indices(indices: Tensor, size: int, who: str, subject: str) -> Tensor:
    """Indices from -size to size - 1, counted from 0 up. A bad one is an error in `who`'s name."""
    size = options.integer(who, "size", size, 0)
    return _checked(str(who), current().value_of(indices, who), size, str(subject), wraps=True)


def _length(x: Value, axis: int) -> str:
    return f"axis {axis} of x has length {x.shape[axis]}"


def _taken(x: Value, indices: Value, axis: int) -> Value:
    """The axes of `indices` take the place of `axis`."""
    column = views.reshape(indices, with_size((1,) * x.ndim, axis, indices.size))
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return views.reshape(record(Gather(axis), x, column), shape)


def _take(who: str, axis: int | None, x: Value, indices: Value) -> Value:
    subject = f"x has {x.size} elements" if axis is None else _length(x, axis)
    x, axis = (views.reshape(x, (x.size,)), 0) if axis is None else (x, axis)
    return _taken(x, _checked(who, indices, x.shape[axis], subject, wraps=True), axis)


def take(
    x: Tensor, indices: Tensor, *, axis: int | None = None, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """The slices of x at `indices` along `axis`, or with no axis the elements in row-major order.

    `indices` may have any shape, and a negative index counts from the end.
    """
    who = "take"
    axis = None if axis is None else axis_number(who, axis, type_of(who, x).shape)
    recipe = Recipe(who, _take, (axis,), selects=True)
    return call(recipe, x, _as_tensor(indices), out=out, blend=blend)


def _as_tensor(indices: Any) -> Tensor:
    if not isinstance(indices, int | list | tuple | range):
        return indices
    try:
        array = np.array(indices)
    except ValueError:
        raise InvalidArgument("take: the lists of indices must have equal lengths") from None
    return array if array.size else array.astype(INT64)


def _embedding(who: str, padding_index: int | None, weight: Value, indices: Value) -> Value:
    float_type(who, weight=weight)
    valid = _checked(who, indices, weight.shape[0], f"the table has {weight.shape[0]} rows")
    rows = _taken(weight, valid, 0)
    if padding_index is None:
        return rows
    found: Value = chosen(
        valid[..., None] == padding_index, record(views.StopGradient(), rows), rows
    )
    return found


def embedding(
    indices: Tensor,
    weight: Tensor,
    *,
    padding_index: int | None = None,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """Row `indices[...]` of `weight`, for each index. Row `padding_index` gets no gradient."""
    who, shape = "embedding", type_of("embedding", weight).shape
    if len(shape) != 2:
        raise InvalidArgument(f"{who}: weight has shape {shape}; it must be (rows, features)")
    if padding_index is not None:
        rows = shape[0]
        padding_index = options.integer(who, "padding_index", padding_index, -rows, rows - 1) % rows
    recipe = Recipe(who, _embedding, (padding_index,), selects=True)
    return call(recipe, weight, indices, out=out, blend=blend)


def _reached(who: str, name: str, x: Value, indices: Value, axis: int | None) -> views.Box:
    """The corner of x that `indices` reach. It has all of `axis`."""
    sizes = [
        whole if a == axis else n
        for a, (n, whole) in enumerate(zip(indices.shape, x.shape, strict=False))
    ]
    if indices.ndim != x.ndim or any(n > whole for n, whole in zip(sizes, x.shape, strict=True)):
        exception = "" if axis is None else f", except along axis {axis}"
        raise InvalidArgument(
            f"{who}: indices have shape {indices.shape} and {name} {x.shape}; the indices must "
            f"have as many axes, and none longer{exception}"
        )
    return views.whole(tuple(sizes))


def _corner(x: Value, box: views.Box) -> Value:
    return x if box == views.whole(x.shape) else record(views.Slice(box), x)


def _gather(who: str, axis: int, x: Value, indices: Value) -> Value:
    corner = _corner(x, _reached(who, "x", x, indices, axis))
    return record(Gather(axis), corner, _checked(who, indices, x.shape[axis], _length(x, axis)))


def gather(
    x: Tensor, indices: Tensor, *, axis: int = 0, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """One element for each index. With `axis=1`, y[i, j, k] is x[i, indices[i, j, k], k]."""
    who = "gather"
    recipe = Recipe(who, _gather, (axis_number(who, axis, type_of(who, x).shape),), selects=True)
    return call(recipe, x, indices, out=out, blend=blend)


def _scatter_add(who: str, axis: int, x: Value, indices: Value, updates: Value) -> Value:
    if x.dtype != updates.dtype or x.dtype == BOOL:
        raise InvalidArgument(
            f"{who}: x is {x.dtype} and updates are {updates.dtype}; they must have one float or "
            "integer type"
        )
    box = _reached(who, "x", x, indices, axis)
    terms = _corner(updates, _reached(who, "updates", updates, indices, None))
    valid = _checked(who, indices, x.shape[axis], _length(x, axis))
    sums = record(Scatter(axis, x.shape[axis]), terms, valid)
    sums = sums if sums.shape == x.shape else views.embed(sums, x.shape, box, 0)
    return cast(wide(x) + sums, x.dtype)


def scatter_add(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """x plus the updates. With `axis=1`, updates[i, j, k] is added at [i, indices[i, j, k], k]."""
    who = "scatter_add"
    recipe = Recipe(
        who, _scatter_add, (axis_number(who, axis, type_of(who, x).shape),), in_place=True
    )
    return call(recipe, x, indices, updates, out=out, blend=blend)


@word
def subscript(x: Tensor, index: Any) -> Tensor:
    """`x[index]`. One entry may be a list or tensor of integers, if no other is an integer."""
    items = list(index) if isinstance(index, tuple) else [index]
    found = [n for n, item in enumerate(items) if _is_many(item)]
    if not found:
        return pieces.slice(x, index)
    at, others = found[0], items[: found[0]] + items[found[0] + 1 :]
    if not all(item is None or item is Ellipsis or isinstance(item, slice) for item in others):
        raise InvalidArgument(
            "take: beside a tensor of indices, a subscript may have only slices, None and the "
            "ellipsis; index in two steps, or use gather"
        )
    indices, items[at] = items[at], slice(None)
    axis = at - len(items) if Ellipsis in items[:at] else at
    return take(pieces.slice(x, tuple(items)), indices, axis=axis)


def _is_many(item: Any) -> bool:
    return isinstance(item, Value | State | list) or (
        isinstance(item, np.ndarray) and item.ndim > 0
    )
