"""One GPU: its memory and its streams. PyTorch supplies the memory, and computes nothing.

All of Plait's kernels on a GPU go through one CUDA stream of its own. That stream waits for the
caller's current stream before a call, and the caller's waits for it afterwards. Under Triton's
interpreter, the same code runs on host memory and on `torch.cpu`'s streams, which do nothing.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import psutil

from plait.backends.gpu.chips import INTERPRETER, Chip
from plait.backends.gpu.driver import driver_of
from plait.backends.gpu.runners import DriverRunner, Interpreter, Runner
from plait.core import dlpack
from plait.core.arrays import CACHE_LINE, Array, allocate, format_bytes
from plait.core.device_array import Accelerator, DeviceArray, Region
from plait.core.dtypes import UINT8, DType, as_dtype
from plait.core.errors import DeviceError, Error
from plait.core.layout import Shape, Strides, reach
from plait.core.limits import available_memory

# Every run of memory has at least this much, so that even an empty tensor has an address.
_LEAST_BYTES = 16


@contextmanager
def failing(name: str) -> Iterator[None]:
    """Whatever the driver, PyTorch or Triton raises is a fault of the device."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise DeviceError(f"{name}: {' '.join(str(error).split())[:500] or repr(error)}") from error


class Gpu(Accelerator):
    def __init__(self, torch: Any, number: int, chip: Chip) -> None:
        self.torch, self.number, self.chip, self.name = torch, number, chip, f"cuda:{number}"
        self.place = torch.device("cpu" if chip.is_interpreted else self.name)
        self.streams = torch.get_device_module(self.place)
        self._lock = threading.RLock()
        with self.selected():
            self.runner, (self.computing, self.transferring, self._uploading) = self._open(3)

    def _open(self, streams: int) -> tuple[Runner, list[Any]]:
        """Kernels go to the first of the streams."""
        driver = driver_of(self.torch, self.number)
        handles = [driver.stream() for _ in range(streams)]
        made = [self.streams.ExternalStream(handle, self.place) for handle in handles]
        return DriverRunner(self.torch, driver, self.chip, handles[0]), made

    def selected(self) -> AbstractContextManager[Any]:
        """Makes this GPU the calling thread's current device."""
        chosen: AbstractContextManager[Any] = self.torch.cuda.device(self.number)
        return chosen

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._lock, self.selected():
            outer = self.streams.current_stream()
            if outer == self.computing:
                yield
                return
            self.computing.wait_stream(outer)
            try:
                with self.streams.stream(self.computing):
                    yield
            finally:
                outer.wait_stream(self.computing)

    def synchronize(self) -> None:
        self._await(self.computing)

    def handed_over(self, function: Callable[[], object]) -> Callable[[], None]:
        """Wraps `function` so that another thread runs it on this thread's stream, and waits."""
        with self.selected():
            stream = self.streams.current_stream()

        def call() -> None:
            with self.selected(), self.streams.stream(stream):
                function()
            self.synchronize()

        return call

    def memory(self) -> tuple[int, int]:
        """The available bytes, counting those that PyTorch holds for reuse, and the total."""
        cuda, n = self.torch.cuda, self.number
        free, total = cuda.mem_get_info(n)
        return free + cuda.memory_reserved(n) - cuda.memory_allocated(n), total

    def _lasting(self) -> AbstractContextManager[Any]:
        """A tensor that is made in the caller's inference mode could not be written after it."""
        mode: AbstractContextManager[Any] = self.torch.inference_mode(False)
        return mode

    def _allocate(self, nbytes: int, what: str) -> Any:
        try:
            with self._lasting():
                return self.torch.empty(nbytes, dtype=self.torch.uint8, device=self.place)
        except self.torch.OutOfMemoryError:
            raise DeviceError(
                f"{what} needs {format_bytes(nbytes)} of memory; "
                f"{format_bytes(self.memory()[0])} is available on {self.name}"
            ) from None

    def _pinned(self, nbytes: int) -> Any:
        """Page-locked host memory. PyTorch reuses it only once the copies that use it end."""
        return self.torch.empty(nbytes, dtype=self.torch.uint8, device="cpu", pin_memory=True)

    def _share(self, memory: Any, stream: Any) -> None:
        """Keeps memory of another stream from being reused while this one may still touch it."""
        memory.record_stream(stream)

    def region_of(self, memory: Any) -> Region:
        """All of a PyTorch tensor of bytes."""
        return Region(self, memory, 0, memory.data_ptr(), (len(memory),), UINT8, (1,))

    def _new(self, shape: Shape, dtype: DType, strides: Strides, what: str) -> DeviceArray:
        low, high = (end * dtype.itemsize for end in reach(shape, strides))
        with failing(self.name):
            memory = self._allocate(high - low + _LEAST_BYTES, what)
        return self.region_of(memory).window(-low, shape, dtype, strides)

    def empty(self, shape: Shape, dtype: DType, strides: Strides, what: str) -> DeviceArray:
        with self.working():
            return self._new(shape, dtype, strides, what)

    def allocate(self, nbytes: int, what: str) -> DeviceArray:
        return self.empty((nbytes,), UINT8, (1,), what)

    def _send(self, source: Array, into: DeviceArray, keep_gaps: bool = False) -> None:
        if not into.nbytes:
            return
        with failing(self.name):
            pinned = self._pinned(len(target := into.region.bytes()))
            if keep_gaps:
                pinned.copy_(target)
            once = (*(slice(None if stride else 1) for stride in into.strides), ...)
            _laid_over(pinned.numpy(), into)[once] = source[once]
            target.copy_(pinned, non_blocking=True)

    def upload(self, source: Array, into: DeviceArray, *, keep_gaps: bool = False) -> None:
        with self.working():
            self._send(source, into, keep_gaps)

    def uploaded(self, source: Array, strides: Strides) -> DeviceArray:
        """A new copy on the GPU. The upload overlaps with running kernels and waits for none."""
        with self.selected(), self.streams.stream(self._uploading):
            self._send(source, made := self._new(source.shape, source.dtype, strides, "an array"))
            self._share(made.region.memory, self.computing)
            self._await(self._uploading)
        return made

    def _await(self, stream_or_event: Any) -> None:
        with failing(self.name):
            stream_or_event.synchronize()

    def download(self, source: DeviceArray) -> Array:
        if not source.nbytes:
            return np.empty(source.shape, source.dtype)
        host = allocate(len(memory := source.region.bytes()), "a copy from the GPU")
        with self.working(), failing(self.name):
            self.torch.from_numpy(host).copy_(memory)
        return _laid_over(host, source)

    def download_later(self, source: DeviceArray) -> Callable[[], Array]:
        """Queues the copy. The function waits for it, but not for the work that is queued later."""
        with self.working(), failing(self.name):
            pinned = self._pinned(len(memory := source.region.bytes()))
            pinned.copy_(memory, non_blocking=True)
            (arrived := self.streams.Event()).record()

        def fetched() -> Array:
            self._await(arrived)
            return _laid_over(pinned.numpy(), source)

        return fetched

    def copy(self, source: DeviceArray, into: DeviceArray) -> None:
        """Between arrays of one layout. The source may be on another GPU."""
        assert isinstance(source.region.gpu, Gpu)
        if source.region.gpu is not self:
            source.region.gpu.synchronize()
        with self.working(), failing(self.name):
            into.region.bytes().copy_(source.region.bytes(), non_blocking=True)
        if source.region.gpu is not self:
            self.synchronize()

    def imported(self, source: Any) -> DeviceArray:
        with self.selected(), self._lasting():
            return self.borrowed(self.torch.from_dlpack(dlpack.for_pytorch(source)))

    def borrowed(self, tensor: Any) -> DeviceArray:
        """The memory of a PyTorch tensor that is on this GPU."""
        with self._lasting():
            memory = tensor.new_empty(0, dtype=self.torch.uint8).set_(tensor.untyped_storage())
        dtype = as_dtype(str(tensor.dtype).removeprefix("torch."), "its type")
        if not tensor.numel():
            return self.empty(tuple(tensor.shape), dtype, tensor.stride(), "an array")
        if tensor.data_ptr() % dtype.itemsize:
            raise BufferError("it is not aligned to its element size")
        offset = tensor.storage_offset() * dtype.itemsize
        return self.region_of(memory).window(offset, tuple(tensor.shape), dtype, tensor.stride())

    def aligned(self, room: DeviceArray) -> DeviceArray:
        """`room` from its first whole cache line on, so that it may be viewed as any type."""
        skipped = -room.region.address % CACHE_LINE
        if room.region.memory.data_ptr() % CACHE_LINE:
            return self.imported(room.region.bytes()[skipped:])
        return room.region.window(skipped, (), UINT8, ())

    def exported(self, source: DeviceArray, **options: Any) -> Any:
        shape, dtype, strides = source.shape, source.dtype, source.region.strides
        if min(strides, default=0) < 0:
            raise BufferError("an array with a negative stride cannot be exported")
        with self.working():  # The caller's stream now waits for what fills it.
            typed = source.region.bytes().view(getattr(self.torch, dtype.name))
        steps = [stride or int(size == 1) for size, stride in zip(shape, strides, strict=True)]
        with self.selected():  # PyTorch exports only from the current device.
            self._share(source.region.memory, self.streams.current_stream())
            return typed.as_strided(shape, steps).__dlpack__(**options)


def _laid_over(memory: Array, like: DeviceArray) -> Array:
    low = reach(like.shape, like.region.strides)[0]
    return np.ndarray(like.shape, like.dtype, memory, -low * like.itemsize, like.strides)


class Interpreted(Gpu):
    """Stands in for a GPU under TRITON_INTERPRET=1."""

    def __init__(self, torch: Any) -> None:
        super().__init__(torch, 0, INTERPRETER)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def selected(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _open(self, streams: int) -> tuple[Runner, list[Any]]:
        return Interpreter(self.torch), [self.streams.Stream() for _ in range(streams)]

    def memory(self) -> tuple[int, int]:
        return available_memory(), psutil.virtual_memory().total

    def _allocate(self, nbytes: int, what: str) -> Any:
        with self._lasting():
            return self.torch.from_numpy(allocate(nbytes, what))

    def _pinned(self, nbytes: int) -> Any:
        return self._allocate(nbytes, "a copy for the GPU")

    def _share(self, memory: Any, stream: Any) -> None:
        pass

    def _await(self, stream_or_event: Any) -> None:
        pass
