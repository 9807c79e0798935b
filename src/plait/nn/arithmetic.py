"""Layers of arithmetic. Those with two inputs follow a layer that gives a pair."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from plait import ops
from plait.nn.plain import Plain, Pointwise


class Add(Plain):
    """a + b."""

    operator = ops.add


class Subtract(Plain):
    """a - b."""

    operator = ops.subtract


class Multiply(Plain):
    """a * b."""

    operator = ops.multiply


class Divide(Plain):
    """a / b."""

    operator = ops.divide


class Matmul(Plain):
    """a @ b."""

    operator = ops.matmul


@dataclass(eq=False, kw_only=True)
class Minimum(Plain):
    """The lesser of a and b."""

    propagate_nan: bool = True
    operator = ops.minimum


@dataclass(eq=False, kw_only=True)
class Maximum(Plain):
    """The greater of a and b."""

    propagate_nan: bool = True
    operator = ops.maximum


class Absolute(Pointwise):
    """|x|."""

    operator = ops.absolute


class Sqrt(Pointwise):
    """The square root."""

    operator = ops.sqrt


class Exp(Pointwise):
    """e**x."""

    operator = ops.exp


class Log(Pointwise):
    """The natural logarithm."""

    operator = ops.log


class Power(Plain):
    """a**b."""

    operator = ops.power


class FloorDivide(Plain):
    """a // b, of integers."""

    operator = ops.floor_divide


class Remainder(Plain):
    """a % b, of integers."""

    operator = ops.remainder


class Negative(Pointwise):
    """-x."""

    operator = ops.negative


class Rsqrt(Pointwise):
    """1 / sqrt(x)."""

    operator = ops.rsqrt


class Sin(Pointwise):
    """The sine."""

    operator = ops.sin


class Cos(Pointwise):
    """The cosine."""

    operator = ops.cos


class Floor(Pointwise):
    """The greatest whole number that is at most x."""

    operator = ops.floor


class Erf(Pointwise):
    """The error function."""

    operator = ops.erf


class StopGradient(Pointwise):
    """x, as a constant: no gradient flows back through it."""

    operator = ops.stop_gradient


@dataclass(eq=False)
class Reduce(Plain):
    """One of the `kind`s of `ops.reduce` over `axes`, by default all."""

    kind: str
    _: KW_ONLY
    axes: int | Sequence[int] | None = None
    keepdims: bool = False
    propagate_nan: bool = True
    operator = ops.reduce


@dataclass(eq=False, kw_only=True)
class VectorNorm(Plain):
    """The norm of that `order` over `axes`, by default all."""

    order: float = 2
    axes: int | Sequence[int] | None = None
    keepdims: bool = False
    operator = ops.vector_norm


@dataclass(eq=False, kw_only=True)
class Cumsum(Plain):
    """Running sums along `axis`."""

    axis: int = -1
    operator = ops.cumsum
