"""The devices that plans can run on."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np
import psutil

from plait.backends.cpu import settings
from plait.backends.cpu.jit.multipliers import instructions_of
from plait.backends.gpu import discovery
from plait.backends.gpu.device import Gpu, failing
from plait.core.arrays import as_array, strides_of
from plait.core.device_array import DeviceArray
from plait.core.errors import DeviceError
from plait.core.layout import dense_strides, is_dense, order_of
from plait.core.limits import available_memory
from plait.core.notices import notify
from plait.runtime.inputs import to_any_array


@dataclass(frozen=True)
class Device:
    """`name` is what `device=` takes, and `target` what kernels are generated for.

    A GPU's `threads` are its multiprocessors, and its `peers` the GPUs whose memory it can reach.
    A CPU's `instructions` say what bfloat16 and int8 are multiplied with, if not as float32.
    """

    name: str
    description: str
    target: str
    threads: int
    memory_bytes: int
    available_bytes: int
    peers: tuple[str, ...] = ()
    instructions: dict[str, str] = field(default_factory=dict, hash=False)


def cpu() -> Device:
    now, memory = settings.current(), psutil.virtual_memory().total
    about = _processor_name(), now.machine.target.name, now.threads, memory, available_memory()
    return Device("cpu", *about, instructions=instructions_of(now.machine))


def devices() -> list[Device]:
    """The devices of this machine, as Plait would use them. The first is the CPU."""
    found = [cpu()]
    for number in range(count := discovery.count()):
        try:
            found.append(_described(discovery.gpu(number), count))
        except DeviceError as error:
            notify(str(error))
    return found


def _processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return str(llvm.get_host_cpu_name())  # ARM's Linux and macOS have no such line.


def _described(gpu: Gpu, count: int) -> Device:
    cuda, title, processors = gpu.torch.cuda, "Triton's interpreter, on the host", 1
    with failing(gpu.name):
        if not gpu.chip.is_interpreted:
            about = cuda.get_device_properties(gpu.number)
            title, processors = about.name, about.multi_processor_count
        others = (n for n in range(count) if n != gpu.number)
        peers = tuple(f"cuda:{n}" for n in others if cuda.can_device_access_peer(gpu.number, n))
        available, total = gpu.memory()
    return Device(gpu.name, title, gpu.chip.name, processors, total, available, peers)


def resolve(who: str, device: Any) -> Gpu | None:
    """The GPU of that name, or None for the CPU."""
    found = re.fullmatch(r"cpu|cuda(?::([0-9]{1,4}))?", device) if isinstance(device, str) else None
    if not found:
        raise DeviceError(f"{who}: device is {device!r}; it must be 'cpu', 'cuda' or 'cuda:N'")
    return None if device == "cpu" else discovery.gpu(int(found[1]) if found[1] else None)


_defaults: list[Gpu | None] = [None]


@contextmanager
def using(device: str) -> Iterator[None]:
    """Sets the default device, in all threads. For tests."""
    _defaults.append(resolve("using", device))
    try:
        yield
    finally:
        _defaults.pop()


def chosen(who: str, device: str | None, arrays: Iterable[Any] = ()) -> Gpu | None:
    """The device that is named, or else the one that the arrays are on."""
    if device is not None:
        return resolve(who, device)
    for array in arrays:
        if isinstance(array, DeviceArray):
            assert isinstance(array.region.gpu, Gpu)
            return array.region.gpu
    return _defaults[-1]


def finish(device: str) -> None:
    """Waits for the work that is queued on the device."""
    if gpu := resolve("finish", device):
        gpu.synchronize()


def to_device(array: Any, device: str = "cuda") -> Any:
    """A copy in the same memory order: a `DeviceArray`, or for "cpu" a NumPy array.

    An upload from the host overlaps with any kernels that are running.
    """
    gpu, source = resolve("to_device", device), to_any_array(array, "to_device")
    strides = strides_of(source)
    if isinstance(source, DeviceArray) and gpu and is_dense(source.shape, strides):
        gpu.copy(source, made := gpu.empty(source.shape, source.dtype, strides, "to_device"))
        return made
    host = as_array(source, "to_device")
    if gpu is None:
        return np.array(host, order="K")
    return gpu.uploaded(host, dense_strides(host.shape, order_of(strides)))


def imported(source: Any, number: int) -> DeviceArray:
    return discovery.gpu(number).imported(source)
