"""For each operator, how it runs on another batch size than its graph was written for.

A rule takes an `Applied` and the node's inputs, of which at least one is `Samples`. It refuses a
node that works along the samples' axis.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait import ops
from plait.graph import trace
from plait.graph.nodes import Type
from plait.onnx.reading import lookups, shapes
from plait.onnx.reading.program import ParsedNode
from plait.onnx.reading.run import as_written
from plait.onnx.reading.samples import SampleAxis, Samples, mixing
from plait.onnx.reading.table import NodeContext, axis_of, integers
from plait.ops.checks import Tensor


class Applied(NamedTuple):
    """A node at another batch size. Calling it runs the node's reader on real tensors."""

    batch: SampleAxis
    step: ParsedNode
    site: NodeContext

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self.step.attributes or {}

    def __call__(self, *inputs: Tensor) -> Sequence[Any]:
        return as_written(self.step, self.site, list(inputs))

    def listed(self, given: Any, name: str) -> list[int]:
        return shapes.either(given, self.attributes.get(name)) or []


def batched(
    batch: SampleAxis, step: ParsedNode, site: NodeContext, inputs: list[Any]
) -> Sequence[Any]:
    operator, call = step.node.op_type, Applied(batch, step, site)
    if any(isinstance(x, Samples) for x in inputs):
        return RULES[operator](call, *inputs)
    results = call(*inputs)
    if operator in ("Expand", "Tile"):
        batch.expanded.append((results[0], inputs[0].shape))
    return results


def _each(x: Samples, results: Sequence[Any]) -> list[Any]:
    return [None if y is None else x.like(y) for y in results]


def _elementwise(call: Applied, *inputs: Any) -> Sequence[Any]:
    real, x = call.batch.aligned(inputs)
    return _each(x, call(*real))


def _layer(call: Applied, x: Any, *weights: Any) -> Sequence[Any]:
    if any(isinstance(w, Samples) for w in weights) or x.axis or x.is_hidden:
        raise mixing()
    y, *others = call(x.tensor, *weights)
    return x.like(y), *(_each(x, others) if call.step.node.op_type == "MaxPool" else others)


def _matmul(call: Applied, a: Any, b: Any) -> Sequence[Any]:
    ranks = len(a.shape), len(b.shape)
    if not isinstance(b, Samples) and ranks[1] <= 2:
        a.spared([-1])
        return _each(a, call(a.tensor, b))
    if min(ranks) < 2:
        raise mixing()
    x, summed = (a, -1) if isinstance(a, Samples) else (b, -2)
    x = x.with_rank(max(ranks))
    x.spared([summed])
    if x.axis < len(x.tensor.shape) - 2:  # The samples are on a batch axis of the product.
        return _elementwise(call, a, b)
    if isinstance(a, Samples) and isinstance(b, Samples):
        raise mixing()
    return _each(x, call(x.tensor, b) if summed == -1 else call(a, x.tensor))


def _gemm(call: Applied, a: Any, b: Any, c: Any = None) -> Sequence[Any]:
    if isinstance(a, Samples) == isinstance(b, Samples):
        raise mixing()
    side = int(isinstance(b, Samples))
    x, is_turned = (a, b)[side], bool(call.attributes.get(("transA", "transB")[side]))
    x.spared([-1 if side == is_turned else -2])
    # A stand-in for the result, with the samples on the same axis, to align the bias with.
    result = x.like(ops.transpose(x.tensor) if is_turned else x.tensor, side)
    (_, bias), _ = call.batch.aligned([result, c])
    return _each(result, call(*((a, x.tensor) if side else (x.tensor, b)), bias))


def _along_one_axis(call: Applied, x: Samples, *others: Any) -> Sequence[Any]:
    operator = call.step.node.op_type
    default = others[0].item() if operator == "CumSum" else 0 if operator == "Split" else -1
    x.spared([call.attributes.get("axis", default)])
    return _each(x, call(x.tensor, *others))


def _from_an_axis_on(call: Applied, x: Any, *weights: Any, default: int = -1) -> Sequence[Any]:
    if not isinstance(x, Samples) or x.spared([call.attributes.get("axis", default)])[0] < x.axis:
        raise mixing()
    return _elementwise(call, x, *weights)


def _softmax(call: Applied, x: Samples) -> Sequence[Any]:
    return (
        _from_an_axis_on(call, x, default=1) if call.site.opset < 13 else _along_one_axis(call, x)
    )


def _triangle(call: Applied, x: Samples, *others: Any) -> Sequence[Any]:
    x.spared([-2, -1])
    return _each(x, call(x.tensor, *others))


def _scaled(call: Applied, x: Any, scale: Any, point: Any = None) -> Sequence[Any]:
    if isinstance(scale, Samples) or isinstance(point, Samples):
        raise mixing()
    if scale.size > 1:
        x.spared([call.attributes.get("axis", 1)])
    return _each(x, call(x.tensor, scale, point))


def _cast_like(call: Applied, x: Any, like: Any) -> Sequence[Any]:
    results = call(*(own.tensor if isinstance(own, Samples) else own for own in (x, like)))
    return _each(x, results) if isinstance(x, Samples) else results


def _position(call: Applied, x: Samples) -> Sequence[Any]:
    (axis,) = x.spared([call.attributes.get("axis", 0)])
    is_gone = axis < x.axis and not call.attributes.get("keepdims", 1)
    return [x.like(call(x.tensor)[0], x.axis - is_gone)]


def _reduce(call: Applied, x: Samples, listed: Any = None) -> Sequence[Any]:
    axes = x.spared(call.listed(listed, "axes"))
    if not axes and not call.attributes.get("noop_with_empty_axes"):
        raise mixing()
    gone = 0 if call.attributes.get("keepdims", 1) else len({n for n in axes if n < x.axis})
    return [x.like(call(x.tensor, listed)[0], x.axis - gone)]


def _shape(call: Applied, x: Samples) -> Sequence[Any]:
    call.batch.is_measured = True
    return call(x)


def _reshape(call: Applied, x: Samples, *others: Any) -> Sequence[Any]:
    with trace.tracing() as scratch:
        (y,) = call(scratch.input(Type(x.shape, x.tensor.dtype)), *others)
    hides = x.is_hidden or (call.step.node.op_type == "Squeeze" and x.size == 1)
    return [call.batch.reshaped(x, y.shape, hides=hides)]


def _unsqueeze(call: Applied, x: Samples, listed: Any = None) -> Sequence[Any]:
    if x.is_hidden:
        return _reshape(call, x, listed)
    (y,) = call(x.tensor, listed)
    new = {axis_of(axis, len(y.shape)) for axis in call.listed(listed, "axes")}
    return [x.like(y, [axis for axis in range(len(y.shape)) if axis not in new][x.axis])]


def _transpose(call: Applied, x: Samples) -> Sequence[Any]:
    rank, hidden = len(x.shape), int(x.is_hidden)
    given = call.attributes.get("perm", range(rank)[::-1])
    order = [0] * hidden + [axis_of(axis, rank) + hidden for axis in given]
    return [x.like(ops.transpose(x.tensor, order), order.index(x.axis))]


def _expand(call: Applied, x: Samples, sizes: Any) -> Sequence[Any]:
    x = x.with_rank(rank := max(len(x.shape), len(sizes)))
    wanted = [1] * (x.is_hidden + rank - len(sizes)) + integers(sizes)
    if wanted[x.axis] not in (1, x.size):
        raise mixing()
    wanted[x.axis] = 1
    return _each(x, call(x.tensor, wanted))


def _tile(call: Applied, x: Samples, repeats: Any) -> Sequence[Any]:
    wanted = [1] * x.is_hidden + integers(repeats)
    if wanted[x.axis] != 1:
        raise mixing()
    return _each(x, call(x.tensor, wanted))


def _for_each_sample(call: Applied, part: Any, x: Samples) -> Tensor:
    """The real tensor of an input that does not broadcast along the axis of x's samples."""
    if part is None:
        return None
    if isinstance(part, Samples):
        if part.like(None) != x.like(None):
            raise mixing()
        return part.tensor
    sizes = [1] * x.is_hidden + list(part.shape)
    if sizes[x.axis] != x.size:
        raise mixing()
    real = ops.reshape(part, sizes) if x.is_hidden else part
    sizes[x.axis] = x.tensor.shape[x.axis]
    return shapes.expand(call.batch.beside(real, x.like(np.broadcast_to(0, sizes))), sizes)


def _joining(call: Applied, *parts: Any) -> Sequence[Any]:
    """For operators whose inputs lie side by side along one axis."""
    x = next(part for part in parts if isinstance(part, Samples))
    x.spared([call.attributes.get("axis", 0)])
    return _each(x, call(*(_for_each_sample(call, part, x) for part in parts)))


def _attention(call: Applied, *inputs: Any) -> Sequence[Any]:
    x = next(part for part in inputs if isinstance(part, Samples))
    q, k, v, mask, *others = (*inputs, None)[: max(len(inputs), 4)]
    if x.axis or x.is_hidden or (isinstance(mask, Samples) and len(mask.shape) < 4):
        raise mixing()
    real = [_for_each_sample(call, part, x) for part in (q, k, v, *others)]
    scores = x.like(np.broadcast_to(0, (x.tensor.shape[0], 1, 1, 1)))
    (_, mask), _ = call.batch.aligned([scores, mask])
    return _each(x, call(*real[:3], mask, *real[3:]))


def _gather(call: Applied, x: Any, indices: Any) -> Sequence[Any]:
    axis = axis_of(call.attributes.get("axis", 0), len(x.shape))
    if isinstance(x, Samples) and x.is_hidden and not isinstance(indices, Samples):
        # PyTorch writes `as_strided` so, on a flattened tensor. The batch axis may come back.
        y = x.like(lookups.gather(call.site, x.tensor, indices, axis=axis + 1))
        return [call.batch.reshaped(y, y.shape, hides=True)]
    if not isinstance(indices, Samples):
        x.spared([axis])
        moved = (len(indices.shape) - 1) * (axis < x.axis)
        return [x.like(call(x.tensor, indices)[0], x.axis + moved)]
    if isinstance(x, Samples) or (indices.is_hidden and axis):
        raise mixing()
    return [indices.like(call(x, indices.tensor)[0], axis + indices.axis)]


def _slice(call: Applied, x: Samples, *given: Any) -> Sequence[Any]:
    attributes = "starts", "ends", "axes", ""  # No opset has the steps as an attribute.
    starts, ends, axes, steps = map(call.listed, (*given, *[None] * 4), attributes)
    rows = zip(starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True)
    # A slice that takes every sample of the declared batch takes every sample of any.
    kept = [
        (start, end, axis, step)
        for start, end, axis, step in rows
        if range(x.shape[axis])[start:end:step] != range(x.shape[axis])
    ]
    x.spared(row[2] for row in kept)
    return [x.like(shapes.slice_(x.tensor, *zip(*kept, strict=True))) if kept else x]


def _pad(
    call: Applied, x: Samples, listed: Any = None, fill: Any = None, axes: Any = None
) -> Sequence[Any]:
    chosen = range(-len(x.shape), 0) if axes is None else axes
    amounts = np.reshape(call.listed(listed, "pads"), (2, -1))
    x.spared(axis for axis, own in zip(chosen, amounts.T, strict=True) if own.any())
    return _each(x, call(x.tensor, listed, fill, chosen))


def _resize(
    call: Applied, x: Samples, roi: Any = None, scales: Any = None, sizes: Any = None
) -> Sequence[Any]:
    if x.is_hidden:
        raise mixing()
    given, rank = call.attributes, len(x.shape)
    chosen = [axis_of(axis, rank) for axis in given.get("axes") or range(rank)]
    if x.axis in chosen:
        n = chosen.index(x.axis)
        if sizes is not None and sizes.size:
            is_stretched = given.get("keep_aspect_ratio_policy", "stretch") == "stretch"
            is_kept, sizes = is_stretched and sizes[n] == x.size, sizes.copy()
            sizes[n] = x.tensor.shape[x.axis]
        else:
            is_kept = given.get("scales", roi if call.site.opset < 11 else scales)[n] == 1
        is_crop = given.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        if not is_kept or (is_crop and roi.reshape(2, -1)[:, n].tolist() != [0, 1]):
            raise mixing()
    return _each(x, call(x.tensor, roi, scales, sizes))


_BY_RULE: dict[Callable[..., Sequence[Any]], str] = {
    _elementwise: "Relu LeakyRelu PRelu Elu Sigmoid Tanh Gelu Clip HardSwish HardSigmoid Add Sub "
    "Mul Div Pow Sum Mean Min Max Neg Abs Reciprocal Sqrt Exp Log Erf Identity Cast Dropout Sin "
    "Cos Mod Floor Ceil Round Sign IsNaN IsInf Equal Less LessOrEqual Greater GreaterOrEqual And "
    "Or Xor Not BitwiseAnd BitwiseOr BitwiseXor BitwiseNot Where",
    _layer: "Conv ConvTranspose BatchNormalization LRN MaxPool AveragePool GlobalMaxPool "
    "GlobalAveragePool DepthToSpace GroupNormalization InstanceNormalization",
    _matmul: "MatMul",
    _gemm: "Gemm",
    _softmax: "Softmax LogSoftmax",
    _reduce: "ReduceMean ReduceSum ReduceMin ReduceMax ReduceProd ReduceL1 ReduceL2",
    _position: "ArgMax ArgMin",
    _along_one_axis: "Split TopK CumSum LpNormalization",
    _from_an_axis_on: "LayerNormalization RMSNormalization",
    _attention: "Attention",
    _triangle: "Trilu",
    _scaled: "QuantizeLinear DequantizeLinear",
    _cast_like: "CastLike",
    _tile: "Tile",
    _shape: "Shape",
    _reshape: "Reshape Flatten Squeeze",
    _unsqueeze: "Unsqueeze",
    _transpose: "Transpose",
    _expand: "Expand",
    _joining: "Concat GatherElements ScatterElements Scatter",
    _gather: "Gather",
    _slice: "Slice",
    _pad: "Pad",
    _resize: "Resize Upsample",
}
RULES = {name: rule for rule, names in _BY_RULE.items() for name in names.split()}
