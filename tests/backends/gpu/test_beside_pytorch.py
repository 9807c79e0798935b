"""Plait shares a process with PyTorch, whose modes, streams and threads must not disturb it."""

import ctypes
import threading

import numpy as np
import pytest
import torch

import plait
from plait import ops
from plait.runtime import devices
from tests.backends.gpu.test_arrays import long_chain
from tests.backends.gpu.test_training import batch, network
from tests.support import assert_close, normal


@pytest.fixture
def gpu():
    return devices.resolve("test", "cuda")


def test_what_is_made_in_inference_mode_works_after_it(gpu):
    x, net, twin = normal(0, (4, 6)), network("cuda"), network("cpu")
    plan, tensor = plait.plan(long_chain, x, device="cuda"), torch.zeros(4, 6, device=gpu.place)
    with torch.inference_mode():
        plan(x)
        net.predict(batch()[0])
        outs = plait.to_device(x), gpu.imported(tensor)
    for out in outs:
        assert_close(plan(2 * x, out=out).numpy(), plait.plan(long_chain, x)(2 * x))
    net.load_state_dict(twin.state_dict())
    assert net.step(*batch()) == pytest.approx(twin.step(*batch()), rel=1e-5)


@pytest.mark.real_gpu
def test_pytorchs_default_device_does_not_matter():
    x = normal(0, (4, 6))
    with torch.device("cuda"):
        found = plait.plan(ops.relu, x, device="cuda")(plait.to_device(x), out=np.empty_like(x))
    np.testing.assert_array_equal(found, np.maximum(x, 0))


@pytest.mark.real_gpu
def test_no_stream_of_ours_is_in_pytorchs_pool(gpu):
    ours = {stream.cuda_stream for stream in (gpu.computing, gpu.transferring, gpu._uploading)}
    theirs = {torch.cuda.Stream(priority=-(n % 2)).cuda_stream for n in range(200)}
    assert (len(ours), ours & theirs) == (3, set())


@pytest.mark.real_gpu
def test_another_thread_may_wait_for_the_device_while_graphs_are_made():
    x, done, errors = normal(0, (4, 6)), threading.Event(), []
    plan, expected = plait.plan(long_chain, x, device="cuda"), plait.plan(long_chain, x)(x)
    rooms = [plait.to_device(np.empty(plan.workspace_bytes, np.uint8)) for _ in range(50)]

    def keep_waiting():
        try:
            while not done.is_set():
                torch.cuda.synchronize()
        except RuntimeError as error:
            errors.append(error)

    (thread := threading.Thread(target=keep_waiting)).start()
    try:
        for room in rooms:  # Each gets a graph of its own.
            for _ in range(3):
                assert_close(plan(x, workspace=room), expected)
    finally:
        done.set()
        thread.join()
    assert not errors


@pytest.mark.real_gpu
def test_calls_are_ordered_with_the_callers_stream():
    plan = plait.plan(long_chain, plait.spec((4, 6)), device="cuda")
    expected = plait.plan(long_chain, plait.spec((4, 6)))(np.ones((4, 6), np.float32))
    for stream in torch.cuda.default_stream(), torch.cuda.Stream():
        with torch.cuda.stream(stream):
            for n in range(1, 4):
                x = torch.zeros(4, 6, device="cuda")
                torch.cuda._sleep(20_000_000)
                y = torch.from_dlpack(plan(x.add_(n)))
                x.zero_()
                assert_close((y / n).cpu().numpy(), expected)


class Managed:
    """A tensor that says that its memory is CUDA's managed kind, as some of CuPy's do."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack_device__(self):
        return 13, 0

    def __dlpack__(self, **_):
        capsule = torch.utils.dlpack.to_dlpack(self.tensor)
        pointer = plait.core.dlpack.capsule_pointer(capsule, b"dltensor")
        (ctypes.c_int32 * 4).from_address(pointer)[2] = 13
        return capsule


def test_managed_memory_is_shown_to_pytorch_as_the_gpus():
    shown = plait.core.dlpack.for_pytorch(Managed(torch.ones(3)))
    capsule = shown.__dlpack__()
    pointer = plait.core.dlpack.capsule_pointer(capsule, b"dltensor")
    assert (shown.__dlpack_device__(), (ctypes.c_int32 * 4).from_address(pointer)[2]) == ((2, 0), 2)


@pytest.mark.real_gpu
def test_managed_memory_goes_in_without_a_copy():
    managed = Managed(torch.arange(-2.0, 2, device="cuda"))
    ops.relu(managed, out=managed)
    assert managed.tensor.tolist() == [0, 0, 0, 1]
