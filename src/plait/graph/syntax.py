"""Python's operators on traced values and state."""

from collections.abc import Callable
from typing import Any

from plait.core import upward


def _calls(name: str, *, swapped: bool = False) -> Callable[[Any, Any], Any]:
    """A method that hands its two operands to the function `name` of `plait.ops`."""

    def method(self: Any, other: Any) -> Any:
        function = getattr(upward.module("ops"), name)
        return function(other, self) if swapped else function(self, other)

    return method


class Syntax:
    __slots__ = ()
    # Makes NumPy hand `array + value` to `__radd__`.
    __array_priority__ = 1000

    __add__ = _calls("add")
    __radd__ = _calls("add", swapped=True)
    __sub__ = _calls("subtract")
    __rsub__ = _calls("subtract", swapped=True)
    __mul__ = _calls("multiply")
    __rmul__ = _calls("multiply", swapped=True)
    __truediv__ = _calls("divide")
    __rtruediv__ = _calls("divide", swapped=True)
    __matmul__ = _calls("matmul")
    __rmatmul__ = _calls("matmul", swapped=True)

    def __neg__(self) -> Any:
        return upward.module("ops").multiply(self, -1)

    def __pow__(self, exponent: Any) -> Any:
        return upward.module("ops.arithmetic").power(self, exponent)

    def __getitem__(self, index: Any) -> Any:
        return upward.module("ops").slice(self, index)
