"""How busy the machine is. GPUs are included once this process uses one, where NVML answers."""

import importlib
from contextlib import suppress
from typing import Any

import psutil

from plait.backends.gpu import discovery

_GIB = 1 << 30


class Gauges:
    def __init__(self) -> None:
        self._process, self._has_looked, self._gpus = psutil.Process(), False, dict[str, Any]()
        self._process.cpu_percent()
        psutil.cpu_percent()

    def _find(self, uuids: dict[str, str]) -> None:
        """NVML has an order of its own, and ignores CUDA_VISIBLE_DEVICES."""
        self._has_looked = True
        with suppress(Exception):  # No package, no driver, or no permission.
            self._nvml = nvml = importlib.import_module("pynvml")
            nvml.nvmlInit()
            for device, uuid in uuids.items():
                for kind in "GPU", "MIG":  # A whole card, or a partition of one.
                    with suppress(nvml.NVMLError):
                        self._gpus[device] = nvml.nvmlDeviceGetHandleByUUID(f"{kind}-{uuid}")
                        break

    def sample(self) -> dict[str, float]:
        """Each name is a chart's title and, after a colon, that of its curve."""
        memory = psutil.virtual_memory()
        found = {
            "Processor use, %: this run": self._process.cpu_percent() / (psutil.cpu_count() or 1),
            "Processor use, %: machine": psutil.cpu_percent(),
            "Memory, GiB: this run": self._process.memory_info().rss / _GIB,
            "Memory, GiB: machine": (memory.total - memory.available) / _GIB,
        }
        if not self._has_looked and (uuids := discovery.uuids()):
            self._find(uuids)
        for device, gpu in self._gpus.items():
            for name, ask in _QUESTIONS.items():
                with suppress(self._nvml.NVMLError):  # Not every card tells everything.
                    found[name.format(device)] = float(ask(self._nvml, gpu))
        return found


_QUESTIONS: dict[str, Any] = {
    "GPU use, %: {}": lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
    "GPU memory, GiB: {}": lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used / _GIB,
    "GPU temperature, °C: {}": lambda nvml, gpu: nvml.nvmlDeviceGetTemperature(
        gpu, nvml.NVML_TEMPERATURE_GPU
    ),
    "GPU power, W: {}": lambda nvml, gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "GPU clocks, MHz: {} cores": lambda nvml, gpu: nvml.nvmlDeviceGetClockInfo(
        gpu, nvml.NVML_CLOCK_SM
    ),
    "GPU clocks, MHz: {} memory": lambda nvml, gpu: nvml.nvmlDeviceGetClockInfo(
        gpu, nvml.NVML_CLOCK_MEM
    ),
}
