"""Convolution and transposed convolution, their gradients, and the fully connected layer."""

from collections.abc import Sequence
from math import prod

from numpy.typing import DTypeLike

from plait.core import options
from plait.core.dtypes import BYTES, FLOAT32, FLOAT64, INT8, as_dtype
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape
from plait.graph import views
from plait.graph.call import call
from plait.graph.kinds import cast
from plait.graph.nodes import Recipe, Value
from plait.graph.trace import record
from plait.ops.activation import Fused, Unary, activated, fused
from plait.ops.checks import (
    Blend,
    Padding,
    PerAxis,
    Tensor,
    expect_shape,
    float_type,
    parameter_type,
    spatial_rank,
    type_of,
)
from plait.ops.conv_passes import Conv, ConvBackwardData, ConvBackwardFilter, Geometry
from plait.ops.packed import saturated, through_packing, unpacked_shape
from plait.ops.quantized import LONGEST_INTEGER_SUM


def _per_channel(who: str, name: str, vector: Value, y: Value) -> Value:
    expect_shape(who, name, vector, y.shape[1:2], "one value per output channel")
    return views.broadcast(cast(vector, y.dtype), y.shape, [1])


def _finished(who: str, y: Value, x: Value, bias: Value | None, activation: Unary | None) -> Value:
    """Adds the bias to a product, activates it, and only then rounds it to the type of `x`."""
    if bias is not None:
        parameter_type(who, x, bias=bias)
        y = y + _per_channel(who, "bias", bias, y)
    return cast(activated(y, activation), x.dtype)


def _conv(
    who: str,
    geometry: Geometry,
    activation: Unary | None,
    dtype: str | None,
    packed: bool,
    x: Value,
    w: Value,
    bias: Value | None = None,
    scale: Value | None = None,
) -> Value:
    def integers(x: Value) -> Value:
        sums = _integer_sums(who, geometry, x, w)
        if scale is not None:
            y = _scaled(who, sums, scale, bias, activation)
            return saturated(y, x.dtype if dtype is None else as_dtype(dtype, who))
        if bias is not None or activation is not None:
            raise InvalidArgument(f"{who}: with 8-bit data, bias and activation need scale")
        return sums

    if scale is None and dtype is not None:
        raise InvalidArgument(f"{who}: dtype is the 8-bit type of a scaled result; give scale too")
    if x.dtype in BYTES or packed:
        return through_packing(who, packed, integers, x)
    float_type(who, x=x, w=w)
    if scale is not None:
        raise InvalidArgument(f"{who}: scale is for 8-bit data, and x is {x.dtype}; use blend")
    return _finished(who, record(Conv(geometry), x, w), x, bias, activation)


def _integer_sums(who: str, geometry: Geometry, x: Value, w: Value) -> Value:
    if w.dtype != INT8:
        raise InvalidArgument(
            f"{who}: x is {x.dtype} and w is {w.dtype}; 8-bit data takes int8 filters"
        )
    options.integer(who, "the length of an 8-bit sum", prod(w.shape[1:]), 0, LONGEST_INTEGER_SUM)
    return record(Conv(geometry), x, w)


def _scaled(
    who: str, sums: Value, scale: Value, bias: Value | None, activation: Unary | None
) -> Value:
    for name, vector in ("scale", scale), ("bias", bias):
        if vector is not None and vector.dtype not in (FLOAT32, FLOAT64):
            raise InvalidArgument(f"{who}: {name} is {vector.dtype}; it must be float32 or float64")
    y = cast(sums, FLOAT64)
    y = y * _per_channel(who, "scale", scale, y)
    if bias is not None:
        y = y + _per_channel(who, "bias", bias, y)
    return activated(y, activation)


def _data_gradient(who: str, geometry: Geometry, shape: Shape, w: Value, dy: Value) -> Value:
    geometry.check_dy(who, dy, shape, w.shape)
    return cast(record(ConvBackwardData(geometry, shape), w, dy), float_type(who, w=w, dy=dy))


def _filter_gradient(who: str, geometry: Geometry, shape: Shape, x: Value, dy: Value) -> Value:
    geometry.check_dy(who, dy, x.shape, shape)
    return cast(record(ConvBackwardFilter(geometry, shape), x, dy), float_type(who, x=x, dy=dy))


def _bias_gradient(who: str, dy: Value) -> Value:
    float_type(who, dy=dy)
    spatial_rank(who, "dy", dy.shape)
    return record(views.Sum(views.other_axes(dy.ndim, [1])), dy)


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
    activation: Fused = None,
    scale: Tensor = None,
    dtype: DTypeLike | None = None,
    packed: bool = False,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """Cross-correlates x, (N, C, spatial...), with w, (out, C / groups, spatial...).

    `flip=True` gives true convolution. `math="strict"` forbids Winograd and keeps denormals.
    8-bit data gives int32 sums or, with `scale`, activation(sums * scale + bias) rounded to
    `dtype`, by default that of x. With `packed`, x and the result have a packed layout.
    """
    who = "conv"
    rank = spatial_rank(who, "x", unpacked_shape(who, x, packed))
    geometry = Geometry.checked(who, rank, stride, padding, dilation, groups, flip, math)
    kind = None if dtype is None else as_dtype(dtype, who)
    if kind is not None and kind not in BYTES:
        raise InvalidArgument(f"{who}: dtype is {kind}; it must be int8 or uint8")
    name = None if kind is None else kind.name
    recipe = Recipe(who, _conv, (geometry, fused(who, activation), name, bool(packed)))
    return call(recipe, x, w, optional={"bias": bias, "scale": scale}, out=out, blend=blend)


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
    recipe = Recipe(who, _data_gradient, (geometry, shape), leading_input=1)
    return call(recipe, w, dy, out=out, blend=blend)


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
    shape = options.shape(who, "filter_shape", filter_shape)
    return call(Recipe(who, _filter_gradient, (geometry, shape)), x, dy, out=out, blend=blend)


def conv_backward_bias(dy: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """The gradient of `conv` or `conv_transpose` for its bias: dy summed for each channel."""
    return call(Recipe("conv_backward_bias", _bias_gradient), dy, out=out, blend=blend)


def _conv_transpose(
    who: str,
    geometry: Geometry,
    activation: Unary | None,
    x: Value,
    w: Value,
    bias: Value | None = None,
) -> Value:
    float_type(who, x=x, w=w)
    op = ConvBackwardData(geometry, geometry.transposed_shape(who, x.shape, w.shape))
    return _finished(who, record(op, w, x), x, bias, activation)


def _transposed_data_gradient(who: str, geometry: Geometry, w: Value, dy: Value) -> Value:
    geometry.output_shape(who, dy.shape, w.shape)
    return cast(record(Conv(geometry), dy, w), float_type(who, w=w, dy=dy))


def _transposed_filter_gradient(
    who: str, geometry: Geometry, shape: Shape, x: Value, dy: Value
) -> Value:
    y_shape = geometry.transposed_shape(who, x.shape, shape)
    expect_shape(who, "dy", dy, y_shape, "the forward result")
    return _filter_gradient(who, geometry, shape, dy, x)


def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    math: str = "default",
    activation: Fused = None,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """The adjoint of `conv`. w is (in, out / groups, spatial...)."""
    who = "conv_transpose"
    rank = spatial_rank(who, "the input", type_of(who, x).shape)
    geometry = Geometry.checked(who, rank, stride, padding, dilation, groups, flip, math)
    geometry = geometry.transposed(who, output_padding)
    recipe = Recipe(who, _conv_transpose, (geometry, fused(who, activation)))
    return call(recipe, x, w, optional={"bias": bias}, out=out, blend=blend)


def conv_transpose_backward_data(
    w: Tensor,
    dy: Tensor,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    math: str = "default",
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """The gradient of `conv_transpose` for its input."""
    who = "conv_transpose_backward_data"
    rank = spatial_rank(who, "the input", type_of(who, dy).shape)
    geometry = Geometry.checked(who, rank, stride, padding, dilation, groups, flip, math)
    geometry = geometry.transposed(who, output_padding)
    recipe = Recipe(who, _transposed_data_gradient, (geometry,), leading_input=1)
    return call(recipe, w, dy, out=out, blend=blend)


def conv_transpose_backward_filter(
    x: Tensor,
    dy: Tensor,
    filter_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    math: str = "default",
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """The gradient of `conv_transpose` for its filter."""
    who = "conv_transpose_backward_filter"
    rank = spatial_rank(who, "the input", type_of(who, x).shape)
    geometry = Geometry.checked(who, rank, stride, padding, dilation, groups, flip, math)
    geometry = geometry.transposed(who, output_padding)
    shape = options.shape(who, "filter_shape", filter_shape)
    recipe = Recipe(who, _transposed_filter_gradient, (geometry, shape))
    return call(recipe, x, dy, out=out, blend=blend)


def _linear(who: str, x: Value, w: Value, bias: Value | None = None) -> Value:
    """A convolution with no spatial axes."""
    float_type(who, x=x, w=w)
    if w.ndim != 2 or not w.size or x.shape[-1:] != w.shape[1:]:
        raise InvalidArgument(
            f"{who}: x has shape {x.shape} and w {w.shape}; they must be (..., in) and (out, in), "
            "with the same number of input features"
        )
    rows = views.reshape(x, (prod(x.shape[:-1]), x.shape[-1]))
    y = _finished(who, record(Conv(Geometry()), rows, w), x, bias, None)
    return views.reshape(y, (*x.shape[:-1], w.shape[0]))


def linear(
    x: Tensor, w: Tensor, bias: Tensor = None, *, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """x @ w.T + bias, for x of shape (..., in) and w of shape (out, in)."""
    return call(Recipe("linear", _linear), x, w, optional={"bias": bias}, out=out, blend=blend)
