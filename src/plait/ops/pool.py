"""Max and average pooling."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from plait.core import options
from plait.core.dtypes import BYTES, FLOAT32, INT32, UINT8
from plait.core.errors import InvalidArgument
from plait.core.layout import Order, Shape, ceil_div, channels_last
from plait.graph import views
from plait.graph.call import call
from plait.graph.kinds import Anchor, cast, wide
from plait.graph.nodes import Gradients, Node, Recipe, Type, Value
from plait.graph.scaled import Scaled
from plait.graph.trace import record, record_all
from plait.ops.checks import (
    Blend,
    Padding,
    Pairs,
    PerAxis,
    Tensor,
    expect_shape,
    float_type,
    only,
    padding_pairs,
    pulled_back,
    spatial_rank,
    type_of,
)
from plait.ops.packed import saturated, through_packing, unpacked_shape


class Window(NamedTuple):
    size: Shape
    stride: Shape
    padding: Pairs
    ceil_mode: bool

    @staticmethod
    def checked(
        who: str, shape: Shape, size: Any, stride: Any, padding: Any, ceil_mode: Any
    ) -> "Window":
        rank = spatial_rank(who, "the input", shape)
        sizes = options.integers(who, "window", size, rank)
        pairs = padding_pairs(who, padding, rank)
        if any(map(operator.ge, map(max, pairs), sizes)):
            raise InvalidArgument(
                f"{who}: padding is {padding}; it must be less than the window {sizes}, so that "
                "every window holds a real element"
            )
        options.integer(who, "the window's volume", math.prod(sizes), most=2**31 - 1)
        steps = sizes if stride is None else options.integers(who, "stride", stride, rank)
        return Window(sizes, steps, pairs, options.flag(who, "ceil_mode", ceil_mode))

    def output_shape(self, who: str, shape: Shape) -> Shape:
        counts = []
        axes = zip(shape[2:], self.size, self.stride, self.padding, strict=True)
        for n, size, step, (before, after) in axes:
            slack = n + before + after - size
            count = (ceil_div(slack, step) if self.ceil_mode else slack // step) + 1
            # No window starts in the padding after the input.
            count = min(count, ceil_div(n + before, step))
            if count < 1 or n < 1:
                raise InvalidArgument(
                    f"{who}: the window {self.size} does not fit the input {shape} with its padding"
                )
            counts.append(count)
        return (*shape[:2], *counts)


class OnMaps(Anchor):
    """Works on each channel's map alone, with vectors along the channels."""

    def input_order(self, inputs: Sequence[Value], position: int) -> Order:
        return channels_last(inputs[position].ndim)

    def output_order(self, given: Order, wanted: Order | None) -> Order:
        return channels_last(len(given))

    def fuses_reduction(self, axes: tuple[int, ...], shape: Shape) -> bool:
        return True


@dataclass(frozen=True)
class Pooling(OnMaps):
    window: Window

    def pooled(self, x: Value) -> Type:
        return Type(self.window.output_shape(self.name, x.shape), float_type(self.name, x=x))

    def unpooled(self, dy: Value, shape: Shape) -> Type:
        pooled = self.window.output_shape(self.name, shape)
        expect_shape(self.name, "dy", dy, pooled, f"the result for an input of {shape}")
        return Type(shape, float_type(self.name, dy=dy))


@dataclass(frozen=True)
class MaxPool(Pooling):
    """Also gives, for the gradient, the row-major position of the maximum within each window."""

    propagate_nan: bool
    saved_state = ("argmax",)

    def infer(self, x: Value) -> Sequence[Type]:
        y = (
            Type(self.window.output_shape(self.name, x.shape), x.dtype)
            if x.dtype in BYTES
            else self.pooled(x)
        )
        return [y, Type(y.shape, UINT8 if math.prod(self.window.size) <= 256 else INT32)]

    def on_integers(self, x: Scaled, *others: Value) -> Sequence[Value] | None:
        if x.integers.dtype not in BYTES:
            return None
        y, winners = record_all(MaxPool(self.window, True), x.integers)
        return x._replace(integers=y).floats(), winners

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        op = MaxPoolBackward(self.window, node.inputs[0].shape)
        return [record(op, only(grads), node.outputs[1])]


@dataclass(frozen=True)
class MaxPoolBackward(Pooling):
    input_shape: Shape
    is_smooth = True

    def infer(self, dy: Value, winners: Value) -> Sequence[Type]:
        return [self.unpooled(dy, self.input_shape)]


@dataclass(frozen=True)
class AvgPool(Pooling):
    count_padding: bool
    is_smooth = True

    def infer(self, x: Value) -> Sequence[Type]:
        return [self.pooled(x)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        op = AvgPoolBackward(self.window, self.count_padding, node.inputs[0].shape)
        return [record(op, *grads)]


@dataclass(frozen=True)
class AvgPoolBackward(Pooling):
    count_padding: bool
    input_shape: Shape
    is_smooth = True

    def infer(self, dy: Value) -> Sequence[Type]:
        return [self.unpooled(dy, self.input_shape)]


def _pool(who: str, op: Pooling, packed: bool, x: Value) -> Value:
    def pool(x: Value) -> Value:
        if x.dtype in BYTES:
            return saturated(record(op, cast(x, FLOAT32)), x.dtype)
        return record(op, x)

    return through_packing(who, packed, pool, x)


def _max_pool_backward(who: str, op: MaxPool, dy: Value, x: Value) -> Sequence[Value]:
    float_type(op.name, x=x)
    return pulled_back(who, lambda x: record(op, x), dy, x)


def _global_avg_pool(who: str, x: Value) -> Value:
    float_type(who, x=x)
    rank = spatial_rank(who, "x", x.shape)
    if 0 in x.shape[2:]:
        raise InvalidArgument(f"{who}: x has shape {x.shape}; its maps are empty")
    mean = record(views.Sum(tuple(range(2, x.ndim))), wide(x)) / math.prod(x.shape[2:])
    return views.reshape(cast(mean, x.dtype), x.shape[:2] + (1,) * rank)


def max_pool(
    x: Tensor,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    propagate_nan: bool = True,
    packed: bool = False,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """The largest element of each window. `stride` defaults to `window`; padding never wins."""
    who = "max_pool"
    shape = unpacked_shape(who, x, packed)
    checked = Window.checked(who, shape, window, stride, padding, ceil_mode)
    op = MaxPool(checked, options.flag(who, "propagate_nan", propagate_nan))
    return call(Recipe(who, _pool, (op, bool(packed)), selects=True), x, out=out, blend=blend)


def max_pool_backward(
    dy: Tensor,
    x: Tensor,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    propagate_nan: bool = True,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """Sends each dy to its window's largest element: on a tie, the first in row-major order."""
    who = "max_pool_backward"
    checked = Window.checked(who, type_of(who, x).shape, window, stride, padding, ceil_mode)
    op = MaxPool(checked, options.flag(who, "propagate_nan", propagate_nan))
    recipe = Recipe(who, _max_pool_backward, (op,), leading_input=1)
    return call(recipe, dy, x, out=out, blend=blend)


def avg_pool(
    x: Tensor,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_padding: bool = False,
    packed: bool = False,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """The mean of each window's real elements or, with `count_padding`, of its padded ones too."""
    who = "avg_pool"
    shape = unpacked_shape(who, x, packed)
    checked = Window.checked(who, shape, window, stride, padding, ceil_mode)
    op = AvgPool(checked, options.flag(who, "count_padding", count_padding))
    return call(Recipe(who, _pool, (op, bool(packed))), x, out=out, blend=blend)


def avg_pool_backward(
    dy: Tensor,
    input_shape: Sequence[int],
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_padding: bool = False,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """Shares each dy among the elements of its window."""
    who = "avg_pool_backward"
    shape = options.shape(who, "input_shape", input_shape)
    checked = Window.checked(who, shape, window, stride, padding, ceil_mode)
    op = AvgPoolBackward(checked, options.flag(who, "count_padding", count_padding), shape)
    return call(op, dy, out=out, blend=blend)


def global_avg_pool(x: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """The mean of each map. The spatial axes stay, with size 1."""
    return call(Recipe("global_avg_pool", _global_avg_pool), x, out=out, blend=blend)
