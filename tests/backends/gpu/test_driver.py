"""What reaches CUDA's driver and HIP, as a stand-in for their libraries sees it."""

import ctypes
import gc
import struct
from functools import partial

import pytest

import plait
from plait.backends.gpu.driver import Driver, DriverCall, Hip


class Library:
    def __init__(self):
        self.calls, self.status = [], 0

    def __getattr__(self, name):
        return partial(self._take, name)

    def _take(self, name, *arguments):
        if name.endswith("ErrorString"):
            arguments[1]._obj.value = b"out of memory"
            return 0
        if made := getattr(arguments[0], "_obj", None) is not None:
            arguments[0]._obj.value = made = 1000 + len(self.calls)
        self.calls.append((name, made, arguments))
        return self.status

    def named(self, ending):
        return [call for call in self.calls if call[0].endswith(ending)]


def parameters(address, *types):
    places = (ctypes.c_void_p * len(types)).from_address(address)
    return [kind.from_address(place).value for kind, place in zip(types, places, strict=True)]


# The fields of CUDA_KERNEL_NODE_PARAMS_v1 in cuda.h, and hipKernelNodeParams in hip_runtime_api.h.
@pytest.mark.parametrize(
    ("kind", "packed"),
    [
        (Driver, lambda f, p: struct.pack("P3I3IIPP", f, 7, 1, 1, 128, 1, 1, 9000, p, 0)),
        (Hip, lambda f, p: struct.pack("3IPP3IPI0P", 128, 1, 1, 0, f, 7, 1, 1, p, 9000)),
    ],
)
def test_a_graph_holds_its_calls_and_frees_them_when_it_goes(kind, packed):
    driver = kind(library := Library(), 0)
    call = DriverCall(driver.load(b"code", "kernel", 128, 9000), 7, [2**47, -(2**31), 2**33])
    types = ctypes.c_uint64, ctypes.c_int32, ctypes.c_int64, ctypes.c_uint64, ctypes.c_uint64
    assert parameters(call.parameters.value, *types) == [2**47, -(2**31), 2**33, 0, 0]

    replay = driver.graph([call] * 3, [[], [], [1, 0]], stream=5)
    (_, first, _), (_, second, _), (_, _, (_, _, edges, count, node)) = library.named("KernelNode")
    assert (list(edges), count.value) == ([second, first], 2)
    assert bytes(node._obj) == packed(call.code.function.value, call.parameters.value)
    del call
    gc.collect()
    replay()
    assert [x.value for x in library.calls[-1][2]] == [library.named("WithFlags")[0][1], 5]
    assert not library.named("Unload")
    del replay
    assert len(library.named("Unload")) == len(library.named("ExecDestroy")) == 1


def test_a_failure_names_the_call_and_its_cause():
    driver = Driver(library := Library(), 2)
    call, library.status = DriverCall(driver.load(b"code", "kernel", 128, 0), 1, []), 2
    with pytest.raises(plait.DeviceError, match="cuda:2: cuLaunchKernel failed: out of memory"):
        driver.launch(call, 5)
