"""Arithmetic between tensors, which broadcast as in NumPy, and with Python numbers."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from plait.core import options
from plait.core.dtypes import BOOL, FLOAT32, FLOATS, UINT8, limits, widened
from plait.core.errors import InvalidArgument
from plait.graph.call import call
from plait.graph.formula import Term, where
from plait.graph.kinds import Elementwise, Map, cast, wide
from plait.graph.nodes import Gradients, Node, Recipe, Value
from plait.graph.trace import record, record_all
from plait.graph.views import unbroadcast
from plait.ops.checks import Blend, Tensor, float_type, only, type_of
from plait.ops.promotion import operands, promoted


@dataclass(frozen=True)
class Binary(Elementwise):
    """Both inputs have one type, except that a float32 of shape () goes with 16-bit data."""

    @abstractmethod
    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        """The gradients of a and b, in the result's shape."""

    def check(self, a: Value, b: Value) -> None:
        pairs = (a, b), (b, a)
        is_wide_number = any(not x.shape and x.dtype == widened(y.dtype) for x, y in pairs)
        if a.dtype != b.dtype and not is_wide_number:
            float_type(self.name, a=a, b=b)

    def terms(self, inputs: Sequence[Term]) -> Sequence[Term]:
        narrow = min((term.dtype for term in inputs), key=lambda dtype: dtype.itemsize)
        return [term.cast(narrow) for term in self.wide_terms(inputs)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        a, b = node.inputs
        da, db = self.partials(*map(wide, (only(grads), a, b, node.outputs[0])))
        return [unbroadcast(da, a.shape), unbroadcast(db, b.shape)]


class Add(Binary):
    is_smooth = True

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
    is_smooth = True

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
    """a / b. Integers give float32."""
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


def negative(x: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """-x."""
    dtype = type_of("negative", x).dtype
    if dtype == BOOL:
        raise InvalidArgument("negative: x is bool; use logical_not")
    return multiply(x, limits(dtype)[1] if dtype.kind == "u" else -1, out=out, blend=blend)


def _binary(op: Binary, a: Tensor, b: Tensor, out: Tensor, blend: Blend) -> Tensor:
    recipe = Recipe(op.name, _in_one_type, (op,), in_place=True)
    return call(recipe, *operands(op.name, a, b), out=out, blend=blend)


def _in_one_type(who: str, op: Binary, a: Value, b: Value) -> Value:
    a, b = promoted(who, a, b)
    if a.dtype not in FLOATS and isinstance(op, Divide):
        return record(op, cast(a, FLOAT32), cast(b, FLOAT32))
    if a.dtype != BOOL:
        return record(op, a, b)
    if isinstance(op, Subtract):
        raise InvalidArgument(f"{who}: a and b are both bool; use logical_xor, or cast one")
    return cast(record(op, cast(a, UINT8), cast(b, UINT8)), BOOL)
