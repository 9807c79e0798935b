"""Operators that show the same memory another way, and so need no kernel."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from plait.core.dtypes import INT64
from plait.core.layout import Order, Shape, Strides, reshaped_strides
from plait.graph.kinds import Composite, cast, sums
from plait.graph.nodes import Gradients, Node, Op, Type, Value
from plait.graph.trace import record


class View(Op):
    @abstractmethod
    def window(self, shape: Shape, strides: Strides) -> tuple[Strides, int] | None:
        """The result's strides and its offset into the input, or None if it needs a dense copy."""


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def infer(self, x: Value) -> Sequence[Type]:
        if math.prod(self.shape) != x.size:
            raise self.refuse(f"{x.shape} has {x.size} elements and cannot become {self.shape}")
        return [Type(self.shape, x.dtype)]

    def window(self, shape: Shape, strides: Strides) -> tuple[Strides, int] | None:
        found = reshaped_strides(shape, strides, self.shape)
        return None if found is None else (found, 0)

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(Reshape(node.inputs[0].shape), *grads)]


@dataclass(frozen=True)
class Transpose(View):
    axes: Order

    def infer(self, x: Value) -> Sequence[Type]:
        if sorted(self.axes) != list(range(x.ndim)):
            raise self.refuse(f"axes {self.axes} must name each axis of {x.shape} once")
        return [Type(tuple(x.shape[axis] for axis in self.axes), x.dtype)]

    def window(self, shape: Shape, strides: Strides) -> tuple[Strides, int]:
        return tuple(strides[axis] for axis in self.axes), 0

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        inverse = tuple(self.axes.index(axis) for axis in range(len(self.axes)))
        return [record(Transpose(inverse), *grads)]


@dataclass(frozen=True)
class Broadcast(View):
    """Repeats a tensor to `shape`. Its axis n becomes axis `axes[n]`."""

    shape: Shape
    axes: tuple[int, ...]

    def infer(self, x: Value) -> Sequence[Type]:
        assert all(size in (1, self.shape[a]) for size, a in zip(x.shape, self.axes, strict=True))
        return [Type(self.shape, x.dtype)]

    def window(self, shape: Shape, strides: Strides) -> tuple[Strides, int]:
        placed = dict(zip(self.axes, strides, strict=True))
        return tuple(placed.get(axis, 0) for axis in range(len(self.shape))), 0

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (x,) = node.inputs
        kept = {a for size, a in zip(x.shape, self.axes, strict=True) if size == self.shape[a]}
        repeated = tuple(axis for axis in range(len(self.shape)) if axis not in kept)
        return [reshape(record(Sum(repeated), *grads), x.shape)]


@dataclass(frozen=True)
class Sum(Composite):
    """The sum over `axes`, in the input's type. It is the adjoint of a broadcast."""

    axes: tuple[int, ...]

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(tuple(x.shape[axis] for axis in other_axes(x.ndim, self.axes)), x.dtype)]

    def expand(self, x: Value) -> Sequence[Value]:
        return [cast(sums(self.axes, x)[0], x.dtype) if self.axes else x]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        shape = node.inputs[0].shape
        return [record(Broadcast(shape, other_axes(len(shape), self.axes)), *grads)]


@dataclass(frozen=True)
class Identity(Composite):
    """A new name for a value, so that its gradient is told apart from the original's."""

    def infer(self, x: Value) -> Sequence[Type]:
        return [x.type]

    def expand(self, x: Value) -> Sequence[Value]:
        return [x]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return grads


@dataclass(frozen=True)
class Positions(Op):
    """Each element's row-major position. Kernels compute it; it takes no memory."""

    shape: Shape

    def infer(self) -> Sequence[Type]:
        return [Type(self.shape, INT64)]


def other_axes(rank: int, axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis in range(rank) if axis not in axes)


def reshape(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else record(Reshape(shape), x)


def broadcast(x: Value, shape: Shape, axes: Sequence[int] | None = None) -> Value:
    """Repeats `x` to `shape`. By default its axes are the last ones, as in NumPy."""
    if x.shape == shape:
        return x
    placed = range(len(shape) - x.ndim, len(shape)) if axes is None else axes
    return record(Broadcast(shape, tuple(placed)), x)


def unbroadcast(grad: Value, shape: Shape) -> Value:
    """Sums `grad` down to the `shape` that NumPy's rule broadcast to it."""
    if grad.shape == shape:
        return grad
    padded = (1,) * (grad.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != grad.shape[axis])
    return reshape(record(Sum(axes), grad), shape)
