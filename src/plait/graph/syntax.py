"""Python's operators on traced values and state."""

from typing import Any

from plait.core import upward


class Syntax:
    __slots__ = ()
    # Makes NumPy hand `array + value` to `__radd__`.
    __array_priority__ = 1000

    def __add__(self, other: Any) -> Any:
        return upward.module("ops").add(self, other)

    def __radd__(self, other: Any) -> Any:
        return upward.module("ops").add(other, self)

    def __sub__(self, other: Any) -> Any:
        return upward.module("ops").subtract(self, other)

    def __rsub__(self, other: Any) -> Any:
        return upward.module("ops").subtract(other, self)

    def __mul__(self, other: Any) -> Any:
        return upward.module("ops").multiply(self, other)

    def __rmul__(self, other: Any) -> Any:
        return upward.module("ops").multiply(other, self)

    def __truediv__(self, other: Any) -> Any:
        return upward.module("ops").divide(self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return upward.module("ops").divide(other, self)

    def __matmul__(self, other: Any) -> Any:
        return upward.module("ops").matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return upward.module("ops").matmul(other, self)

    def __neg__(self) -> Any:
        return upward.module("ops").multiply(self, -1)

    def __pow__(self, exponent: Any) -> Any:
        return upward.module("ops.arithmetic").power(self, exponent)

    def __getitem__(self, index: Any) -> Any:
        return upward.module("ops").slice(self, index)
