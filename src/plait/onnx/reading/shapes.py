"""Operators that move elements and compute nothing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from plait import ops
from plait.core import options
from plait.core.errors import InvalidArgument
from plait.core.layout import ceil_div
from plait.graph.kinds import broadcast_shape
from plait.onnx.reading.lookups import taken
from plait.onnx.reading.table import NodeContext, Readers, along, axis_of, integers, traced
from plait.ops.borders import padded
from plait.ops.checks import Tensor
from plait.ops.resample import LONGEST_AXIS

reads = Readers()
_PADDING_MODES = {
    "constant": "constant",
    "reflect": "reflect",
    "edge": "replicate",
    "wrap": "circular",
}


def either(given: Any, attribute: Any) -> list[int] | None:
    """Later opsets take as an input what earlier ones took as an attribute."""
    found = attribute if given is None else given
    return None if found is None else integers(found)


@reads("Identity")
def identity(x: Tensor) -> Tensor:
    return x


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
    return ops.broadcast_to(x, broadcast_shape("Expand", [x.shape, tuple(integers(sizes))]))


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


@reads("Tile", static=[1])
def tile(x: Tensor, repeats: Any) -> Tensor:
    """One axis at a time, so that no step has more axes than a tensor may."""
    for axis, (times, size) in enumerate(zip(integers(repeats), x.shape, strict=True)):
        if times != 1:
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            spread = ops.reshape(x, (*before, 1, size, *after))
            repeated = ops.broadcast_to(spread, (*before, times, size, *after))
            x = ops.reshape(repeated, (*before, times * size, *after))
    return x


@reads("Trilu", static=[1])
def triangle(x: Tensor, diagonal: Any = None, *, upper: int = 1) -> Tensor:
    rows, columns = map(np.arange, x.shape[-2:])
    above, k = ops.subtract(columns, rows[:, None]), 0 if diagonal is None else diagonal.item()
    return ops.where(above >= k if upper else above <= k, x, np.zeros((), x.dtype))


def padded_along(x: Tensor, axis: int, pair: tuple[int, int], fill: float = 0) -> Tensor:
    pairs = tuple(pair if n == axis else (0, 0) for n in range(len(x.shape)))
    return padded(x, pairs, "constant", float(fill))


@reads("Pad", static=[1, 2, 3], mode=_PADDING_MODES)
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
    amounts, x = either(listed, pads) or [], traced(x)
    chosen = range(x.ndim) if axes is None else [axis_of(axis, x.ndim) for axis in axes]
    value = value if fill is None else fill.item()
    if isinstance(value, int) and float(value) != value:
        raise InvalidArgument(f"the value is {value}; Plait pads only with what a float64 holds")
    pairs = [(0, 0)] * x.ndim
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        length = x.shape[axis]
        if length + before + after < 0:
            raise InvalidArgument(f"({before}, {after}) cuts more than axis {axis} of {x.shape}")
        if min(before, after) < 0:
            x = along(x, axis, slice(max(-before, 0), max(length + min(after, 0), 0)))
        pair, size = (max(before, 0), max(after, 0)), x.shape[axis]
        # A cut that is longer than the axis goes on into the padding at the other end.
        if excess := min(length + min(before, 0) + min(after, 0), 0):
            pair = (pair[0] + excess, 0) if before > 0 else (0, pair[1] + excess)
        if mode in ("constant", "edge") or max(pair) < size:
            pairs[axis] = pair
        elif any(pair):  # Plait's padding goes over the axis only once.
            options.integer("pad", "a padded side", size + sum(pair), most=LONGEST_AXIS)
            x = taken(x, axis, np.pad(np.arange(size), pair, mode))
    return padded(x, tuple(pairs), _PADDING_MODES[mode], float(value))
