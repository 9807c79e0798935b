"""Activation layers."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from plait import ops
from plait.core import options, seeding
from plait.core.dtypes import as_float_dtype
from plait.core.errors import InvalidArgument
from plait.nn.module import Module
from plait.nn.parts import Parameter, checked_shape
from plait.nn.plain import Plain, Pointwise
from plait.ops.checks import Tensor


class Identity(Pointwise):
    """x."""

    operator = ops.identity


@dataclass(eq=False, kw_only=True)
class ReLU(Pointwise):
    """max(x, 0). A NaN stays NaN, or with `propagate_nan=False` becomes 0."""

    propagate_nan: bool = True
    operator = ops.relu


@dataclass(eq=False)
class LeakyReLU(Pointwise):
    """max(0, x) + slope * min(0, x)."""

    slope: float = 0.01
    operator = ops.leaky_relu


@dataclass(eq=False)
class ClippedReLU(Pointwise):
    """min(max(x, 0), ceiling)."""

    ceiling: float = 6.0
    _: KW_ONLY
    propagate_nan: bool = True
    operator = ops.clipped_relu


@dataclass(eq=False)
class ELU(Pointwise):
    """x where x > 0, else coefficient * (e**x - 1)."""

    coefficient: float = 1.0
    operator = ops.elu


class Sigmoid(Pointwise):
    """1 / (1 + e**-x)."""

    operator = ops.sigmoid


class Tanh(Pointwise):
    """The hyperbolic tangent."""

    operator = ops.tanh


class SiLU(Pointwise):
    """x * sigmoid(x)."""

    operator = ops.silu


@dataclass(eq=False)
class GELU(Pointwise):
    """x times the normal distribution function at x, or its "tanh" form."""

    approximate: str = "none"
    operator = ops.gelu


class FastGELU(Pointwise):
    """x * sigmoid(1.702 x)."""

    operator = ops.fast_gelu


@dataclass(eq=False, kw_only=True)
class Softmax(Plain):
    """Normalises e**x over `axis`: by default the channels or, as "instance", each sample."""

    axis: int | Sequence[int] | None = None
    mode: str = "channel"
    algorithm: str = "accurate"
    operator = ops.softmax


class PReLU(Module):
    """x where x > 0, else a learned slope times x.

    `size` is 1 for one slope, the number of channels, or the shape of a sample.
    """

    def __init__(
        self, size: int | Sequence[int] = 1, *, slope: float = 0.25, dtype: DTypeLike = "float32"
    ) -> None:
        first, kind = options.number("PReLU", "slope", slope), as_float_dtype(dtype, "PReLU")
        self.weight = Parameter(np.full(checked_shape("PReLU", size), first, kind))

    def forward(self, x: Tensor) -> Tensor:
        return ops.prelu(x, self.weight)


class Threshold(Module):
    """p * x where x > t, else q * x, with all three learned.

    `size` is the number of channels, or the shape of a sample.
    """

    def __init__(self, size: int | Sequence[int], *, dtype: DTypeLike = "float32") -> None:
        shape, kind = checked_shape("Threshold", size), as_float_dtype(dtype, "Threshold")
        self.p, self.q, self.t = (
            Parameter(seeding.generator().uniform(low, high, shape).astype(kind))
            for low, high in ((1, 3), (-0.2, -0.001), (-2, 2))
        )

    def forward(self, x: Tensor) -> Tensor:
        return ops.threshold(x, self.p, self.q, self.t)


_BY_NAME: dict[str, Any] = {
    kind.operator.__name__: kind
    for kind in (Identity, ReLU, LeakyReLU, ClippedReLU, ELU, Sigmoid, Tanh, SiLU, GELU, FastGELU)
} | {"prelu": PReLU, "threshold": Threshold}


def activation_layer(
    who: str, activation: Any, channels: int | None, propagate_nan: bool, dtype: DTypeLike
) -> Module:
    """The layer that an `activation=` option names: a name, a name and its option, or a layer."""
    if isinstance(activation, Module):
        return activation
    is_pair = isinstance(activation, tuple | list) and len(activation) == 2
    name, *option = activation if is_pair else ["identity" if activation is None else activation]
    kind = _BY_NAME[options.choice(who, "activation", name, _BY_NAME)]
    if option and kind not in (LeakyReLU, ClippedReLU, ELU, GELU, PReLU):
        raise InvalidArgument(f"{who}: activation {name!r} takes no option")
    settings: dict[str, Any] = {}
    if kind in (ReLU, ClippedReLU):
        settings["propagate_nan"] = propagate_nan
    elif kind in (PReLU, Threshold):
        if channels is None:
            raise InvalidArgument(f"{who}: activation {name!r} needs the number of channels")
        settings = {"dtype": dtype} | ({"slope": option[0]} if option else {})
        option = [channels]
    made: Module = kind(*option, **settings)
    return made
