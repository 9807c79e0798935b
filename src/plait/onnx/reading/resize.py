"""Resize. Its many options all come down to a table of weights per axis."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from plait import ops
from plait.core import options
from plait.onnx.reading.table import NodeContext, Readers, axis_of
from plait.ops.checks import Tensor
from plait.ops.resample import LONGEST_AXIS, Mix, cubic_weight, resampled

reads = Readers()
# A position this near to halfway is a tie, as in onnxruntime.
_TIE = 1e-6
_ROUNDINGS: dict[str, Callable[[float], int]] = {
    "round_prefer_floor": lambda x: math.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: math.floor(x + 0.5 + _TIE),
    "floor": math.floor,
    "ceil": math.ceil,
}
_COORDINATES = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_crop_and_resize", "tf_half_pixel_for_nn",
)  # fmt: skip


class _ResizedAxis(NamedTuple):
    old: int
    new: int
    scale: float
    region: tuple[float, float] = (0, 1)

    def sources(self, coordinates: str, number: Any) -> list[float]:
        """Where in the input each position of the result lies, worked out in the type `number`."""
        n, half = np.arange(self.new, dtype=number), number(0.5)
        old, new, scale, start, end = map(number, (self.old, self.new, self.scale, *self.region))
        last, steps = number(self.old - 1), number(max(self.new - 1, 1))
        match coordinates:
            case "tf_crop_and_resize" if self.new == 1:
                found = n + half * (start + end) * last
            case "tf_crop_and_resize" | "align_corners":
                found = start * last + n * (end - start) * last / steps
            case "pytorch_half_pixel" if self.new == 1:
                found = n
            case "asymmetric":
                found = n / scale
            case "tf_half_pixel_for_nn":
                found = (n + half) / scale
            case "half_pixel_symmetric":
                offset = old * half * (number(1) - new / (scale * old))
                found = (offset + (n + half).astype(float) / scale - half).astype(number)
            case _:
                found = (n + half) / scale - half
        return list(map(float, found))


def _nearest(rounding: str, axis: _ResizedAxis, source: float) -> Mix:
    # Rounding to 9 digits first keeps a tiny error from moving a position such as 2 or 2.5.
    return Mix(min(max(_ROUNDINGS[rounding](round(source, 9)), 0), axis.old - 1), (1.0,))


def _linear_weight(distance: float) -> float:
    return 1 - abs(distance)


class _Filter(NamedTuple):
    """`weight` is a function of the distance, which is 0 from `radius` on."""

    weight: Callable[[float], float]
    radius: int
    antialias: int
    exclude_outside: int

    def mix(self, axis: _ResizedAxis, source: float) -> Mix:
        stretch = 1 / min(axis.scale, 1) if self.antialias else 1
        reach, weights = self.radius * stretch, dict[int, float]()
        for n in range(math.floor(source - reach) + 1, math.ceil(source + reach)):
            inside = min(max(n, 0), axis.old - 1)
            if n == inside or not self.exclude_outside:
                weights[inside] = weights.get(inside, 0) + self.weight((n - source) / stretch)
        total = sum(weights.values()) or 1
        return Mix(min(weights, default=0), tuple(weight / total for weight in weights.values()))


def _changed_axes(
    shape: Any, chosen: list[int], region: Any, scales: Any, sizes: Any, policy: str
) -> dict[int, _ResizedAxis]:
    old = [shape[axis] for axis in chosen]
    if sizes is None:
        factors = scales.tolist()
        # A float32 scale such as 0.6 is a little off. Multiplying in float32 rounds that away.
        new = [int(np.float32(n) * np.float32(f)) for n, f in zip(old, factors, strict=True)]
    else:
        new, factors = sizes.tolist(), (sizes / old).tolist()
        if policy != "stretch":
            factors = [(min if policy == "not_larger" else max)(factors)] * len(old)
            new = [int(n * factors[0] + 0.5) for n in old]
    for size in (*old, *new):
        options.integer("resize", "a side", size, most=LONGEST_AXIS)
    regions = (
        [(0, 1)] * len(old) if region is None else zip(*region.reshape(2, -1).tolist(), strict=True)
    )
    found = dict(zip(chosen, map(_ResizedAxis, old, new, factors, regions), strict=True))
    return {n: axis for n, axis in found.items() if axis != _ResizedAxis(axis.old, axis.old, 1)}


@reads(
    "Resize",
    "Upsample",
    static=[1, 2, 3],
    extra=["scales"],
    mode=("nearest", "linear", "cubic"),
    nearest_mode=_ROUNDINGS,
    coordinate_transformation_mode=_COORDINATES,
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
)
def resize(
    site: NodeContext,
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    /,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    **older: Any,
) -> Tensor:
    """The scales are an attribute before opset 9, and the second input before opset 11."""
    coordinates, rank = coordinate_transformation_mode, len(x.shape)
    if site.opset < 11:
        scales, coordinates = np.asarray(older.get("scales", roi), np.float32), "asymmetric"
    is_crop = coordinates == "tf_crop_and_resize"
    chosen = [axis_of(axis, rank) for axis in axes or range(rank)]
    sizes = sizes if sizes is not None and sizes.size else None
    # A scale of 0.6 is stored a little off. Arithmetic in float32 picks onnxruntime's pixels.
    is_rough = is_crop or (mode == "nearest" and sizes is None)
    changed = _changed_axes(
        x.shape, chosen, roi if is_crop else None, scales, sizes, keep_aspect_ratio_policy
    )
    # A scale such as 1.1 may leave a length as it is. In these cases onnxruntime then copies.
    resized = {n: axis for n, axis in changed.items() if axis.new != axis.old}
    if not is_crop and (not resized or (antialias and mode != "nearest")):
        changed = resized
    cubic = functools.partial(cubic_weight, a=cubic_coeff_a)
    weight, radius = (cubic, 2) if mode == "cubic" else (_linear_weight, 1)
    tables, smooth = {}, _Filter(weight, radius, antialias, exclude_outside)
    for n, axis in changed.items():
        rounding = nearest_mode if site.opset >= 11 else "floor" if axis.scale >= 1 else "ceil"
        mix = functools.partial(_nearest, rounding) if mode == "nearest" else smooth.mix
        sources = axis.sources(coordinates, np.float32 if is_rough else np.float64)
        tables[n] = tuple(
            Mix(0, ()) if is_crop and not 0 <= at <= axis.old - 1 else mix(axis, at)
            for at in sources
        )
    y = _resampled(x, tables)
    if not (is_crop and extrapolation_value):
        return y
    inside = [[bool(m.weights) for m in tables[n]] if n in tables else [True] for n in range(rank)]
    is_inside = math.prod(np.ix_(*(np.array(row, int) for row in inside)))
    return y + np.where(is_inside, 0, extrapolation_value).astype(y.dtype)


def _resampled(x: Tensor, tables: dict[int, tuple[Mix, ...]]) -> Tensor:
    shape = x.shape
    if not tables:
        return x
    if 3 <= len(shape) <= 5 and min(tables) >= 2:
        same = {n: tuple(Mix(at, (1.0,)) for at in range(shape[n])) for n in range(2, len(shape))}
        return resampled(x, tuple((same | tables).values()))
    # Any other axis is resampled as a spatial one, with the axes after it as the channels.
    (n, table), *rest = tables.items()
    rows = ops.reshape(x, (math.prod(shape[:n]), shape[n], math.prod(shape[n + 1 :])))
    y = ops.transpose(_resampled(ops.transpose(rows, (0, 2, 1)), {2: table}), (0, 2, 1))
    return _resampled(ops.reshape(y, (*shape[:n], len(table), *shape[n + 1 :])), dict(rest))
