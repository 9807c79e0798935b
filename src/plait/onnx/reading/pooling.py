"""Pooling. What Plait's kernels lack, such as dilation, is made of slices."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import finfo

from plait import ops
from plait.core.dtypes import INT64
from plait.core.errors import InvalidArgument
from plait.core.layout import ceil_div
from plait.onnx.reading.layers import AUTO_PADS, WindowAttributes
from plait.onnx.reading.table import NodeContext, Readers, along
from plait.ops.checks import Tensor

reads = Readers()
_ATTRIBUTES = (*WindowAttributes._fields, "ceil_mode")
_MOST_TAPS = 256


class _PooledAxis(NamedTuple):
    """One spatial axis of a pooling. Negative padding cuts the input."""

    size: int
    kernel: int
    stride: int
    dilation: int
    padding: tuple[int, int]
    ceil_mode: bool

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def windows(self) -> int:
        slack = self.size + sum(self.padding) - self.reach
        if not self.ceil_mode:
            return slack // self.stride + 1
        starts = ceil_div(self.size + self.padding[0], self.stride)
        return min(ceil_div(slack, self.stride) + 1, starts)

    @property
    def filled(self) -> tuple[int, int]:
        """The padding that the windows reach. In ceil mode, it includes the last one's overhang."""
        needed = (self.windows - 1) * self.stride + self.reach - self.size - self.padding[0]
        return self.padding[0], max(needed, 0)

    def same(self, is_upper: bool) -> "_PooledAxis":
        """This axis with SAME padding. As in onnxruntime, halving the padding rounds toward 0."""
        total = (ceil_div(self.size, self.stride) - 1) * self.stride + self.reach - self.size
        before = math.trunc((total + (not is_upper)) / 2)
        return self._replace(padding=(before, max(total - before, 0)), ceil_mode=False)

    def taps(self) -> Iterator[slice]:
        """For each position in a window, the slice of the padded axis that all windows read."""
        for start in range(0, self.reach, self.dilation):
            yield slice(start, start + (self.windows - 1) * self.stride + 1, self.stride)

    def members(self, with_padding: bool) -> list[int]:
        """How many elements each window has."""
        # As in ONNX's own tests, the overhang of ceil mode counts only with dilation.
        if with_padding and self.dilation > 1:
            return [self.kernel] * self.windows
        before, after = self.padding
        end = before + self.size
        real = range(end + after) if with_padding else range(before, end)
        starts = range(0, self.windows * self.stride, self.stride)
        return [sum(n in real for n in range(s, s + self.reach, self.dilation)) for s in starts]


def _axes(x: Tensor, kernel_shape: Any, ceil_mode: int = 0, **others: Any) -> list[_PooledAxis]:
    window = WindowAttributes(kernel_shape, **others)
    rows = zip(x.shape[2:], kernel_shape, *window.geometry(x.shape[2:]), strict=True)
    if min(window.pads or [0]) < 0:
        raise InvalidArgument(f"pads is {window.pads}; none may be negative")
    axes = [_PooledAxis(*row, ceil_mode=bool(ceil_mode)) for row in rows]
    if window.auto_pad.startswith("SAME"):
        axes = [axis.same(window.auto_pad == "SAME_UPPER") for axis in axes]
    if any(min(a.kernel, a.stride, a.dilation) < 1 or a.windows < 1 for a in axes):
        raise InvalidArgument(f"the window {list(kernel_shape)} does not fit the input {x.shape}")
    return axes


def _native_options(axes: Sequence[_PooledAxis]) -> dict[str, Any] | None:
    if any(a.dilation > 1 or a.padding[0] < 0 or max(a.padding) >= a.kernel for a in axes):
        return None
    _, window, stride, _, padding, ceil_mode = zip(*axes, strict=True)
    return {"window": window, "stride": stride, "padding": padding, "ceil_mode": ceil_mode[0]}


def _check_taps(count: int) -> None:
    if count > _MOST_TAPS:
        raise InvalidArgument(f"with these options a window has at most {_MOST_TAPS} elements")


def _cuts_and_pads(axes: Sequence[_PooledAxis]) -> tuple[list[slice], list[tuple[int, int]]]:
    cuts = [slice(max(-axis.padding[0], 0), None) for axis in axes]
    return cuts, [(max(axis.filled[0], 0), axis.filled[1]) for axis in axes]


def _combined(
    x: Tensor, axes: Sequence[_PooledAxis], join: Callable[..., Any], fill: float
) -> Tensor:
    _check_taps(max(axis.kernel for axis in axes))
    cuts, padding = _cuts_and_pads(axes)
    x = ops.pad(x[:, :, *cuts], padding, value=fill)
    for n, axis in enumerate(axes, 2):
        x = functools.reduce(join, [along(x, n, tap) for tap in axis.taps()])
    return x


@reads("MaxPool", extra=_ATTRIBUTES, auto_pad=AUTO_PADS)
def max_pool(site: NodeContext, x: Tensor, *, storage_order: int = 0, **window: Any) -> Any:
    axes = _axes(x, **window)
    if options := _native_options(axes):
        y = ops.max_pool(x, **options)
    else:
        _check_taps(max(axis.kernel for axis in axes))
        # onnxruntime gives a window of nothing but padding the lowest number.
        has_empty = not all(all(axis.members(with_padding=False)) for axis in axes)
        lowest = float(finfo(x.dtype).min)  # type: ignore[no-untyped-call]
        y = _combined(x, axes, ops.maximum, lowest if has_empty else -math.inf)
    return (y, _winners(x, y, axes, storage_order)) if site.outputs > 1 else y


def _winners(x: Tensor, y: Tensor, axes: Sequence[_PooledAxis], is_column_major: int) -> Tensor:
    """Where in x each window's first maximum is."""
    _check_taps(math.prod(axis.kernel for axis in axes))
    volume, (cuts, padding) = math.prod(x.shape[2:]), _cuts_and_pads(axes)
    inner = np.arange(volume).reshape(x.shape[2:], order="F" if is_column_major else "C")
    places, padded = np.pad(inner[*cuts], padding), ops.pad(x[:, :, *cuts], padding, value=math.nan)
    found: Tensor = np.zeros((), INT64)
    for tap in reversed(list(itertools.product(*(axis.taps() for axis in axes)))):
        found = ops.where(padded[:, :, *tap] == y, places[tap], found)
    starts = np.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * len(axes)) * volume
    return found + starts


@reads("AveragePool", extra=_ATTRIBUTES, auto_pad=AUTO_PADS)
def average_pool(x: Tensor, *, count_include_pad: int = 0, **window: Any) -> Tensor:
    axes = _axes(x, **window)
    if options := _native_options(axes):
        return ops.avg_pool(x, count_padding=bool(count_include_pad), **options)
    total = _combined(x, axes, ops.add, 0.0)
    members = math.prod(np.ix_(*(axis.members(bool(count_include_pad)) for axis in axes)))
    return total / np.maximum(members, 1).astype(x.dtype)
