"""DLPack import. NumPy does it, but it knows no bfloat16, so that passes through it as uint16."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.core.dtypes import bfloat16

_UNSIGNED, _BFLOAT = 1, 4
# Where the DLTensor lies in each kind of capsule, and where its type code lies in it.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_TYPE_OFFSET = 20

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    """Exports a tensor with a bfloat16 type code changed. The description is the importer's own."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.is_bfloat16 = False

    def __dlpack_device__(self) -> Any:
        return self._source.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        if (name := _capsule_name(capsule)) in _TENSOR_OFFSETS:
            start = _capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name] + _TYPE_OFFSET
            kind = (ctypes.c_uint8 * 2).from_address(start)
            if tuple(kind) == (_BFLOAT, 16):
                kind[0], self.is_bfloat16 = _UNSIGNED, True
        return capsule


def to_numpy(source: Any) -> NDArray[Any]:
    relabelled = _Relabelled(source)
    array = np.from_dlpack(relabelled)
    return array.view(bfloat16()) if relabelled.is_bfloat16 else array
