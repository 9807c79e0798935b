"""Resizing as PyTorch's `interpolate` does it, with scale factors and antialiasing."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from plait.core import options
from plait.graph.vocabulary import word
from plait.ops.checks import Tensor, type_of
from plait.ops.resample import LONGEST_AXIS, Mix, cubic_weight, resampled, resize, tables

_MODES = "nearest", "nearest-exact", "bilinear", "bicubic"
_SMOOTH_SLOPE = -0.5  # Of the cubic kernel, when it antialiases.


@word
def interpolated(
    x: Tensor,
    size: Sequence[int],
    factors: Sequence[float | None],
    mode: str,
    align_corners: bool,
    antialias: bool,
) -> Tensor:
    """A scale factor, where given, places the new positions instead of the ratio of the sizes."""
    who, old = "resize", type_of("resize", x).shape[2:]
    mode, new = (
        options.choice(who, "mode", mode, _MODES),
        options.integers(who, "size", size, len(old)),
    )
    options.integer(who, "the longest side", max(*old, *new), most=LONGEST_AXIS)
    steps = [
        (n - 1) / max(m - 1, 1) * (m > 1) if align_corners else 1 / factor if factor else n / m
        for n, m, factor in zip(old, new, factors, strict=True)
    ]
    axes = list(zip(old, new, steps, strict=True))
    if mode.startswith("nearest"):
        mixes = tuple(_nearest(*axis, is_exact=mode != "nearest") for axis in axes)
        return resize(x, new) if mixes == tables("nearest", old, new) else resampled(x, mixes)
    if antialias:
        return resampled(x, [smoothing(*axis, is_cubic=mode == "bicubic") for axis in axes])
    if align_corners or all(math.isclose(step * m, n, rel_tol=1e-15) for n, m, step in axes):
        return resize(x, new, mode=mode, align_corners=align_corners)
    return resampled(x, [_stepping(*axis, is_cubic=mode == "bicubic") for axis in axes])


def _nearest(old: int, new: int, step: float, *, is_exact: bool) -> tuple[Mix, ...]:
    """PyTorch works the positions out in float32, which at some sizes moves one."""
    places = (np.arange(new, dtype=np.float32) + np.float32(is_exact / 2)) * np.float32(step)
    return tuple(Mix(min(int(place), old - 1), (1.0,)) for place in places)


def _stepping(old: int, new: int, step: float, *, is_cubic: bool) -> list[Mix]:
    mixes = []
    for position in range(new):
        source = position if old == new and not is_cubic else (position + 0.5) * step - 0.5
        weights: dict[int, float] = defaultdict(float)
        for n in range(math.floor(source) - is_cubic, math.floor(source) + 2 + is_cubic):
            weight = cubic_weight(n - source, -0.75) if is_cubic else 1 - abs(n - source)
            weights[min(max(n, 0), old - 1)] += weight
        mixes.append(Mix(min(weights), tuple(weights.values())))
    return mixes


def smoothing(old: int, new: int, step: float, *, is_cubic: bool) -> list[Mix]:
    """In shrinking, the filter widens to take in every old position."""
    mixes, width = [], max(step, 1)
    reach = width * (1 + is_cubic)
    for position in range(new):
        centre = (position + 0.5) * step
        span = range(max(int(centre - reach + 0.5), 0), min(int(centre + reach + 0.5), old))
        distances = [(n + 0.5 - centre) / width for n in span]
        weights = [
            cubic_weight(d, _SMOOTH_SLOPE) if is_cubic else max(1 - abs(d), 0) for d in distances
        ]
        total = sum(weights) or 1
        mixes.append(Mix(span.start, tuple(weight / total for weight in weights)))
    return mixes
