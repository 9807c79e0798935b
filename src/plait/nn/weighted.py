"""Layers with filters. Parameters are named, shaped and initialised as in PyTorch."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from plait import ops
from plait.core import options, seeding
from plait.core.arrays import allocate
from plait.core.dtypes import DType, as_float_dtype
from plait.core.errors import InvalidArgument
from plait.core.layout import Order, Shape, dense_strides
from plait.nn.module import Module
from plait.nn.parts import Parameter
from plait.nn.sizes import kernel_sizes
from plait.ops.checks import Padding, PerAxis, Tensor, type_of
from plait.ops.conv_passes import Geometry, filter_order


def uniform_weights(
    who: str, shape: Shape, bound: float, dtype: DType, order: Order | None
) -> Parameter:
    """Uniform from -bound to bound."""
    size = math.prod(options.shape(who, "a parameter's shape", shape))
    values = allocate(4 * size, f"{who}: a parameter").view(np.float32)
    seeding.generator().random(dtype=np.float32, out=values)
    values -= 0.5
    values *= 2 * bound
    # Drawn in memory order, so that the parameter is a plain copy of it.
    steps = [4 * stride for stride in dense_strides(shape, order)]
    laid_out = np.lib.stride_tricks.as_strided(values, shape, steps)
    return Parameter(laid_out.astype(dtype, copy=False), order=order)


class _Weighted(Module):
    def __init__(self, shape: Shape, outputs: int, bias: bool, dtype: DTypeLike) -> None:
        who = type(self).__name__
        kind, bound = as_float_dtype(dtype, who), 1 / math.sqrt(math.prod(shape[1:]))
        has_bias = options.flag(who, "bias", bias)
        self.weight = uniform_weights(who, shape, bound, kind, filter_order(len(shape)))
        self.bias = uniform_weights(who, (outputs,), bound, kind, None) if has_bias else None


class Conv(_Weighted):
    """Convolution. One integer as `kernel` means 2-D; a tuple gives 1 to 3 spatial axes."""

    _is_transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        flip: bool = False,
        math: str = "default",
        dtype: DTypeLike = "float32",
    ) -> None:
        who = type(self).__name__
        sizes = kernel_sizes(who, kernel)
        checked = Geometry.checked(who, len(sizes), stride, padding, dilation, groups, flip, math)
        self.stride, self.padding, self.dilation, self.groups, self.flip, self.math = checked
        inputs = options.integer(who, "in_channels", in_channels)
        outputs = options.integer(who, "out_channels", out_channels)
        if inputs % self.groups or outputs % self.groups:
            raise InvalidArgument(
                f"{who}: groups is {groups}; it must divide in_channels {inputs} and "
                f"out_channels {outputs}"
            )
        first, second = (inputs, outputs) if self._is_transposed else (outputs, inputs)
        super().__init__((first, second // self.groups, *sizes), outputs, bias, dtype)

    def _options(self, x: Tensor) -> dict[str, Any]:
        if len(type_of("conv", x).shape) != len(self.weight.shape):
            raise InvalidArgument(
                f"conv: x has shape {x.shape}; it must be (N, C, ...) with "
                f"{len(self.weight.shape) - 2} spatial axes, like the filter {self.weight.shape}"
            )
        return {name: getattr(self, name) for name in Geometry._fields}

    def forward(self, x: Tensor) -> Tensor:
        return ops.conv(x, self.weight, self.bias, **self._options(x))


class ConvTranspose(Conv):
    """Transposed convolution. It takes `Conv`'s options, and `output_padding`."""

    _is_transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: PerAxis,
        *,
        output_padding: PerAxis = 0,
        **settings: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel, **settings)
        self.output_padding = options.integers(
            "ConvTranspose", "output_padding", output_padding, len(self.stride), least=0
        )

    def forward(self, x: Tensor) -> Tensor:
        settings: dict[str, Any] = self._options(x) | {"output_padding": self.output_padding}
        return ops.conv_transpose(x, self.weight, self.bias, **settings)


class Linear(_Weighted):
    """x @ weight.T + bias."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        dtype: DTypeLike = "float32",
    ) -> None:
        inputs = options.integer("Linear", "in_features", in_features)
        outputs = options.integer("Linear", "out_features", out_features)
        super().__init__((outputs, inputs), outputs, bias, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)
