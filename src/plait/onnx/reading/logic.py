"""Comparisons, logic, rounding, integer division and casts."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper

from plait import ops
from plait.core.dtypes import FLOAT64, FLOATS
from plait.onnx.reading.table import Readers, traced
from plait.ops.checks import Tensor

reads = Readers()


def _round(x: Tensor) -> Tensor:
    """To the nearest whole number, and from halfway to the even one."""
    below = ops.floor(x)
    rest, is_odd = x - below, ops.floor(below * 0.5) * 2 != below
    return ops.where((rest > 0.5) | ((rest == 0.5) & is_odd), below + 1, below)


def _sign(x: Tensor) -> Tensor:
    sign = ops.greater(x, 0).astype(x.dtype) - ops.less(x, 0).astype(x.dtype)
    return ops.where(ops.equal(x, x), sign, x)


_PLAIN: dict[str, Callable[..., Any]] = {
    "Equal": ops.equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "And": ops.logical_and,
    "Or": ops.logical_or,
    "Xor": ops.logical_xor,
    "Not": ops.logical_not,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "BitwiseNot": ops.bitwise_not,
    "Where": ops.where,
    "IsNaN": lambda x: ops.not_equal(x, x),
    "Floor": ops.floor,
    "Ceil": lambda x: -ops.floor(ops.negative(x)),
    "Round": _round,
    "Sign": _sign,
}
reads.plain(_PLAIN)


@reads("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    # Nothing equals NaN.
    ends = -math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan
    return functools.reduce(ops.logical_or, (ops.equal(x, end) for end in ends))


def _divisor(b: Tensor) -> Tensor:
    """A number needs no check for 0 while the plan runs."""
    return b.item() if isinstance(b, np.ndarray) and not b.shape else b


@reads("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    """A quotient of integers is rounded toward 0."""
    if a.dtype in FLOATS:
        return ops.divide(a, b)
    down = ops.floor_divide(a, _divisor(b))
    return ops.where((ops.less(a, 0) ^ ops.less(b, 0)) & (down * b != a), down + 1, down)


@reads("Mod")
def remainder(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    """The result has the sign of b or, with `fmod`, that of a."""
    if a.dtype not in FLOATS:
        return a - divide(a, b) * b if fmod else ops.remainder(a, _divisor(b))
    top, bottom = (abs(traced(x).astype(FLOAT64)) for x in (a, b))
    size = ops.where(top < bottom, top, top - ops.floor(top / bottom) * bottom).astype(a.dtype)
    rest = ops.where(ops.less(a, 0), -size, size)
    return rest if fmod else ops.where((rest != 0) & ((rest < 0) ^ ops.less(b, 0)), rest + b, rest)


# These attributes are for 8-bit floats, which Plait refuses.
_OF_SMALL_FLOATS = "saturate", "round_mode"


@reads("Cast", extra=_OF_SMALL_FLOATS)
def cast(x: Tensor, *, to: int, **unused: Any) -> Tensor:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    return x if dtype == x.dtype else traced(x).astype(dtype)


@reads("CastLike", extra=_OF_SMALL_FLOATS)
def cast_like(x: Tensor, like: Tensor, **unused: Any) -> Tensor:
    """A constant stays one, whatever `like` is."""
    return x if like.dtype == x.dtype else x.astype(like.dtype)
