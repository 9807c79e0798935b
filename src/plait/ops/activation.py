"""Activation functions and their gradients."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from plait.core import options
from plait.core.errors import InvalidArgument
from plait.graph.call import call
from plait.graph.formula import Term, where
from plait.graph.kinds import Elementwise
from plait.graph.nodes import Gradients, Node, Value
from plait.graph.trace import record
from plait.ops.checks import Blend, Tensor, expect_shape, float_type

# The activation that another operator fuses: a name, or a name and the value of its one option.
Fused: TypeAlias = str | tuple[str, Any] | None


@dataclass(frozen=True)
class Unary(Elementwise):
    """A function of one float."""

    is_smooth = True

    @property
    def keeps_sign(self) -> bool:
        """Whether `backward` may be given y for x. A step then stores one tensor, not two."""
        return False

    @abstractmethod
    def backward(self, dy: Term, x: Term) -> Term: ...

    def check(self, x: Value) -> None:
        float_type(self.name, x=x)

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        saved = node.outputs if self.keeps_sign else node.inputs
        return [record(Backward(self), *grads, *saved)]


@dataclass(frozen=True)
class Backward(Elementwise):
    forward: Unary
    is_smooth = True

    @property
    def name(self) -> str:
        return f"{self.forward.name}_backward"

    def check(self, dy: Value, x: Value) -> None:
        float_type(self.name, dy=dy, x=x)
        expect_shape(self.name, "dy", dy, x.shape, "like x")

    def formula(self, dy: Term, x: Term) -> Term:
        return self.forward.backward(dy, x)

    @property
    def repeated(self) -> Elementwise | None:
        return self.forward if isinstance(self.forward, Gelu | Gated) else None


@dataclass(frozen=True)
class _FromOutput(Elementwise):
    """The gradient of sigmoid or tanh from the result y, since an in-place call overwrites x."""

    is_tanh: bool
    is_smooth = True

    @property
    def name(self) -> str:
        return "tanh_backward" if self.is_tanh else "sigmoid_backward"

    def check(self, y: Value, dy: Value) -> None:
        float_type(self.name, y=y, dy=dy)
        expect_shape(self.name, "dy", dy, y.shape, "like y")

    def formula(self, y: Term, dy: Term) -> Term:
        return dy * ((1 + y if self.is_tanh else y) * (1 - y))


class Identity(Unary):
    def formula(self, x: Term) -> Term:
        return x

    def backward(self, dy: Term, x: Term) -> Term:
        return dy


@dataclass(frozen=True)
class Relu(Unary):
    propagate_nan: bool = True

    @property
    def keeps_sign(self) -> bool:
        return True

    def formula(self, x: Term) -> Term:
        return where(x < 0, 0, x) if self.propagate_nan else where(x > 0, x, 0)

    def backward(self, dy: Term, x: Term) -> Term:
        return where(x <= 0, 0, dy) if self.propagate_nan else where(x > 0, dy, 0)


@dataclass(frozen=True)
class ClippedRelu(Relu):
    ceiling: float = 6.0

    @property
    def keeps_sign(self) -> bool:
        # In a 16-bit y, any other ceiling could round down, and clipped elements would be missed.
        return self.ceiling.is_integer() and self.ceiling <= 256

    def formula(self, x: Term) -> Term:
        y = super().formula(x)
        return where(y > self.ceiling, self.ceiling, y)

    def backward(self, dy: Term, x: Term) -> Term:
        return where(x >= self.ceiling, 0, super().backward(dy, x))


@dataclass(frozen=True)
class LeakyRelu(Unary):
    slope: float

    @property
    def keeps_sign(self) -> bool:
        # Above 0, y is x. Elsewhere y is at most 0, unless the slope is negative.
        return self.slope >= 0

    def formula(self, x: Term) -> Term:
        return where(x > 0, x, x * self.slope)

    def backward(self, dy: Term, x: Term) -> Term:
        return where(x > 0, dy, dy * self.slope)


@dataclass(frozen=True)
class Elu(Unary):
    coefficient: float

    def formula(self, x: Term) -> Term:
        return where(x > 0, x, x.expm1() * self.coefficient)

    def backward(self, dy: Term, x: Term) -> Term:
        return where(x > 0, dy, dy * (x.exp() * self.coefficient))


def _sigmoid(x: Term) -> Term:
    return 1 / ((-x).exp() + 1)


def _sigmoid_slope(x: Term) -> Term:
    """s (1 - s), in a form that does not cancel where s is near 1."""
    small = (-abs(x)).exp()
    return small / ((small + 1) * (small + 1))


class Sigmoid(Unary):
    def formula(self, x: Term) -> Term:
        return _sigmoid(x)

    def backward(self, dy: Term, x: Term) -> Term:
        return dy * _sigmoid_slope(x)


class Tanh(Unary):
    def formula(self, x: Term) -> Term:
        return x.tanh()

    def backward(self, dy: Term, x: Term) -> Term:
        return dy * (_sigmoid_slope(x * 2) * 4)


@dataclass(frozen=True)
class Gated(Unary):
    """x * sigmoid(a x + b x**3). SiLU and both approximations of GELU have this form."""

    title: str
    a: float
    b: float = 0.0

    @property
    def name(self) -> str:
        return self.title

    def _gate(self, x: Term) -> Term:
        return x * (x * x).fma(self.b, self.a) if self.b else x * self.a

    def formula(self, x: Term) -> Term:
        return x / ((-self._gate(x)).exp() + 1)

    def backward(self, dy: Term, x: Term) -> Term:
        gate, slope = self._gate(x), _sigmoid_slope(self._gate(x))
        steepness = x * (x * x).fma(3 * self.b, self.a) if self.b else gate
        return dy * (_sigmoid(gate) + where(slope.eq(0), 0, slope * steepness))


class Gelu(Unary):
    def _normal(self, x: Term) -> tuple[Term, Term]:
        """The normal distribution function, and e**(-x**2 / 2)."""
        bell = (x * -0.5 * x).decay()
        tail = (abs(x) * math.sqrt(0.5)).erfcx() * (bell * 0.5)
        return where(x < 0, tail, 1 - tail), bell

    def formula(self, x: Term) -> Term:
        return x * self._normal(x)[0]

    def backward(self, dy: Term, x: Term) -> Term:
        cdf, bell = self._normal(x)
        return dy * (x * (1 / math.sqrt(2 * math.pi))).fma(bell, cdf)


_SILU, _FAST_GELU = Gated("silu", 1.0), Gated("fast_gelu", 1.702)
_TANH_GELU = Gated("gelu", 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715)


def _relu(who: str, propagate_nan: Any = True) -> Unary:
    return Relu(options.flag(who, "propagate_nan", propagate_nan))


def _clipped_relu(who: str, ceiling: Any = 6.0, propagate_nan: Any = True) -> Unary:
    flag = options.flag(who, "propagate_nan", propagate_nan)
    return ClippedRelu(flag, options.number(who, "ceiling", ceiling, least=0))


def _leaky_relu(who: str, slope: Any = 0.01) -> Unary:
    return LeakyRelu(options.number(who, "slope", slope))


def _elu(who: str, coefficient: Any = 1.0) -> Unary:
    return Elu(options.number(who, "coefficient", coefficient))


def _gelu(who: str, approximate: Any = "none") -> Unary:
    is_exact = options.choice(who, "approximate", approximate, ("none", "tanh")) == "none"
    return Gelu() if is_exact else _TANH_GELU


_WITH_OPTION: dict[str, Callable[..., Unary]] = {
    "leaky_relu": _leaky_relu,
    "clipped_relu": _clipped_relu,
    "elu": _elu,
    "gelu": _gelu,
}
_PLAIN = {op.name: op for op in (Identity(), Relu(), Sigmoid(), Tanh(), _SILU, _FAST_GELU)}


def fused(who: str, activation: Fused) -> Unary | None:
    """The activation that an `activation=` option names."""
    if activation is None:
        return None
    given: Any = activation
    name, *option = given if isinstance(given, tuple | list) and len(given) == 2 else [given]
    if options.choice(who, "activation", name, [*_WITH_OPTION, *_PLAIN]) in _WITH_OPTION:
        return _WITH_OPTION[name](who, *option)
    if option:
        raise InvalidArgument(f"{who}: activation {name!r} takes no option")
    return _PLAIN[name]


def activated(x: Value, activation: Unary | None) -> Value:
    return x if activation is None else record(activation, x)


def identity(x: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """x itself. Use it with `out` to copy or convert, and with `blend` to scale and add."""
    return call(Identity(), x, out=out, blend=blend)


def relu(
    x: Tensor, *, propagate_nan: bool = True, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """max(x, 0). A NaN stays NaN, or with `propagate_nan=False` becomes 0."""
    return call(_relu("relu", propagate_nan), x, out=out, blend=blend)


def relu_backward(
    dy: Tensor, x: Tensor, *, propagate_nan: bool = True, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """dy where x > 0, else 0. The forward result may be given for `x`."""
    return call(Backward(_relu("relu_backward", propagate_nan)), dy, x, out=out, blend=blend)


def leaky_relu(
    x: Tensor, *, slope: float = 0.01, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """max(0, x) + slope * min(0, x), for any slope."""
    return call(_leaky_relu("leaky_relu", slope), x, out=out, blend=blend)


def leaky_relu_backward(
    dy: Tensor, x: Tensor, *, slope: float = 0.01, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """dy where x > 0, else slope * dy. Unless the slope is negative, y may be given for `x`."""
    return call(Backward(_leaky_relu("leaky_relu_backward", slope)), dy, x, out=out, blend=blend)


def clipped_relu(
    x: Tensor,
    *,
    ceiling: float = 6.0,
    propagate_nan: bool = True,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """min(max(x, 0), ceiling)."""
    return call(_clipped_relu("clipped_relu", ceiling, propagate_nan), x, out=out, blend=blend)


def clipped_relu_backward(
    dy: Tensor,
    x: Tensor,
    *,
    ceiling: float = 6.0,
    propagate_nan: bool = True,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """dy where 0 < x < ceiling, else 0."""
    op = Backward(_clipped_relu("clipped_relu_backward", ceiling, propagate_nan))
    return call(op, dy, x, out=out, blend=blend)


def elu(x: Tensor, *, coefficient: float = 1.0, out: Tensor = None, blend: Blend = None) -> Tensor:
    """x where x > 0, else coefficient * (e**x - 1)."""
    return call(_elu("elu", coefficient), x, out=out, blend=blend)


def elu_backward(
    dy: Tensor, x: Tensor, *, coefficient: float = 1.0, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """The gradient of `elu`."""
    return call(Backward(_elu("elu_backward", coefficient)), dy, x, out=out, blend=blend)


def sigmoid(x: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """1 / (1 + e**-x)."""
    return call(Sigmoid(), x, out=out, blend=blend)


def sigmoid_backward(y: Tensor, dy: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """dy * y * (1 - y), from the forward result y."""
    return call(_FromOutput(is_tanh=False), y, dy, out=out, blend=blend)


def tanh(x: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """The hyperbolic tangent."""
    return call(Tanh(), x, out=out, blend=blend)


def tanh_backward(y: Tensor, dy: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """dy * (1 - y**2), from the forward result y."""
    return call(_FromOutput(is_tanh=True), y, dy, out=out, blend=blend)


def silu(x: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """x * sigmoid(x)."""
    return call(_SILU, x, out=out, blend=blend)


def silu_backward(dy: Tensor, x: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """The gradient of `silu`."""
    return call(Backward(_SILU), dy, x, out=out, blend=blend)


def gelu(
    x: Tensor, *, approximate: str = "none", out: Tensor = None, blend: Blend = None
) -> Tensor:
    """x times the normal distribution function at x; `approximate="tanh"` gives the tanh form."""
    return call(_gelu("gelu", approximate), x, out=out, blend=blend)


def gelu_backward(
    dy: Tensor, x: Tensor, *, approximate: str = "none", out: Tensor = None, blend: Blend = None
) -> Tensor:
    """The gradient of `gelu`."""
    return call(Backward(_gelu("gelu_backward", approximate)), dy, x, out=out, blend=blend)


def fast_gelu(x: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """x * sigmoid(1.702 x)."""
    return call(_FAST_GELU, x, out=out, blend=blend)


def fast_gelu_backward(dy: Tensor, x: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """The gradient of `fast_gelu`."""
    return call(Backward(_FAST_GELU), dy, x, out=out, blend=blend)
