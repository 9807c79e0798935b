"""Operators that show the same memory another way, and so need no kernel."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from plait.core.dtypes import INT64, DType, widened
from plait.core.layout import Order, Shape, Strides, reshaped_strides
from plait.graph.formula import Term
from plait.graph.kinds import Composite, cast, mapped, sums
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

    def shape_of(self, source: Shape) -> Shape:
        return self.shape

    def inverse(self, source: Shape) -> "Reshape":
        return Reshape(source)

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(self.inverse(node.inputs[0].shape), *grads)]


@dataclass(frozen=True)
class Transpose(View):
    axes: Order

    def infer(self, x: Value) -> Sequence[Type]:
        if sorted(self.axes) != list(range(x.ndim)):
            raise self.refuse(f"axes {self.axes} must name each axis of {x.shape} once")
        return [Type(self.shape_of(x.shape), x.dtype)]

    def window(self, shape: Shape, strides: Strides) -> tuple[Strides, int]:
        return tuple(strides[axis] for axis in self.axes), 0

    def shape_of(self, source: Shape) -> Shape:
        return tuple(source[axis] for axis in self.axes)

    def inverse(self, source: Shape) -> "Transpose":
        return Transpose(tuple(map(self.axes.index, range(len(self.axes)))))

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(self.inverse(node.inputs[0].shape), *grads)]


Box: TypeAlias = tuple[range, ...]  # A part of a tensor: a range of indices along each axis.


@dataclass(frozen=True)
class Slice(View):
    box: Box

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(tuple(map(len, self.box)), x.dtype)]

    def window(self, shape: Shape, strides: Strides) -> tuple[Strides, int]:
        pairs = list(zip(self.box, strides, strict=True))
        start = sum(axis.start * stride for axis, stride in pairs) if all(self.box) else 0
        return tuple(axis.step * stride for axis, stride in pairs), start

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        assert grads[0] is not None
        return [embed(grads[0], node.inputs[0].shape, self.box, 0.0)]


@dataclass(frozen=True)
class Assemble(Op):
    """Puts each input into its box of the result. Together the boxes cover it once.

    Where they can, the kernels that make the inputs write them straight into their boxes.
    """

    shape: Shape
    boxes: tuple[Box, ...]

    def infer(self, *pieces: Value) -> Sequence[Type]:
        assert [piece.shape for piece in pieces] == [tuple(map(len, box)) for box in self.boxes]
        assert sum(piece.size for piece in pieces) == math.prod(self.shape)
        return [Type(self.shape, pieces[0].dtype)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(Slice(box), *grads) for box in self.boxes]


@dataclass(frozen=True)
class BroadcastTo(View):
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
    is_smooth = True

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(tuple(x.shape[axis] for axis in other_axes(x.ndim, self.axes)), x.dtype)]

    def expand(self, x: Value) -> Sequence[Value]:
        return [cast(sums(self.axes, x)[0], x.dtype) if self.axes else x]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        shape = node.inputs[0].shape
        return [record(BroadcastTo(shape, other_axes(len(shape), self.axes)), *grads)]


@dataclass(frozen=True)
class Alias(Composite):
    """A new name for a value, so that its gradient is told apart from the original's."""

    def expand(self, x: Value) -> Sequence[Value]:
        return [x]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return grads


class StopGradient(Alias):
    """No gradient flows back through it."""


@dataclass(frozen=True)
class Named(Alias):
    """A value that a plan's caller can ask for. Its gradient is named `tag + ".grad"`."""

    tag: str

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(Named(f"{self.tag}.grad"), *grads)]


@dataclass(frozen=True)
class Positions(Op):
    """Each element's row-major position. Kernels compute it; it takes no memory."""

    shape: Shape

    def infer(self) -> Sequence[Type]:
        return [Type(self.shape, INT64)]


def other_axes(rank: int, axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis in range(rank) if axis not in axes)


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def along(shape: Shape, axis: int, part: range) -> Box:
    """The box that takes `part` of one axis and all of the others."""
    return tuple(part if n == axis else range(size) for n, size in enumerate(shape))


def complement(shape: Shape, box: Box) -> Iterator[Box]:
    """Boxes that cover, once, all that `box` does not."""
    if not all(box):
        yield whole(shape)
        return
    for axis, taken in enumerate(box):
        low, high, step = min(taken[0], taken[-1]), max(taken[0], taken[-1]), abs(taken.step)
        if step <= len(taken):
            gaps = [range(low + n, high, step) for n in range(1, step)]
        else:
            gaps = [range(n + 1, n + step) for n in range(low, high, step)]
        for rest in filter(None, [range(low), *gaps, range(high + 1, shape[axis])]):
            yield (*box[:axis], rest, *whole(shape[axis + 1 :]))


def full(shape: Shape, value: float, dtype: DType) -> Value:
    """Records a constant tensor, which is one element in memory."""
    exact = float(value).hex()  # As numbers, 0.0 and -0.0 would be one key.
    return broadcast(mapped(_fill, record(Positions(())), constants=(exact, dtype)), shape)


def _fill(position: Term, value: str, dtype: DType) -> Term:
    return position.cast(widened(dtype)).like(float.fromhex(value)).cast(dtype)


def embed(x: Value, shape: Shape, box: Box, fill: float) -> Value:
    """Records a tensor of `shape` with `x` in `box` and `fill` elsewhere."""
    rest = list(complement(shape, box))
    filled = (full(tuple(map(len, other)), fill, x.dtype) for other in rest)
    return record(Assemble(shape, (box, *rest)), x, *filled)


def reshape(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else record(Reshape(shape), x)


def broadcast(x: Value, shape: Shape, axes: Sequence[int] | None = None) -> Value:
    """Repeats `x` to `shape`. By default its axes are the last ones, as in NumPy."""
    if x.shape == shape:
        return x
    placed = range(len(shape) - x.ndim, len(shape)) if axes is None else axes
    return record(BroadcastTo(shape, tuple(placed)), x)


def unbroadcast(grad: Value, shape: Shape) -> Value:
    """Sums `grad` down to the `shape` that NumPy's rule broadcast to it."""
    if grad.shape == shape:
        return grad
    padded = (1,) * (grad.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != grad.shape[axis])
    return reshape(record(Sum(axes), grad), shape)
