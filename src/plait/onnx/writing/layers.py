"""Convolutions, products, norms and attention in ONNX's operators."""

import math

import numpy as np

from plait.core.dtypes import BOOL, FLOATS
from plait.core.errors import Unsupported
from plait.graph import views
from plait.graph.nodes import Recipe, Value
from plait.onnx.writing import elementwise
from plait.onnx.writing.graph import FAR, Rules, Writer, same
from plait.onnx.writing.steps import depends_on_the_batch
from plait.ops.lrn import Lrn
from plait.ops.normalization import Normalize


def _convolution(w: Writer, op: Recipe, x: Value, weight: Value, **optional: Value) -> str:
    if x.dtype not in FLOATS:
        raise Unsupported(f"onnx.save: the operator {op.name} cannot be exported in {x.dtype}")
    geometry, fused = op.options[:2]  # The other options are for 8-bit data.
    rank, filters = x.ndim - 2, w.name_of(weight)
    if geometry.flip:
        backward = [-1] * rank, [-FAR] * rank, list(range(2, x.ndim)), [-1] * rank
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
    return y if fused is None else w.name_of(elementwise.RULES[type(fused)](w, fused, y))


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


def _row_norm(
    w: Writer, recipe: Recipe, x: Value, scale: Value | None = None, bias: Value | None = None
) -> str:
    (op,) = recipe.options
    order, count = (*views.other_axes(x.ndim, op.axes), *op.axes), len(op.axes)
    rows = w.transposed(x, order)
    if op.is_centred:
        ones = w.node("Expand", 1.0, w.node("Shape", rows, start=-count))
        inputs = rows, ones if scale is None else scale, *([] if bias is None else [bias])
        y = w.node("LayerNormalization", *inputs, axis=-count, epsilon=op.eps)
    else:  # RMSNormalization needs opset 23.
        mean = w.reduce("Mean", w.node("Mul", rows, rows), range(-count, 0), keepdims=True)
        y = w.node("Div", rows, w.node("Sqrt", w.node("Add", mean, op.eps)))
        y = y if scale is None else w.node("Mul", y, scale)
    return w.transposed(y, np.argsort(order))


def _group_norm(
    w: Writer, recipe: Recipe, x: Value, scale: Value | None = None, bias: Value | None = None
) -> str:
    """GroupNormalization needs opset 21, so each group is made one map of an instance norm."""
    (op,) = recipe.options
    ones, zeros = (np.full(op.groups, n, np.float32) for n in (1, 0))
    if x.ndim > 2 and op.groups == x.shape[1]:
        given = ones if scale is None else scale, zeros if bias is None else bias
        return w.node("InstanceNormalization", x, *given, epsilon=op.eps)
    maps = w.node("Reshape", x, [0, op.groups, -1])
    y = w.node("InstanceNormalization", maps, ones, zeros, epsilon=op.eps)
    y = w.node("Reshape", y, w.node("Shape", x))
    for operator, value in ("Mul", scale), ("Add", bias):
        if value is not None:
            y = w.node(operator, y, w.node("Reshape", value, [-1] + [1] * (x.ndim - 2)))
    return y


def _for_each_head(w: Writer, x: Value, q: Value) -> str:
    """Keys or values, repeated where one head serves several of q's."""
    if min(x.ndim, q.ndim) < 3 or not 1 < x.shape[-3] < q.shape[-3]:
        return w.name_of(x)
    if w.multiples(q)[-3] or w.multiples(x)[-3]:
        raise depends_on_the_batch("the number of heads in attention")
    heads = np.arange(x.shape[-3]).repeat(q.shape[-3] // x.shape[-3])
    return w.node("Gather", x, heads, axis=-3)


def _attention(
    w: Writer, op: Recipe, q: Value, k: Value, v: Value, mask: Value | None = None, **seed: Value
) -> str:
    """ONNX's own Attention needs opset 23, and takes no other rank than 4."""
    scale, is_causal, keep = op.options[0]
    if keep < 1:
        raise Unsupported(f"onnx.save: attention with keep={keep} is random and cannot be exported")
    if scale is None and w.multiples(q)[-1]:
        raise depends_on_the_batch("the scale of attention")
    keys = w.transposed(_for_each_head(w, k, q), [*range(k.ndim - 2), k.ndim - 1, k.ndim - 2])
    factor = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    scores = w.node("Mul", w.node("MatMul", q, keys), factor)
    if mask is not None and mask.dtype == BOOL:
        scores = w.node("Where", mask, scores, -math.inf)
    elif mask is not None:
        scores = w.node("Add", scores, mask)
    if is_causal:
        lengths = (w.node("Gather", w.node("Shape", x), -2) for x in (q, k))
        rows, columns = (w.node("Range", 0, length, 1) for length in lengths)
        is_seen = w.node("LessOrEqual", columns, w.node("Unsqueeze", rows, [1]))
        scores = w.node("Where", is_seen, scores, -math.inf)
    values = _for_each_head(w, v, q)
    if mask is None:
        return w.node("MatMul", w.node("Softmax", scores, axis=-1), values)
    # A query that sees no key gives zeros. Its scores are replaced too, or gradients would be NaN.
    is_blind = w.node("Equal", w.reduce("Max", scores, [-1], keepdims=True), -math.inf)
    weights = w.node("Softmax", w.node("Where", is_blind, 0.0, scores), axis=-1)
    return w.node("Where", is_blind, 0.0, w.node("MatMul", weights, values))


RULES: Rules = {
    "conv": _convolution,
    "conv_transpose": _convolution,
    "linear": _linear,
    "matmul": same("MatMul"),
    Normalize: _normalize,
    Lrn: _lrn,
    "layer_norm": _row_norm,
    "rms_norm": _row_norm,
    "group_norm": _group_norm,
    "instance_norm": _group_norm,
    "attention": _attention,
}
