"""8-bit data: the packed layouts, and rounding back to 8 bits.

A packed tensor is (N, C / V, spatial..., V), with channel c at [c // V, ..., c % V].
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from plait.core import options
from plait.core.dtypes import BYTES, FLOAT64, FLOATS, DType
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape, row_major
from plait.graph import views
from plait.graph.call import call
from plait.graph.formula import Term, where
from plait.graph.kinds import mapped
from plait.graph.nodes import Recipe, Value
from plait.graph.trace import record
from plait.ops.checks import Tensor, type_of

_WIDTHS = (4, 32)


def saturated(x: Value, dtype: DType) -> Value:
    """Records rounding to nearest, ties to even, and clamping to 8 bits. NaN gives 0."""
    return mapped(_saturate, x, constants=(dtype,))


def _saturate(x: Term, dtype: DType) -> Term:
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = where(x.ne(x), 0, where(x < low, low, where(x > high, high, x)))
    # Floats as large as `shifter` are whole numbers, so adding it does the rounding.
    shifter = 1.5 * 2.0 ** (52 if x.dtype == FLOAT64 else 23)
    return (x + shifter - shifter).cast(dtype)


def _pack(who: str, width: int, x: Value) -> Value:
    if x.ndim < 2 or x.shape[1] % width:
        raise InvalidArgument(
            f"{who}: the tensor to pack has shape {x.shape}; it must be (N, C, ...) with C a "
            f"multiple of {width}"
        )
    split = views.reshape(x, (x.shape[0], x.shape[1] // width, width, *x.shape[2:]))
    y = record(views.Transpose((0, 1, *range(3, split.ndim), 2)), split)
    y.order = row_major(y.ndim)
    return y


def _unpack(who: str, x: Value) -> Value:
    if x.ndim < 3 or x.shape[-1] not in _WIDTHS or x.dtype in FLOATS:
        raise InvalidArgument(
            f"{who}: x is {x.dtype} {x.shape}; a packed tensor holds integers, and is "
            "(N, C / V, ..., V) with V = 4 or 32"
        )
    # Through channels-last order, where the groups of channels lie side by side.
    count, groups, *maps, width = x.shape
    rank = x.ndim - 1
    pixels = record(views.Transpose((0, *range(2, rank), 1, rank)), x)
    joined = views.reshape(pixels, (count, *maps, groups * width))
    return record(views.Transpose((0, rank - 1, *range(1, rank - 1))), joined)


def unpacked_shape(who: str, x: Tensor, packed: Any) -> Shape:
    """The shape of `x`, without the last axis if it is packed."""
    shape = type_of(who, x).shape
    return shape[:-1] if options.flag(who, "packed", packed) else shape


def through_packing(who: str, packed: bool, function: Callable[[Value], Value], x: Value) -> Value:
    """Records `function`. With `packed`, its input and its result have the packed layout."""
    if not packed:
        return function(x)
    if x.dtype not in BYTES:
        raise InvalidArgument(f"{who}: x is {x.dtype}; packed data must be int8 or uint8")
    return _pack(who, x.shape[-1], function(_unpack(who, x)))


def _pack_integers(who: str, width: int, x: Value) -> Value:
    if x.dtype in FLOATS:
        raise InvalidArgument(f"{who}: x is {x.dtype}; only integers are packed")
    return _pack(who, width, x)


def pack(x: Tensor, width: int = 4, *, out: Tensor = None) -> Tensor:
    """From (N, C, ...) to (N, C / width, ..., width), for a width of 4 or 32."""
    if options.integer("pack", "width", width) not in _WIDTHS:
        raise InvalidArgument(f"pack: width is {width}; it must be 4 or 32")
    return call(Recipe("pack", _pack_integers, (int(width),)), x, out=out)


def unpack(x: Tensor, *, out: Tensor = None) -> Tensor:
    """From (N, C / V, ..., V) back to (N, C, ...)."""
    return call(Recipe("unpack", _unpack), x, out=out)
