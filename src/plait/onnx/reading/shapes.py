"""Operators that move elements and compute nothing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from plait import ops
from plait.core.errors import InvalidArgument
from plait.core.layout import ceil_div
from plait.graph import views
from plait.graph.kinds import broadcast_shape
from plait.graph.nodes import Value
from plait.graph.trace import current
from plait.onnx.reading.table import NodeContext, Readers, along, axis_of, integers
from plait.ops.checks import Tensor

reads = Readers()
_MOST_RUNS = 1024


def _value(x: Tensor) -> Value:
    return current().value_of(x, "onnx")


def either(given: Any, attribute: Any) -> list[int] | None:
    """Later opsets take as an input what earlier ones took as an attribute."""
    found = attribute if given is None else given
    return None if found is None else integers(found)


@reads("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@reads("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1) -> Tensor:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if dtype.kind in "iub" and dtype != x.dtype:
        raise InvalidArgument(f"only constants can be cast to {dtype}")
    return x if dtype == x.dtype else ops.cast(x, dtype)


@reads("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return np.array(x.shape[start:end], np.int64)


@reads("Reshape", static=[1])
def reshape(x: Tensor, sizes: Any, *, allowzero: int = 0) -> Tensor:
    wanted = [n if n or allowzero else x.shape[axis] for axis, n in enumerate(integers(sizes))]
    return ops.reshape(x, wanted)


@reads("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@reads("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return ops.transpose(x, perm)


@reads("DepthToSpace", mode=("DCR", "CRD"))
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    count, depth, height, width = x.shape
    channels = depth // blocksize**2
    if mode == "DCR":
        apart, axes = (blocksize, blocksize, channels), (0, 3, 4, 1, 5, 2)
    else:
        apart, axes = (channels, blocksize, blocksize), (0, 1, 4, 2, 5, 3)
    moved = ops.transpose(ops.reshape(x, (count, *apart, height, width)), axes)
    return ops.reshape(moved, (count, channels, height * blocksize, width * blocksize))


@reads("Squeeze", static=[1])
def squeeze(x: Tensor, listed: Any = None, *, axes: Any = None) -> Tensor:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = {axis_of(axis, len(x.shape)) for axis in either(listed, axes) or ones}
    return ops.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@reads("Unsqueeze", static=[1])
def unsqueeze(x: Tensor, listed: Any = None, *, axes: Any = None) -> Tensor:
    new, sizes = either(listed, axes) or [], list(x.shape)
    for axis in sorted(axis_of(axis, len(x.shape) + len(new)) for axis in new):
        sizes.insert(axis, 1)
    return ops.reshape(x, sizes)


@reads("Expand", static=[1])
def expand(x: Tensor, sizes: Any) -> Tensor:
    return views.broadcast(_value(x), broadcast_shape("Expand", [x.shape, tuple(integers(sizes))]))


@reads("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return ops.concat(parts, axis=axis)


@reads("Split", static=[1])
def split(
    site: NodeContext,
    x: Tensor,
    listed: Any = None,
    *,
    axis: int = 0,
    split: Any = None,
    num_outputs: int = 0,
) -> Any:
    length = x.shape[axis_of(axis, len(x.shape))]
    each = ceil_div(length, site.outputs)
    even = [max(min(each, length - n * each), 0) for n in range(site.outputs)]
    return ops.split(x, either(listed, split) or even, axis=axis)


@reads("Slice", static=[1, 2, 3, 4])
def slice_(
    x: Tensor, *given: Any, starts: Any = None, ends: Any = None, axes: Any = None
) -> Tensor:
    starts, ends, axes, steps = (*given, None, None)[:4] if given else (starts, ends, axes, None)
    axes = range(len(starts)) if axes is None else axes
    index = [slice(None)] * len(x.shape)
    for n, axis in enumerate(axis_of(axis, len(index)) for axis in axes):
        # Going backward, ONNX moves a start before the axis to its first element.
        start = max(int(starts[n]), -x.shape[axis])
        index[axis] = slice(start, int(ends[n]), 1 if steps is None else int(steps[n]))
    return ops.slice(x, tuple(index))


def _taken(x: Tensor, axis: int, indices: Sequence[int]) -> Tensor:
    """Each run of evenly spaced indices is one view."""
    pieces, start, x = [], 0, _value(x)
    while start < len(indices):
        first, count = indices[start], 1
        step = indices[start + 1] - first if start + 1 < len(indices) else 1
        while start + count < len(indices) and indices[start + count] == first + count * step:
            count += 1
        stop = first + count * step if step else first + 1
        piece = along(x, axis, slice(first, stop if stop >= 0 else None, step or 1))
        pieces.append(views.broadcast(piece, (*x.shape[:axis], count, *x.shape[axis + 1 :])))
        start += count
        if len(pieces) > _MOST_RUNS:
            raise InvalidArgument(f"the indices make over {_MOST_RUNS} evenly spaced runs")
    return ops.concat(pieces or [along(x, axis, slice(0))], axis=axis)


@reads("Gather", static=[1])
def gather(x: Tensor, indices: Any, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, len(x.shape))
    taken = _taken(x, axis, [range(x.shape[axis])[n] for n in indices.flat])
    return ops.reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@reads("Pad", static=[1, 2, 3], mode=("constant", "reflect", "edge", "wrap"))
def pad(
    x: Tensor,
    listed: Any = None,
    fill: Any = None,
    axes: Any = None,
    *,
    mode: Any = "constant",
    pads: Any = None,
    value: float = 0.0,
) -> Tensor:
    amounts, x = either(listed, pads) or [], _value(x)
    chosen = range(x.ndim) if axes is None else [axis_of(axis, x.ndim) for axis in axes]
    value = value if fill is None else fill.item()
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        if min(before, after) < 0:
            x = along(x, axis, slice(max(-before, 0), x.shape[axis] + min(after, 0)))
        if max(pair := (max(before, 0), max(after, 0))) == 0:
            continue
        if mode == "constant":
            shapes = ((*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in pair)
            head, tail = (views.full(own, value, x.dtype) for own in shapes)
            x = ops.concat([part for part in (head, x, tail) if part.shape[axis]], axis=axis)
        elif max(pair) > _MOST_RUNS * x.shape[axis]:
            raise InvalidArgument(f"the padding {pair} is too long for mode {mode!r}")
        else:
            x = _taken(x, axis, np.pad(np.arange(x.shape[axis]), pair, mode).tolist())
    return x
