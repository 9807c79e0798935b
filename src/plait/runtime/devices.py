"""The devices that plans can run on."""

import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from plait.backends.cpu import settings
from plait.core.errors import DeviceError


@dataclass(frozen=True)
class Device:
    """`name` is what `device=` takes, and `target` the table that kernels are generated from."""

    name: str
    description: str
    target: str
    threads: int
    memory_bytes: int
    available_bytes: int


def devices() -> list[Device]:
    """The devices of this machine, as Plait would use them."""
    now, memory = settings.current(), psutil.virtual_memory()
    target = now.machine.target.name
    return [Device("cpu", _processor_name(), target, now.threads, memory.total, memory.available)]


def _processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def check_device(who: str, device: Any) -> None:
    if not isinstance(device, str) or device != "cpu":
        raise DeviceError(f"{who}: device is {device!r}; the only device is 'cpu'")
