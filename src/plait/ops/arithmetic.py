"""Arithmetic between tensors, which broadcast as in NumPy, and with Python numbers."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from plait.core import options
from plait.core.dtypes import FLOAT64, FLOATS, widened
from plait.graph.call import call
from plait.graph.formula import Term, where
from plait.graph.kinds import Elementwise, Map, wide
from plait.graph.nodes import Gradients, Node, Value
from plait.graph.trace import record_all
from plait.graph.views import unbroadcast
from plait.ops.activation import Unary
from plait.ops.checks import Blend, Tensor, float_type, only, type_of

_NUMBERS = int, float, np.integer, np.floating


@dataclass(frozen=True)
class Binary(Elementwise):
    """Both inputs have one type, except that a float32 of shape () goes with 16-bit data."""

    @abstractmethod
    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        """The gradients of a and b, in the result's shape."""

    def check(self, a: Value, b: Value) -> None:
        pairs = (a, b), (b, a)
        if not any(not one.shape and one.dtype == widened(other.dtype) for one, other in pairs):
            float_type(self.name, a=a, b=b)
        float_type(self.name, a=a)

    def terms(self, inputs: Sequence[Term]) -> Sequence[Term]:
        narrow = min((term.dtype for term in inputs), key=lambda dtype: dtype.itemsize)
        return [term.cast(narrow) for term in self.wide_terms(inputs)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        a, b = node.inputs
        da, db = self.partials(*map(wide, (only(grads), a, b, node.outputs[0])))
        return [unbroadcast(da, a.shape), unbroadcast(db, b.shape)]


class Add(Binary):
    def formula(self, a: Term, b: Term) -> Term:
        return a + b

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        return dy, dy


class Subtract(Binary):
    def formula(self, a: Term, b: Term) -> Term:
        return a - b

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        return dy, -dy


class Multiply(Binary):
    def formula(self, a: Term, b: Term) -> Term:
        return a * b

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        return dy * b, dy * a


class Divide(Binary):
    def formula(self, a: Term, b: Term) -> Term:
        return a / b

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        return dy / b, -(dy / b * y)


@dataclass(frozen=True)
class Extremum(Binary):
    is_maximum: bool
    propagate_nan: bool

    @property
    def name(self) -> str:
        return "maximum" if self.is_maximum else "minimum"

    def takes_a(self, a: Term, b: Term) -> Term:
        wins = a >= b if self.is_maximum else a <= b
        return wins | (a.ne(a) if self.propagate_nan else b.ne(b))

    def formula(self, a: Term, b: Term) -> Term:
        return where(self.takes_a(a, b), a, b)

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        da, db = record_all(Map(_extremum_backward, (self,)), dy, a, b)
        return da, db


def _extremum_backward(dy: Term, a: Term, b: Term, op: Extremum) -> Sequence[Term]:
    """A tie shares the gradient."""
    tie, first = a.eq(b), op.takes_a(a, b)
    return where(tie, dy * 0.5, where(first, dy, 0)), where(tie, dy * 0.5, where(first, 0, dy))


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
    def formula(self, x: Term) -> Term:
        return abs(x)

    def backward(self, dy: Term, x: Term) -> Term:
        return where(x > 0, dy, where(x < 0, -dy, 0))


def add(a: Tensor, b: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """a + b."""
    return _binary(Add(), a, b, out, blend)


def subtract(a: Tensor, b: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """a - b."""
    return _binary(Subtract(), a, b, out, blend)


def multiply(a: Tensor, b: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """a * b."""
    return _binary(Multiply(), a, b, out, blend)


def divide(a: Tensor, b: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """a / b."""
    return _binary(Divide(), a, b, out, blend)


def minimum(
    a: Tensor, b: Tensor, *, propagate_nan: bool = True, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """The lesser of a and b. A NaN wins, or with `propagate_nan=False` loses."""
    op = Extremum(False, options.flag("minimum", "propagate_nan", propagate_nan))
    return _binary(op, a, b, out, blend)


def maximum(
    a: Tensor, b: Tensor, *, propagate_nan: bool = True, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """The greater of a and b. A NaN wins, or with `propagate_nan=False` loses."""
    op = Extremum(True, options.flag("maximum", "propagate_nan", propagate_nan))
    return _binary(op, a, b, out, blend)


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


def _binary(op: Binary, a: Tensor, b: Tensor, out: Tensor, blend: Blend) -> Tensor:
    if isinstance(b, _NUMBERS):
        b = _scalar(op, b, a)
    elif isinstance(a, _NUMBERS):
        a = _scalar(op, a, b)
    return call(op, a, b, out=out, blend=blend)


def _scalar(op: Binary, number: Any, partner: Tensor) -> Any:
    """`number` as a tensor of `partner`'s widened type, so that other numbers compile nothing."""
    dtype = type_of(op.name, partner).dtype
    if isinstance(number, bool):
        raise op.refuse(f"got {number}, not a number; comparing traced values gives no tensor")
    try:
        with np.errstate(over="ignore"):
            return np.array(float(number), widened(dtype) if dtype in FLOATS else FLOAT64)
    except OverflowError:
        raise op.refuse("the number is too large for any float type") from None


def power(x: Tensor, exponent: Any) -> Tensor:
    """`x ** exponent`, by squaring."""
    result = x
    for bit in f"{options.integer('**', 'the exponent', exponent):b}"[1:]:
        result = multiply(result, result)
        result = multiply(result, x) if bit == "1" else result
    return result
