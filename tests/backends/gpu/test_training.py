"""Training on the GPU follows the CPU, and state moves between the two."""

import copy
import itertools
import json
import os
import signal
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import plait
from plait import nn, optim
from plait.backends.steps import timing
from plait.runtime import devices, profile
from plait.train.log import recorder
from tests.support import assert_close, normal


def network(device, dtype="float32", **options):
    plait.seed(0)
    model = nn.Sequential(
        nn.Conv(1, 8, 3, padding=1, bias=False, dtype=dtype),
        nn.BatchNorm(8, dtype=dtype),
        nn.ReLU(),
        nn.MaxPool(2),
        nn.Flatten(),
        nn.Dropout(keep=0.8),
        nn.Linear(72, 3, dtype=dtype),
    )
    return plait.Network(model, optimizer=optim.SGD(0.05, momentum=0.9), device=device, **options)


def batch(seed=0, count=6, dtype="float32"):
    labels = np.arange(count) % 3
    return normal(seed, (count, 1, 6, 6), dtype=dtype) + labels.reshape(-1, 1, 1, 1).astype(
        dtype
    ), labels


@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [
        ("float64", {"clip_norm": 1.0}, 1e-10),
        ("float32", {}, 1e-4),
        ("float32", {"precision": "bfloat16"}, 3e-2),
        ("float32", {"precision": "float16"}, 1e-2),
    ],
)
def test_a_small_network_follows_the_losses_of_the_cpu(dtype, options, tolerance):
    nets = [network(device, dtype, **options) for device in ("cpu", "cuda")]
    expected, losses = np.transpose(
        [[net.step(*batch(n, dtype=dtype)) for net in nets] for n in range(6)]
    )
    assert_close(losses, expected, tolerance)
    assert losses[-1] < 0.7 * losses[0]
    for name, weights in nets[0].state_dict().items():
        assert_close(nets[1].state_dict()[name], weights, 10 * tolerance)
    metrics = [net.evaluate(*batch(9, dtype=dtype)) for net in nets]
    assert metrics[1].loss == pytest.approx(metrics[0].loss, rel=10 * tolerance)


def test_separate_phases_on_arrays_that_stay_on_the_gpu():
    x, labels = batch(dtype="float64")
    found = []
    for net in network("cpu", "float64"), network("cuda", "float64"):
        net.forward(
            plait.to_device(x, net.device), plait.to_device(labels, net.device), input_gradient=True
        )
        dx = net.backward()
        assert isinstance(dx, plait.DeviceArray) == (net.device != "cpu")
        gradient = net.gradients()["0.weight"]
        net.update()
        found.append([np.asarray(dx), gradient, net.state_dict()["6.weight"]])
    for expected, actual in zip(*found, strict=True):
        assert_close(actual, expected, 1e-10)


def test_one_model_is_trained_and_used_on_both_devices_in_turn():
    alone, there = network("cpu", "float64"), network("cuda", "float64")
    here = plait.Network(there.model, optimizer=there.optimizer)
    x, labels = batch(dtype="float64")
    for net in there, here, there:
        assert net.step(x, labels) == pytest.approx(alone.step(x, labels), rel=1e-10)
        twin = copy.deepcopy(there)
        for found in there.predict(x), there.model(x), twin.predict(x):
            assert_close(found, alone.predict(x), 1e-10)
    there.load_state_dict(network("cpu", "float64").state_dict())
    assert_close(there.predict(x), network("cpu", "float64").predict(x))


def test_a_builder_names_the_device_of_its_models():
    model = nn.Sequential(nn.Builder(device="cuda").Linear(4, 2))
    assert plait.Network(model).device == "cuda:0"
    assert plait.Network(model, device="cpu").device == "cpu"
    assert isinstance(model(plait.to_device(normal(0, (1, 4)))), plait.DeviceArray)


def test_a_run_is_resumed_on_the_other_back_end(tmp_path):
    images, labels = batch(count=12)
    data = plait.data.Dataset(
        plait.data.Split(images, labels),
        classes=("a", "b", "c"),
        validation=plait.data.Split(images[:6], labels[:6]),
    )
    settings = {"batch_size": 6, "progress": False}
    expected = plait.fit(network("cpu"), data, epochs=3, **settings)
    for epochs, device in enumerate(["cuda", "cpu", "cuda"], 1):
        (last,) = plait.fit(
            network(device), data, epochs=epochs, out=tmp_path, resume=True, **settings
        )
        assert last.loss == pytest.approx(expected[epochs - 1].loss, rel=1e-4)
        assert last.validation.loss == pytest.approx(expected[epochs - 1].validation.loss, rel=1e-4)


def test_a_refused_step_changes_nothing_and_an_interrupted_one_is_whole(monkeypatch):
    net, (x, labels) = network("cuda", debug=True), batch()
    before = net.state_dict()
    with pytest.raises(plait.InvalidArgument, match="sample 0 has label 3"):
        net.step(x, labels + 3)
    with pytest.raises(plait.NonFiniteError, match="the input holds"):
        net.step(x * np.nan, labels)
    assert all(before[name].tobytes() == now.tobytes() for name, now in net.state_dict().items())

    runner = devices.resolve("test", "cuda").runner
    net, expected, launch, calls = network("cuda"), network("cpu"), runner.launch, []

    def interrupting(*arguments):
        calls.append(launch(*arguments))
        if len(calls) == 5:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(runner, "launch", interrupting)
    with pytest.raises(KeyboardInterrupt):
        net.step(x, labels)
    expected.step(x, labels)
    assert_close(net.state_dict()["0.weight"], expected.state_dict()["0.weight"])


def states_after_steps(watch=nullcontext):
    net = network("cuda")
    with watch():
        losses = [net.step(*batch(n)) for n in range(3)]
    return losses, [x.tobytes() for x in net.state_dict().values()]


def test_a_graph_gives_the_bits_of_its_kernels_run_one_by_one():
    assert states_after_steps() == states_after_steps(timing)


def test_a_step_fetches_its_loss_before_it_launches_the_backward_pass(monkeypatch):
    net, gpu, order = network("cuda"), devices.resolve("test", "cuda"), []
    launch, download = gpu.runner.launch, gpu.download_later
    monkeypatch.setattr(gpu.runner, "launch", lambda x: order.append("launch") or launch(x))
    monkeypatch.setattr(gpu, "download_later", lambda x: order.append("loss") or download(x))
    x, labels = batch()
    assert net.step(plait.to_device(x), labels) == pytest.approx(network("cpu").step(x, labels))
    steps = net.plan(x, labels).explain().splitlines()[1:]
    assert "conv_backward" not in " ".join(steps[: order.index("loss")])


def test_the_logged_speed_counts_the_time_in_which_the_gpu_goes_on(tmp_path, monkeypatch):
    net, clock = network("cuda"), itertools.count()
    monkeypatch.setattr(recorder._Allowance, "is_due", False)
    fake = SimpleNamespace(perf_counter=lambda: next(clock), monotonic=lambda: 0)
    monkeypatch.setattr(recorder, "time", fake)
    with plait.RunLog(tmp_path) as log:
        for n in range(4):
            log.step(net, *batch())
            if n == 1:
                log.evaluate(net, *batch())
    events = map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines())
    # The clock is read as each step returns.
    assert {e["step"]: e["samples/s"] for e in events if e.get("samples/s")} == {2: 6, 4: 6}


def test_each_kernel_can_be_timed():
    plan = network("cuda").plan(*batch())
    timings = profile.profile(plan, batch(), 1)
    assert len(timings) == len(plan.explain().splitlines()) - 1
    assert sum(t.flops for t in timings if t.name.startswith("conv ")) == 2 * 6 * (36 * 72 + 72 * 3)
