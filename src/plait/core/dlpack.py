"""DLPack import. NumPy and PyTorch do it, with a look into the capsule where they fall short."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.core.dtypes import bfloat16

_UNSIGNED, _BFLOAT = 1, 4
# Where the DLTensor lies in each kind of capsule, and where its type code lies in it.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_DEVICE_OFFSET, _RANK_OFFSET, _TYPE_OFFSET, _SHAPE_OFFSET = 8, 16, 20, 24
_CUDA, _ROCM, _MANAGED = 2, 10, 13

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Opened:
    """Exports a tensor, and first lets `look` check or edit the importer's own DLTensor."""

    def __init__(self, source: Any, look: Callable[[int], None]) -> None:
        self._source, self._look = source, look

    def __dlpack_device__(self) -> Any:
        kind, number = self._source.__dlpack_device__()
        return _CUDA if kind == _MANAGED else kind, number

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        if (name := _capsule_name(capsule)) in _TENSOR_OFFSETS:
            self._look(capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name])
        return capsule


def to_numpy(source: Any) -> NDArray[Any]:
    """NumPy knows no bfloat16, so that passes through it as uint16."""
    is_bfloat16 = False

    def relabel(tensor: int) -> None:
        nonlocal is_bfloat16
        kind = (ctypes.c_uint8 * 2).from_address(tensor + _TYPE_OFFSET)
        if is_bfloat16 := tuple(kind) == (_BFLOAT, 16):
            kind[0] = _UNSIGNED

    array = np.from_dlpack(_Opened(source, relabel))
    return array.view(bfloat16()) if is_bfloat16 else array


def for_pytorch(source: Any) -> Any:
    """The same tensor. It refuses to export a negative stride, on which PyTorch ends the process.

    CUDA's managed memory, which PyTorch does not know, passes as the GPU's own.
    """

    def check(tensor: int) -> None:
        if (kind := ctypes.c_int32.from_address(tensor + _DEVICE_OFFSET)).value == _MANAGED:
            kind.value = _CUDA
        rank = ctypes.c_int32.from_address(tensor + _RANK_OFFSET).value
        _, strides = (ctypes.POINTER(ctypes.c_int64) * 2).from_address(tensor + _SHAPE_OFFSET)
        if strides and min(strides[:rank], default=0) < 0:
            raise BufferError("it has a negative stride; pass a copy")

    return _Opened(source, check)


def gpu_of(source: Any) -> int | None:
    """The number of the GPU that a tensor is on."""
    with suppress(AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        kind, number = source.__dlpack_device__()
        return int(number) if kind in (_CUDA, _ROCM, _MANAGED) else None
    return None
