"""Python's operators on traced values and state. `plait.ops` supplies what they mean."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

MEANINGS: dict[str, Callable[..., Any]] = {}


class Syntax:
    __slots__ = ()
    # Makes NumPy hand `array + value` to `__radd__`.
    __array_priority__ = 1000

    def __add__(self, other: Any) -> Any:
        return MEANINGS["+"](self, other)

    def __radd__(self, other: Any) -> Any:
        return MEANINGS["+"](other, self)

    def __sub__(self, other: Any) -> Any:
        return MEANINGS["-"](self, other)

    def __rsub__(self, other: Any) -> Any:
        return MEANINGS["-"](other, self)

    def __mul__(self, other: Any) -> Any:
        return MEANINGS["*"](self, other)

    def __rmul__(self, other: Any) -> Any:
        return MEANINGS["*"](other, self)

    def __truediv__(self, other: Any) -> Any:
        return MEANINGS["/"](self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return MEANINGS["/"](other, self)

    def __matmul__(self, other: Any) -> Any:
        return MEANINGS["@"](self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return MEANINGS["@"](other, self)

    def __neg__(self) -> Any:
        return MEANINGS["*"](self, -1)

    def __pow__(self, exponent: Any) -> Any:
        return MEANINGS["**"](self, exponent)

    def __getitem__(self, index: Any) -> Any:
        return MEANINGS["[]"](self, index)
