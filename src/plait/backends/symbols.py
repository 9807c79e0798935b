"""The values of a kernel under construction. Python's operators on them append instructions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self, TypeVar

from plait.core.dtypes import DType

S = TypeVar("S", bound="Symbol")


class Symbol(ABC):
    """Its arithmetic is neither reordered nor contracted: a kernel's bits follow from its text."""

    dtype: DType

    @abstractmethod
    def like(self, other: float | Self) -> Self:
        """`other` in this value's type."""

    @abstractmethod
    def _binary(self, sign: str, other: float | Self) -> Self:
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
    def with_sign_of(self, other: Self) -> Self: ...

    @abstractmethod
    def __neg__(self) -> Self: ...

    @abstractmethod
    def __invert__(self) -> Self: ...

    @abstractmethod
    def magnitude(self) -> Self: ...

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while a kernel is generated")

    def _is(self, other: float | Self, constant: int) -> bool:
        """Whether integer arithmetic with `other` folds away."""
        return self.dtype.kind != "f" and isinstance(other, int) and other == constant

    def __add__(self, other: float | Self) -> Self:
        return self if self._is(other, 0) else self._binary("+", other)

    def __sub__(self, other: float | Self) -> Self:
        return self if self._is(other, 0) else self._binary("-", other)

    def __mul__(self, other: float | Self) -> Self:
        return self if self._is(other, 1) else self._binary("*", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float | Self) -> Self:
        return self.like(other) - self

    def __truediv__(self, other: float | Self) -> Self:
        return self._binary("/", other)

    def __floordiv__(self, other: float | Self) -> Self:
        """Division of integers that are not negative."""
        return self if self._is(other, 1) else self._binary("//", other)

    def __rfloordiv__(self, other: float | Self) -> Self:
        return self.like(other) // self

    def __mod__(self, other: float | Self) -> Self:
        return self._binary("%", other)

    def __rmod__(self, other: float | Self) -> Self:
        return self.like(other) % self

    def __and__(self, other: float | Self) -> Self:
        return self._binary("&", other)

    def __or__(self, other: float | Self) -> Self:
        return self._binary("|", other)

    def __xor__(self, other: float | Self) -> Self:
        return self._binary("^", other)

    __rand__ = __and__
    __ror__ = __or__

    def __lshift__(self, other: float | Self) -> Self:
        return self._binary("<<", other)

    def __rshift__(self, other: float | Self) -> Self:
        return self._binary(">>", other)

    def __lt__(self, other: float | Self) -> Self:
        return self._binary("<", other)

    def __le__(self, other: float | Self) -> Self:
        return self._binary("<=", other)

    def __gt__(self, other: float | Self) -> Self:
        return self._binary(">", other)

    def __ge__(self, other: float | Self) -> Self:
        return self._binary(">=", other)

    def eq(self, other: float | Self) -> Self:
        return self._binary("==", other)

    def ne(self, other: float | Self) -> Self:
        """True also where either side is NaN."""
        return self._binary("!=", other)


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
