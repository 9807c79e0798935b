import functools
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import plait
from plait.backends.gpu import discovery
from plait.train.log.machine import Gauges
from tests.support import python


@pytest.fixture
def four_gpus(monkeypatch):
    """CUDA sees NVML's third GPU, one that NVML does not know, its first, and a partition."""

    def refuse(_):
        raise LookupError

    nvml = SimpleNamespace(
        NVMLError=LookupError,
        NVML_TEMPERATURE_GPU=0,
        NVML_CLOCK_SM=1,
        NVML_CLOCK_MEM=2,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID={"GPU-a": 0, "GPU-b": 1, "GPU-c": 2, "MIG-d": 3}.__getitem__,
        nvmlDeviceGetUtilizationRates=refuse,
        nvmlDeviceGetMemoryInfo=lambda gpu: SimpleNamespace(used=gpu << 30),
        nvmlDeviceGetTemperature=lambda gpu, sensor: 60 + gpu,
        nvmlDeviceGetPowerUsage=lambda gpu: 250_000,
        nvmlDeviceGetClockInfo=lambda gpu, clock: 1000 * clock,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    cuda = SimpleNamespace(get_device_properties=lambda n: SimpleNamespace(uuid="cxad"[n]))
    triton = SimpleNamespace(knobs=SimpleNamespace(runtime=SimpleNamespace(interpret=False)))
    for name, stand_in in {
        "_packages": lambda: (SimpleNamespace(cuda=cuda), triton),
        "count": lambda: 4,
        "_chip": lambda *_: None,
        "Gpu": lambda *_: None,
        "_opened": functools.cache(discovery._opened.__wrapped__),
        "_uuids": {},
    }.items():
        monkeypatch.setattr(discovery, name, stand_in)


def curves(sample, chart):
    return {name.split(": ")[1]: x for name, x in sample.items() if name.startswith(chart)}


def test_gpus_are_sampled_under_plaits_names_as_far_as_nvml_answers(four_gpus):
    machine = Gauges()
    assert not curves(machine.sample(), "GPU")
    discovery.gpu(2)
    found = machine.sample()
    assert curves(found, "GPU temperature") == {"cuda:0": 62, "cuda:2": 60, "cuda:3": 63}
    assert [x for name, x in found.items() if "cuda:0" in name] == [2, 62, 250, 1000, 2000]


def test_without_nvml_the_rest_is_sampled(four_gpus, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    discovery.gpu(0)
    found = Gauges().sample()
    assert not curves(found, "GPU")
    assert 0 < found["Memory, GiB: this run"] < 100


def test_sampling_a_run_on_the_cpu_loads_no_gpu_library():
    code = """
        import sys
        from plait.train.log.machine import Gauges
        print(len(Gauges().sample()), {"torch", "triton", "pynvml"} & set(sys.modules))
    """
    assert python(code) == "4 set()\n"


@pytest.mark.real_gpu
def test_nvml_knows_the_gpus_by_cudas_uuids():
    nvml = pytest.importorskip("pynvml")
    if torch.version.hip:
        pytest.skip("NVML is for NVIDIA's GPUs")
    last = torch.cuda.device_count() - 1
    held = plait.to_device(np.zeros(1 << 28, np.uint8), f"cuda:{last}")
    machine = Gauges()
    used = curves(machine.sample(), "GPU memory")
    assert list(used) == [f"cuda:{n}" for n in range(last + 1)]
    assert used[f"cuda:{last}"] >= held.nbytes / (1 << 30)
    uuid = nvml.nvmlDeviceGetUUID(machine._gpus[f"cuda:{last}"])
    assert uuid.endswith(str(torch.cuda.get_device_properties(last).uuid))
