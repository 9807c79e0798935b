"""Arithmetic between tensors, which broadcast as in NumPy, and with Python numbers."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from plait.core.dtypes import FLOAT64, FLOATS
from plait.graph.call import call
from plait.graph.formula import Term
from plait.graph.kinds import Elementwise
from plait.graph.nodes import Gradients, Node, Value
from plait.graph.syntax import MEANINGS
from plait.graph.views import unbroadcast
from plait.ops.checks import Blend, Tensor, float_type, only, type_of


class Binary(Elementwise):
    @abstractmethod
    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        """The gradients of a and b, in the result's shape."""

    def check(self, *inputs: Value) -> None:
        float_type(self.name, a=inputs[0], b=inputs[1])

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        a, b = node.inputs
        da, db = self.partials(only(grads), a, b, node.outputs[0])
        return [unbroadcast(da, a.shape), unbroadcast(db, b.shape)]


@dataclass(frozen=True)
class Add(Binary):
    def formula(self, a: Term, b: Term) -> Term:
        return a + b

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        return dy, dy


@dataclass(frozen=True)
class Subtract(Binary):
    def formula(self, a: Term, b: Term) -> Term:
        return a - b

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        return dy, -dy


@dataclass(frozen=True)
class Multiply(Binary):
    def formula(self, a: Term, b: Term) -> Term:
        return a * b

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        return dy * b, dy * a


@dataclass(frozen=True)
class Divide(Binary):
    def formula(self, a: Term, b: Term) -> Term:
        return a / b

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        return dy / b, -(dy / b * y)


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


def _binary(op: Binary, a: Tensor, b: Tensor, out: Tensor, blend: Blend) -> Tensor:
    if isinstance(b, int | float):
        b = _scalar(op, b, a)
    elif isinstance(a, int | float):
        a = _scalar(op, a, b)
    return call(op, a, b, out=out, blend=blend)


def _scalar(op: Binary, number: float, partner: Tensor) -> Any:
    """A number takes its partner's type. It is data, so a new one compiles nothing."""
    dtype = type_of(op.name, partner).dtype
    try:
        with np.errstate(over="ignore"):
            return np.array(float(number), dtype if dtype in FLOATS else FLOAT64)
    except OverflowError:
        raise op.refuse("the number is too large for any float type") from None


MEANINGS.update({"+": add, "-": subtract, "*": multiply, "/": divide})
