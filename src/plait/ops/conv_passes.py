"""The graph's nodes for convolution: three products. The gradients of each are the other two."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from plait.core import options
from plait.core.dtypes import BYTES, FLOAT32, INT32, DType, bfloat16, widened
from plait.core.errors import InvalidArgument
from plait.core.layout import Order, Shape, channels_last
from plait.graph import views
from plait.graph.kinds import Anchor
from plait.graph.nodes import Gradients, Node, Type, Value
from plait.graph.scaled import Scaled
from plait.graph.trace import record
from plait.ops.checks import Pairs, expect_shape, only, padding_pairs
from plait.ops.quantized import integer_product

MATH_MODES = ("strict", "default", "tensor_op", "allow_conversion")
# With fewer channels than this, kernels do as well on any memory order.
FEW_CHANNELS = 8


class Geometry(NamedTuple):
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

    def transposed(self, who: str, output_padding: Any) -> "Geometry":
        """The geometry of the convolution whose data gradient is this transposed convolution.

        `output_padding` is subtracted from the padding at the end of each axis.
        """
        extra = options.integers(who, "output_padding", output_padding, len(self.stride), least=0)
        if any(e >= max(s, d) for e, s, d in zip(extra, self.stride, self.dilation, strict=True)):
            raise InvalidArgument(
                f"{who}: output_padding is {output_padding}; it must be less than the stride "
                "or the dilation"
            )
        pairs = zip(self.padding, extra, strict=True)
        return self._replace(padding=tuple((before, after - e) for (before, after), e in pairs))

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

    def transposed_shape(self, who: str, x: Shape, w: Shape) -> Shape:
        """The smallest input whose output has shape `x`."""
        if len(w) != len(x) or 0 in w or w[0] != x[1] or w[0] % self.groups:
            raise InvalidArgument(
                f"{who}: the filter has shape {w}; for an input of {x} it must be "
                f"({x[1]}, out / groups, ...) with {len(x) - 2} spatial axes, none empty, and "
                f"groups={self.groups} must divide its first axis"
            )
        axes = zip(x[2:], w[2:], self.stride, self.dilation, self.padding, strict=True)
        sizes = tuple((n - 1) * s + (k - 1) * d + 1 - sum(pair) for n, k, s, d, pair in axes)
        if min(*sizes, *x[2:]) < 1:
            raise InvalidArgument(
                f"{who}: the input {x} and the filter {w} give maps of {sizes}; the padding must "
                "leave at least one position"
            )
        return (x[0], w[1] * self.groups, *sizes)

    def check_dy(self, who: str, dy: Value, x: Shape, w: Shape) -> None:
        shape = self.output_shape(who, x, w)
        expect_shape(who, "dy", dy, shape, f"the result for input {x} and filter {w}")


def filter_order(rank: int) -> Order:
    """How kernels like a filter in memory: spatial axes, input channels, output channels."""
    return (*range(2, rank), 1, 0)


@dataclass(frozen=True)
class ConvPass(Anchor):
    """One of the three products among an input x, a filter w and an output y."""

    geometry: Geometry
    # "x", "w" or "y" for each of the two inputs and the result. A gradient dy counts as "y".
    roles: ClassVar[tuple[str, str, str]]
    widens: ClassVar[bool] = True
    is_product: ClassVar[bool] = True
    is_smooth = True

    @property
    def keeps_denormals(self) -> bool:
        return self.geometry.math == "strict"

    def matrix_type(self, inputs: Sequence[Value]) -> DType | None:
        if self.geometry.math == "strict":
            return None
        if self.geometry.math == "allow_conversion" and all(x.dtype == FLOAT32 for x in inputs):
            return bfloat16()  # It has the range of float32, so nothing overflows.
        return super().matrix_type(inputs)

    def suits_matrix_units(self, node: Node) -> bool:
        """A depthwise filter does not."""
        w = (node.inputs + node.outputs)[self.roles.index("w")]
        return self.geometry.groups == 1 or w.shape[1] > 1

    def on_bfloat16(self) -> "ConvPass":
        return replace(self, geometry=self.geometry._replace(math="allow_conversion"))

    def input_order(self, inputs: Sequence[Value], position: int) -> Order | None:
        value = inputs[position]
        if self.roles[position] == "w" or value.ndim <= 2 or value.shape[1] < FEW_CHANNELS:
            return None
        return channels_last(value.ndim)

    def output_order(self, given: Order, wanted: Order | None) -> Order:
        return channels_last(len(given))

    def fuses_reduction(self, axes: tuple[int, ...], shape: Shape) -> bool:
        return axes == views.other_axes(len(shape), [1])

    def flops(self, node: Node) -> int:
        tensors = dict(zip(self.roles, node.inputs + node.outputs, strict=True))
        return 2 * tensors["y"].size * tensors["w"].size // tensors["w"].shape[0]

    def result(self, shape: Shape, operand: Value) -> Sequence[Type]:
        return [Type(shape, INT32 if operand.dtype in BYTES else widened(operand.dtype))]


class Conv(ConvPass):
    roles = "x", "w", "y"

    def infer(self, x: Value, w: Value) -> Sequence[Type]:
        return self.result(self.geometry.output_shape(self.name, x.shape, w.shape), x)

    def on_integers(self, x: Scaled, *others: Value) -> Sequence[Value] | None:
        return integer_product(lambda x, w: record(self, x, w), x, others[0], 0)

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (x, w), dy = node.inputs, only(grads)
        # The data gradient comes first: then nothing reads w after dw, and w's update can be
        # fused into the kernel that makes dw.
        dx = record(ConvBackwardData(self.geometry, x.shape), w, dy)
        return [dx, record(ConvBackwardFilter(self.geometry, w.shape), x, dy)]


@dataclass(frozen=True)
class ConvBackwardData(ConvPass):
    input_shape: Shape
    roles = "w", "y", "x"

    def infer(self, w: Value, dy: Value) -> Sequence[Type]:
        return self.result(self.input_shape, dy)

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (w, dy), ddx = node.inputs, only(grads)
        ddy = record(Conv(self.geometry), ddx, w)
        return [record(ConvBackwardFilter(self.geometry, w.shape), ddx, dy), ddy]


@dataclass(frozen=True)
class ConvBackwardFilter(ConvPass):
    filter_shape: Shape
    roles = "x", "y", "w"

    def infer(self, x: Value, dy: Value) -> Sequence[Type]:
        return self.result(self.filter_shape, x)

    def output_order(self, given: Order, wanted: Order | None) -> Order:
        return filter_order(len(self.filter_shape))

    def fuses_reduction(self, axes: tuple[int, ...], shape: Shape) -> bool:
        return False

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (x, dy), ddw = node.inputs, only(grads)
        dx = record(ConvBackwardData(self.geometry, x.shape), ddw, dy)
        return [dx, record(Conv(self.geometry), x, ddw)]
