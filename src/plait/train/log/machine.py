"""How busy the machine is. GPUs are included where NVML answers."""

import importlib
from contextlib import suppress
from typing import Any

import psutil

_GIB = 1 << 30


class Machine:
    def __init__(self) -> None:
        self._process, self._gpus = psutil.Process(), list[Any]()
        self._process.cpu_percent()
        psutil.cpu_percent()
        with suppress(Exception):  # No package, no driver, or no permission.
            self._nvml = nvml = importlib.import_module("pynvml")
            nvml.nvmlInit()
            self._gpus = list(
                map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
            )

    def sample(self) -> dict[str, float]:
        """Each name is a chart's title and, after a colon, that of its curve."""
        memory = psutil.virtual_memory()
        found = {
            "Processor use, %: this run": self._process.cpu_percent() / (psutil.cpu_count() or 1),
            "Processor use, %: machine": psutil.cpu_percent(),
            "Memory, GiB: this run": self._process.memory_info().rss / _GIB,
            "Memory, GiB: machine": (memory.total - memory.available) / _GIB,
        }
        for number, gpu in enumerate(self._gpus):
            for name, ask in _QUESTIONS.items():
                with suppress(self._nvml.NVMLError):  # Not every card tells everything.
                    found[name.format(number)] = float(ask(self._nvml, gpu))
        return found


_QUESTIONS: dict[str, Any] = {
    "GPU use, %: GPU {}": lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
    "GPU memory, GiB: GPU {}": lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used / _GIB,
    "GPU temperature, °C: GPU {}": lambda nvml, gpu: nvml.nvmlDeviceGetTemperature(
        gpu, nvml.NVML_TEMPERATURE_GPU
    ),
    "GPU power, W: GPU {}": lambda nvml, gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "GPU clocks, MHz: GPU {} cores": lambda nvml, gpu: nvml.nvmlDeviceGetClockInfo(
        gpu, nvml.NVML_CLOCK_SM
    ),
    "GPU clocks, MHz: GPU {} memory": lambda nvml, gpu: nvml.nvmlDeviceGetClockInfo(
        gpu, nvml.NVML_CLOCK_MEM
    ),
}
