"""Numbers that follow from the sizes of tensors, and remember how."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

Number = int | float


def _power(a: Number, b: Number) -> Number:
    if abs(b) > 64:
        raise OverflowError("the exponent is over 64")
    result: Number = a**b
    return result


def _size(x: Any, axis: int) -> Any:
    return x.shape[axis]


# What a stored graph may do with such numbers. Each also works on a `FreeSize`.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "size": _size,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": _power,
    "&": operator.and_,
    "|": operator.or_,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    "round down": math.floor,
    "round up": math.ceil,
    "round toward 0": math.trunc,
    "round": round,
}


class Keeper(Protocol):
    def require(self, size: FreeSize) -> None:
        """Notes that the graph holds only where `size` has its present value."""


def _does(name: str, *, swapped: bool = False) -> Callable[..., Any]:
    def method(self: FreeSize, *others: Any) -> Any:
        if not all(isinstance(x, FreeSize | int | float | np.number) for x in others):
            return NotImplemented
        operands = (*others, self) if swapped else (self, *others)
        return FreeSize(ARITHMETIC[name](*map(plain, operands)), self.keeper, name, operands)

    return method


class FreeSize:
    """Stands in for a number in a shape while a model is recorded. It is `name(*operands)`.

    Arithmetic and comparisons give further sizes. Any other use, such as `if` or `range`, takes the
    present value, and makes that a condition of the graph.
    """

    __slots__ = ("keeper", "name", "operands", "value")

    def __init__(self, value: Number, keeper: Keeper, name: str, operands: tuple[Any, ...]) -> None:
        self.value, self.keeper, self.name, self.operands = value, keeper, name, operands

    __add__, __radd__ = _does("+"), _does("+", swapped=True)
    __sub__, __rsub__ = _does("-"), _does("-", swapped=True)
    __mul__, __rmul__ = _does("*"), _does("*", swapped=True)
    __truediv__, __rtruediv__ = _does("/"), _does("/", swapped=True)
    __floordiv__, __rfloordiv__ = _does("//"), _does("//", swapped=True)
    __mod__, __rmod__ = _does("%"), _does("%", swapped=True)
    __pow__, __rpow__ = _does("**"), _does("**", swapped=True)
    __and__ = __rand__ = _does("&")
    __or__ = __ror__ = _does("|")
    __eq__, __ne__ = _does("=="), _does("!=")
    __lt__, __gt__ = _does("<"), _does("<", swapped=True)
    __le__, __ge__ = _does("<="), _does("<=", swapped=True)
    __floor__, __ceil__ = _does("round down"), _does("round up")
    __trunc__, __round__ = _does("round toward 0"), _does("round")

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self * (1 - (self < 0) * 2)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def fixed(self) -> Number:
        self.keeper.require(self)
        return self.value

    def __bool__(self) -> bool:
        return bool((self if isinstance(self.value, bool) else self != 0).fixed())

    def __index__(self) -> int:
        return operator.index(self.fixed())  # type: ignore[arg-type]

    def __int__(self) -> int:
        return int((math.trunc(self) if isinstance(self.value, float) else self).fixed())

    def __float__(self) -> float:
        return float(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.fixed(), dtype)

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, form: str) -> str:
        return format(self.value, form)


def plain(number: Any) -> Any:
    """A size's present value, without making that a condition."""
    value = number.value if isinstance(number, FreeSize) else number
    return value.item() if isinstance(value, np.generic) else value


def larger(a: Any, b: Any) -> Any:
    """`max` without a branch, which would become a condition."""
    return a + (b - a) * (b > a)


def smaller(a: Any, b: Any) -> Any:
    return a + (b - a) * (b < a)
