"""The type in which two operands meet. One of them may be a Python number."""

from typing import Any

import numpy as np

from plait.core.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT64, DType, limits, widened
from plait.core.errors import InvalidArgument
from plait.graph.kinds import cast
from plait.graph.nodes import Value
from plait.ops.checks import Tensor, type_of

NUMBERS = int, float, np.integer, np.floating, np.bool_


def operands(who: str, a: Tensor, b: Tensor, *, rounds: bool = False) -> tuple[Tensor, Tensor]:
    """Makes a number a tensor that suits its partner, so that other numbers compile nothing.

    Beside 16-bit floats it is a float32, unless `rounds`.
    """
    if isinstance(b, NUMBERS):
        return a, number(who, b, type_of(who, a).dtype, rounds=rounds)
    if isinstance(a, NUMBERS):
        return number(who, a, type_of(who, b).dtype, rounds=rounds), b
    return a, b


def number(who: str, value: Any, partner: DType, *, rounds: bool = False) -> Tensor:
    if partner in FLOATS or isinstance(value, float | np.floating):
        dtype = FLOAT32 if partner not in FLOATS else partner if rounds else widened(partner)
        try:
            with np.errstate(over="ignore"):
                return np.array(float(value), FLOAT64).astype(dtype)
        except OverflowError:
            raise InvalidArgument(f"{who}: the number is too large for any float type") from None
    dtype = INT64 if partner == BOOL and not isinstance(value, bool | np.bool_) else partner
    if not holds(dtype, value):
        raise InvalidArgument(f"{who}: {dtype} cannot hold {value}; cast the tensor first")
    return np.array(value, dtype)


def holds(dtype: DType, value: Any) -> bool:
    least, most = limits(dtype)
    return least <= int(value) <= most


def promoted(who: str, a: Value, b: Value) -> tuple[Value, Value]:
    """A bool gives way to an integer, an integer to a wider one, and both to a float.

    Two floats stay as they are.
    """
    if a.dtype in FLOATS and b.dtype in FLOATS:
        return a, b
    floats = (x.dtype for x in (a, b) if x.dtype in FLOATS)
    if (dtype := next(floats, None)) is None:
        dtype = np.promote_types(a.dtype, b.dtype)
        if dtype in FLOATS:
            raise InvalidArgument(f"{who}: no integer type holds both {a.dtype} and {b.dtype}")
    return cast(a, dtype), cast(b, dtype)
