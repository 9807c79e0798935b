"""Dividing integers, and converting to them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plait.core.dtypes import BOOL, FLOATS, DType, limits
from plait.core.errors import InvalidArgument
from plait.graph.call import call
from plait.graph.formula import Term, where
from plait.graph.kinds import Elementwise, cast
from plait.graph.nodes import Recipe, Value
from plait.graph.trace import record
from plait.ops.checks import Tensor
from plait.ops.guards import Guarded, NotZero
from plait.ops.promotion import NUMBERS, operands, promoted


@dataclass(frozen=True)
class FloorDivide(Elementwise):
    def formula(self, a: Term, b: Term) -> Term:
        """Magnitudes are divided, because a processor stops on the least integer over -1."""
        unsigned = np.dtype(f"u{a.dtype.itemsize}")
        top, bottom = (where(x < 0, -x, x).cast(unsigned) for x in (a, b))
        quotient = top // where(bottom.eq(0), 1, bottom)
        rounded_up = where((quotient * bottom).eq(top), quotient, quotient + 1)
        return where((a < 0) ^ (b < 0), -rounded_up, quotient).cast(a.dtype)


class Remainder(FloorDivide):
    def formula(self, a: Term, b: Term) -> Term:
        return a - super().formula(a, b) * b


@dataclass(frozen=True)
class Truncate(Elementwise):
    """Rounds floats toward 0, into the range of an integer type. NaN gives 0."""

    dtype: DType

    def formula(self, x: Term) -> Term:
        least, most = limits(self.dtype)
        is_inside = (x > least) & (x < most + 1)
        whole = where(is_inside, x, 0).cast(self.dtype)
        return where(x <= least, least, where(x >= most + 1, most, whole))

    def terms(self, inputs: Sequence[Term]) -> Sequence[Term]:
        return self.wide_terms(inputs)


def converted(who: str, dtype: DType, x: Value) -> Value:
    """x in any type. Floats become integers by `Truncate`, and integers wrap around."""
    truncates = x.dtype in FLOATS and dtype not in FLOATS and dtype != BOOL
    return record(Truncate(dtype), x) if truncates else cast(x, dtype)


def _divided(who: str, op: FloorDivide, may_be_zero: bool, a: Value, b: Value) -> Value:
    a, b = promoted(who, a, b)
    if a.dtype in FLOATS or a.dtype == BOOL:
        instead = "a - floor(a / b) * b" if isinstance(op, Remainder) else "floor(a / b)"
        raise InvalidArgument(
            f"{who}: the operands are {a.dtype}; it takes integers. For floats use {instead}"
        )
    return record(op, a, record(Guarded(NotZero(who)), b) if may_be_zero else b)


def _divide(op: FloorDivide, a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    may_be_zero = not isinstance(b, NUMBERS) or not b
    recipe = Recipe(op.name, _divided, (op, may_be_zero), in_place=True)
    return call(recipe, *operands(op.name, a, b), out=out)


def floor_divide(a: Tensor, b: Tensor, *, out: Tensor = None) -> Tensor:
    """a // b, of integers. It rounds down, as Python does."""
    return _divide(FloorDivide(), a, b, out)


def remainder(a: Tensor, b: Tensor, *, out: Tensor = None) -> Tensor:
    """a % b, of integers. It has the sign of b, as in Python."""
    return _divide(Remainder(), a, b, out)
