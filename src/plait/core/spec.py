"""The description of a tensor that a plan is made for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import DTypeLike

from plait.core import options
from plait.core.arrays import AnyArray, as_any_array, strides_of
from plait.core.dtypes import DType, as_dtype
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape, Strides, dense_strides, normalized


@dataclass(frozen=True)
class Spec:
    """A tensor's shape, type and strides (in elements), without its data. See `plait.spec`."""

    shape: Shape
    dtype: DType
    strides: Strides

    def __post_init__(self) -> None:
        shape = options.shape("spec", "shape", self.shape)
        strides = options.integers("spec", "strides", self.strides, len(shape), least=None)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", as_dtype(self.dtype, "spec"))
        object.__setattr__(self, "strides", normalized(shape, strides))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape} with strides {self.strides}"


def spec_of(array: AnyArray) -> Spec:
    return Spec(array.shape, array.dtype, strides_of(array))


def spec(
    like: Any, dtype: DTypeLike | None = None, *, strides: Sequence[int] | None = None
) -> Spec:
    """Describes an input of `plait.plan`.

    `spec(array)` takes the array's shape, type and strides. `spec(shape, dtype)` describes a
    row-major tensor, float32 by default, or one with the given `strides`, counted in elements.
    """
    if isinstance(like, tuple | list):
        shape = options.shape("spec", "shape", like)
        kind = as_dtype("float32" if dtype is None else dtype, "spec")
        steps = dense_strides(shape) if strides is None else strides
        return Spec(shape, kind, options.integers("spec", "strides", steps, len(shape), least=None))
    if dtype is not None or strides is not None:
        raise InvalidArgument("spec: dtype and strides go with a shape; an array has its own")
    return like if isinstance(like, Spec) else spec_of(as_any_array(like, "spec"))
