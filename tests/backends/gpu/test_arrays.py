"""Arrays on the GPU, plans that run on them, and GPUs that are not there."""

import copy

import numpy as np
import pytest
import torch

import plait
from plait import ops
from plait.backends.gpu.device import Gpu
from plait.runtime import devices
from tests.support import (
    LAYOUTS,
    assert_close,
    is_interpreted,
    laid_out,
    normal,
    on_the_gpu,
    python,
)


@pytest.fixture
def gpu():
    return devices.resolve("test", "cuda")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_arrays_go_up_and_down_in_their_memory_order(layout):
    x = laid_out(normal(0, (2, 3, 4, 5), dtype="bfloat16"), layout)
    there = plait.to_device(x)
    assert (there.shape, there.dtype, there.device) == (x.shape, x.dtype, "cuda:0")
    assert np.argsort(np.abs(x.strides)).tolist() == np.argsort(there.strides).tolist()
    for back in there.numpy(), plait.to_device(there, "cpu"), np.asarray(plait.to_device(there)):
        assert back.tobytes() == x.tobytes()


def test_results_are_where_the_inputs_are():
    x, w = normal(0, (5, 7), (7, 3))
    y = ops.relu(ops.matmul(plait.to_device(x), w))
    assert isinstance(y, plait.DeviceArray)
    assert_close(y.numpy(), np.maximum(x.astype(np.float64) @ w, 0))
    assert type(ops.relu(x)) is np.ndarray
    plan = plait.plan(ops.matmul, x, w, device="cuda")
    assert (type(plan(x, w)), type(plan(x, plait.to_device(w)))) == (np.ndarray, plait.DeviceArray)
    assert (plait.plan(ops.relu, y).device, plait.plan(ops.relu, x).device) == ("cuda:0", "cpu")
    z, pullback = plait.vjp(ops.tanh, plait.to_device(x))
    assert_close(pullback(x)[0].numpy(), x * (1 - z.numpy().astype(np.float64) ** 2))


def test_memory_is_shared_through_dlpack(gpu):
    tensor = torch.arange(24.0, device=gpu.place).reshape(4, 6).to(torch.bfloat16)
    part = tensor[1:, ::2].T
    # The interpreter's arrays say that they are on the host, so nothing would take them as a GPU's.
    given = gpu.imported(part) if is_interpreted() else part
    ops.multiply(given, 2, out=given)
    assert tensor[2].tolist() == [24, 13, 28, 15, 32, 17]
    result = ops.identity(given)
    shared = torch.from_dlpack(result)
    assert torch.equal(shared, part)
    shared.zero_()
    assert not result.numpy().any()


def test_a_negative_stride_is_refused_before_pytorch_sees_it(gpu):
    with pytest.raises(BufferError, match="negative stride"):
        gpu.imported(np.arange(5.0)[::-1])
    with pytest.raises(BufferError, match="negative stride"):
        torch.from_dlpack(on_the_gpu(np.arange(5.0)[::-1]))


def test_an_array_that_says_it_is_on_a_gpu_goes_there(gpu, monkeypatch):
    class Foreign:
        def __dlpack_device__(self):
            return 2, 0

    x = normal(0, (3, 4))
    monkeypatch.setattr(Gpu, "imported", lambda gpu, source: plait.to_device(x))
    np.testing.assert_array_equal(ops.relu(Foreign()).numpy(), np.maximum(x, 0))
    assert plait.spec(Foreign()) == plait.spec(x)


def long_chain(x):
    for n in range(10):  # Along one axis alone, it would all be one kernel.
        x = x - ops.reduce(x, "mean", axes=n % 2, keepdims=True) * 0.5
    return x


@pytest.mark.parametrize("layout", ["row_major", "backwards", "gaps"])
def test_a_long_plan_becomes_one_graph_that_is_replayed_on_new_arrays(gpu, monkeypatch, layout):
    graphs, make = [], gpu.runner.graph
    monkeypatch.setattr(gpu.runner, "graph", lambda *a: graphs.append(1) or make(*a))
    xs = [laid_out(normal(seed, (4, 6)), layout) for seed in range(5)]
    plan, expected = plait.plan(long_chain, xs[0], device="cuda"), plait.plan(long_chain, xs[0])
    kept = [on_the_gpu(x) for x in xs]
    results = [plan(x) for x in kept]
    for x, result in zip(xs, results, strict=True):
        assert_close(result.numpy(), expected(x))
    # One with gaps is read where it lies, and each of these lies elsewhere.
    assert len(graphs) == (layout != "gaps")


def test_a_workspace_on_the_gpu_and_a_stream():
    x = plait.to_device(normal(0, (4, 6)))
    plan, out = plait.plan(long_chain, x), np.zeros((4, 6), np.float32)
    room = plait.to_device(np.empty(plan.workspace_bytes, np.uint8))
    with plait.Stream("cuda") as stream:
        y = plan(x, workspace=room, stream=stream)
        stream.call(ops.multiply, y, 2, out=out)
    assert_close(out, 2 * plait.plan(long_chain, out)(x.numpy()))


def test_misplaced_arrays_are_refused():
    x = normal(0, (4, 4))
    there, labels = plait.to_device(x), plait.to_device(np.array([0, 1, 9, 2]))
    plan = plait.plan(long_chain, there)
    room = np.empty(plan.workspace_bytes, np.uint8)
    for call, message in [
        (lambda: plait.plan(ops.relu, x)(there), "on cuda:0, and the work is on the cpu"),
        (lambda: plait.plan(ops.relu, x)(x, out=there), "on cuda:0, and the work is on the cpu"),
        (lambda: plan(x, workspace=room), "workspace is on cpu, and the plan is for cuda:0"),
        (lambda: plan(x, workspace=there), "the workspace has 64 bytes"),
        (lambda: plan(x, stream=plait.Stream()), "the stream is not"),
        (lambda: ops.matmul(there, there, out=there), "out overlaps input 0"),
        (lambda: ops.cross_entropy(there, labels), "sample 2 has label 9"),
        (lambda: copy.deepcopy(there), "cannot be pickled"),
        (plait.DeviceArray, "to_device"),
    ]:
        with pytest.raises(plait.InvalidArgument, match=message):
            call()
    assert there.numpy().tobytes() == x.tobytes()


def test_too_little_memory_is_a_device_error():
    with pytest.raises(plait.DeviceError, match=r"needs 4096.0 GiB of memory; [\d.]+ .iB is avail"):
        ops.relu(on_the_gpu(np.broadcast_to(np.float32(1), (1 << 20, 1 << 20))))


def test_gpus_are_listed_after_the_cpu():
    cpu, first, *_ = plait.devices()
    assert (cpu.name, first.name) == ("cpu", "cuda:0")
    assert 0 < first.available_bytes <= first.memory_bytes
    with pytest.raises(plait.DeviceError, match=r"cuda:99: there is no such GPU; .* cuda:\d"):
        plait.plan(ops.relu, plait.spec((2,)), device="cuda:99")


ASKING = """
    import numpy as np, plait
    x = np.ones(2, np.float32)
    for ask in (
        lambda: plait.plan(plait.ops.relu, x, device="cuda"),
        lambda: plait.Network(plait.nn.ReLU(), device="cuda:0"),
        lambda: plait.nn.Builder(device="cuda"),
        lambda: plait.Stream("cuda"),
        lambda: plait.to_device(x),
    ):
        try:
            ask()
        except plait.DeviceError as error:
            print(error)
    print([device.name for device in plait.devices()])
"""


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [
        ("", "no GPU was found: "),
        ("import sys; sys.modules['triton'] = None", "pip install '.[gpu]'"),
    ],
)
def test_a_gpu_that_is_not_there_is_an_error_with_its_remedy(setting, remedy):
    hidden = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    *errors, listed = python(f"    {setting}{ASKING}", **hidden).splitlines()
    assert [remedy in error for error in errors] == [True] * 5
    assert listed == "['cpu']"


def test_work_on_the_cpu_imports_neither_torch_nor_triton():
    code = """
        import sys, numpy as np, plait, plait.cli
        net = plait.Network(plait.nn.Linear(2, 2), optimizer=plait.optim.SGD(1))
        net.step(np.ones((1, 2), np.float32), np.zeros(1, int))
        print({"torch", "triton"} & set(sys.modules))
    """
    assert python(code) == "set()\n"
