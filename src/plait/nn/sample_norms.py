"""Layers that normalise each sample by itself, and so do the same in training and inference."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from plait import ops
from plait.core import options
from plait.core.dtypes import as_float_dtype, widened
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape
from plait.nn.module import Module
from plait.nn.parts import Parameter, checked_shape
from plait.ops.checks import PerAxis, Tensor, type_of


class _Affine(Module):
    """`weight` starts at 1 and `bias` at 0. Beside 16-bit data they are float32."""

    def __init__(
        self, size: int | Sequence[int], affine: bool, bias: bool, dtype: DTypeLike
    ) -> None:
        who = type(self).__name__
        self.size, kind = checked_shape(who, size), widened(as_float_dtype(dtype, who))
        if not self.size:
            raise InvalidArgument(f"{who}: size is {size!r}; it needs at least one axis")
        has_weight = options.flag(who, "affine", affine)
        has_bias = options.flag(who, "bias", bias) and has_weight
        self.weight = Parameter(np.ones(self.size, kind)) if has_weight else None
        self.bias = Parameter(np.zeros(self.size, kind)) if has_bias else None

    def _matching(self, x: Tensor, axis: PerAxis | None) -> Shape:
        """The given axes of x, by default the last ones, which must have the layer's size."""
        who, shape = type(self).__name__, type_of(type(self).__name__, x).shape
        last = tuple(range(len(shape))[-len(self.size) :])
        axes = last if axis is None else options.axis_numbers(who, axis, len(shape))
        if tuple(shape[axis] for axis in axes) != self.size:
            raise InvalidArgument(
                f"{who}: x has shape {shape}; its axes {axes} must be {self.size}"
            )
        return axes


class LayerNorm(_Affine):
    """Normalises over the last axes, whose shape is `size`; or with `axis=1`, over the channels."""

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        axis: PerAxis | None = None,
        eps: float = 1e-5,
        affine: bool = True,
        bias: bool = True,
        dtype: DTypeLike = "float32",
    ) -> None:
        super().__init__(size, affine, bias, dtype)
        self.axis, self.eps = axis, options.number("LayerNorm", "eps", eps, least=0)

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self._matching(x, self.axis), eps=self.eps)


class RMSNorm(_Affine):
    """Divides by the root mean square over the last axes, whose shape is `size`, or over `axis`."""

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        axis: PerAxis | None = None,
        eps: float | None = None,
        affine: bool = True,
        dtype: DTypeLike = "float32",
    ) -> None:
        super().__init__(size, affine, False, dtype)
        self.axis = axis
        self.eps = None if eps is None else options.number("RMSNorm", "eps", eps, least=0)

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self._matching(x, self.axis), eps=self.eps)


class GroupNorm(_Affine):
    """Normalises each of `groups` groups of a sample's channels."""

    def __init__(
        self,
        groups: int,
        channels: int,
        *,
        eps: float = 1e-5,
        affine: bool = True,
        dtype: DTypeLike = "float32",
    ) -> None:
        who = "GroupNorm"
        super().__init__(options.integer(who, "channels", channels), affine, True, dtype)
        self.groups = options.integer(who, "groups", groups)
        self.eps = options.number(who, "eps", eps, least=0)
        if channels % groups:
            raise InvalidArgument(f"{who}: groups is {groups}; it must divide channels {channels}")

    def forward(self, x: Tensor) -> Tensor:
        self._matching(x, 1)
        return ops.group_norm(x, self.weight, self.bias, groups=self.groups, eps=self.eps)


class InstanceNorm(_Affine):
    """Normalises each map. As in PyTorch, it has no parameters unless `affine` is set."""

    def __init__(
        self,
        channels: int,
        *,
        eps: float = 1e-5,
        affine: bool = False,
        dtype: DTypeLike = "float32",
    ) -> None:
        super().__init__(options.integer("InstanceNorm", "channels", channels), affine, True, dtype)
        self.eps = options.number("InstanceNorm", "eps", eps, least=0)

    def forward(self, x: Tensor) -> Tensor:
        self._matching(x, 1)
        return ops.instance_norm(x, self.weight, self.bias, eps=self.eps)
