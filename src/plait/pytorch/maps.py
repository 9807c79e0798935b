"""Rules for pooling, resizing and patches."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait import ops
from plait.core.errors import Unsupported
from plait.ops.borders import padded
from plait.ops.checks import Tensor
from plait.ops.interpolation import interpolated
from plait.pytorch.layers import per_axis
from plait.pytorch.table import rule

Ints = Sequence[Any]


def _on_maps(x: Tensor, rank: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    """PyTorch also takes one sample without its batch."""
    return function(x) if len(x.shape) == rank + 2 else function(x[None])[0]


def _add_pooling(rank: int) -> None:
    def window(kernel_size: Ints, stride: Ints, padding: Ints, ceil_mode: bool) -> dict[str, Any]:
        given = {"window": kernel_size, "stride": stride or kernel_size, "padding": padding}
        return {name: per_axis(own, rank) for name, own in given.items()} | {"ceil_mode": ceil_mode}

    @rule(f"max_pool{rank}d")
    def largest(
        x: Tensor, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
    ) -> Tensor:
        if any(gap != 1 for gap in dilation):
            raise Unsupported("with a dilation")
        settings = window(kernel_size, stride, padding, ceil_mode)
        return _on_maps(x, rank, lambda maps: ops.max_pool(maps, **settings))

    @rule(f"avg_pool{rank}d")
    def average(
        x: Tensor,
        kernel_size: Ints,
        stride: Ints,
        padding: Ints,
        ceil_mode: bool,
        count_include_pad: bool,
    ) -> Tensor:
        settings = window(kernel_size, stride, padding, ceil_mode)
        settings["count_padding"] = count_include_pad
        return _on_maps(x, rank, lambda maps: ops.avg_pool(maps, **settings))

    @rule(f"adaptive_avg_pool{rank}d")
    def adaptive(x: Tensor, output_size: Ints) -> Tensor:
        if all(isinstance(n, int) and n == 1 for n in output_size):
            return _on_maps(x, rank, ops.global_avg_pool)
        return _on_maps(x, rank, lambda maps: ops.adaptive_avg_pool(maps, tuple(output_size)))

    @rule(f"adaptive_max_pool{rank}d")
    def adaptive_largest(x: Tensor, output_size: Ints) -> tuple[Tensor, None]:
        """PyTorch always asks for the positions too, and seldom uses them."""
        return _on_maps(x, rank, lambda maps: ops.adaptive_max_pool(maps, tuple(output_size))), None


def _add_resizing(name: str, mode: str, *, antialias: bool = False) -> None:
    @rule(name)
    def resize(
        x: Tensor, output_size: Ints | None, align_corners: bool = False, **scales: Any
    ) -> Tensor:
        factors = scales.get("scale_factors", list(scales.values())) or [None] * (len(x.shape) - 2)
        size = output_size or [math.floor(n * f) for n, f in zip(x.shape[2:], factors, strict=True)]
        return interpolated(x, tuple(size), tuple(factors), mode, align_corners, antialias)


for _rank, _linear in enumerate(["linear", "bilinear", "trilinear"], 1):
    _add_pooling(_rank)
    _add_resizing(f"upsample_nearest{_rank}d", "nearest")
    _add_resizing(f"_upsample_nearest_exact{_rank}d", "nearest-exact")
    _add_resizing(f"upsample_{_linear}{_rank}d", "bilinear")
_add_resizing("upsample_bicubic2d", "bicubic")
_add_resizing("_upsample_bilinear2d_aa", "bilinear", antialias=True)
_add_resizing("_upsample_bicubic2d_aa", "bicubic", antialias=True)


class _PatchGrid:
    """Where each tap of a window lies in a padded map of `size`."""

    def __init__(self, size: Ints, *settings: Ints) -> None:
        kernel, dilation, padding, self.stride = (per_axis(own, 2) for own in settings)
        self.pairs = (0, 0), (0, 0), *((n, n) for n in padding)
        self.size = [n + 2 * extra for n, extra in zip(size, padding, strict=True)]
        axes = zip(self.size, kernel, dilation, self.stride, strict=True)
        self.counts = [(n - (k - 1) * d - 1) // s + 1 for n, k, d, s in axes]
        starts = (range(0, k * d, d) for k, d in zip(kernel, dilation, strict=True))
        self.taps = list(itertools.product(*starts))

    def cuts(self, tap: Ints) -> list[slice]:
        axes = zip(tap, self.counts, self.stride, strict=True)
        return [slice(start, start + (n - 1) * step + 1, step) for start, n, step in axes]


@rule()
def _im2col(x: Tensor, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    patches = _PatchGrid(x.shape[-2:], kernel_size, dilation, padding, stride)

    def columns(maps: Tensor) -> Tensor:
        wide = padded(maps, patches.pairs, "constant", 0.0)
        y = ops.concat([wide[:, :, None, *patches.cuts(tap)] for tap in patches.taps], axis=2)
        return y.reshape(y.shape[0], y.shape[1] * y.shape[2], math.prod(patches.counts))

    return _on_maps(x, 2, columns)


@rule()
def _col2im(
    x: Tensor, output_size: Ints, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Tensor:
    patches = _PatchGrid(output_size, kernel_size, dilation, padding, stride)

    def summed(columns: Tensor) -> Tensor:
        taps = len(patches.taps)
        batch = columns.shape[0], columns.shape[1] // taps
        apart, total = columns.reshape(*batch, taps, *patches.counts), np.zeros((), x.dtype)
        for n, tap in enumerate(patches.taps):
            index = slice(None), slice(None), *patches.cuts(tap)
            total = ops.slice_backward(apart[:, :, n], (*batch, *patches.size), index) + total
        axes = zip(patches.pairs[2:], output_size, strict=True)
        return total[:, :, *(slice(start, start + n) for (start, _), n in axes)]

    return _on_maps(x, 1, summed)
