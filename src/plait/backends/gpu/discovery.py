"""Finding this machine's GPUs. Only here are PyTorch and Triton first imported."""

import functools
import importlib.util
import os
import threading
from typing import Any

from plait.backends.gpu.chips import Chip
from plait.backends.gpu.device import Gpu, Interpreted, failing
from plait.core import launcher
from plait.core.errors import DeviceError, Unsupported
from plait.core.extras import require

_opening = threading.Lock()
_uuids: dict[str, str] = {}


def _packages() -> tuple[Any, Any]:
    try:
        return require("torch", "gpu"), require("triton", "gpu")
    except Unsupported as error:
        raise DeviceError(f"cuda: {error}") from error


def count() -> int:
    """The number of GPUs, which is 0 if PyTorch or Triton is missing."""
    if not all(importlib.util.find_spec(name) for name in ("triton", "torch")):
        return 0
    torch, triton = _packages()
    return 1 if triton.knobs.runtime.interpret else int(torch.cuda.device_count())


def uuids() -> dict[str, str]:
    """The UUID of each visible GPU, by name. It is empty until this process has opened a GPU."""
    return _uuids.copy()


def gpu(number: int | None) -> Gpu:
    """Without a number, each rank on a host takes the next of the visible GPUs."""
    with _opening:
        if number is None:
            return _own(launcher.rank_on_this_host(), os.getpid())
        return _opened(number, os.getpid())


@functools.cache
def _own(rank: int, process: int) -> Gpu:
    return _opened(rank % max(count(), 1), process)


@functools.cache
def _opened(number: int, process: int) -> Gpu:
    (torch, triton), present = _packages(), count()
    if not present:
        remedy = "check the driver and CUDA_VISIBLE_DEVICES"
        if not (torch.version.cuda or torch.version.hip):
            remedy = f"PyTorch {torch.__version__} is for CPUs only; install its CUDA or ROCm build"
        raise DeviceError(f"cuda: no GPU was found: {remedy}, or use the device 'cpu'")
    if number >= present:
        raise DeviceError(
            f"cuda:{number}: there is no such GPU; this machine's end at cuda:{present - 1}"
        )
    if triton.knobs.runtime.interpret:
        return Interpreted(torch)
    with failing(f"cuda:{number}"):
        opened = Gpu(torch, number, _chip(torch, number))
        every = map(torch.cuda.get_device_properties, range(count()))
        _uuids.update({f"cuda:{n}": str(about.uuid) for n, about in enumerate(every)})
    return opened


def _chip(torch: Any, number: int) -> Chip:
    about = torch.cuda.get_device_properties(number)
    name = (
        about.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{about.major}{about.minor}"
    )
    if not torch.version.hip and about.major < 8:
        raise DeviceError(
            f"cuda:{number}: {about.name} is {name}, and Triton needs sm_80 or later; use 'cpu'"
        )
    shared = "shared_memory_per_block" if torch.version.hip else "shared_memory_per_block_optin"
    return Chip(name, getattr(about, shared))
