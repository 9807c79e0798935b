"""Python's operators, and NumPy's methods, on traced values and state."""

import math
from collections.abc import Callable
from typing import Any

from plait.core import options, upward
from plait.core.dtypes import FLOAT32, FLOAT64, FLOATS, DType, widened
from plait.core.errors import InvalidArgument


def _ops() -> Any:
    return upward.module("ops")


def calls(name: str, *, swapped: bool = False) -> Callable[..., Any]:
    """A method that hands its operands to the function `name` of `plait.ops`."""

    def method(*operands: Any) -> Any:
        return getattr(_ops(), name)(*(reversed(operands) if swapped else operands))

    return method


def _reduces(kind: str) -> Callable[..., Any]:
    """NumPy's functions, such as `np.sum`, pass `dtype` and `out` on to the method."""

    def method(
        self: Any, axis: Any = None, *, keepdims: bool = False, dtype: Any = None, out: Any = None
    ) -> Any:
        x = self if dtype is None else self.astype(dtype)
        return _ops().reduce(x, kind, axes=axis, keepdims=keepdims, out=out)

    return method


def _sizes(given: tuple[Any, ...]) -> Any:
    """Sizes or axes that came as several arguments, or as one sequence."""
    return given[0] if len(given) == 1 and isinstance(given[0], tuple | list | None) else given


def _deviations(who: str, x: Any, axis: Any, ddof: int) -> tuple[Any, int, DType]:
    """x less its mean, in a wide type; the divisor of a variance; and the result's type."""
    wide, dtype = (widened(x.dtype), x.dtype) if x.dtype in FLOATS else (FLOAT64, FLOAT32)
    mean = (x := x.astype(wide)).mean(axis, keepdims=True)
    count = x.size // (mean.size or 1) - options.integer(who, "ddof", ddof, 0)
    return x - mean, max(count, 0), dtype


class Syntax:
    __slots__ = ()
    # Makes NumPy hand `array + value` to `__radd__`.
    __array_priority__ = 1000

    __add__, __radd__ = calls("add"), calls("add", swapped=True)
    __sub__, __rsub__ = calls("subtract"), calls("subtract", swapped=True)
    __mul__, __rmul__ = calls("multiply"), calls("multiply", swapped=True)
    __truediv__, __rtruediv__ = calls("divide"), calls("divide", swapped=True)
    __floordiv__, __rfloordiv__ = calls("floor_divide"), calls("floor_divide", swapped=True)
    __mod__, __rmod__ = calls("remainder"), calls("remainder", swapped=True)
    __pow__, __rpow__ = calls("power"), calls("power", swapped=True)
    __matmul__, __rmatmul__ = calls("matmul"), calls("matmul", swapped=True)
    __and__ = __rand__ = calls("bitwise_and")
    __or__ = __ror__ = calls("bitwise_or")
    __xor__ = __rxor__ = calls("bitwise_xor")
    __lt__, __le__ = calls("less"), calls("less_equal")
    __gt__, __ge__ = calls("greater"), calls("greater_equal")
    __neg__, __abs__, __invert__ = calls("negative"), calls("absolute"), calls("bitwise_not")

    sum, mean, prod = _reduces("sum"), _reduces("mean"), _reduces("product")
    max, min, any, all = _reduces("max"), _reduces("min"), _reduces("any"), _reduces("all")

    def __getitem__(self, index: Any) -> Any:
        return upward.module("ops.indexing").subscript(self, index)

    def var(self, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
        """The sum of squared deviations from the mean, over their number less `ddof`."""
        deviations, count, dtype = _deviations("var", self, axis, ddof)
        return ((deviations**2).sum(axis, keepdims=keepdims) / count).astype(dtype)

    def std(self, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
        """The root of `var`. Where it is 0, so is its gradient."""
        deviations, count, dtype = _deviations("std", self, axis, ddof)
        norm = _ops().vector_norm(deviations, axes=axis, keepdims=keepdims)
        return (norm / math.sqrt(count)).astype(dtype)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False, out: Any = None) -> Any:
        return _ops().argmax(self, axis=axis, keepdims=keepdims, out=out)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False, out: Any = None) -> Any:
        return _ops().argmin(self, axis=axis, keepdims=keepdims, out=out)

    def cumsum(self, axis: int | None = None) -> Any:
        return _ops().cumsum(self.flatten()) if axis is None else _ops().cumsum(self, axis=axis)

    def take(self, indices: Any, axis: int | None = None) -> Any:
        return _ops().take(self, indices, axis=axis)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        x = self if min is None else _ops().where(self < min, min, self)
        return x if max is None else _ops().where(x > max, max, x)

    def astype(self, dtype: Any) -> Any:
        """Floats become integers by rounding toward 0."""
        return upward.module("ops.shape").astype(self, dtype)

    def reshape(self, *shape: Any) -> Any:
        return _ops().reshape(self, _sizes(shape))

    def flatten(self: Any) -> Any:
        return self.reshape(math.prod(self.shape))

    ravel = flatten

    def squeeze(self: Any, axis: Any = None) -> Any:
        """Without the given axes, which must have length 1; by default without all such axes."""
        rank, ones = len(self.shape), [a for a, size in enumerate(self.shape) if size == 1]
        axes = ones if axis is None else options.axis_numbers("squeeze", axis, rank)
        if not set(axes) <= set(ones):
            raise InvalidArgument(f"squeeze: axis {axis} of {self.shape} must have length 1")
        return self.reshape([size for a, size in enumerate(self.shape) if a not in axes])

    def transpose(self: Any, *axes: Any) -> Any:
        """Axis n of the result is axis `axes[n]`. By default the axes are reversed."""
        if len(axes) == 2 < len(self.shape):
            raise InvalidArgument(
                f"transpose: axes is {axes} and x has shape {self.shape}; as in NumPy, it takes "
                f"the new order of all axes. To exchange two, use swapaxes{axes}"
            )
        return _ops().transpose(self, _sizes(axes) if axes else None)

    @property
    def T(self) -> Any:  # noqa: N802
        return self.transpose()

    def swapaxes(self: Any, axis1: int, axis2: int) -> Any:
        order, rank = list(range(len(self.shape))), len(self.shape)
        a, b = (options.integer("swapaxes", "an axis", n, -rank, rank - 1) for n in (axis1, axis2))
        order[a], order[b] = order[b], order[a]
        return self.transpose(order)
