"""Reductions, softmax, running sums and orderings in ONNX's operators."""

import math
from collections.abc import Sequence

import numpy as np

from plait.core.dtypes import BOOL, FLOAT64, FLOATS, INT64, largest
from plait.graph import views
from plait.graph.nodes import Recipe, Value
from plait.onnx.writing.graph import Rules, Writer, carrier
from plait.ops.cumsum import Cumsum
from plait.ops.reduce import Accumulation, Extreme
from plait.ops.softmax import Softmax

_ACCUMULATIONS = {
    "sum": "Sum",
    "mean": "Mean",
    "product": "Prod",
    "nonzero_product": "Prod",
    "l1": "L1",
    "l2": "L2",
}


def _as_rows(w: Writer, source: str, rank: int, axes: Sequence[int]) -> tuple[str, str]:
    """`source` with `axes` moved to the end, and that as a matrix with a row for each group."""
    moved = w.transposed(source, (*views.other_axes(rank, axes), *axes))
    return moved, w.node("Flatten", moved, axis=rank - len(axes))


def _softmax(w: Writer, op: Softmax, x: Value) -> str:
    name = "LogSoftmax" if op.algorithm == "log" else "Softmax"
    if len(op.axes) == 1:
        return w.node(name, x, axis=op.axes[0])
    moved, rows = _as_rows(w, w.name_of(x), x.ndim, op.axes)
    y = w.node("Reshape", w.node(name, rows, axis=1), w.node("Shape", moved))
    return w.transposed(y, np.argsort((*views.other_axes(x.ndim, op.axes), *op.axes)))


def _accumulation(w: Writer, op: Accumulation, x: Value) -> str:
    source = w.cast(x, BOOL, INT64) if x.dtype == BOOL else w.name_of(x)
    if op.kind == "nonzero_product":
        source = w.node("Where", w.node("Equal", x, w.number(0, x)), w.number(1, x), x)
    if op.kind in ("l1", "l2") and not op.axes:
        source = w.node("Abs", x)
    return w.reduce(_ACCUMULATIONS[op.kind], source, op.axes)


def _extreme(w: Writer, op: Extreme, x: Value) -> tuple[str, str]:
    kind, source = "Min" if op.kind == "min" else "Max", w.name_of(x)
    if x.dtype in FLOATS and not op.propagate_nan:
        last = {"min": largest(x.dtype), "max": -largest(x.dtype), "abs_max": 0}[op.kind]
        source = w.without_nan(x, last)
    if op.kind == "abs_max":
        source = w.node("Abs", source)
    if x.dtype == BOOL:
        source = w.cast(source, BOOL, INT64)
    y = w.reduce(kind, source, op.axes)
    if len(op.axes) == 1:
        places = w.node(f"Arg{kind}", source, axis=op.axes[0], keepdims=0)
    else:
        found = w.node(f"Arg{kind}", _as_rows(w, source, x.ndim, op.axes)[1], axis=1)
        places = w.node("Reshape", found, w.node("Shape", y))
    return w.cast(y, INT64, BOOL) if x.dtype == BOOL else y, places


def _vector_norm(w: Writer, recipe: Recipe, x: Value) -> str:
    (op, keepdims), held = recipe.options, carrier(x.dtype)
    sizes = w.node("Abs", x)
    if kind := {1: "Sum", 2: "L2", math.inf: "Max", -math.inf: "Min"}.get(op.order):
        return w.reduce(kind, sizes, op.axes, keepdims=keepdims)
    if not op.order:
        counts = w.cast(w.cast(x, held, BOOL), BOOL, held)
        return w.reduce("Sum", counts, op.axes, keepdims=keepdims)
    # High powers would overflow float32.
    terms = w.node("Pow", w.cast(sizes, held, FLOAT64), np.array(op.order, FLOAT64))
    total = w.reduce("Sum", terms, op.axes, keepdims=keepdims)
    return w.cast(w.node("Pow", total, np.array(1 / op.order, FLOAT64)), FLOAT64, held)


def _top_k(w: Writer, recipe: Recipe, x: Value) -> tuple[str, str]:
    (op,) = recipe.options
    source = w.cast(x, BOOL, INT64) if x.dtype == BOOL else x
    y, places = w.several(2, "TopK", source, [op.count], axis=op.axis, largest=int(op.largest))
    return w.cast(y, INT64, BOOL) if x.dtype == BOOL else y, places


RULES_OF_ANY_TYPE: Rules = {
    Softmax: _softmax,
    Accumulation: _accumulation,
    Extreme: _extreme,
    Cumsum: lambda w, op, x: w.node("CumSum", x, op.axis),
    "vector_norm": _vector_norm,
    "top_k": _top_k,
}
