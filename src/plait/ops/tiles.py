"""Cutting maps into tiles along the batch, and adding them back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from plait.core import options
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape, ceil_div
from plait.graph.call import call
from plait.graph.nodes import Gradients, Node, Type, Value
from plait.graph.trace import record
from plait.ops.checks import Blend, PerAxis, Tensor, expect_shape, float_type, spatial_rank, type_of
from plait.ops.pool import OnMaps


@dataclass(frozen=True)
class Tiling(OnMaps):
    shape: Shape  # Of the maps, with N and C.
    tile: Shape
    stride: Shape

    @staticmethod
    def checked(who: str, shape: Shape, tile: Any, stride: Any) -> tuple[Shape, Shape, Shape]:
        rank = spatial_rank(who, "the uncut tensor", shape)
        if 0 in shape[2:]:
            raise InvalidArgument(f"{who}: the uncut tensor has shape {shape}; its maps are empty")
        sizes = options.integers(who, "tile", tile, rank)
        steps = sizes if stride is None else options.integers(who, "stride", stride, rank)
        return shape, sizes, steps

    @property
    def grid(self) -> Shape:
        """Tiles are cut until one reaches the edge, or the next would start beyond it."""
        axes = zip(self.shape[2:], self.tile, self.stride, strict=True)
        return tuple(min(ceil_div(max(n - k, 0), s) + 1, ceil_div(n, s)) for n, k, s in axes)

    @property
    def tiled_shape(self) -> Shape:
        return (self.shape[0] * math.prod(self.grid), self.shape[1], *self.tile)


class SpaceToBatch(Tiling):
    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(self.tiled_shape, float_type(self.name, x=x))]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(BatchToSpace(self.shape, self.tile, self.stride), *grads)]


class BatchToSpace(Tiling):
    def infer(self, x: Value) -> Sequence[Type]:
        expect_shape(self.name, "x", x, self.tiled_shape, f"the tiles of {self.shape}")
        return [Type(self.shape, float_type(self.name, x=x))]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(SpaceToBatch(self.shape, self.tile, self.stride), *grads)]


def space_to_batch(
    x: Tensor,
    tile: PerAxis,
    *,
    stride: PerAxis | None = None,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """Cuts tiles at `stride`, by default side by side, with zeros beyond the edge.

    Tile (i, j) of sample b becomes sample (b * rows + i) * columns + j.
    """
    checked = Tiling.checked("space_to_batch", type_of("space_to_batch", x).shape, tile, stride)
    return call(SpaceToBatch(*checked), x, out=out, blend=blend)


def batch_to_space(
    x: Tensor,
    shape: Sequence[int],
    *,
    stride: PerAxis | None = None,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """The adjoint of `space_to_batch` on a tensor of `shape`: tiles go back, and overlaps add."""
    who = "batch_to_space"
    tile = type_of(who, x).shape[2:]
    op = BatchToSpace(*Tiling.checked(who, options.shape(who, "shape", shape), tile, stride))
    return call(op, x, out=out, blend=blend)
