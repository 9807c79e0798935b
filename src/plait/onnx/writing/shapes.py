"""Operators that move elements or look them up, in ONNX's operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from plait.graph import kinds, views
from plait.graph.nodes import Recipe, Value
from plait.onnx.writing.graph import FAR, Rules, Writer, same
from plait.onnx.writing.steps import Operation, depends_on_the_batch
from plait.ops import pieces
from plait.ops.guards import Guarded
from plait.ops.indexing import FromTheEnd
from plait.ops.lookups import Gather

_PADDING_MODES = {"reflect": "reflect", "replicate": "edge"}


def _sliced(w: Writer, x: Value, box: views.Box, twin: views.Box) -> str:
    cut = {}
    for axis, (part, other, times) in enumerate(zip(box, twin, w.multiples(x), strict=True)):
        if times and (part != range(x.shape[axis]) or part == other):
            raise depends_on_the_batch("a slice of the batch")
        if not times and part != other:
            raise depends_on_the_batch("a slice")
        if part != range(x.shape[axis]):
            cut[axis] = part or range(0)
    if not cut:
        return w.name_of(x)
    starts, steps = [r.start for r in cut.values()], [r.step for r in cut.values()]
    stops = [r.stop if r.stop >= 0 else -FAR for r in cut.values()]
    return w.node("Slice", x, starts, stops, list(cut), steps)


def _spread(w: Writer, op: views.BroadcastTo, x: Value, y: Value) -> str:
    source, new = w.transposed(x, np.argsort(op.axes)), list(views.other_axes(y.ndim, op.axes))
    return w.node("Expand", w.node("Unsqueeze", source, new) if new else source, w.shape(y))


def moved(w: Writer, step: Operation, twin: Operation) -> Sequence[str] | None:
    """Writes a step that computes nothing, and whose options may hold the batch size."""
    op, inputs, y = step.op, step.inputs, step.outputs[0]
    # Checking indices is left to the runtime, and its lookups count negative ones from the end.
    if isinstance(op, views.Alias | Guarded | FromTheEnd):
        return [w.name_of(inputs[0])]
    if isinstance(op, views.Reshape):
        return [w.node("Reshape", inputs[0], w.shape(y, may_infer=True), allowzero=int(not y.size))]
    if isinstance(op, views.Transpose):
        return [w.transposed(inputs[0], op.axes)] if op == twin.op else None
    if isinstance(op, views.BroadcastTo):
        return [_spread(w, op, inputs[0], y)]
    if isinstance(op, views.Slice):
        return [_sliced(w, inputs[0], op.box, twin.op.box)]
    if isinstance(op, pieces.Split):
        return [_sliced(w, inputs[0], *pair) for pair in zip(op.boxes, twin.op.boxes, strict=True)]
    if isinstance(op, views.Positions) and not op.shape:
        return [w.name_of(0)]
    if isinstance(op, kinds.Map) and op.name == "fill" and op == twin.op:
        return [w.rounded(w.number(float.fromhex(op.constants[0]), y), y.dtype)]
    return None


def _pad(w: Writer, op: Recipe, x: Value) -> str:
    pairs, fill, mode = op.options
    pads = [n for side in zip(*pairs, strict=True) for n in side]
    if mode == "constant":
        return w.node("Pad", x, pads, w.number(float.fromhex(fill), x))
    if mode != "circular":
        return w.on_numbers(lambda x: w.node("Pad", x, pads, mode=_PADDING_MODES[mode]), x)
    y = w.name_of(x)  # Pad's mode "wrap" needs opset 19.
    for axis, (before, after) in enumerate(pairs):
        head = [w.node("Slice", y, [-before], [FAR], [axis])] if before else []
        tail = [w.node("Slice", y, [0], [after], [axis])] if after else []
        y = w.node("Concat", *head, y, *tail, axis=axis) if head or tail else y
    return y


def _roll(w: Writer, op: Recipe, x: Value) -> str:
    shifts, is_flat = op.options
    y = w.node("Reshape", x, [-1]) if is_flat else w.name_of(x)
    for axis, shift in shifts if x.size else ():
        cut = w.node("Mod", [-shift], w.node("Shape", y, start=axis, end=axis + 1))
        parts = w.node("Slice", y, cut, [FAR], [axis]), w.node("Slice", y, [0], cut, [axis])
        y = w.node("Concat", *parts, axis=axis)
    return w.node("Reshape", y, w.node("Shape", x), allowzero=1) if is_flat else y


def _gather(w: Writer, op: Gather, x: Value, indices: Value) -> str:
    """The indices are one for each slice of x, or one for each element of the result."""
    if indices.size == indices.shape[op.axis]:
        return w.node("Gather", x, w.node("Reshape", indices, [-1]), axis=op.axis)
    return w.node("GatherElements", x, indices, axis=op.axis)


def _scatter_add(w: Writer, op: Any, x: Value, indices: Value, updates: Value) -> str:
    terms = _sliced(w, updates, views.whole(indices.shape), views.whole(w.twins[indices].shape))
    return w.node("ScatterElements", x, indices, terms, axis=op.options[0], reduction="add")


RULES_OF_ANY_TYPE: Rules = {
    "concat": lambda w, op, *parts: w.node("Concat", *parts, axis=op.options[0]),
    "pad": _pad,
    "roll": _roll,
    Gather: _gather,
    # The padding index matters only to the gradient.
    "embedding": same("Gather"),
    "scatter_add": _scatter_add,
}
