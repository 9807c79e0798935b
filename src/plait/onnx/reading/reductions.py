"""Reductions, softmax, running sums and orderings."""

import functools
import math
from typing import Any

import numpy as np

from plait import ops
from plait.core.dtypes import FLOAT64, FLOATS, limits
from plait.onnx.reading.shapes import padded_along
from plait.onnx.reading.table import NodeContext, Readers, along, axis_of, traced
from plait.ops.checks import Tensor

reads = Readers()
_KINDS = {
    "ReduceMean": "mean",
    "ReduceSum": "sum",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "ReduceProd": "product",
    "ReduceL1": "l1",
    "ReduceL2": "l2",
}
_BACKWARD = slice(None, None, -1)


def _reduce(
    kind: str,
    x: Tensor,
    listed: Any = None,
    *,
    axes: Any = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    given, x = axes if listed is None else listed, traced(x)
    chosen = sorted({axis_of(axis, x.ndim) for axis in (() if given is None else given)})
    chosen = chosen or ([] if noop_with_empty_axes else list(range(x.ndim)))
    settings: dict[str, Any] = {"axes": chosen, "keepdims": bool(keepdims)}
    if kind in ("min", "max") and not all(x.shape[axis] for axis in chosen):
        ends = (-math.inf, math.inf) if x.dtype in FLOATS else limits(x.dtype)
        shape = ops.reduce(x, "sum", **settings).shape
        return ops.broadcast_to(np.array(ends[kind == "min"], x.dtype), shape)
    source = x if x.dtype in FLOATS or kind in ("sum", "min", "max") else x.astype(FLOAT64)
    return ops.reduce(source, kind, **settings).astype(x.dtype)


def _position(
    kind: str, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    axis = axis_of(axis, len(x.shape))
    source = along(x, axis, _BACKWARD) if select_last_index else x
    found = ops.reduce_positions(source, kind, axes=axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - found if select_last_index else found


def _softmax(algorithm: str, site: NodeContext, x: Tensor, *, axis: int | None = None) -> Tensor:
    """Before opset 13, a softmax is over all the axes from `axis` on."""
    is_old, rank = site.opset < 13, len(x.shape)
    first = axis_of((1 if is_old else -1) if axis is None else axis, rank)
    return ops.softmax(x, axis=tuple(range(first, rank)) if is_old else first, algorithm=algorithm)


@reads("TopK", static=[1])
def top_k(
    x: Tensor, count: Any = None, *, k: int = 0, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Any:
    return ops.top_k(x, k if count is None else count.item(), axis=axis, largest=bool(largest))


@reads("CumSum", static=[1])
def cumsum(x: Tensor, which: Any, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = axis_of(which.item(), len(x.shape))
    y = along(x, axis, _BACKWARD) if reverse else x
    if exclusive:
        y = along(padded_along(y, axis, (1, 0)), axis, slice(-1))
    y = ops.cumsum(y, axis=axis).astype(x.dtype)
    return along(y, axis, _BACKWARD) if reverse else y


for _name, _kind in _KINDS.items():
    reads(_name, static=[1])(functools.partial(_reduce, _kind))
reads("ArgMax")(functools.partial(_position, "max"))
reads("ArgMin")(functools.partial(_position, "min"))
reads("Softmax")(functools.partial(_softmax, "accurate"))
reads("LogSoftmax")(functools.partial(_softmax, "log"))
