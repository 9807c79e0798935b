"""Operators that change a tensor's shape, type or memory order."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from plait.core import options
from plait.core.dtypes import BYTES, FLOAT32, FLOATS, DType, as_dtype
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape, channels_last, row_major
from plait.graph.call import call
from plait.graph.kinds import Cast
from plait.graph.nodes import Recipe, Value
from plait.graph.trace import current, record
from plait.graph.views import Alias, Reshape, Transpose, broadcast
from plait.graph.vocabulary import word
from plait.ops.checks import Blend, Tensor, type_of
from plait.ops.integers import converted
from plait.ops.packed import saturated

_LAYOUTS = {"channels_first": row_major, "channels_last": channels_last}


def reshape(x: Tensor, shape: Sequence[int], *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """The same elements in row-major order, in another shape. One size may be -1."""
    given = shape if isinstance(shape, tuple | list) else ()
    if [options.integer("reshape", "a size", n, -1) for n in given].count(-1) == 1:
        known = math.prod(options.shape("reshape", "shape", [n for n in shape if n != -1]))
        old = type_of("reshape", x).shape
        if not known or math.prod(old) % known:
            raise InvalidArgument(f"reshape: no size for -1 turns {old} into {tuple(shape)}")
        shape = [math.prod(old) // known if size == -1 else size for size in shape]
    return call(Reshape(options.shape("reshape", "shape", shape)), x, out=out, blend=blend)


def transpose(
    x: Tensor, axes: Sequence[int] | None = None, *, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """Axis n of the result is axis `axes[n]` of `x`. By default the axes are reversed."""
    rank = len(type_of("transpose", x).shape)
    given = tuple(reversed(range(rank))) if axes is None else axes
    order = options.integers("transpose", "axes", given, rank, least=-rank)
    op = Transpose(tuple(axis + rank if axis < 0 else axis for axis in order))
    return call(op, x, out=out, blend=blend)


def _broadcast_to(who: str, shape: Shape, x: Value) -> Value:
    sizes = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(old not in (1, new) for old, new in sizes):
        raise InvalidArgument(
            f"{who}: {x.shape} does not broadcast to {shape}; counted from the last axis, its "
            "sizes must be equal or 1"
        )
    return broadcast(x, shape)


def broadcast_to(
    x: Tensor, shape: Sequence[int], *, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """Repeats x to `shape`, by NumPy's rule."""
    wanted = options.shape("broadcast_to", "shape", shape)
    return call(Recipe("broadcast_to", _broadcast_to, (wanted,)), x, out=out, blend=blend)


def cast(x: Tensor, dtype: DTypeLike, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """Converts to any type.

    Floats become 8-bit integers by rounding to nearest, and wider ones by rounding toward 0.
    """
    wanted = as_dtype(dtype, "cast")
    if wanted in FLOATS:
        return call(Cast(wanted), x, out=out, blend=blend)
    recipe = Recipe("cast", _to_bytes if wanted in BYTES else converted, (wanted,), in_place=True)
    return call(recipe, x, out=out, blend=blend)


@word
def astype(x: Tensor, dtype: DTypeLike) -> Tensor:
    """As `cast`, but floats round toward 0 for 8-bit integers too."""
    return call(Recipe("astype", converted, (as_dtype(dtype, "astype"),)), x)


@word
def constant(number: float, dtype: DTypeLike) -> Tensor:
    """A number as a traced value of shape ()."""
    with np.errstate(over="ignore"):
        array = np.array(number).reshape(()).astype(as_dtype(dtype, "constant"))
    return current().value_of(array, "constant")


def _to_bytes(who: str, dtype: DType, x: Value) -> Value:
    return saturated(x if x.dtype in FLOATS else record(Cast(FLOAT32), x), dtype)


def _to_layout(who: str, layout: str, x: Value) -> Value:
    y = record(Alias(), x)
    y.order = _LAYOUTS[layout](x.ndim)
    return y


def to_layout(x: Tensor, layout: str, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """A copy in "channels_first" or "channels_last" memory order. Its shape stays (N, C, ...)."""
    layout = options.choice("to_layout", "layout", layout, _LAYOUTS)
    return call(Recipe("to_layout", _to_layout, (layout,)), x, out=out, blend=blend)
