"""Arithmetic on shapes and other constants, done while a model is traced."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from plait.core import options
from plait.core.arrays import Array

FOLDED = frozenset(
    "Constant ConstantOfShape Range Size Identity Cast Gather Slice Concat Split Squeeze Unsqueeze "  # noqa: SIM905
    "Reshape Flatten Transpose Expand Add Sub Mul Div Mod Pow Neg Abs Sqrt Reciprocal Floor Ceil "
    "Round Min Max Equal Less Greater Not And Or Where ReduceProd ReduceSum ReduceMin ReduceMax "
    "LessOrEqual GreaterOrEqual Xor Tile Trilu ScatterND CumSum Sin Cos".split()
)
MAX_ELEMENTS = 1 << 28


def folded(node: onnx.NodeProto, opset: int, inputs: Mapping[str, Array]) -> list[Array]:
    given = [inputs[name] for name in node.input if name]
    count = _most_elements(node.op_type, given)
    options.integer("a constant", "its number of elements", count, 0, MAX_ELEMENTS)
    if node.op_type == "Unsqueeze" and node.attribute:  # The evaluator takes its axes one by one.
        return [np.expand_dims(given[0], tuple(node.attribute[0].ints))]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    declared = [onnx.ValueInfoProto(name=name) for name in inputs]
    graph = onnx.helper.make_graph([node], "constant", declared, outputs)
    graph.node[0].domain = ""  # The evaluator does not know this domain's alias, "ai.onnx".
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, dict(inputs))
    return [np.asarray(result) for result in results]


def _most_elements(operator: str, inputs: Sequence[Array]) -> int:
    """A bound on the result's size, so that a small file cannot ask for all the memory."""
    if operator in ("ConstantOfShape", "Expand"):
        asked = tuple(inputs[-1].tolist())
        return math.prod(np.broadcast_shapes(asked, *(x.shape for x in inputs[:-1])))
    if operator == "Range":
        start, end, step = (x.item() for x in inputs)
        return max(math.ceil((end - start) / step), 0)
    if operator == "Tile":
        return inputs[0].size * int(math.prod(inputs[1].tolist()))
    if operator == "Gather":
        return inputs[0].size // max(min(inputs[0].shape, default=1), 1) * inputs[1].size
    try:
        spread = math.prod(np.broadcast_shapes(*(x.shape for x in inputs)))
    except ValueError:
        spread = 0
    return max(spread, sum(x.size for x in inputs) * (operator == "Concat"))
