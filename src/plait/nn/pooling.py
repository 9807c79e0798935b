"""Pooling and resizing layers."""

from dataclasses import KW_ONLY, dataclass

from plait import ops
from plait.nn.plain import Plain
from plait.ops.checks import Padding, PerAxis


@dataclass(eq=False)
class _Windows(Plain):
    window: PerAxis
    _: KW_ONLY
    stride: PerAxis | None = None
    padding: Padding = 0
    ceil_mode: bool = False


@dataclass(eq=False, kw_only=True)
class MaxPool(_Windows):
    """The largest element of each window. `stride` defaults to `window`."""

    propagate_nan: bool = True
    operator = ops.max_pool


@dataclass(eq=False, kw_only=True)
class AvgPool(_Windows):
    """The mean of each window's real elements or, with `count_padding`, of padded ones too."""

    count_padding: bool = False
    operator = ops.avg_pool


@dataclass(eq=False, kw_only=True)
class GlobalMaxPool(Plain):
    """The largest element of each map. The spatial axes stay, with size 1."""

    propagate_nan: bool = True
    operator = ops.global_max_pool


class GlobalAvgPool(Plain):
    """The mean of each map. The spatial axes stay, with size 1."""

    operator = ops.global_avg_pool


@dataclass(eq=False)
class AdaptiveMaxPool(Plain):
    """Max pooling with windows that are placed so that the maps come out at `size`."""

    size: PerAxis
    _: KW_ONLY
    propagate_nan: bool = True
    operator = ops.adaptive_max_pool


@dataclass(eq=False)
class AdaptiveAvgPool(Plain):
    """Average pooling with windows that are placed so that the maps come out at `size`."""

    size: PerAxis
    operator = ops.adaptive_avg_pool


@dataclass(eq=False)
class Resize(Plain):
    """Resizes each map to `size`, by its "nearest" element, "bilinear" or "bicubic"."""

    size: PerAxis
    _: KW_ONLY
    mode: str = "nearest"
    align_corners: bool = False
    operator = ops.resize
