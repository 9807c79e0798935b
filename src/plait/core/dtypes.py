"""The element types of tensors."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from plait.core.errors import InvalidArgument

DType: TypeAlias = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
FLOAT16: DType = np.dtype(np.float16)
BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT16: DType = np.dtype(np.uint16)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)


class _Family:
    """Types that are known by name, so that asking about bfloat16 does not load it."""

    def __init__(self, *names: str) -> None:
        self._names = frozenset(names)

    def __contains__(self, dtype: DType) -> bool:
        return dtype.type.__name__ in self._names and dtype.isnative


HALVES = _Family("float16", "bfloat16")
FLOATS = _Family("float32", "float64", "float16", "bfloat16")
BYTES = (INT8, UINT8)
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))


def bfloat16() -> DType:
    """Importing its package takes longer than importing all of Plait, so that waits until now."""
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in."""
    return FLOAT32 if dtype in HALVES else dtype


def in_memory(dtype: DType) -> DType:
    """The type that kernels load and store. A bool is a byte, and true unless that is 0."""
    return UINT8 if dtype == BOOL else dtype


def limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer type, or of bool."""
    return (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def largest(dtype: DType) -> float:
    """The largest finite value of a float type."""
    is_bfloat16 = dtype in HALVES and dtype != FLOAT16
    return float.fromhex("0x1.fep127") if is_bfloat16 else float(np.finfo(dtype).max)


def as_float_dtype(dtype: DTypeLike, who: str) -> DType:
    found = as_dtype(dtype, who)
    if found not in FLOATS:
        raise InvalidArgument(f"{who}: dtype is {found}; it must be a float type")
    return found


def as_dtype(dtype: DTypeLike, who: str) -> DType:
    """Returns the supported type that `dtype` names."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        return bfloat16()
    try:
        found = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError, DeprecationWarning):
        found = None
    if found is None:
        raise InvalidArgument(f"{who}: {dtype!r} is not a data type")
    if found not in FLOATS and found not in INTEGERS and found != BOOL:
        raise InvalidArgument(
            f"{who}: type {found} is not supported; use float32, float64, float16, bfloat16, bool "
            "or an integer type, in this machine's byte order"
        )
    return np.dtype(found.type if found in FLOATS else found.str)
