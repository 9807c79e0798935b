"""Layers that rearrange elements."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from numpy.typing import DTypeLike

from plait import ops
from plait.core import options
from plait.core.errors import InvalidArgument
from plait.nn.module import Module
from plait.nn.plain import Plain, Pointwise
from plait.ops import tiles
from plait.ops.checks import Padding, PerAxis, Tensor, spatial_rank, type_of


class Flatten(Module):
    """Makes each sample one row, in (C, spatial...) order."""

    def forward(self, x: Tensor) -> Tensor:
        shape = type_of("flatten", x).shape
        return ops.reshape(x, (*shape[:1], math.prod(shape[1:])))


class Reshape(Module):
    """Gives each sample `shape`, which is (C, spatial...). One size may be -1."""

    def __init__(self, shape: Sequence[int]) -> None:
        if not isinstance(shape, tuple | list):
            raise InvalidArgument(f"Reshape: shape is {shape!r}; it must be a tuple of sizes")
        self.shape = options.integers("Reshape", "a size", shape, len(shape), least=-1)

    def forward(self, x: Tensor) -> Tensor:
        return ops.reshape(x, (*type_of("reshape", x).shape[:1], *self.shape))


@dataclass(eq=False)
class Transpose(Plain):
    """Axis n of the result is axis `axes[n]` of the input."""

    axes: Sequence[int]
    operator = ops.transpose


@dataclass(eq=False)
class BroadcastTo(Plain):
    """Repeats x to `shape`, by NumPy's rule."""

    shape: Sequence[int]
    operator = ops.broadcast_to


@dataclass(eq=False)
class Slice(Plain):
    """x[index], for an index such as `np.s_[:, :, 1:-1]`."""

    index: Any
    operator = ops.slice


@dataclass(eq=False)
class Pad(Plain):
    """Surrounds each map with `value` or, by `mode`, with its own elements."""

    padding: Padding
    _: KW_ONLY
    mode: str = "constant"
    value: float = 0.0
    operator = ops.pad


@dataclass(eq=False)
class Roll(Plain):
    """Moves the elements `shift` places on along each `axis`, and round to the start."""

    shift: PerAxis
    _: KW_ONLY
    axis: PerAxis | None = None
    operator = ops.roll


@dataclass(eq=False)
class Cast(Pointwise):
    """Converts to `dtype`."""

    dtype: DTypeLike
    operator = ops.cast


@dataclass(eq=False)
class Split(Plain):
    """Cuts the channels into the given sizes, or into `parts` pieces, and gives a tuple."""

    parts: int | Sequence[int]
    _: KW_ONLY
    axis: int = 1
    operator = ops.split


@dataclass(eq=False, kw_only=True)
class Swap(Plain):
    """Exchanges samples between two batches, as `ops.swap` does."""

    every: int | None = None
    start: int = 0
    halves: tuple[str, str] | None = None
    operator = ops.swap


@dataclass(eq=False)
class SpaceToBatch(Plain):
    """Makes a sample of each tile, with zeros beyond the edge."""

    tile: PerAxis
    _: KW_ONLY
    stride: PerAxis | None = None
    operator = ops.space_to_batch


class BatchToSpace(Module):
    """Puts the tiles of `SpaceToBatch` back into maps of `size`. Overlaps add."""

    def __init__(self, size: PerAxis, *, stride: PerAxis | None = None) -> None:
        self.size, self.stride = size, stride

    def forward(self, x: Tensor) -> Tensor:
        who, shape = "batch_to_space", type_of("batch_to_space", x).shape
        size = options.integers(who, "size", self.size, spatial_rank(who, "x", shape))
        tiling = tiles.Tiling.checked(who, (1, 1, *size), shape[2:], self.stride)
        samples = shape[0] // math.prod(tiles.SpaceToBatch(*tiling).grid)
        return ops.batch_to_space(x, (samples, shape[1], *size), stride=self.stride)
