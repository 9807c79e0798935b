"""One place for the settings that a model's layers share."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from plait import ops
from plait.core import options, seeding
from plait.core.arrays import Array, as_array
from plait.core.dtypes import as_float_dtype
from plait.core.errors import InvalidArgument
from plait.core.layout import channels_last
from plait.nn.activations import activation_layer
from plait.nn.losses import Loss
from plait.nn.module import Module
from plait.nn.normalization import BatchNorm
from plait.nn.parts import Parameter
from plait.nn.passes import DEVICE, LAYOUT
from plait.nn.pooling import AvgPool, MaxPool
from plait.ops.batch_norm import checked_options
from plait.ops.checks import PerAxis
from plait.ops.conv_passes import MATH_MODES
from plait.runtime.devices import resolve

P = ParamSpec("P")
M = TypeVar("M", bound=Module)

_CHOICES = {
    "layout": ("nchw", "nhwc"),
    "convolution": ("cross_correlation", "convolution"),
    "math": MATH_MODES,
    "pooling": ("average", "average_with_padding", "max"),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Builder:
    """Makes layers and tensors whose options default to its settings.

    `builder.Conv(...)` is `builder.make(nn.Conv, ...)`, and so for every layer of `nn`. With a
    `seed`, it draws from a generator of its own; without, from the one that `plait.seed` sets.
    """

    layout: str = "nchw"
    dtype: DTypeLike = "float32"
    convolution: str = "cross_correlation"
    math: str = "default"
    pooling: str = "average"
    activation: Any = "leaky_relu"
    batch_norm: str = "spatial"
    propagate_nan: bool = True
    device: str = "cpu"
    seed: int | None = None
    _generator: np.random.Generator | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        who, settle = "Builder", functools.partial(object.__setattr__, self)
        for name, choices in _CHOICES.items():
            given = getattr(self, name)
            given = given.lower() if isinstance(given, str) else given
            settle(name, options.choice(who, name, given, choices))
        settle("dtype", as_float_dtype(self.dtype, who))
        settle("propagate_nan", options.flag(who, "propagate_nan", self.propagate_nan))
        checked_options(f"{who}: batch_norm", 0, self.batch_norm)
        resolve(who, self.device)
        if isinstance(self.activation, Module):
            raise InvalidArgument(
                f"{who}: activation is a layer, which every block would share; give a name, or a "
                "name and its option such as ('leaky_relu', 0.2)"
            )
        with seeding.drawing_from(np.random.default_rng(0)):
            activation_layer(who, self.activation, 1, self.propagate_nan, self.dtype)
        if self.seed is not None:
            settle("_generator", np.random.default_rng(seeding.as_seed(who, "seed", self.seed)))

    def make(self, kind: Callable[P, M], /, *args: P.args, **kwargs: P.kwargs) -> M:
        """A layer of any class, your own too.

        Its options `dtype`, `flip`, `math`, `activation`, `propagate_nan` and `count_padding`
        take the builder's settings, unless they are given or their own default is None.
        """
        if not (isinstance(kind, type) and issubclass(kind, Module)) or issubclass(kind, Loss):
            raise InvalidArgument(f"Builder: got {kind!r}; expected a layer's class")
        settings = {
            "dtype": self.dtype,
            "flip": self.convolution == "convolution",
            "math": self.math,
            "activation": self.activation,
            "propagate_nan": self.propagate_nan,
            "count_padding": self.pooling == "average_with_padding",
        } | ({"mode": self.batch_norm} if issubclass(kind, BatchNorm) else {})
        defaults = {name: settings[name] for name in _options(kind, len(args)) if name in settings}
        maker: Any = kind
        with seeding.drawing_from(self._random):
            layer: M = maker(*args, **defaults | kwargs)
        return self._marked(layer)

    def __getattr__(self, name: str) -> Callable[..., Module]:
        kind = getattr(sys.modules["plait.nn"], name, None)
        if not (isinstance(kind, type) and issubclass(kind, Module)) or issubclass(kind, Loss):
            raise AttributeError(f"Builder: there is no setting or layer {name!r}")
        return functools.partial(self.make, kind)

    def Pool(self, window: PerAxis, **options: Any) -> Module:  # noqa: N802
        """`MaxPool` or `AvgPool`, by the pooling mode."""
        kind: Callable[..., Module] = MaxPool if self.pooling == "max" else AvgPool
        return self.make(kind, window, **options)

    def Activation(self, channels: int | None = None) -> Module:  # noqa: N802
        """The activation as a layer. "prelu" and "threshold" need `channels`."""
        with seeding.drawing_from(self._random):
            return self._marked(
                activation_layer(
                    "Builder", self.activation, channels, self.propagate_nan, self.dtype
                )
            )

    def tensor(self, array: Any) -> Array:
        """A copy of an array of (N, C, spatial...), in the builder's type and layout."""
        source = as_array(np.array(array) if isinstance(array, list) else array, "tensor")
        if self.layout == "nhwc":
            source = source.transpose(channels_last(source.ndim))
        return np.array(source, self.dtype, order="C")

    def zeros(self, shape: Sequence[int]) -> Array:
        """Like `tensor`, for a shape of (N, C, spatial...)."""
        return self.tensor(np.broadcast_to(0.0, options.shape("zeros", "shape", shape)))

    def random_normal(self, shape: Sequence[int], *, mean: float = 0.0, std: float = 1.0) -> Array:
        """Like `zeros`, with new normal values at each call."""
        return self.tensor(ops.random_normal(shape, mean=mean, std=std, **self._stream()))

    def random_uniform(self, shape: Sequence[int], *, low: float = 0.0, high: float = 1.0) -> Array:
        """Like `zeros`, with new values in [low, high) at each call."""
        return self.tensor(ops.random_uniform(shape, low=low, high=high, **self._stream()))

    def parameter(self, array: Any) -> Parameter:
        """A parameter of the builder's type. Unlike `tensor`, it keeps the order of the axes."""
        return Parameter(as_array(array, "parameter").astype(self.dtype))

    @property
    def _random(self) -> np.random.Generator:
        return self._generator or seeding.generator()

    def _stream(self) -> dict[str, Any]:
        return {"seed": int(self._random.integers(2**63)), "dtype": self.dtype}

    def _marked(self, layer: M) -> M:
        setattr(layer, LAYOUT, self.layout)
        setattr(layer, DEVICE, self.device)
        return layer


def _options(kind: type, positional: int) -> Iterator[str]:
    """The options that a builder may fill in: those with a default other than None.

    The first `positional` ones are given already. With **keywords, a base's options count too.
    """
    for base in kind.__mro__[:-1]:
        if "__init__" not in vars(base):
            continue
        _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        for n, parameter in enumerate(parameters):
            is_open = parameter.kind == parameter.KEYWORD_ONLY or (
                parameter.kind == parameter.POSITIONAL_OR_KEYWORD and n >= positional
            )
            has_default = parameter.default is not None and parameter.default is not parameter.empty
            if is_open and has_default:
                yield parameter.name
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            return
