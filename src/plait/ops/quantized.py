"""From floats to integers and back, with a scale. `graph.scaled` keeps work on the integers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from plait.core import options
from plait.core.dtypes import BYTES, FLOAT32, INT8, INT32, INTEGERS, DType, as_dtype, limits
from plait.core.errors import InvalidArgument
from plait.graph import views
from plait.graph.call import call
from plait.graph.formula import Term, where
from plait.graph.kinds import Composite, cast, mapped
from plait.graph.nodes import Recipe, Type, Value
from plait.graph.scaled import Scaled, along, source_of
from plait.graph.trace import current, record
from plait.ops.activation import ClippedRelu, Relu
from plait.ops.arithmetic import Add
from plait.ops.checks import Blend, Tensor, float_type
from plait.ops.promotion import NUMBERS

# The longest sum of 8-bit products that cannot leave int32.
LONGEST_INTEGER_SUM = 2**31 // (255 * 128)
# Floats this large are whole numbers, and their lowest bits are the integer's.
_SHIFTER = 1.5 * 2.0**23


def _less_zero_times(integers: Term, scale: Term, zero: Term) -> Term:
    return (integers.cast(INT32) - zero.cast(INT32)).cast(FLOAT32) * scale


def _inverse(scale: Term) -> Term:
    return 1 / scale


def _rounded(x: Term, inverse: Term, dtype: DType) -> Term:
    return _nearest(x * inverse, x.like(limits(dtype)[1]), limits(dtype)[0], dtype)


def _rounded_plus_zero(x: Term, inverse: Term, zero: Term, dtype: DType) -> Term:
    return _rounded(x * inverse + _SHIFTER - _SHIFTER + zero.cast(FLOAT32), x.like(1), dtype)


def _nearest(x: Term, high: Term, low: int, dtype: DType) -> Term:
    x = where(x > low, x, low)
    return (where(x < high, x, high) + _SHIFTER).bits(INT32).cast(dtype)


def _addends(x: Value, depth: int = 2) -> list[Scaled | tuple[Value, views.BroadcastTo]] | None:
    """x as a sum of scaled integers and of broadcast vectors, if it is such a sum."""
    if source := source_of(x):
        return [source]
    node = current().makers.get(x)
    if node and isinstance(node.op, views.BroadcastTo):
        return [(node.inputs[0], node.op)] if node.inputs[0].size < x.size else None
    if not (node and depth and type(node.op) is Add):
        return None
    left, right = (_addends(term, depth - 1) for term in node.inputs)
    return left + right if left and right else None


def _requantized(x: Value, scale: Value, dtype: DType) -> Value | None:
    """For a sum of scaled integers and a bias, perhaps after a ReLU, in far fewer instructions.

    The new scale is multiplied into the old ones, and the ReLU becomes a part of saturating.
    """
    node, (low, high) = current().makers.get(x), limits(dtype)
    relu = node.op if node and isinstance(node.op, Relu) else None
    addends = _addends(node.inputs[0] if node and relu else x) or []
    shifts = [own for own in addends if not isinstance(own, Scaled)]
    if len(shifts) != 1 or len(addends) == 1:
        return None
    ((vector, spread),), inverse = shifts, mapped(_inverse, scale)
    total = record(spread, vector * inverse)
    for integers, factor, axis in (own for own in addends if isinstance(own, Scaled)):
        total = mapped(_plus_scaled, integers, along(factor * inverse, axis, x), total)
    ceiling = relu.ceiling if isinstance(relu, ClippedRelu) else math.inf
    top = along(mapped(_top, inverse, constants=(ceiling, high)), None, x)
    return mapped(_nearest, total, top, constants=(0 if relu else low, dtype))


def _plus_scaled(integers: Term, scale: Term, total: Term) -> Term:
    return integers.cast(FLOAT32).fma(scale, total)


def _top(inverse: Term, ceiling: float, high: int) -> Term:
    return where(inverse * ceiling < high, inverse * ceiling, high)


@dataclass(frozen=True)
class Quantize(Composite):
    dtype: DType
    axis: int | None

    def infer(self, x: Value, *others: Value) -> Sequence[Type]:
        return [Type(x.shape, self.dtype)]

    def expand(self, x: Value, scale: Value, *zero: Value) -> Sequence[Value]:
        source = None if zero else source_of(x)
        if (
            source
            and source.scale is scale
            and source.integers.dtype == self.dtype
            and source.axis == self.axis
        ):
            return [source.integers]
        if (
            not zero
            and self.axis is None
            and (folded := _requantized(x, scale, self.dtype)) is not None
        ):
            return [folded]
        others = [along(own, self.axis, x) for own in (mapped(_inverse, scale), *zero)]
        return [
            mapped(_rounded_plus_zero if zero else _rounded, x, *others, constants=(self.dtype,))
        ]


@dataclass(frozen=True)
class Dequantize(Composite):
    axis: int | None

    def infer(self, x: Value, *others: Value) -> Sequence[Type]:
        return [Type(x.shape, FLOAT32)]

    def expand(self, x: Value, scale: Value, *zero: Value) -> Sequence[Value]:
        if zero:
            return [mapped(_less_zero_times, x, *(along(v, self.axis, x) for v in (scale, *zero)))]
        return [Scaled(x, scale, self.axis).floats()]


def integer_product(
    multiply: Callable[[Value, Value], Value], x: Scaled, w: Value, outputs: int
) -> Sequence[Value] | None:
    """`multiply` on the integers behind x and w. Axis `outputs` of w is axis 1 of the result."""
    if not (w.size and (weights := source_of(w))) or weights.axis not in (None, outputs):
        return None
    is_long = w.size // w.shape[outputs] > LONGEST_INTEGER_SUM
    if is_long or x.integers.dtype not in BYTES or weights.integers.dtype != INT8:
        return None
    sums, axis = multiply(x.integers, weights.integers), None if weights.axis is None else 1
    return [Scaled(sums, x.scale * weights.scale, axis).floats()]


def _factors(
    who: str, x: Value, scale: Value, zero_point: Value | None, axis: int, dtype: DType
) -> tuple[int | None, list[Value]]:
    """The axis if there are several scales; and the scale, with any zero point."""
    if scale.dtype != FLOAT32:
        raise InvalidArgument(f"{who}: scale is {scale.dtype}; it must be float32")
    factors = [scale]
    if zero_point is not None:
        if zero_point.dtype != dtype or zero_point.size != scale.size:
            raise InvalidArgument(
                f"{who}: zero_point is {zero_point.dtype} {zero_point.shape}; it must be {dtype}, "
                "with one value for each scale"
            )
        factors.append(views.reshape(zero_point, scale.shape))
    if scale.size == 1:
        return None, [views.reshape(own, ()) for own in factors]
    own = options.integer(who, "axis", axis, -x.ndim, x.ndim - 1) % x.ndim
    if scale.shape != (x.shape[own],):
        raise InvalidArgument(
            f"{who}: scale has shape {scale.shape}; it must be one number, or one for each "
            f"position along axis {axis} of {x.shape}"
        )
    return own, factors


def _quantize(
    who: str, dtype: DType, axis: int, x: Value, scale: Value, zero_point: Value | None = None
) -> Value:
    float_type(who, x=x)
    own, factors = _factors(who, x, scale, zero_point, axis, dtype)
    return record(Quantize(dtype, own), cast(x, FLOAT32), *factors)


def _dequantize(
    who: str, axis: int, x: Value, scale: Value, zero_point: Value | None = None
) -> Value:
    if x.dtype not in INTEGERS or (x.dtype.itemsize > 2 and x.dtype != INT32):
        raise InvalidArgument(f"{who}: x is {x.dtype}; it must be an 8 or 16-bit integer, or int32")
    own, factors = _factors(who, x, scale, zero_point, axis, x.dtype)
    return record(Dequantize(own), x, *factors)


def _as_tensor(who: str, scale: Tensor) -> Tensor:
    if isinstance(scale, np.ndarray) and scale.dtype == FLOAT32 and (scale < 0).any():
        raise InvalidArgument(f"{who}: a scale is {scale.min()}; it must be positive")
    if not isinstance(scale, NUMBERS):
        return scale
    tiny, most = float(np.finfo(FLOAT32).tiny), float(np.finfo(FLOAT32).max)
    return np.array(options.number(who, "scale", scale, tiny, most), FLOAT32)


def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor = None,
    *,
    dtype: DTypeLike = "int8",
    axis: int = 1,
    out: Tensor = None,
) -> Tensor:
    """round(x * (1 / scale)) + zero_point, saturated to `dtype`. NaN gives the least integer.

    `scale` is one positive number, or one for each position along `axis`. Ties round to even.
    """
    who, kind = "quantize", as_dtype(dtype, "quantize")
    if kind not in INTEGERS or kind.itemsize > 2:
        raise InvalidArgument(f"{who}: dtype is {kind}; it must be an integer of 8 or 16 bits")
    recipe = Recipe(who, _quantize, (kind, options.integer(who, "axis", axis, -8, 7)))
    return call(recipe, x, _as_tensor(who, scale), optional={"zero_point": zero_point}, out=out)


def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor = None,
    *,
    axis: int = 1,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """(x - zero_point) * scale, in float32. The options are those of `quantize`."""
    who = "dequantize"
    recipe = Recipe(who, _dequantize, (options.integer(who, "axis", axis, -8, 7),))
    optional = {"zero_point": zero_point}
    return call(recipe, x, _as_tensor(who, scale), optional=optional, out=out, blend=blend)
