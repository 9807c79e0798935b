"""Convolution blocks. One integer as `kernel` means 2-D; a tuple gives 1 to 3 spatial axes."""

import functools
from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from plait import ops
from plait.core import options
from plait.core.errors import InvalidArgument
from plait.nn.activations import activation_layer
from plait.nn.module import Module
from plait.nn.plain import Pointwise
from plait.nn.sizes import kernel_sizes
from plait.nn.weighted import Conv, ConvTranspose
from plait.ops.checks import PerAxis, Tensor


class Output(Conv):
    """Convolution and bias, with no activation: a model's last block. It takes `Conv`'s options."""


class Vanilla(Conv):
    """Convolution, bias and activation. It takes `Conv`'s options.

    `activation` is a name, a name and its option such as ("leaky_relu", 0.2), a layer, or None.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: PerAxis,
        *,
        activation: Any = "leaky_relu",
        propagate_nan: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel, **settings)
        self.activation = activation_layer(
            "Vanilla", activation, out_channels, propagate_nan, self.weight.dtype
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(super().forward(x))


class _Branched(Module):
    """activation(concat(branches)): convolutions of one kernel size and growing dilation."""

    _stride = 2
    _is_transposed = False

    def __init__(
        self,
        in_channels: int,
        channels: Sequence[int],
        kernel: PerAxis,
        *,
        offset: PerAxis | None = None,
        activation: Any = "leaky_relu",
        propagate_nan: bool = True,
        flip: bool = False,
        math: str = "default",
        dtype: DTypeLike = "float32",
    ) -> None:
        who, kind = type(self).__name__, ConvTranspose if self._is_transposed else Conv
        if not isinstance(channels, tuple | list) or not channels:
            raise InvalidArgument(
                f"{who}: channels is {channels!r}; it must list each branch's, such as (16, 16, 8)"
            )
        widths = options.integers(who, "a branch's channels", channels, len(channels))
        inputs = options.integer(who, "in_channels", in_channels)
        sizes = kernel_sizes(who, kernel)
        usual = tuple(f % 2 - 1 for f in sizes)
        offsets = options.integers(
            who, "offset", usual if offset is None else offset, len(sizes), least=None
        )
        branch = functools.partial(kind, stride=self._stride, flip=flip, math=math, dtype=dtype)
        self.convs = []
        for i, width in enumerate(widths):
            dilation = [i + 1 if f % 2 else 2 * i + (2 if self._stride == 1 else 1) for f in sizes]
            axes = zip(sizes, dilation, offsets, strict=True)
            padding = tuple(((f - 1) * d + 1 + shift) // 2 for f, d, shift in axes)
            if min(padding) < 0:
                raise InvalidArgument(
                    f"{who}: kernel {sizes} with offset {offsets} gives branch {i} the padding "
                    f"{padding}; it cannot be negative"
                )
            self.convs.append(branch(inputs, width, sizes, padding=padding, dilation=dilation))
        self.activation = activation_layer(who, activation, sum(widths), propagate_nan, dtype)

    def forward(self, x: Tensor) -> Tensor:
        # Applied before the concat, the activation fuses into each branch's kernel.
        if isinstance(self.activation, Pointwise):
            return ops.concat([self.activation(conv(x)) for conv in self.convs])
        return self.activation(ops.concat([conv(x) for conv in self.convs]))


class Compression(_Branched):
    """Convolutions of growing dilation at stride 2, side by side, with their channels joined.

    A side n becomes (n - 1) // 2 + 1, or n // 2 with an even kernel. `channels` lists each branch's
    output channels. `offset` shifts the padding: by default 0, or -1 with an even kernel.
    """


class Decompression(_Branched):
    """`Compression` transposed. A side n becomes 2n - 1, or 2n with an even kernel."""

    _is_transposed = True


class Neutral(_Branched):
    """Dilated branches that keep the size. It takes `Compression`'s options, and `transposed`."""

    _stride = 1

    def __init__(
        self,
        in_channels: int,
        channels: Sequence[int],
        kernel: PerAxis,
        *,
        transposed: bool = False,
        **settings: Any,
    ) -> None:
        self._is_transposed = options.flag("Neutral", "transposed", transposed)
        super().__init__(in_channels, channels, kernel, **settings)
