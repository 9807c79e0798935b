"""Activations, arithmetic, logic and casts in ONNX's operators."""

import math
from functools import partial
from typing import Any

import numpy as np

from plait.core.dtypes import BOOL, FLOATS, INT8, INT64, DType, limits
from plait.core.errors import Unsupported
from plait.graph import kinds
from plait.graph.nodes import Value
from plait.onnx.writing.graph import Rules, Writer, carrier, same
from plait.ops import activation, arithmetic, elementary, integers, learned, logic, quantized

_RELATIONS = {
    "equal": "Equal",
    "not_equal": "Equal",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
}


def _relu(w: Writer, op: activation.Relu, x: Any) -> str:
    source = x if op.propagate_nan else w.node("Where", w.node("IsNaN", x), 0.0, x)
    if isinstance(op, activation.ClippedRelu):
        return w.node("Clip", source, 0.0, op.ceiling)
    return w.node("Relu", source)


def _gated(w: Writer, op: activation.Gated, x: Any) -> str:
    gate = x if op.a == 1 and not op.b else w.node("Mul", x, op.a)
    if op.b:
        gate = w.node("Add", gate, w.node("Mul", w.node("Pow", x, 3.0), op.b))
    return w.node("Mul", x, w.node("Sigmoid", gate))


def _gelu(w: Writer, op: Any, x: Any) -> str:
    twice = w.node("Add", w.node("Erf", w.node("Div", x, math.sqrt(2))), 1.0)
    return w.node("Mul", w.node("Mul", x, twice), 0.5)


def _threshold(w: Writer, op: Any, x: Value, above: Value, below: Value, limit: Value) -> str:
    return w.node("Mul", x, w.node("Where", w.node("Greater", x, limit), above, below))


def _extremum(w: Writer, op: arithmetic.Extremum, a: Value, b: Value) -> str:
    y = w.node("Max" if op.is_maximum else "Min", a, b)
    if op.propagate_nan or a.dtype not in FLOATS:
        return y
    return w.node("Where", w.node("IsNaN", b), a, w.node("Where", w.node("IsNaN", a), b, y))


def _comparison(w: Writer, op: logic.Comparison, a: Value, b: Value) -> str:
    y = w.node(_RELATIONS[op.relation], a, b)
    return w.node("Not", y) if op.relation == "not_equal" else y


def _bitwise(w: Writer, op: logic.Bitwise, *inputs: Value) -> str:
    return w.node("Bitwise" * (inputs[0].dtype != BOOL) + op.connective.capitalize(), *inputs)


def _where(w: Writer, op: Any, condition: Value, a: Value, b: Value) -> str:
    return w.on_numbers(partial(w.node, "Where", condition), a, b)


def _floor_divide(w: Writer, op: Any, a: Value, b: Value) -> str:
    """ONNX's Div rounds toward 0, which is upward where its remainder is not Mod's."""
    quotient = w.node("Div", a, b)
    is_floor = w.node("Equal", w.node("Sub", a, w.node("Mul", quotient, b)), w.node("Mod", a, b))
    return w.node("Where", is_floor, quotient, w.node("Sub", quotient, 1))


def _truncate(w: Writer, op: integers.Truncate, x: Value) -> str:
    """ONNX's Cast leaves the result open for NaN and outside the type's range."""
    least, most = limits(op.dtype)
    is_low = w.node("LessOrEqual", x, w.number(least, x))
    is_high = w.node("GreaterOrEqual", x, w.number(most + 1, x))
    is_outside = w.node("Or", w.node("Or", is_low, is_high), w.node("IsNaN", x))
    whole = w.cast(w.node("Where", is_outside, w.number(0, x), x), carrier(x.dtype), INT64)
    return w.node("Where", is_low, least, w.node("Where", is_high, most, whole))


def _saturate(w: Writer, op: kinds.Map, x: Value) -> str:
    ends = (w.number(end, x) for end in limits(op.constants[0]))
    whole = w.node("Round", w.node("Clip", w.without_nan(x, 0), *ends))
    return w.cast(whole, carrier(x.dtype), INT64)


def _integers(w: Writer, x: Value) -> str:
    return w.cast(x, carrier(x.dtype), x.dtype)


def _scaling(w: Writer, dtype: DType, axis: int | None, scale: Value, *zero: Value) -> Any:
    """The zero point, which gives ONNX the integers' type, and the attributes."""
    if dtype.itemsize == 2:
        raise Unsupported(f"onnx.save: quantized data cannot be exported in {dtype}")
    point = _integers(w, *zero) if zero else np.zeros(scale.shape, dtype)
    return point, {} if axis is None else {"axis": axis}


def _quantize(w: Writer, op: quantized.Quantize, x: Value, scale: Value, *zero: Value) -> str:
    point, attributes = _scaling(w, op.dtype, op.axis, scale, *zero)
    made = w.node("QuantizeLinear", x, scale, point, **attributes)
    if op.dtype == INT8 and not zero:
        # onnxruntime runs a layer on integers only if its input and its result have one type.
        middle = np.full(scale.shape, 128, np.uint8)
        w.unsigned[made] = w.node("QuantizeLinear", x, scale, middle, **attributes)
    return w.cast(made, op.dtype, INT64)


def _dequantize(w: Writer, op: quantized.Dequantize, x: Value, scale: Value, *zero: Value) -> str:
    (point, attributes), integers = _scaling(w, x.dtype, op.axis, scale, *zero), _integers(w, x)
    if integers in w.unsigned and not zero:
        integers, point = w.unsigned[integers], np.full(scale.shape, 128, np.uint8)
    return w.node("DequantizeLinear", integers, scale, point, **attributes)


RULES: Rules = {
    quantized.Quantize: _quantize,
    quantized.Dequantize: _dequantize,
    activation.Identity: lambda w, op, x: x,
    activation.Relu: _relu,
    activation.ClippedRelu: _relu,
    activation.LeakyRelu: lambda w, op, x: w.node("LeakyRelu", x, alpha=op.slope),
    activation.Elu: lambda w, op, x: w.node("Elu", x, alpha=op.coefficient),
    activation.Sigmoid: same("Sigmoid"),
    activation.Tanh: same("Tanh"),
    activation.Gated: _gated,
    activation.Gelu: _gelu,
    learned.Prelu: same("PRelu"),
    learned.Threshold: _threshold,
    elementary.Erf: same("Erf"),
    elementary.Sin: same("Sin"),
    elementary.Cos: same("Cos"),
}
RULES_OF_ANY_TYPE: Rules = {
    arithmetic.Add: same("Add"),
    arithmetic.Subtract: same("Sub"),
    arithmetic.Multiply: same("Mul"),
    arithmetic.Divide: same("Div"),
    arithmetic.Extremum: _extremum,
    elementary.Sqrt: same("Sqrt"),
    elementary.Rsqrt: lambda w, op, x: w.node("Reciprocal", w.node("Sqrt", x)),
    elementary.Exp: same("Exp"),
    elementary.Log: same("Log"),
    elementary.Absolute: lambda w, op, x: x if x.dtype == BOOL else w.node("Abs", x),
    elementary.Floor: same("Floor"),
    elementary.Power: same("Pow"),
    logic.Comparison: _comparison,
    logic.Bitwise: _bitwise,
    logic.Where: _where,
    integers.FloorDivide: _floor_divide,
    integers.Remainder: same("Mod"),
    integers.Truncate: _truncate,
    kinds.Cast: lambda w, op, x: w.cast(x, carrier(x.dtype), carrier(op.dtype)),
    (kinds.Map, "saturate"): _saturate,
}
