import copy

import numpy as np
import pytest

import plait
from plait import nn, ops, optim
from plait.train.step import finite
from tests.support import assert_close, normal

X, LABELS = normal(0, (100, 1, 28, 28)), np.arange(100) % 10
halves = pytest.mark.parametrize("precision", ["bfloat16", "float16"])


@halves
def test_activations_have_16_bits_and_the_plan_needs_less_memory(precision):
    model = plait.models.create("small")
    full, mixed = (
        plait.Network(model, optimizer=optim.Adam(), precision=kind) for kind in (None, precision)
    )
    assert mixed.plan(X, LABELS).workspace_bytes < 0.7 * full.plan(X, LABELS).workspace_bytes
    mixed.step(X, LABELS)
    assert {array.dtype.name for array in model.state_dict().values()} == {"float32", "int64"}
    y, exact = mixed.predict(X), full.predict(X)
    assert y.dtype == np.float32
    assert not np.array_equal(y, exact)
    assert_close(y, exact, 0.03)


@halves
def test_master_weights_keep_updates_that_16_bits_would_lose(precision):
    layer, x = nn.Linear(1, 1, bias=False), np.ones((1, 1), np.float32)
    layer.weight.load(x)
    net = plait.Network(layer, loss="mse", optimizer=optim.SGD(1e-6), precision=precision)
    for _ in range(50):
        net.step(x, 0 * x)
    assert layer.weight.value.item() == pytest.approx(1 - 1e-4, abs=2e-6)


@halves
def test_layers_of_ones_own_need_no_casts(precision):
    seen = []

    def record(x):
        seen.append(x.dtype.name)
        return x

    class Mixed(nn.Module):
        def __init__(self):
            self.conv, self.gain = (
                nn.Conv(1, 4, 3, padding=1),
                nn.Parameter(np.ones((4, 1, 1), "f4")),
            )
            self.op = plait.custom_op(lambda x: x, record, lambda y, dy, x: dy)

        def forward(self, x):
            y = record(ops.relu(self.conv(x)) * 2)
            y = ops.concat([self.op(y), y * self.gain + x, y])
            return ops.reduce(y[:, :10] * 100, "sum", axes=(2, 3)) / 1e5

    model = Mixed()
    nets = [plait.Network(model, precision=kind) for kind in (precision, None)]
    for net in nets:
        net.forward(X, LABELS), net.backward()
    assert seen[:2] == [precision, "float32"]
    for name, grad in nets[0].gradients().items():
        assert_close(grad, nets[1].gradients()[name], 0.05)


def network(factor, **options):
    plait.seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm(8), nn.Dropout(keep=0.5), nn.Linear(8, 2))
    return plait.Network(
        model, loss="mse", loss_weights=[factor], optimizer=optim.SGD(0.1 / factor), **options
    )


BATCH = normal(0, (16, 8), (16, 2))


@pytest.mark.parametrize(("factor", "scales"), [(1e-7, (2**16, 2**16)), (1e4, (1, 2**8))])
def test_loss_scaling_saves_small_gradients_and_repeats_a_step_that_overflows(factor, scales):
    full, mixed = network(factor), network(factor, precision="float16")
    phased = copy.deepcopy(mixed)
    before = full.state_dict()
    full.step(*BATCH), mixed.step(*BATCH)
    phased.forward(*BATCH), phased.backward(), phased.update()
    for net in mixed, phased:
        assert scales[0] <= net.loss_scale <= scales[1]
        assert net.state_dict()["1.num_batches_tracked"] == 1
        for name in "0.weight", "3.weight", "1.running_mean":
            moves = (n.state_dict()[name] - before[name] for n in (net, full))
            assert_close(*moves, 0.01)


def test_the_scale_doubles_after_a_stretch_without_overflow(monkeypatch):
    monkeypatch.setattr(finite, "_RUNS_PER_DOUBLING", 3)
    net = network(1e-4, precision="float16")
    scales = [(net.step(*BATCH), net.loss_scale)[1] for _ in range(7)]
    assert scales == [2**16] * 2 + [2**17] * 3 + [2**18] * 2


def test_an_input_gradient_comes_out_unscaled():
    found = []
    for precision in "float16", None:
        net = network(1, precision=precision)
        found.append(net.backward(net.forward(BATCH[0], input_gradient=True) * 1e-7))
    assert_close(*found, 0.01)


def test_a_nan_that_no_scale_cures_is_an_error_that_changes_nothing():
    net = network(1, precision="float16")
    before = net.state_dict()
    with pytest.raises(plait.NonFiniteError, match="at every loss scale"):
        net.step(BATCH[0] * 1e6, BATCH[1])
    np.testing.assert_equal(net.state_dict(), before)
    assert net.loss_scale == 2**16


def test_mixed_precision_needs_float32_weights():
    net = plait.Network(nn.Linear(8, 2, dtype="float16"), precision="float16")
    with pytest.raises(plait.InvalidArgument, match="weight is float16; mixed precision keeps"):
        net.predict(BATCH[0])


def test_no_activation_is_stored_in_float32():
    net = plait.Network(
        plait.models.create("resnet9"), optimizer=optim.SGD(0.1), precision="bfloat16"
    )
    program = net.plan(normal(0, (6, 3, 16, 16)), np.zeros(6, int)).executable.program
    stores = [t for step in program.steps for part in step.task.fragments() for t in part.stores]
    maps = {
        t.dtype.name for t in stores if len(t.shape) == 4 and t.shape[0] == 6 and t.shape[2] > 1
    }
    assert maps == {"bfloat16", "uint8"}


@pytest.mark.parametrize("is_recomputed", [False, True])
def test_a_value_that_is_compared_is_rounded_for_all_its_readers(is_recomputed):
    class Peaks(nn.Module):
        def __init__(self):
            self.conv = nn.Conv(1, 4, 3, padding=1)

        def forward(self, x):
            y = self.conv(x)
            heat = y[:, :2] * 1.37 if is_recomputed else ops.sigmoid(y)
            top = ops.max_pool(heat, 28)
            gap = ops.reduce(heat - top, "max", axes=(2, 3))
            return (heat == top).astype("float32"), gap, heat.transpose(0, 2, 3, 1) * 2

    is_peak, gap, _ = plait.Network(Peaks(), precision="bfloat16").predict(X[:5])
    assert (is_peak.sum((2, 3)) >= 1).all()
    assert not gap.any()
