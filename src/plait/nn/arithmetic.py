"""Layers of arithmetic. Those with two inputs follow a layer that gives a pair."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from plait import ops
from plait.nn.plain import Plain, Pointwise


class Add(Plain):
    """a + b."""

    _operator = ops.add


class Subtract(Plain):
    """a - b."""

    _operator = ops.subtract


class Multiply(Plain):
    """a * b."""

    _operator = ops.multiply


class Divide(Plain):
    """a / b."""

    _operator = ops.divide


class Matmul(Plain):
    """a @ b."""

    _operator = ops.matmul


@dataclass(eq=False)
class Minimum(Plain):
    """The lesser of a and b."""

    _: KW_ONLY
    propagate_nan: bool = True
    _operator = ops.minimum


@dataclass(eq=False)
class Maximum(Plain):
    """The greater of a and b."""

    _: KW_ONLY
    propagate_nan: bool = True
    _operator = ops.maximum


class Absolute(Pointwise):
    """|x|."""

    _operator = ops.absolute


class Sqrt(Pointwise):
    """The square root."""

    _operator = ops.sqrt


class Exp(Pointwise):
    """e**x."""

    _operator = ops.exp


class Log(Pointwise):
    """The natural logarithm."""

    _operator = ops.log


class StopGradient(Pointwise):
    """x, as a constant: no gradient flows back through it."""

    _operator = ops.stop_gradient


@dataclass(eq=False)
class Reduce(Plain):
    """One of the `kind`s of `ops.reduce` over `axes`, by default all."""

    kind: str
    _: KW_ONLY
    axes: int | Sequence[int] | None = None
    keepdims: bool = False
    propagate_nan: bool = True
    _operator = ops.reduce
