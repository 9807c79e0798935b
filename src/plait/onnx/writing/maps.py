"""Pooling and resizing in ONNX's operators."""

from collections.abc import Sequence

import numpy as np

from plait.core.dtypes import largest
from plait.graph.nodes import Value
from plait.onnx.writing.graph import Rules, Writer, carrier, same
from plait.ops.pool import AvgPool, MaxPool
from plait.ops.resample import AdaptiveMaxPool, Kind, Mix, Resample, tables

# Resize's attributes, for each kind and rank that onnxruntime can interpolate.
_INTERPOLATED: dict[tuple[Kind | None, int], dict[str, str]] = {
    (f"bi{mode}{ending}", rank): {"mode": mode, "coordinate_transformation_mode": coordinates}
    for mode, rank in (("linear", 4), ("linear", 5), ("cubic", 4))
    for ending, coordinates in (("", "half_pixel"), (" corners", "align_corners"))
}


def _candidates(w: Writer, op: MaxPool | AdaptiveMaxPool, x: Value) -> str:
    return w.name_of(x) if op.propagate_nan else w.without_nan(x, -largest(x.dtype))


def _pool(w: Writer, op: MaxPool | AvgPool, x: Value) -> str:
    """Runtimes differ on ceil_mode, so an overhanging last window gets explicit padding instead."""
    window, source = op.window, _candidates(w, op, x) if isinstance(op, MaxPool) else w.name_of(x)
    counts = window.output_shape(op.name, x.shape)[2:]
    before, after = map(list, zip(*window.padding, strict=True))
    axes = zip(x.shape[2:], counts, window.size, window.stride, before, strict=True)
    needed = [max((count - 1) * step + size - n - b, 0) for n, count, size, step, b in axes]
    if isinstance(op, AvgPool) and op.count_padding and any(before + after):
        after = list(map(min, after, needed))
        source = w.node("Pad", x, [0, 0, *before, 0, 0, *after])
        before, needed = [0] * len(before), [n - a for n, a in zip(needed, after, strict=True)]
    name = "MaxPool" if isinstance(op, MaxPool) else "AveragePool"
    pads = before + needed
    return w.node(name, source, kernel_shape=window.size, strides=window.stride, pads=pads)


def _even_windows(old: Sequence[int], new: Sequence[int]) -> list[int] | None:
    pairs = list(zip(old, new, strict=True))
    return None if any(n % m for n, m in pairs) else [n // m for n, m in pairs]


def _adaptive_max_pool(w: Writer, op: AdaptiveMaxPool, x: Value) -> str:
    y = _candidates(w, op, x)
    if window := _even_windows(x.shape[2:], op.size):
        return w.node("MaxPool", y, kernel_shape=window, strides=window)
    for axis, table in enumerate(tables("area", x.shape[2:], op.size), 2):
        longest = max(len(mix.weights) for mix in table)
        # A shorter window repeats its last element.
        members = [[m.start + min(n, len(m.weights) - 1) for n in range(longest)] for m in table]
        windows = w.node("Gather", y, members, axis=axis)
        y = w.reduce("Max", windows, [axis + 1])
    return y


def _resample(w: Writer, op: Resample, x: Value) -> str:
    kind = None if op.adjoint else op.kind
    if kind == "area" and (window := _even_windows(op.old, op.new)):
        return w.node("AveragePool", x, kernel_shape=window, strides=window)
    if kind == "nearest" and (times := _even_windows(op.new, op.old)):
        scales = np.array([1, 1, *times], np.float32)
        settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return w.node("Resize", x, "", scales, **settings)
    if (kind, x.ndim) in _INTERPOLATED:
        sizes = w.node("Concat", w.node("Shape", x, start=0, end=2), list(op.new), axis=0)
        return w.node("Resize", x, "", "", sizes, **_INTERPOLATED[kind, x.ndim])
    y = w.name_of(x)
    for axis, table in enumerate(tables(op.kind, op.old, op.new, op.adjoint), 2):
        y = _mixed(w, y, x, axis, table)
    return y


def _mixed(w: Writer, source: str, x: Value, axis: int, table: Sequence[Mix]) -> str:
    if all(mix.weights == (1.0,) for mix in table):
        return w.node("Gather", source, [mix.start for mix in table], axis=axis)
    matrix = np.zeros((x.shape[axis], len(table)), carrier(x.dtype))
    for n, (start, weights) in enumerate(table):
        matrix[start : start + len(weights), n] = weights
    swap = list(range(x.ndim))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    product = w.node("MatMul", w.node("Transpose", source, perm=swap), matrix)
    return w.node("Transpose", product, perm=swap)


RULES: Rules = {
    MaxPool: _pool,
    AvgPool: _pool,
    "global_avg_pool": same("GlobalAveragePool"),
    AdaptiveMaxPool: _adaptive_max_pool,
    Resample: _resample,
}
