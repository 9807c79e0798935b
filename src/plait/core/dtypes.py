"""The element types of tensors."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from plait.core.errors import InvalidArgument

DType: TypeAlias = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)

FLOATS = (FLOAT32, FLOAT64)
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
SUPPORTED = {dtype: dtype for dtype in FLOATS + INTEGERS}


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
