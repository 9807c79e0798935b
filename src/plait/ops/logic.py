"""Comparisons, logical and bitwise operators, and choosing by a condition."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from plait.core.dtypes import BOOL, FLOATS, INT64, INTEGERS, UINT8
from plait.core.errors import InvalidArgument
from plait.graph import formula
from plait.graph.call import call
from plait.graph.formula import Term
from plait.graph.kinds import Elementwise, cast
from plait.graph.nodes import Gradients, Node, Recipe, Value
from plait.graph.trace import record
from plait.graph.views import full, unbroadcast
from plait.ops.checks import Blend, Tensor, float_type, only, type_of
from plait.ops.promotion import NUMBERS, holds, number, operands, promoted

_COMPARISONS: dict[str, Callable[[Term, Term], Term]] = {
    "equal": Term.eq,
    "not_equal": Term.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}


@dataclass(frozen=True)
class Comparison(Elementwise):
    relation: str

    @property
    def name(self) -> str:
        return self.relation

    def formula(self, a: Term, b: Term) -> Term:
        return _COMPARISONS[self.relation](a, b)

    def terms(self, inputs: Sequence[Term]) -> Sequence[Term]:
        return self.wide_terms(inputs)


@dataclass(frozen=True)
class Bitwise(Elementwise):
    """On bools or on integers."""

    connective: str

    @property
    def name(self) -> str:
        return self.connective

    def formula(self, *terms: Term) -> Term:
        result: Term = _BITWISE[self.connective](*terms)  # type: ignore[operator]
        return result


@dataclass(frozen=True)
class Where(Elementwise):
    def formula(self, condition: Term, a: Term, b: Term) -> Term:
        return formula.where(condition, a, b)

    def terms(self, inputs: Sequence[Term]) -> Sequence[Term]:
        return [term.cast(inputs[1].dtype) for term in self.wide_terms(inputs)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (condition, a, b), dy = node.inputs, only(grads)
        zero = full((), 0, dy.dtype)
        da, db = record(self, condition, dy, zero), record(self, condition, zero, dy)
        return [None, unbroadcast(da, a.shape), unbroadcast(db, b.shape)]


def _alike(who: str, a: Value, b: Value) -> tuple[Value, Value]:
    a, b = promoted(who, a, b)
    if a.dtype in FLOATS:
        float_type(who, a=a, b=b)
    return a, b


def _compared(who: str, a: Value, b: Value) -> Value:
    a, b = (cast(x, UINT8) if x.dtype == BOOL else x for x in _alike(who, a, b))
    return record(Comparison(who), a, b)


def _compare(who: str, a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    def within_reach(x: Tensor, other: Tensor) -> Tensor:
        """A number need not fit the integers that it is compared with."""
        if isinstance(x, int | np.integer) and not isinstance(other, NUMBERS):
            dtype = type_of(who, other).dtype
            return number(who, x, INT64) if dtype in INTEGERS and not holds(dtype, x) else x
        return x

    pair = operands(who, within_reach(a, b), within_reach(b, a), rounds=True)
    return call(Recipe(who, _compared, in_place=True), *pair, out=out)


def equal(a: Tensor, b: Tensor, *, out: Tensor = None) -> Tensor:
    """a == b, as bools."""
    return _compare("equal", a, b, out)


def not_equal(a: Tensor, b: Tensor, *, out: Tensor = None) -> Tensor:
    """a != b, as bools. It is true where either is NaN."""
    return _compare("not_equal", a, b, out)


def less(a: Tensor, b: Tensor, *, out: Tensor = None) -> Tensor:
    """a < b, as bools."""
    return _compare("less", a, b, out)


def less_equal(a: Tensor, b: Tensor, *, out: Tensor = None) -> Tensor:
    """a <= b, as bools."""
    return _compare("less_equal", a, b, out)


def greater(a: Tensor, b: Tensor, *, out: Tensor = None) -> Tensor:
    """a > b, as bools."""
    return _compare("greater", a, b, out)


def greater_equal(a: Tensor, b: Tensor, *, out: Tensor = None) -> Tensor:
    """a >= b, as bools."""
    return _compare("greater_equal", a, b, out)


def _connected(who: str, *inputs: Value) -> Value:
    kind, connective = who.split("_")
    if kind == "logical":
        return record(Bitwise(connective), *(cast(x, BOOL) for x in inputs))
    if floats := [x.dtype for x in inputs if x.dtype in FLOATS]:
        raise InvalidArgument(f"{who}: an operand is {floats[0]}; it must be bool or an integer")
    return record(Bitwise(connective), *(promoted(who, *inputs) if inputs[1:] else inputs))


def _connect(who: str, out: Tensor, *inputs: Tensor) -> Tensor:
    given = operands(who, *inputs) if inputs[1:] else inputs
    return call(Recipe(who, _connected, in_place=True), *given, out=out)


def logical_and(a: Tensor, b: Tensor, *, out: Tensor = None) -> Tensor:
    """Whether both are true. A number is true unless it is 0."""
    return _connect("logical_and", out, a, b)


def logical_or(a: Tensor, b: Tensor, *, out: Tensor = None) -> Tensor:
    """Whether either is true. A number is true unless it is 0."""
    return _connect("logical_or", out, a, b)


def logical_xor(a: Tensor, b: Tensor, *, out: Tensor = None) -> Tensor:
    """Whether exactly one is true. A number is true unless it is 0."""
    return _connect("logical_xor", out, a, b)


def logical_not(x: Tensor, *, out: Tensor = None) -> Tensor:
    """Whether x is false, or 0."""
    return _connect("logical_not", out, x)


def bitwise_and(a: Tensor, b: Tensor, *, out: Tensor = None) -> Tensor:
    """a & b, of bools or integers."""
    return _connect("bitwise_and", out, a, b)


def bitwise_or(a: Tensor, b: Tensor, *, out: Tensor = None) -> Tensor:
    """a | b, of bools or integers."""
    return _connect("bitwise_or", out, a, b)


def bitwise_xor(a: Tensor, b: Tensor, *, out: Tensor = None) -> Tensor:
    """a ^ b, of bools or integers."""
    return _connect("bitwise_xor", out, a, b)


def bitwise_not(x: Tensor, *, out: Tensor = None) -> Tensor:
    """~x, of bools or integers."""
    return _connect("bitwise_not", out, x)


def _where(who: str, condition: Value, a: Value, b: Value) -> Value:
    if condition.dtype != BOOL:
        raise InvalidArgument(f"{who}: the condition is {condition.dtype}; it must be bool")
    return record(Where(), condition, *_alike(who, a, b))


def where(
    condition: Tensor, a: Tensor, b: Tensor, *, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """a where `condition` is true, and b elsewhere. All three broadcast."""
    who = "where"
    if isinstance(a, NUMBERS) and isinstance(b, NUMBERS):
        a = number(who, a, BOOL)
    recipe = Recipe(who, _where, in_place=True, selects=True)
    return call(recipe, condition, *operands(who, a, b, rounds=True), out=out, blend=blend)
