"""Rules for arithmetic, activations and comparisons. Their gradients at kinks are PyTorch's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from plait import ops
from plait.core.dtypes import BOOL, FLOAT64, FLOATS, DType, largest, widened
from plait.core.errors import Unsupported
from plait.ops.checks import Tensor
from plait.ops.marks import scale_gradient
from plait.pytorch.table import Kind, as_type, is_tensor, rule, with_gradient_of

_NAMED_ALIKE = "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "erf", "sigmoid", "silu"
_SIXTH = float(np.float32(1 / 6))  # PyTorch's slope of hardsigmoid, in float64 too.


def _add_unary(functions: dict[str, Callable[[Tensor], Tensor]], kind: Kind) -> None:
    for name, function in functions.items():
        rule(name, kind=kind)(lambda x, function=function: function(x))


def _add_binary(functions: dict[str, Callable[[Tensor, Tensor], Tensor]], kind: Kind) -> None:
    for name, function in functions.items():
        rule(name, kind=kind)(lambda x, other, function=function: function(x, other))


def _log1p(x: Tensor) -> Tensor:
    """The second term makes up for the rounding of 1 + x."""
    rounded = x + 1
    error = ops.stop_gradient((rounded - 1 - x) / rounded)
    return ops.log(rounded) - ops.where(ops.equal(error, error), error, 0)


def _expm1(x: Tensor) -> Tensor:
    near, grown = abs(x) < 1, ops.exp(x)
    return ops.where(near, with_gradient_of(ops.tanh(x / 2) * (grown + 1), grown), grown - 1)


def _whole(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x) if x.dtype in FLOATS else x


def _truncated(x: Tensor) -> Tensor:
    return ops.where(x < 0, -ops.floor(-x), ops.floor(x))


def _rounded(x: Tensor) -> Tensor:
    """Halves go to the even neighbour."""
    low = ops.floor(x)
    is_odd = ops.floor(low / 2) * 2 != low
    return ops.where((x - low > 0.5) | ((x - low == 0.5) & is_odd), low + 1, low)


def _sign(x: Tensor) -> Tensor:
    if x.dtype == BOOL:
        return x
    sign = (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)
    return ops.floor(with_gradient_of(sign, x)) if x.dtype in FLOATS else sign


def _hardsigmoid(x: Tensor) -> Tensor:
    return ops.clipped_relu(x + 3, ceiling=6) * (1 / 6)


def log_sigmoid(x: Tensor) -> Tensor:
    return ops.minimum(x, 0) - _log1p(ops.exp(-abs(x)))


@rule(kind="promoting")
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    scaled = x * beta
    is_large = scaled > threshold
    return ops.where(is_large, x, _log1p(ops.exp(ops.where(is_large, 0, scaled))) / beta)


def _mish(x: Tensor) -> Tensor:
    """x * tanh(softplus(x)), with one exponential. From 20 on, the second factor rounds to 1."""
    grown = ops.exp(ops.where(x > 20, 20, x))
    n = grown * (grown + 2)
    return x * (n / (n + 2))


_add_unary(
    {
        **{name: getattr(ops, name) for name in _NAMED_ALIKE},
        "relu": lambda x: ops.relu(x) if x.dtype in FLOATS else ops.maximum(x, 0),
        "abs": ops.absolute,
        "neg": ops.negative,
        "reciprocal": lambda x: 1 / x,
        "log1p": _log1p,
        "expm1": _expm1,
        "log2": lambda x: ops.log(x) / math.log(2),
        "log10": lambda x: ops.log(x) / math.log(10),
        "exp2": lambda x: ops.power(2.0, x),
        "tan": lambda x: ops.sin(x) / ops.cos(x),
        "floor": _whole(ops.floor),
        "ceil": _whole(lambda x: -ops.floor(-x)),
        "trunc": _whole(_truncated),
        "round": _whole(_rounded),
        "sign": _sign,
        "hardsigmoid": lambda x: _hardsigmoid(
            scale_gradient(x, _SIXTH * 6) if x.dtype == FLOAT64 else x
        ),
        "hardswish": lambda x: x * _hardsigmoid(x),
        "mish": _mish,
        "log_sigmoid": log_sigmoid,
        "bitwise_not": ops.bitwise_not,
    },
    "promoting",
)
_add_unary(
    {
        "isnan": lambda x: ops.not_equal(x, x),
        "isinf": lambda x: ops.equal(abs(as_type(x, FLOAT64)), math.inf),
        "logical_not": lambda x: ~as_type(x, BOOL),
    },
    "plain",
)
_add_binary(
    {
        "mul": ops.multiply,
        "maximum": ops.maximum,
        "minimum": ops.minimum,
        **{f"bitwise_{name}": getattr(ops, f"bitwise_{name}") for name in ("and", "or", "xor")},
    },
    "promoting",
)
_add_binary(
    {
        "eq": ops.equal,
        "ne": ops.not_equal,
        "lt": ops.less,
        "le": ops.less_equal,
        "gt": ops.greater,
        "ge": ops.greater_equal,
    },
    "comparing",
)
_add_binary(
    {
        "logical_and": lambda a, b: as_type(a, BOOL) & as_type(b, BOOL),
        "logical_or": lambda a, b: as_type(a, BOOL) | as_type(b, BOOL),
        "logical_xor": lambda a, b: as_type(a, BOOL) ^ as_type(b, BOOL),
    },
    "plain",
)


def _times(x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int | float) and factor == 1 else x * factor


@rule(kind="promoting")
def _add(x: Tensor, other: Tensor, alpha: Any = 1) -> Tensor:
    return ops.add(x, _times(other, alpha))


@rule(kind="promoting")
def _sub(x: Tensor, other: Tensor, alpha: Any = 1) -> Tensor:
    return ops.subtract(x, _times(other, alpha))


@rule(kind="promoting")
def _rsub(x: Tensor, other: Tensor, alpha: Any = 1) -> Tensor:
    return ops.subtract(other, _times(x, alpha))


@rule(kind="promoting")
def _div(x: Tensor, other: Tensor, dtype: DType, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return ops.divide(x, other)
    if rounding_mode == "floor":
        return _floor_divide(x, other, dtype)
    if dtype in FLOATS:
        return _truncated(as_type(ops.divide(x, other), dtype))
    low = ops.floor_divide(x, other)
    return ops.where((low < 0) & (ops.remainder(x, other) != 0), low + 1, low)


@rule(kind="promoting")
def _floor_divide(x: Tensor, other: Tensor, dtype: DType) -> Tensor:
    if dtype not in FLOATS:
        return ops.floor_divide(x, other)
    if dtype.itemsize > 4:
        raise Unsupported("in float64")
    # The quotient of two float32 rounds to a whole number in float64 only if it is one.
    return ops.floor(_doubled(x, dtype) / _doubled(other, dtype))


def _doubled(x: Any, dtype: DType) -> Tensor:
    return as_type(as_type(x, widened(dtype)), FLOAT64)


@rule(kind="promoting")
def _remainder(x: Tensor, other: Tensor, dtype: DType) -> Tensor:
    if dtype not in FLOATS:
        return ops.remainder(x, other)
    return _doubled(x, dtype) - _floor_divide(x, other, dtype) * _doubled(other, dtype)


@rule(kind="promoting")
def _pow(x: Tensor, exponent: Any, dtype: DType) -> Tensor:
    if isinstance(exponent, int | float):
        if exponent in range(1, 17):
            return ops.power(x, int(exponent))
        if dtype in FLOATS and exponent in (0.5, -0.5):
            return ops.sqrt(x) if exponent > 0 else ops.rsqrt(x)
    return ops.power(as_type(x, widened(dtype)), as_type(exponent, widened(dtype)))


@rule(kind="promoting")
def _addcmul(x: Tensor, tensor1: Tensor, tensor2: Tensor, value: Any) -> Tensor:
    return x + _times(tensor1, value) * tensor2


@rule(kind="promoting")
def _addcdiv(x: Tensor, tensor1: Tensor, tensor2: Tensor, value: Any) -> Tensor:
    return x + _times(tensor1, value) / tensor2


@rule(kind="promoting")
def _lerp(x: Tensor, end: Tensor, weight: Any) -> Tensor:
    return x + (end - x) * weight


@rule("clamp", "clamp_min", "clamp_max", kind="promoting")
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """At a bound that is a number, x gets no gradient. With a tensor, the two share it."""
    if not is_tensor(min) and not is_tensor(max):
        y = x if min is None else ops.where(x <= min, min, x)
        y = y if max is None else ops.where(y >= max, max, y)
        return y * math.nan if any(own != own for own in (min, max)) else y
    y = x if min is None else ops.maximum(x, min)
    y = y if max is None else ops.minimum(y, max)
    if min is None or max is None:
        return y
    return ops.where(ops.equal(min, max), ops.where(x < min, min, ops.where(x > max, max, x)), y)


@rule("hardtanh", "relu6", kind="promoting")
def _hardtanh(x: Tensor, min_val: Any = 0, max_val: Any = 6) -> Tensor:
    if min_val == 0 and 0 < max_val < math.inf and x.dtype in FLOATS:
        return ops.clipped_relu(x, ceiling=max_val)
    return ops.where(x >= max_val, max_val, ops.where(x <= min_val, min_val, x))


@rule(kind="promoting")
def _threshold(x: Tensor, threshold: Any, value: Any) -> Tensor:
    return ops.where(x <= threshold, value, x)


@rule(kind="promoting")
def _leaky_relu(x: Tensor, negative_slope: float) -> Tensor:
    return ops.leaky_relu(x, slope=negative_slope)


@rule(kind="promoting")
def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    if input_scale == 1:
        return _times(ops.elu(x, coefficient=alpha), scale)
    below = _expm1(ops.where(x > 0, 0, x) * input_scale) * alpha
    return _times(ops.where(x > 0, x, below), scale)


@rule(kind="promoting")
def _celu(x: Tensor, alpha: float) -> Tensor:
    return _elu(x, alpha, 1, 1 / alpha)


@rule(kind="promoting")
def _gelu(x: Tensor, approximate: str) -> Tensor:
    return ops.gelu(x, approximate=approximate)


@rule(kind="promoting")
def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    return ops.prelu(x, weight)


@rule(kind="promoting")
def _glu(x: Tensor, dim: int) -> Tensor:
    kept, gate = ops.split(x, 2, axis=dim)
    return kept * ops.sigmoid(gate)


@rule()
def _where(condition: Tensor, x: Tensor, other: Tensor, dtype: DType) -> Tensor:
    return ops.where(as_type(condition, BOOL), as_type(x, dtype), as_type(other, dtype))


@rule()
def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return ops.where(mask, as_type(value, x.dtype), x)


@rule(kind="promoting")
def _nan_to_num(x: Tensor, nan: Any, posinf: Any, neginf: Any, dtype: DType) -> Tensor:
    if dtype not in FLOATS:
        return x
    top = largest(dtype)
    y = ops.where(ops.not_equal(x, x), nan or 0.0, x)
    y = ops.where(ops.equal(x, math.inf), top if posinf is None else posinf, y)
    return ops.where(ops.equal(x, -math.inf), -top if neginf is None else neginf, y)
