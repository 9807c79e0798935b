"""The standard layers. Their parameters have PyTorch's names, shapes and first distributions."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from plait import ops
from plait.core import options, seeding
from plait.core.arrays import allocate
from plait.core.dtypes import DType, as_float_dtype, widened
from plait.core.errors import InvalidArgument
from plait.core.layout import Order, Shape, dense_strides
from plait.graph import trace
from plait.graph.state import State
from plait.nn.module import Counter, Module, Parameter, path_of
from plait.ops.checks import Padding, PerAxis, Tensor, type_of
from plait.ops.conv_passes import Geometry, filter_order
from plait.ops.dropout import checked_options


def _uniform(who: str, shape: Shape, fan_in: int, dtype: DType, order: Order | None) -> Parameter:
    """Uniform in +-1 / sqrt(fan_in)."""
    size = math.prod(options.shape(who, "a parameter's shape", shape))
    values = allocate(4 * size, f"{who}: a parameter").view(np.float32)
    seeding.generator().random(dtype=np.float32, out=values)
    values -= 0.5
    values *= 2 / math.sqrt(fan_in)
    # Drawn in memory order, so that the parameter is a plain copy of it.
    steps = [4 * stride for stride in dense_strides(shape, order)]
    laid_out = np.lib.stride_tricks.as_strided(values, shape, steps)
    return Parameter(laid_out.astype(dtype, copy=False), order=order)


class _Weighted(Module):
    def __init__(
        self, shape: Shape, outputs: int, order: Order, bias: bool, dtype: DTypeLike
    ) -> None:
        who = type(self).__name__
        kind, fan_in = as_float_dtype(dtype, who), math.prod(shape[1:])
        has_bias = options.flag(who, "bias", bias)
        self.weight = _uniform(who, shape, fan_in, kind, order)
        self.bias = _uniform(who, (outputs,), fan_in, kind, None) if has_bias else None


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
        who, rank = type(self).__name__, len(kernel) if isinstance(kernel, tuple | list) else 2
        options.integer(who, "the number of spatial axes", rank, 1, 3)
        checked = Geometry.checked(who, rank, stride, padding, dilation, groups, flip, math)
        self.stride, self.padding, self.dilation, self.groups, self.flip, self.math = checked
        inputs = options.integer(who, "in_channels", in_channels)
        outputs = options.integer(who, "out_channels", out_channels)
        if inputs % self.groups or outputs % self.groups:
            raise InvalidArgument(
                f"{who}: groups is {groups}; it must divide in_channels {inputs} and "
                f"out_channels {outputs}"
            )
        first, second = (inputs, outputs) if self._is_transposed else (outputs, inputs)
        shape = (first, second // self.groups, *options.integers(who, "kernel", kernel, rank))
        super().__init__(shape, outputs, filter_order(len(shape)), bias, dtype)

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
        self.output_padding = output_padding

    def forward(self, x: Tensor) -> Tensor:
        extra = self.output_padding
        return ops.conv_transpose(
            x, self.weight, self.bias, output_padding=extra, **self._options(x)
        )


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
        super().__init__((outputs, inputs), outputs, filter_order(2), bias, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class BatchNorm(Module):
    """Normalises each channel: by the batch in training, by running statistics in inference.

    Each step moves the running statistics a fraction `momentum` toward the batch's.
    """

    def __init__(
        self,
        channels: int,
        *,
        eps: float = 1e-5,
        momentum: float = 0.1,
        dtype: DTypeLike = "float32",
    ) -> None:
        ones = np.ones(
            options.integer("BatchNorm", "channels", channels, most=2**31),
            widened(as_float_dtype(dtype, "BatchNorm")),
        )
        self.eps = options.number("BatchNorm", "eps", eps, least=0)
        self.momentum = options.number("BatchNorm", "momentum", momentum, 0, 1)
        self.weight, self.bias = Parameter(ones), Parameter(np.zeros_like(ones))
        self.running_mean, self.running_var = State(np.zeros_like(ones)), State(ones)
        self.num_batches_tracked = Counter(in_state_dict=True)

    def forward(self, x: Tensor) -> Tensor:
        running = ops.Statistics(self.running_mean, self.running_var)
        given = None if self.training else running
        y, batch = ops.batch_norm(x, self.weight, self.bias, eps=self.eps, stats=given)
        if self.training:
            count = math.prod(x.shape) // x.shape[1]
            updated = ops.running_statistics(running, batch, count, factor=self.momentum)
            for state, value in zip(running, updated, strict=True):
                trace.current().assign(state, value)
            self.num_batches_tracked.advance()
        return y


class ReLU(Module):
    """max(x, 0). A NaN stays NaN, or with `propagate_nan=False` becomes 0."""

    def __init__(self, *, propagate_nan: bool = True) -> None:
        self.propagate_nan = options.flag("ReLU", "propagate_nan", propagate_nan)

    def forward(self, x: Tensor) -> Tensor:
        return ops.relu(x, propagate_nan=self.propagate_nan)


class LeakyReLU(Module):
    """max(0, x) + slope * min(0, x)."""

    def __init__(self, slope: float = 0.01) -> None:
        self.slope = options.number("LeakyReLU", "slope", slope)

    def forward(self, x: Tensor) -> Tensor:
        return ops.leaky_relu(x, slope=self.slope)


class ClippedReLU(Module):
    """min(max(x, 0), ceiling)."""

    def __init__(self, ceiling: float = 6.0) -> None:
        self.ceiling = options.number("ClippedReLU", "ceiling", ceiling, least=0)

    def forward(self, x: Tensor) -> Tensor:
        return ops.clipped_relu(x, ceiling=self.ceiling)


class LRN(Module):
    """Local response normalisation across channels."""

    def __init__(
        self, size: int = 5, *, alpha: float = 1e-4, beta: float = 0.75, k: float = 2.0
    ) -> None:
        self.size, self.alpha, self.beta, self.k = size, alpha, beta, k

    def forward(self, x: Tensor) -> Tensor:
        return ops.lrn(x, size=self.size, alpha=self.alpha, beta=self.beta, k=self.k)


class MaxPool(Module):
    """The largest element of each window. `stride` defaults to `window`."""

    def __init__(
        self,
        window: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        propagate_nan: bool = True,
    ) -> None:
        self.window, self.stride, self.padding = window, stride, padding
        self.ceil_mode, self.propagate_nan = ceil_mode, propagate_nan

    def forward(self, x: Tensor) -> Tensor:
        return ops.max_pool(
            x,
            self.window,
            stride=self.stride,
            padding=self.padding,
            ceil_mode=self.ceil_mode,
            propagate_nan=self.propagate_nan,
        )


class AvgPool(Module):
    """The mean of each window's real elements or, with `count_padding`, of padded ones too."""

    def __init__(
        self,
        window: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_padding: bool = False,
    ) -> None:
        self.window, self.stride, self.padding = window, stride, padding
        self.ceil_mode, self.count_padding = ceil_mode, count_padding

    def forward(self, x: Tensor) -> Tensor:
        return ops.avg_pool(
            x,
            self.window,
            stride=self.stride,
            padding=self.padding,
            ceil_mode=self.ceil_mode,
            count_padding=self.count_padding,
        )


class GlobalAvgPool(Module):
    """The mean of each map. The spatial axes stay, with size 1."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.global_avg_pool(x)


class Flatten(Module):
    """Makes each sample one row, in (C, spatial...) order."""

    def forward(self, x: Tensor) -> Tensor:
        shape = type_of("flatten", x).shape
        return ops.reshape(x, (*shape[:1], math.prod(shape[1:])))


class Dropout(Module):
    """In training, keeps each element with probability `keep` and scales it by 1 / keep.

    The layer draws its seed when it is made, and every use in training takes a new mask. Its
    place in the model goes into the seed, so that copies of a block drop different elements.
    """

    def __init__(self, *, keep: float, mask_stride: Sequence[int] | None = None) -> None:
        self.keep, self.mask_stride = checked_options("Dropout", keep, mask_stride)
        self.seed = int(seeding.generator().integers(2**63))
        self.offset = Counter(in_state_dict=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        y = ops.dropout(
            x,
            keep=self.keep,
            seed=self.seed ^ zlib.crc32(path_of(self).encode()),
            offset=self.offset,
            mask_stride=self.mask_stride,
        )
        self.offset.advance()
        return y
