"""Where a translated graph runs: on the CPU or on a GPU, whichever its tensors are on."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from plait.backends.cpu import settings
from plait.backends.gpu import discovery
from plait.backends.gpu.device import Gpu
from plait.core.arrays import AnyArray, allocate
from plait.core.errors import DeviceError, InvalidArgument, Unsupported
from plait.graph.state import State
from plait.runtime import devices

WHO = "torch.compile(backend='plait')"


class Venue(ABC):
    """It also keeps the workspaces that no run is using. New memory at every step would be slow."""

    def __init__(self, device: Any) -> None:
        self.device, self._free, self._lock = device, list[AnyArray](), threading.RLock()
        # A pause always has this among its results, so that it stays even if no gradient uses it.
        with torch.inference_mode(False):
            self.token = torch.zeros((), dtype=torch.int64, device=device)

    @property
    @abstractmethod
    def place(self) -> Gpu | settings.Settings:
        """What to compile for."""

    @abstractmethod
    def _allocate(self, nbytes: int, what: str) -> AnyArray: ...

    @abstractmethod
    def _memory_of(self, tensor: Any) -> Any: ...

    @abstractmethod
    def constant(self, state: State) -> Any:
        """Its memory, as a `PausedProgram` takes it."""

    def memory(self, tensors: Sequence[Any]) -> list[Any]:
        """Their memory, likewise."""
        if any(not x.data_ptr() and x.numel() for x in tensors):
            raise InvalidArgument(f"{WHO}: a tensor's storage has been freed")
        return list(map(self._memory_of, tensors))

    def take(self, nbytes: int) -> AnyArray:
        with self._lock:
            self._free.sort(key=len)
            place = next((n for n, room in enumerate(self._free) if len(room) >= nbytes), None)
            if place is not None:
                return self._free.pop(place)
            del self._free[-1:]  # The new one takes its place.
        return self._allocate(nbytes, f"{WHO}: the workspace")

    def give(self, room: AnyArray) -> None:
        self._free.append(room)


@functools.cache
def _settings(usual: settings.Settings, threads: int) -> settings.Settings:
    """Kernels run on PyTorch's own threads, so that two teams do not spin against each other."""
    library = ctypes.CDLL(torch._C.__file__)
    has_openmp = torch.backends.openmp.is_available() and hasattr(library, "GOMP_parallel")
    return dataclasses.replace(usual, threads=threads, openmp=library if has_openmp else None)


class _CpuVenue(Venue):
    @property
    def place(self) -> settings.Settings:
        return _settings(settings.current(), torch.get_num_threads())

    def _allocate(self, nbytes: int, what: str) -> AnyArray:
        return allocate(nbytes, what)

    def _memory_of(self, tensor: Any) -> Any:
        return tensor.data_ptr()

    def constant(self, state: State) -> int:
        return state.host_address()


class _GpuVenue(Venue):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu.place)
        self._gpu = gpu

    @property
    def place(self) -> Gpu:
        return self._gpu

    def _allocate(self, nbytes: int, what: str) -> AnyArray:
        return self._gpu.allocate(nbytes, what)

    def _memory_of(self, tensor: Any) -> Any:
        return self._gpu.borrowed(tensor)

    def constant(self, state: State) -> AnyArray:
        return state.gpu_copy(self._gpu)


# All graphs on a device share one venue, which goes with the last of them.
_venues = weakref.WeakValueDictionary[Gpu | None, Venue]()


def gpu_for(device: Any) -> Gpu | None:
    """The GPU whose memory is on PyTorch's device. That of Triton's interpreter is the host's."""
    if device.type not in ("cpu", "cuda"):
        raise Unsupported(f"a tensor is on {device.type}")
    try:
        gpu = discovery.gpu(device.index) if device.type == "cuda" else devices.chosen(WHO, None)
    except DeviceError as error:
        raise Unsupported(str(error)) from error
    if gpu and gpu.place == device:
        return gpu
    if device.type == "cuda":
        raise Unsupported("a tensor is on a GPU, and TRITON_INTERPRET is set")
    return None


def venue_of(device: Any) -> Venue:
    gpu = gpu_for(device)
    return _venues.get(gpu) or _venues.setdefault(gpu, _GpuVenue(gpu) if gpu else _CpuVenue(device))
