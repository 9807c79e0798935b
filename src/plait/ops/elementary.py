"""Elementary functions: roots, powers, logarithms, sines and their relatives."""

import math
from collections.abc import Sequence

import numpy as np

from plait.core.dtypes import FLOAT64, FLOATS, INT64
from plait.core.errors import InvalidArgument
from plait.graph.call import call
from plait.graph.formula import Term, where
from plait.graph.kinds import Map, cast, wide
from plait.graph.nodes import Recipe, Value
from plait.graph.trace import record, record_all
from plait.ops.activation import Unary
from plait.ops.arithmetic import Binary, Multiply
from plait.ops.checks import Blend, Tensor
from plait.ops.promotion import operands, promoted


class Sqrt(Unary):
    def formula(self, x: Term) -> Term:
        return x.sqrt()

    def backward(self, dy: Term, x: Term) -> Term:
        return dy * 0.5 / x.sqrt()


class Exp(Unary):
    def formula(self, x: Term) -> Term:
        return x.exp()

    def backward(self, dy: Term, x: Term) -> Term:
        return dy * x.exp()


class Log(Unary):
    def formula(self, x: Term) -> Term:
        return x.log()

    def backward(self, dy: Term, x: Term) -> Term:
        return dy / x


class Absolute(Unary):
    def check(self, x: Value) -> None:
        """It takes integers too."""

    def formula(self, x: Term) -> Term:
        return abs(x) if x.dtype in FLOATS else where(x < 0, -x, x)

    def backward(self, dy: Term, x: Term) -> Term:
        return where(x > 0, dy, where(x < 0, -dy, 0))


class Rsqrt(Unary):
    def formula(self, x: Term) -> Term:
        return 1 / x.sqrt()

    def backward(self, dy: Term, x: Term) -> Term:
        y = self.formula(x)
        return dy * -0.5 * y * y * y


class Sin(Unary):
    def formula(self, x: Term) -> Term:
        return x.sin()

    def backward(self, dy: Term, x: Term) -> Term:
        return dy * x.cos()


class Cos(Unary):
    def formula(self, x: Term) -> Term:
        return x.cos()

    def backward(self, dy: Term, x: Term) -> Term:
        return -dy * x.sin()


class Floor(Unary):
    def formula(self, x: Term) -> Term:
        return x.floor()

    def backward(self, dy: Term, x: Term) -> Term:
        return dy.like(0)


class Erf(Unary):
    def formula(self, x: Term) -> Term:
        wide = x.cast(FLOAT64)
        # Near 0 the subtraction cancels, and a short series takes over.
        series = wide * (wide * wide).fma((wide * wide).fma(1 / 10, -1 / 3), 1)
        far = 1 - abs(wide).erfcx() * (-wide * wide).decay()
        far = where(wide < 0, -far, far)
        return where(abs(wide) < 2.0**-8, series * (2 / math.sqrt(math.pi)), far).cast(x.dtype)

    def backward(self, dy: Term, x: Term) -> Term:
        return dy * (-(x * x)).exp() * (2 / math.sqrt(math.pi))


class Power(Binary):
    def formula(self, a: Term, b: Term) -> Term:
        return raised(a, b)

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        da, db = record_all(Map(_power_backward), dy, a, b, y)
        return da, db


def raised(a: Term, b: Term) -> Term:
    """a**b, with the special cases of C's pow. The logarithm is taken in float64."""
    base, exponent = a.cast(FLOAT64), b.cast(FLOAT64)
    size = where(abs(base).eq(1) & exponent.eq(exponent), 1, (abs(base).log() * exponent).exp())
    is_whole = exponent.floor().eq(exponent)
    is_odd = is_whole & (exponent * 0.5).floor().ne(exponent * 0.5)
    signed = where(is_odd & (base.bits(INT64) < 0), -size, size)
    has_no_root = (base < 0) & (base > -math.inf) & ~is_whole
    return where(exponent.eq(0) | base.eq(1), 1, where(has_no_root, math.nan, signed)).cast(a.dtype)


def _power_backward(dy: Term, a: Term, b: Term, y: Term) -> Sequence[Term]:
    da = where(b.eq(0), 0, dy * b * raised(a, b.cast(FLOAT64) - 1))
    return da, where(a.eq(0) & (b >= 0), 0, dy * y * a.log())


def _power(who: str, a: Value, b: Value) -> Value:
    a, b = promoted(who, a, b)
    if a.dtype not in FLOATS:
        raise InvalidArgument(
            f"{who}: the operands are {a.dtype}; an integer can be raised only to a positive "
            "Python integer, or to a float. Cast one to a float type"
        )
    return record(Power(), a, b)


def _by_squaring(who: str, exponent: int, x: Value) -> Value:
    x = x if x.dtype.kind != "b" else cast(x, INT64)
    result = base = wide(x)
    for bit in f"{exponent:b}"[1:]:
        result = record(Multiply(), result, result)
        result = record(Multiply(), result, base) if bit == "1" else result
    return cast(result, x.dtype)


def power(a: Tensor, b: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """a**b. An integer can be raised only to a positive Python integer, or to a float."""
    who = "power"
    if isinstance(b, int | np.integer) and 0 < int(b) < 2**63:
        return call(Recipe(who, _by_squaring, (int(b),), in_place=True), a, out=out, blend=blend)
    return call(Recipe(who, _power, in_place=True), *operands(who, a, b), out=out, blend=blend)


def sqrt(x: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """The square root."""
    return call(Sqrt(), x, out=out, blend=blend)


def exp(x: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """e**x."""
    return call(Exp(), x, out=out, blend=blend)


def log(x: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """The natural logarithm."""
    return call(Log(), x, out=out, blend=blend)


def absolute(x: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """|x|."""
    return call(Absolute(), x, out=out, blend=blend)


def rsqrt(x: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """1 / sqrt(x)."""
    return call(Rsqrt(), x, out=out, blend=blend)


def sin(x: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """The sine of x, in radians."""
    return call(Sin(), x, out=out, blend=blend)


def cos(x: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """The cosine of x, in radians."""
    return call(Cos(), x, out=out, blend=blend)


def floor(x: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """The greatest whole number that is at most x, as a float. Its gradient is 0."""
    return call(Floor(), x, out=out, blend=blend)


def erf(x: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """The error function."""
    return call(Erf(), x, out=out, blend=blend)
