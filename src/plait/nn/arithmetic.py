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
