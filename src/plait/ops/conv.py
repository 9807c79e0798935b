"""Convolution, its three gradients, and the fully connected layer, which has no spatial axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

from plait.core import options
from plait.core.errors import InvalidArgument
from plait.core.layout import Order, Shape, channels_last
from plait.graph import views
from plait.graph.call import Recipe, call
from plait.graph.kinds import Anchor
from plait.graph.nodes import Gradients, Node, Type, Value
from plait.graph.trace import record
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
    spatial_rank,
    type_of,
)

MATH_MODES = ("strict", "default", "tensor_op", "allow_conversion")
# With fewer channels than this, kernels do as well on any memory order.
FEW_CHANNELS = 8


@dataclass(frozen=True)
class Geometry:
    """The options that a convolution shares with its gradients."""

    stride: Shape = ()
    padding: Pairs = ()
    dilation: Shape = ()
    groups: int = 1
    flip: bool = False
    math: str = "default"

    @staticmethod
    def checked(
        who: str,
        rank: int,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: Any,
        flip: Any,
        math: Any,
    ) -> "Geometry":
        return Geometry(
            options.integers(who, "stride", stride, rank),
            padding_pairs(who, padding, rank),
            options.integers(who, "dilation", dilation, rank),
            options.integer(who, "groups", groups),
            options.flag(who, "flip", flip),
            options.choice(who, "math", math, MATH_MODES),
        )

    def output_shape(self, who: str, x: Shape, w: Shape) -> Shape:
        if len(w) != len(x) or 0 in w:
            raise InvalidArgument(
                f"{who}: the filter has shape {w}; for an input of {x} it must be "
                f"(out, in / groups, ...) with {len(x) - 2} spatial axes, none empty"
            )
        if x[1] != w[1] * self.groups:
            raise InvalidArgument(
                f"{who}: the input {x} has {x[1]} channels, but the filter {w} with "
                f"groups={self.groups} takes {w[1] * self.groups}"
            )
        if w[0] % self.groups:
            raise InvalidArgument(
                f"{who}: the filter {w} has {w[0]} outputs, which groups={self.groups} must divide"
            )
        padded = tuple(size + sum(pair) for size, pair in zip(x[2:], self.padding, strict=True))
        reach = tuple((size - 1) * d + 1 for size, d in zip(w[2:], self.dilation, strict=True))
        if any(r > p for r, p in zip(reach, padded, strict=True)):
            raise InvalidArgument(
                f"{who}: the filter spans {reach}, but the input {x} with its padding is only "
                f"{padded}"
            )
        sizes = ((p - r) // s + 1 for p, r, s in zip(padded, reach, self.stride, strict=True))
        return (x[0], w[0], *sizes)


def filter_order(rank: int) -> Order:
    """How kernels like a filter in memory: spatial axes, input channels, output channels."""
    return (*range(2, rank), 1, 0)


@dataclass(frozen=True)
class ConvPass(Anchor):
    """One of the three products among an input x, a filter w and an output y."""

    geometry: Geometry

    @property
    def keeps_denormals(self) -> bool:
        return self.geometry.math == "strict"

    def output_order(self, node: Node, wanted: Order | None) -> Order:
        return channels_last(node.outputs[0].ndim)

    def fuses_reduction(self, axes: tuple[int, ...], shape: Shape) -> bool:
        return axes == views.other_axes(len(shape), [1])

    def check_dy(self, dy: Value, x: Shape, w: Shape) -> None:
        shape = self.geometry.output_shape(self.name, x, w)
        expect_shape(self.name, "dy", dy, shape, f"the result for input {x} and filter {w}")


def _activation_order(x: Value) -> Order | None:
    return channels_last(x.ndim) if x.ndim > 2 and x.shape[1] >= FEW_CHANNELS else None


@dataclass(frozen=True)
class Conv(ConvPass):
    def infer(self, x: Value, w: Value) -> Sequence[Type]:
        dtype = float_type(self.name, x=x, w=w)
        return [Type(self.geometry.output_shape(self.name, x.shape, w.shape), dtype)]

    def input_order(self, inputs: Sequence[Value], position: int) -> Order | None:
        return _activation_order(inputs[0]) if position == 0 else None

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (x, w), dy = node.inputs, only(grads)
        # The data gradient comes first: then nothing reads w after dw, and w's update can be
        # fused into the kernel that makes dw.
        dx = record(ConvBackwardData(self.geometry, x.shape), w, dy)
        return [dx, record(ConvBackwardFilter(self.geometry, w.shape), x, dy)]


@dataclass(frozen=True)
class ConvBackwardData(ConvPass):
    input_shape: Shape
    leading_input: ClassVar[int] = 1

    def infer(self, w: Value, dy: Value) -> Sequence[Type]:
        dtype = float_type(self.name, w=w, dy=dy)
        self.check_dy(dy, self.input_shape, w.shape)
        return [Type(self.input_shape, dtype)]

    def input_order(self, inputs: Sequence[Value], position: int) -> Order | None:
        return _activation_order(inputs[1]) if position == 1 else None

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (w, dy), ddx = node.inputs, only(grads)
        ddy = record(Conv(self.geometry), ddx, w)
        return [record(ConvBackwardFilter(self.geometry, w.shape), ddx, dy), ddy]


@dataclass(frozen=True)
class ConvBackwardFilter(ConvPass):
    filter_shape: Shape

    def infer(self, x: Value, dy: Value) -> Sequence[Type]:
        dtype = float_type(self.name, x=x, dy=dy)
        self.check_dy(dy, x.shape, self.filter_shape)
        return [Type(self.filter_shape, dtype)]

    def input_order(self, inputs: Sequence[Value], position: int) -> Order | None:
        return _activation_order(inputs[position])

    def output_order(self, node: Node, wanted: Order | None) -> Order:
        return filter_order(len(self.filter_shape))

    def fuses_reduction(self, axes: tuple[int, ...], shape: Shape) -> bool:
        return False

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (x, dy), ddw = node.inputs, only(grads)
        dx = record(ConvBackwardData(self.geometry, x.shape), ddw, dy)
        return [dx, record(Conv(self.geometry), x, ddw)]


def _with_bias(who: str, y: Value, bias: Sequence[Value]) -> Value:
    if not bias:
        return y
    float_type(who, x=y, bias=bias[0])
    expect_shape(who, "bias", bias[0], y.shape[1:2], "one value per output channel")
    biased: Value = y + views.broadcast(bias[0], y.shape, [1])
    return biased


@dataclass(frozen=True)
class _BiasedConv(Recipe):
    geometry: Geometry
    name = "conv"

    def record(self, x: Value, w: Value, *bias: Value) -> Sequence[Value]:
        return [_with_bias(self.name, record(Conv(self.geometry), x, w), bias)]


@dataclass(frozen=True)
class _BiasGradient(Recipe):
    name = "conv_backward_bias"

    def record(self, dy: Value) -> Sequence[Value]:
        float_type(self.name, dy=dy)
        spatial_rank(self.name, "dy", dy.shape)
        return [record(views.Sum(views.other_axes(dy.ndim, [1])), dy)]


@dataclass(frozen=True)
class _Linear(Recipe):
    name = "linear"

    def record(self, x: Value, w: Value, *bias: Value) -> Sequence[Value]:
        float_type(self.name, x=x, w=w)
        if w.ndim != 2 or not w.size or x.shape[-1:] != w.shape[1:]:
            raise InvalidArgument(
                f"linear: x has shape {x.shape} and w {w.shape}; they must be (..., in) and "
                "(out, in), with the same number of input features"
            )
        rows = views.reshape(x, (prod(x.shape[:-1]), x.shape[-1]))
        y = _with_bias(self.name, record(Conv(Geometry()), rows, w), bias)
        return [views.reshape(y, (*x.shape[:-1], w.shape[0]))]


def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    math: str = "default",
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """Cross-correlates x, (N, C, spatial...), with w, (out, C / groups, spatial...).

    `flip=True` gives true convolution. `math="strict"` forbids Winograd and keeps denormals.
    """
    rank = spatial_rank("conv", "x", type_of("conv", x).shape)
    geometry = Geometry.checked("conv", rank, stride, padding, dilation, groups, flip, math)
    inputs = (x, w) if bias is None else (x, w, bias)
    return call(_BiasedConv(geometry), *inputs, out=out, blend=blend)


def conv_backward_data(
    w: Tensor,
    dy: Tensor,
    input_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    math: str = "default",
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """The gradient of `conv` for its input, whose shape a stride leaves ambiguous."""
    who = "conv_backward_data"
    shape = options.shape(who, "input_shape", input_shape)
    rank = spatial_rank(who, "the input", shape)
    geometry = Geometry.checked(who, rank, stride, padding, dilation, groups, flip, math)
    return call(ConvBackwardData(geometry, shape), w, dy, out=out, blend=blend)


def conv_backward_filter(
    x: Tensor,
    dy: Tensor,
    filter_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    math: str = "default",
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """The gradient of `conv` for its filter."""
    who = "conv_backward_filter"
    rank = spatial_rank(who, "x", type_of(who, x).shape)
    geometry = Geometry.checked(who, rank, stride, padding, dilation, groups, flip, math)
    op = ConvBackwardFilter(geometry, options.shape(who, "filter_shape", filter_shape))
    return call(op, x, dy, out=out, blend=blend)


def conv_backward_bias(dy: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """The gradient of `conv` for its bias: the sum of dy over all axes but the channels."""
    return call(_BiasGradient(), dy, out=out, blend=blend)


def linear(
    x: Tensor, w: Tensor, bias: Tensor = None, *, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """x @ w.T + bias, for x of shape (..., in) and w of shape (out, in)."""
    return call(_Linear(), *((x, w) if bias is None else (x, w, bias)), out=out, blend=blend)
