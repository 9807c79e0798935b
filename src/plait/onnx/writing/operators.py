"""Each of Plait's operators, written with the operators of ONNX's opset 17."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import helper

from plait.core.errors import Unsupported
from plait.graph import kinds, views
from plait.graph.nodes import Recipe, Value
from plait.onnx.writing import maps
from plait.onnx.writing.graph import Writer
from plait.onnx.writing.steps import Operation, depends_on_the_batch
from plait.ops import activation, arithmetic, elementary, learned, pieces
from plait.ops.lrn import Lrn
from plait.ops.normalization import Normalize
from plait.ops.pool import AvgPool, MaxPool
from plait.ops.reduce import Accumulation, Extreme
from plait.ops.resample import AdaptiveMaxPool, Resample
from plait.ops.softmax import Softmax

OPSET = 17
_SAME: dict[Any, str] = {
    activation.Relu: "Relu",
    activation.Sigmoid: "Sigmoid",
    activation.Tanh: "Tanh",
    arithmetic.Add: "Add",
    arithmetic.Subtract: "Sub",
    arithmetic.Multiply: "Mul",
    arithmetic.Divide: "Div",
    elementary.Sqrt: "Sqrt",
    elementary.Exp: "Exp",
    elementary.Log: "Log",
    elementary.Absolute: "Abs",
    learned.Prelu: "PRelu",
    elementary.Erf: "Erf",
    elementary.Power: "Pow",
    "matmul": "MatMul",
    "global_avg_pool": "GlobalAveragePool",
}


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


def _convolution(w: Writer, op: Recipe, x: Value, weight: Value, **optional: Value) -> str:
    geometry, fused = op.options[:2]
    rank, filters = x.ndim - 2, w.name_of(weight)
    if geometry.flip:
        backward = [-1] * rank, [-(2**62)] * rank, list(range(2, x.ndim)), [-1] * rank
        filters = w.node("Slice", filters, *backward)
    before, after = zip(*geometry.padding, strict=True)
    attributes = {
        "kernel_shape": weight.shape[2:],
        "strides": geometry.stride,
        "dilations": geometry.dilation,
        "group": geometry.groups,
        "pads": [*before, *(max(n, 0) for n in after)],
    }
    extra, bias = [max(-n, 0) for n in after], list(optional.values())
    if op.name == "conv":
        y = w.node("Conv", x, filters, *bias, **attributes)
    elif all(n < step for n, step in zip(extra, geometry.stride, strict=True)):
        y = w.node("ConvTranspose", x, filters, *bias, output_padding=extra, **attributes)
    else:
        y = w.node("ConvTranspose", x, filters, **attributes)
        y = w.node("Pad", y, [0] * (x.ndim + 2) + extra)
        y = w.node("Add", y, w.node("Reshape", *bias, [-1] + [1] * rank)) if bias else y
    return y if fused is None else _written(w, fused, [y], {})


def _linear(w: Writer, op: Recipe, x: Value, weight: Value, **bias: Value) -> str:
    if x.ndim == 2:
        return w.node("Gemm", x, weight, *bias.values(), transB=1)
    y = w.node("MatMul", x, w.node("Transpose", weight))
    return w.node("Add", y, *bias.values()) if bias else y


def _normalize(w: Writer, op: Normalize, x: Value, *parameters: Value) -> str:
    if not op.per_activation:
        return w.node("BatchNormalization", x, *parameters, epsilon=op.eps)
    scale, bias, mean, variance = parameters
    factor = w.node("Div", scale, w.node("Sqrt", w.node("Add", variance, op.eps)))
    return w.node("Add", w.node("Mul", w.node("Sub", x, mean), factor), bias)


def _lrn(w: Writer, op: Lrn, x: Value) -> str:
    # onnxruntime has LRN for these cases alone.
    if x.ndim == 4 and op.size % 2 and op.alpha > 0 and op.beta > 0:
        return w.node("LRN", x, size=op.size, alpha=op.alpha, beta=op.beta, bias=op.k)
    (below, above), pads = op.window(x), [0] * (2 * x.ndim)
    pads[1], pads[x.ndim + 1] = below, above
    squares = w.node("Pad", w.node("Mul", x, x), pads)
    starts = range(below + above + 1)
    shifts = [w.node("Slice", squares, [n], [n + x.shape[1]], [1]) for n in starts]
    base = w.node("Add", w.node("Mul", w.node("Sum", *shifts), op.alpha / op.size), op.k)
    return w.node("Div", x, w.node("Pow", base, op.beta))


def _softmax(w: Writer, op: Softmax, x: Value) -> str:
    name = "LogSoftmax" if op.algorithm == "log" else "Softmax"
    if len(op.axes) == 1:
        return w.node(name, x, axis=op.axes[0])
    return w.node("Reshape", w.node(name, w.node("Flatten", x), axis=1), w.node("Shape", x))


def _reduce(w: Writer, op: Accumulation | Extreme, x: Value) -> str:
    source, kind = w.name_of(x), op.kind.removeprefix("nonzero_").removeprefix("abs_")
    if op.kind == "nonzero_product":
        source = w.node("Where", w.node("Equal", x, 0.0), 1.0, x)
    if op.kind == "abs_max" or (op.kind in ("l1", "l2") and not op.axes):
        source = w.node("Abs", x)
    if not op.axes:
        return source
    if kind == "sum":
        return w.node("ReduceSum", source, list(op.axes), keepdims=0)
    name = "ReduceProd" if kind == "product" else f"Reduce{kind.capitalize()}"
    return w.node(name, source, axes=op.axes, keepdims=0)


def _pad(w: Writer, op: Recipe, x: Value) -> str:
    before, after = zip(*op.options[0], strict=True)
    return w.node("Pad", x, [*before, *after], float.fromhex(op.options[1]))


_RULES: dict[Any, Callable[..., str]] = {
    activation.Identity: lambda w, op, x: w.name_of(x),
    activation.ClippedRelu: lambda w, op, x: w.node("Clip", x, 0.0, op.ceiling),
    activation.LeakyRelu: lambda w, op, x: w.node("LeakyRelu", x, alpha=op.slope),
    activation.Elu: lambda w, op, x: w.node("Elu", x, alpha=op.coefficient),
    activation.Gated: _gated,
    activation.Gelu: _gelu,
    arithmetic.Extremum: lambda w, op, a, b: w.node("Max" if op.is_maximum else "Min", a, b),
    learned.Threshold: _threshold,
    kinds.Cast: lambda w, op, x: w.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(op.dtype)),
    views.Transpose: lambda w, op, x: w.node("Transpose", x, perm=op.axes) if op.axes else x,
    Normalize: _normalize,
    Lrn: _lrn,
    Softmax: _softmax,
    Accumulation: _reduce,
    Extreme: _reduce,
    MaxPool: maps.pool,
    AvgPool: maps.pool,
    AdaptiveMaxPool: maps.adaptive_max_pool,
    Resample: maps.resample,
    "conv": _convolution,
    "conv_transpose": _convolution,
    "linear": _linear,
    "concat": lambda w, op, *parts: w.node("Concat", *parts, axis=op.options[0]),
    "pad": _pad,
}
WHOLE_RECIPES = [name for name in (*_SAME, *_RULES) if isinstance(name, str)]


def _written(w: Writer, op: Any, inputs: Sequence[Any], keywords: Any) -> str:
    kind = op.name if isinstance(op, Recipe) else type(op)
    if kind in _SAME:
        return w.node(_SAME[kind], *inputs)
    if kind not in _RULES:
        raise Unsupported(f"onnx.save: the operator {op.name} cannot be exported")
    return w.name_of(_RULES[kind](w, op, *inputs, **keywords))


def _sliced(w: Writer, x: Value, box: views.Box, twin: views.Box) -> str:
    cut = {}
    for axis, (part, other, times) in enumerate(zip(box, twin, w.multiples(x), strict=True)):
        if times and (part != range(x.shape[axis]) or part == other):
            raise depends_on_the_batch("a slice of the batch")
        if part != range(x.shape[axis]):
            cut[axis] = part or range(0)
    if not cut:
        return w.name_of(x)
    starts, steps = [r.start for r in cut.values()], [r.step for r in cut.values()]
    stops = [r.stop if r.stop >= 0 else -(2**62) for r in cut.values()]
    return w.node("Slice", x, starts, stops, list(cut), steps)


def _spread(w: Writer, op: views.BroadcastTo, x: Value, y: Value) -> str:
    order = np.argsort(op.axes).tolist()
    source = w.name_of(x) if order == sorted(order) else w.node("Transpose", x, perm=order)
    new = list(views.other_axes(y.ndim, op.axes))
    return w.node("Expand", w.node("Unsqueeze", source, new) if new else source, w.shape(y))


def written(w: Writer, step: Operation, twin: Operation) -> Sequence[str]:
    """Writes the step, and gives the names of its results. Saved state is left out."""
    op, inputs, y = step.op, step.inputs, step.outputs[0]
    if isinstance(op, views.Alias):
        return [w.name_of(inputs[0])]
    if isinstance(op, views.Reshape):
        return [w.node("Reshape", inputs[0], w.shape(y, may_infer=True), allowzero=int(not y.size))]
    if isinstance(op, views.BroadcastTo):
        return [_spread(w, op, inputs[0], y)]
    if isinstance(op, views.Slice):
        return [_sliced(w, inputs[0], op.box, twin.op.box)]
    if isinstance(op, pieces.Split):
        return [_sliced(w, inputs[0], *pair) for pair in zip(op.boxes, twin.op.boxes, strict=True)]
    if isinstance(op, views.Positions) and not op.shape:
        return []
    if isinstance(op, kinds.Map) and op.name == "fill":
        return [w.name_of(np.array(float.fromhex(op.constants[0]), y.dtype))]
    name = _written(w, op, inputs, step.keywords)
    if op != twin.op:
        raise depends_on_the_batch(f"an option of {op.name}")
    return [name]
