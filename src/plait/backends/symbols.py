"""The values of a kernel under construction. Python's operators on them append instructions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

from plait.core.dtypes import DType

S = TypeVar("S", bound="Symbol")


def _operator(sign: str, neutral: int | None = None) -> Callable[[S, float | S], S]:
    """The method for `sign`. On integers it emits nothing if the right operand is `neutral`."""

    def method(left: S, right: float | S) -> S:
        if isinstance(right, int) and right == neutral and left.dtype.kind != "f":
            return left
        return left.binary(sign, right)

    return method


class Symbol(ABC):
    """A run-time value. Compilers may not reorder or fuse its arithmetic, so its bits are fixed."""

    dtype: DType

    @abstractmethod
    def like(self, other: float | Self) -> Self:
        """`other` in this value's type."""

    @abstractmethod
    def binary(self, sign: str, other: float | Self) -> Self:
        """The operator that Python writes with that sign."""

    @abstractmethod
    def where(self, yes: float | Self, no: float | Self) -> Self:
        """`yes` where this condition holds, else `no`. Two Python integers give an index."""

    @abstractmethod
    def fma(self, factor: float | Self, addend: float | Self) -> Self:
        """self * factor + addend, rounded once on targets that can."""

    @abstractmethod
    def cast(self, dtype: DType) -> Self:
        """Converts, except to or from 16-bit floats. A float must fit the integer type."""

    @abstractmethod
    def bits(self, dtype: DType) -> Self:
        """The same bits as another type of the same size."""

    @abstractmethod
    def sqrt(self) -> Self: ...

    @abstractmethod
    def floor(self) -> Self: ...

    @abstractmethod
    def with_sign_of(self, other: Self) -> Self: ...

    @abstractmethod
    def __neg__(self) -> Self: ...

    @abstractmethod
    def __invert__(self) -> Self: ...

    @abstractmethod
    def magnitude(self) -> Self: ...

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while a kernel is generated")

    __add__ = __radd__ = _operator("+", neutral=0)
    __sub__ = _operator("-", neutral=0)
    __mul__ = __rmul__ = _operator("*", neutral=1)
    __truediv__ = _operator("/")
    __floordiv__ = _operator("//", neutral=1)  # Only for integers that are not negative.
    __mod__ = _operator("%")
    __and__ = __rand__ = _operator("&")
    __or__ = __ror__ = _operator("|")
    __xor__ = _operator("^")
    __lshift__ = _operator("<<")
    __rshift__ = _operator(">>")
    __lt__ = _operator("<")
    __le__ = _operator("<=")
    __gt__ = _operator(">")
    __ge__ = _operator(">=")
    eq = _operator("==")
    ne = _operator("!=")  # True also where either side is NaN.

    def __rsub__(self, other: float | Self) -> Self:
        return self.like(other) - self

    def __rfloordiv__(self, other: float | Self) -> Self:
        return self.like(other) // self

    def __rmod__(self, other: float | Self) -> Self:
        return self.like(other) % self


def minimum(a: int | S, b: int | S) -> int | S:
    if isinstance(a, int):
        return min(a, b) if isinstance(b, int) else minimum(b, a)
    return (a < b).where(a, b)


def maximum(a: int | S, b: int | S) -> int | S:
    if isinstance(a, int):
        return max(a, b) if isinstance(b, int) else maximum(b, a)
    return (a > b).where(a, b)


def is_constant(index: int | S, value: int) -> bool:
    return isinstance(index, int) and index == value


def dot(indices: Sequence[int | S], strides: Sequence[int | S]) -> int | S:
    """The offset of `indices`, with no instruction for a term that is known to be 0."""
    total: int | S = 0
    for index, stride in zip(indices, strides, strict=True):
        if not is_constant(index, 0) and not is_constant(stride, 0):
            total = total + index * stride
    return total


def unflatten(flat: int | S, sizes: Sequence[int | S]) -> list[int | S]:
    """The row-major coordinates of `flat`."""
    coordinates: list[int | S] = []
    for axis in reversed(range(len(sizes))):
        if is_constant(sizes[axis], 1):
            coordinates.append(0)
        elif all(is_constant(size, 1) for size in sizes[:axis]):
            coordinates.append(flat)
        else:
            coordinates.append(flat % sizes[axis])
            flat = flat // sizes[axis]
    return coordinates[::-1]


def polynomial(x: S, coefficients: Sequence[float]) -> S:
    """Horner's rule; the constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total
