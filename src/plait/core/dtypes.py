"""The element types of tensors."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from plait.core.errors import InvalidArgument

DType: TypeAlias = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT16: DType = np.dtype(np.uint16)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)

HALVES = (FLOAT16, BFLOAT16)
FLOATS = (FLOAT32, FLOAT64, *HALVES)
BYTES = (INT8, UINT8)
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
SUPPORTED = {dtype: dtype for dtype in FLOATS + INTEGERS}


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in."""
    return FLOAT32 if dtype in HALVES else dtype


def largest(dtype: DType) -> float:
    """The largest finite value of a float type."""
    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


def as_float_dtype(dtype: DTypeLike, who: str) -> DType:
    found = as_dtype(dtype, who)
    if found not in FLOATS:
        raise InvalidArgument(f"{who}: dtype is {found}; it must be a float type")
    return found


def as_dtype(dtype: DTypeLike, who: str) -> DType:
    """Returns the supported type that `dtype` names."""
    try:
        found = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None:
        raise InvalidArgument(f"{who}: {dtype!r} is not a data type")
    if found not in SUPPORTED:
        raise InvalidArgument(
            f"{who}: type {found} is not supported; use {', '.join(map(str, FLOATS))} or an "
            "integer type, in this machine's byte order"
        )
    return SUPPORTED[found]
