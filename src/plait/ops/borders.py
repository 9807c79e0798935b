"""Operators that add elements at a tensor's ends, or carry them from one end to the other."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from plait.core import options
from plait.core.dtypes import FLOATS, limits
from plait.core.errors import InvalidArgument
from plait.core.layout import with_size
from plait.graph import views
from plait.graph.call import call
from plait.graph.nodes import Recipe, Value
from plait.graph.trace import record, record_all
from plait.graph.vocabulary import word
from plait.ops.checks import (
    Blend,
    Padding,
    Pairs,
    PerAxis,
    Tensor,
    axis_number,
    padding_pairs,
    type_of,
)
from plait.ops.pieces import Split, end_to_end

PADDING_MODES = "constant", "reflect", "replicate", "circular"


def _part(x: Value, axis: int, part: range) -> Value:
    return record(views.Slice(views.along(x.shape, axis, part)), x)


def _filled(who: str, pairs: Pairs, value: float, x: Value) -> Value:
    if x.dtype not in FLOATS:
        least, most = limits(x.dtype)
        if not (value.is_integer() and least <= value <= most):
            raise InvalidArgument(f"{who}: value is {value}, which {x.dtype} cannot hold")
    axes = list(zip(x.shape, pairs, strict=True))
    box = tuple(range(before, before + size) for size, (before, _) in axes)
    shape = options.shape(who, "the result's shape", [size + sum(pair) for size, pair in axes])
    return views.embed(x, shape, box, value)


def _extended(who: str, mode: str, x: Value, axis: int, before: int, after: int) -> Value:
    size = x.shape[axis]
    most = {"reflect": size - 1, "circular": size}.get(mode, size and max(before, after))
    if max(before, after) > most:
        raise InvalidArgument(
            f"{who}: axis {axis} of {x.shape} gets ({before}, {after}); in mode {mode!r} it can "
            f"get at most {max(most, 0)} on each side"
        )
    if mode == "replicate":
        ends = (_part(x, axis, range(n, n + 1)) for n in (0, size - 1))
        shapes = (with_size(x.shape, axis, count) for count in (before, after))
        first, last = map(views.broadcast, ends, shapes)
    elif mode == "reflect":
        parts = range(before, 0, -1), range(size - 2, size - 2 - after, -1)
        first, last = (_part(x, axis, part) for part in parts)
    else:
        first, last = (_part(x, axis, part) for part in (range(size - before, size), range(after)))
    return end_to_end([part for part in (first, x, last) if part.shape[axis]], axis)


def _pad(who: str, pairs: Pairs, fill: str, mode: str, x: Value) -> Value:
    if mode == "constant":
        return _filled(who, pairs, float.fromhex(fill), x)
    for axis, pair in enumerate(pairs):
        x = _extended(who, mode, x, axis, *pair) if any(pair) else x
    return x


@word
def padded(x: Tensor, pairs: Padding, mode: str, fill: float, **into: Any) -> Tensor:
    """`pairs` has (before, after) for every axis."""
    pairs = padding_pairs("pad", pairs, len(type_of("pad", x).shape))
    mode = options.choice("pad", "mode", mode, PADDING_MODES)
    return call(Recipe("pad", _pad, (pairs, float(fill).hex(), mode)), x, **into)


def pad(
    x: Tensor,
    padding: Padding,
    *,
    mode: str = "constant",
    value: float = 0.0,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """Surrounds each map with `value`, which may be infinite, or with the map's own elements.

    "reflect" mirrors the map about its edge, "replicate" repeats the edge, and "circular" goes on
    from the opposite edge.
    """
    shape, mode = type_of("pad", x).shape, options.choice("pad", "mode", mode, PADDING_MODES)
    if len(shape) < 3:
        raise InvalidArgument(f"pad: x has shape {shape}; it must be (N, C, spatial...)")
    is_float = isinstance(value, float | np.floating)
    fill = float(value) if is_float else float(options.integer("pad", "value", value, None, 2**53))
    if fill and mode != "constant":
        raise InvalidArgument(f"pad: value goes with mode 'constant', and the mode is {mode!r}")
    pairs = (0, 0), (0, 0), *padding_pairs("pad", padding, len(shape) - 2)
    return padded(x, pairs, mode, fill, out=out, blend=blend)


def _roll(who: str, shifts: Sequence[tuple[int, int]], is_flat: bool, x: Value) -> Value:
    y = views.reshape(x, (x.size,)) if is_flat else x
    for axis, shift in shifts:
        size = y.shape[axis]
        if cut := size and -shift % size:
            halves = (views.along(y.shape, axis, part) for part in (range(cut), range(cut, size)))
            y = end_to_end(record_all(Split(tuple(halves)), y)[::-1], axis)
    return views.reshape(y, x.shape)


def roll(
    x: Tensor,
    shift: PerAxis,
    *,
    axis: PerAxis | None = None,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """Moves the elements `shift` places on along each `axis`; those that fall off come in first.

    With no axis, they move in row-major order.
    """
    who, shape = "roll", type_of("roll", x).shape
    given = axis if isinstance(axis, tuple | list) else [axis]
    axes = [0] if axis is None else [axis_number(who, one, shape) for one in given]
    shifts = options.integers(who, "shift", shift, len(axes), least=None)
    recipe = Recipe(who, _roll, (tuple(zip(axes, shifts, strict=True)), axis is None), selects=True)
    return call(recipe, x, out=out, blend=blend)
