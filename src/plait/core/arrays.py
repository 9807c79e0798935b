"""Arrays: taking them from callers, and allocating them on the host."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plait.core import dlpack, upward
from plait.core.device_array import DeviceArray
from plait.core.dtypes import FLOATS, INTEGERS, UINT8, DType, as_dtype
from plait.core.errors import DeviceError, InvalidArgument
from plait.core.layout import Shape, Strides, normalized
from plait.core.limits import available_memory

Array: TypeAlias = NDArray[Any]
AnyArray: TypeAlias = Array | DeviceArray

CACHE_LINE = 64
# Asking the system how much memory is free costs more than a smaller allocation does.
_CHECKED_BYTES = 1 << 28


def as_array(source: Any, who: str, *, writable: bool = False) -> Array:
    """Returns `source` as a NumPy array that kernels can address, sharing its memory if it can.

    One that is on a GPU is copied.
    """
    array = source if type(source) is np.ndarray else _imported(source, who, writable)
    if array.dtype not in FLOATS and array.dtype not in INTEGERS:
        as_dtype(array.dtype, who)
    flags = array.flags
    if writable and not flags.writeable:
        raise InvalidArgument(f"{who}: out is read-only")
    if not flags.aligned:
        if writable:
            raise InvalidArgument(f"{who}: out is not aligned to its element size")
        return array.copy(order="K")
    return array


def as_any_array(source: Any, who: str, *, writable: bool = False) -> AnyArray:
    """Like `as_array`, but an array on a GPU stays there."""
    found = None if type(source) is np.ndarray else _on_a_gpu(source, who)
    return as_array(source, who, writable=writable) if found is None else found


def _on_a_gpu(source: Any, who: str) -> DeviceArray | None:
    if isinstance(source, DeviceArray):
        return source
    if getattr(source, "is_neg", bool)():
        raise InvalidArgument(f"{who}: DLPack drops a tensor's lazy sign; call resolve_neg() first")
    if (number := dlpack.gpu_of(source)) is None:
        return None
    with _reading(source, who):
        found: DeviceArray = upward.module("runtime.devices").imported(source, number)
    return found


@contextmanager
def _reading(source: Any, who: str) -> Iterator[None]:
    try:
        yield
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgument(f"{who}: cannot read a {type(source).__name__}: {error}") from error


def _imported(source: Any, who: str, writable: bool) -> Array:
    if isinstance(source, np.ndarray | np.generic):
        if hasattr(source, "mask"):
            raise InvalidArgument(f"{who}: got a masked array; fill it first")
        return np.asarray(source)
    if not hasattr(source, "__dlpack__"):
        raise InvalidArgument(
            f"{who}: got {type(source).__name__}; expected a NumPy array or a DLPack tensor"
        )
    if (found := _on_a_gpu(source, who)) is not None:
        if writable:
            raise InvalidArgument(f"{who}: out is on {found.device}; it must be on the host")
        return found.numpy()
    with _reading(source, who):
        return dlpack.to_numpy(source)


def strides_of(array: AnyArray) -> Strides:
    return normalized(array.shape, [stride // array.itemsize for stride in array.strides])


class _Interface(ctypes.Structure):
    """`PyArrayInterface` of NumPy's array interface protocol, as far as its field `data`."""

    _fields_ = (
        ("two", ctypes.c_int),
        ("nd", ctypes.c_int),
        ("typekind", ctypes.c_char),
        ("itemsize", ctypes.c_int),
        ("flags", ctypes.c_int),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("data", ctypes.c_size_t),
    )


def address(array: Array) -> int:
    """By the protocol's C side. `array.ctypes.data` would make a small eager call 40% slower."""
    capsule = array.__array_struct__
    found: int = _Interface.from_address(dlpack.capsule_pointer(capsule, None)).data
    return found


def start_of(array: AnyArray) -> int:
    return array.region.address if isinstance(array, DeviceArray) else address(array)


def view_at(start: int, shape: Shape, dtype: DType, strides: Strides, *, writable: bool) -> Array:
    """An array over memory that someone else keeps alive."""
    first = np.frombuffer(memoryview((ctypes.c_char * dtype.itemsize).from_address(start)), dtype)
    steps = [stride * dtype.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(first, shape, steps, writeable=writable)


def shares_memory(a: AnyArray, b: AnyArray) -> bool:
    """Whether the arrays share an element, or are too tangled to tell quickly."""
    if isinstance(a, DeviceArray) or isinstance(b, DeviceArray):
        if not (isinstance(a, DeviceArray) and isinstance(b, DeviceArray) and a.nbytes * b.nbytes):
            return False
        # NumPy works it out from the addresses, and reads nothing there.
        places = ((x.address, x.shape, x.dtype, x.strides) for x in (a.region, b.region))
        return shares_memory(*(view_at(*place, writable=False) for place in places))
    try:
        return bool(np.shares_memory(a, b, 10_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def allocate(nbytes: int, what: str) -> Array:
    """Uninitialised bytes that start on a cache line."""
    if nbytes >= _CHECKED_BYTES and nbytes > (free := available_memory()):
        raise DeviceError(
            f"{what} needs {format_bytes(nbytes)} of memory; {format_bytes(free)} is available"
        )
    try:
        room = np.empty(nbytes + CACHE_LINE, UINT8)
    except MemoryError:
        raise DeviceError(f"{what} needs {format_bytes(nbytes)}; the system refused it") from None
    start = -address(room) % CACHE_LINE
    return room[start : start + nbytes]


def empty(shape: Shape, dtype: DType, strides: Strides, what: str) -> Array:
    """An uninitialised array with the given dense strides."""
    return maker(shape, dtype, strides)(what)


def maker(shape: Shape, dtype: DType, strides: Strides) -> Callable[[str], Array]:
    """A quick `empty` for one layout. The function takes only `what`, for its error."""
    size = dtype.itemsize
    nbytes, steps = math.prod(shape) * size, [(stride or 1) * size for stride in strides]
    if nbytes > 4096:
        return lambda what: np.ndarray(shape, dtype, allocate(nbytes, what), 0, steps)
    # Aligning a small array costs more than it gains.
    if nbytes and np.empty(shape, dtype).strides == tuple(steps):
        return lambda what: np.empty(shape, dtype)
    return lambda what: np.ndarray(shape, dtype, np.empty(shape, dtype), 0, steps)


def format_bytes(count: int) -> str:
    for unit, size in ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
