"""Where the samples lie in a tensor, when a graph that was written for one batch size gets another.

The graph goes on seeing the shapes of its own batch size, so all its constants stay right. Each
real tensor is wider or narrower along the one axis that holds the samples.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from plait import ops
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape
from plait.onnx.reading.table import along, axis_of, traced
from plait.ops.checks import Tensor


def mixing() -> InvalidArgument:
    return InvalidArgument("at this batch size it would not keep the samples apart")


@dataclass(frozen=True)
class Samples:
    """A real tensor whose `axis` holds the samples. To the graph, that axis has `size` elements.

    Along the axis, `inner` consecutive elements belong to one sample. With `is_hidden`, the graph
    has squeezed the axis away, and the real tensor keeps it as an extra first axis.
    """

    tensor: Tensor
    axis: int
    size: int
    inner: int = 1
    is_hidden: bool = False

    @property
    def shape(self) -> Shape:
        """The shape that the graph sees."""
        return _with(self.tensor.shape, self.axis, self.size)[self.is_hidden :]

    def like(self, tensor: Tensor, axis: int | None = None) -> Samples:
        return replace(self, tensor=tensor, axis=self.axis if axis is None else axis)

    def spared(self, axes: Iterable[Any]) -> list[int]:
        """An operator's `axes` in the real tensor. They are refused if one holds the samples."""
        given = list(axes)
        found = [axis_of(axis, len(self.tensor.shape)) for axis in given]
        if self.axis in found or (self.is_hidden and max(given, default=-1) >= 0):
            raise mixing()
        return found

    def with_rank(self, rank: int) -> Samples:
        """With axes of one element in front, as broadcasting adds them."""
        if not (added := rank - len(self.shape)):
            return self
        real = self.tensor.shape
        if self.is_hidden:
            return Samples(ops.reshape(self.tensor, (real[0], *[1] * (added - 1), *real[1:])), 0, 1)
        return self.like(ops.reshape(self.tensor, (*[1] * added, *real)), self.axis + added)


@dataclass
class SampleAxis:
    """The graph was written for `declared` samples, and gets `given`.

    `expanded` has each result of Expand or Tile that holds no samples, with its input's shape.
    """

    declared: int
    given: int
    expanded: list[tuple[Tensor, Shape]] = field(default_factory=list)
    is_measured: bool = False  # Whether the graph has read a shape that has the batch size.

    def reshaped(self, x: Samples, shape: Shape, *, hides: bool) -> Samples:
        """With `hides`, a leading batch axis of 1 that `shape` lacks is kept as a hidden axis."""
        real = x.tensor.shape
        after = x.inner * math.prod(real[x.axis + 1 :])
        before = math.prod(real[: x.axis]) * x.size // (self.declared * x.inner)
        able = [
            axis
            for axis in range(len(shape))
            if not before % math.prod(shape[:axis]) and not after % math.prod(shape[axis + 1 :])
        ]
        own = [axis for axis in able if shape[axis] == self.declared]
        if not own and before == self.declared == 1 and (hides or len(shape) < 2):
            return Samples(ops.reshape(x.tensor, (self.given, *shape)), 0, 1, is_hidden=True)
        if not able:
            raise mixing()
        # With one sample, several axes may do. Avoid the last, which matrix products sum over.
        axis = own[0] if own else max(able, key=lambda n: (n + 1 < len(shape), n))
        y = ops.reshape(x.tensor, _with(shape, axis, shape[axis] // self.declared * self.given))
        return Samples(y, axis, shape[axis], after // math.prod(shape[axis + 1 :]))

    def aligned(self, inputs: Sequence[Any]) -> tuple[list[Tensor], Samples]:
        """Real tensors that broadcast as the inputs do, and where their samples then are."""
        rank = max(len(x.shape) for x in inputs if x is not None)
        lifted = [x.with_rank(rank) if isinstance(x, Samples) else x for x in inputs]
        first, *others = (x for x in lifted if isinstance(x, Samples))
        if any(x.like(None) != first.like(None) for x in others):
            raise mixing()
        return [
            x.tensor if isinstance(x, Samples) else self.beside(x, first) for x in lifted
        ], first

    def beside(self, shared: Tensor, x: Samples) -> Tensor:
        """A tensor without samples, made to broadcast with x."""
        axis = x.axis - len(x.tensor.shape)
        if shared is None or len(shared.shape) < -axis or shared.shape[axis] == 1:
            return shared
        shape, axis = shared.shape, axis + len(shared.shape)
        if shape[axis] != x.size:
            raise mixing()
        apart = (*shape[:axis], x.size // (self.declared * x.inner), self.declared, x.inner)
        apart += shape[axis + 1 :]
        if self.declared > 1 and not self._repeats(shared, apart, axis):
            raise mixing()
        one = along(ops.reshape(traced(shared), apart), axis + 1, slice(1))
        repeated = ops.broadcast_to(one, _with(apart, axis + 1, self.given))
        return ops.reshape(repeated, _with(shape, axis, x.tensor.shape[x.axis]))

    def _repeats(self, shared: Tensor, apart: Shape, axis: int) -> bool:
        """Whether `shared` is known to be the same for each sample."""
        if isinstance(shared, np.ndarray):
            each = shared.reshape(apart)
            return bool((each == along(each, axis + 1, slice(1))).all())
        back = axis - len(shared.shape)
        return any(y is shared and (len(s) < -back or s[back] == 1) for y, s in self.expanded)


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
