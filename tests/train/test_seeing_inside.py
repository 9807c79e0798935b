import dataclasses

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import plait
from plait import nn, ops, optim
from plait.bench.twins import networks as twins
from tests.support import normal

X, LABELS = normal(0, (6, 2, 5)), np.arange(6) % 3


def network(middle=None, **options):
    plait.seed(0)
    body = nn.Sequential(nn.Conv(2, 4, (3,)), nn.BatchNorm(4), middle or nn.ReLU())
    model = nn.Sequential(body, nn.Flatten(), nn.Linear(12, 3))
    return plait.Network(model, optimizer=optim.Adam(), **options)


def test_the_summary_lists_layers_and_sizes_the_plans():
    net = network()
    net.model.freeze("0.1.bias")
    before, summary = net.state_dict(), net.summary(X, LABELS)
    assert [dataclasses.astuple(layer) for layer in summary.layers] == [
        ("0.0", "Conv", ((6, 4, 3),), 28, 2 * 72 * 6),
        ("0.1", "BatchNorm", ((6, 4, 3),), 8, 0),
        ("0.2", "ReLU", ((6, 4, 3),), 0, 0),
        ("1", "Flatten", ((6, 12),), 0, 0),
        ("2", "Linear", ((6, 3),), 39, 2 * 18 * 12),
    ]
    assert (summary.parameters, summary.trained_parameters, summary.flops) == (75, 71, 1296)
    assert summary.step_flops == 2 * 864 + 3 * 432
    assert summary.step_bytes > net.plan(X, LABELS).workspace_bytes + 3 * 4 * 71
    assert "2      Linear     6x3             39    432" in str(summary)
    assert net.summary(X).step_bytes is None
    np.testing.assert_equal(net.state_dict(), before)


def test_flops_agree_with_pytorchs_counter():
    x = normal(0, (2, 3, 17, 17))
    with FlopCounterMode(display=False) as counter:
        twins.create("autoencoder")(torch.tensor(x))
    summary = plait.Network(plait.models.create("autoencoder")).summary(x)
    assert (
        sum(layer.flops for layer in summary.layers) == counter.get_total_flops() == summary.flops
    )


def figures(array):
    return pytest.approx(
        (array.mean(), array.std(), array.min(), array.max(), np.mean(array == 0)), abs=1e-6
    )


def test_statistics_are_those_of_a_training_pass_and_change_nothing():
    net, twin = network(), network()
    before, found = net.state_dict(), net.inspect(X, LABELS)
    np.testing.assert_equal(net.state_dict(), before)
    first, second = plait.Network(twin.model[0]), plait.Network(nn.Sequential(*twin.model[1:]))
    second.forward(hidden := first.forward(X), LABELS, input_gradient=True)
    first.backward(dhidden := second.backward())
    for statistics, array in [
        (found.weights["2.weight"], before["2.weight"]),
        (found.gradients["0.0.weight"], first.gradients()["0.weight"]),
        (found.outputs["0.2"], hidden),
        (found.output_gradients["0"], dhidden),
    ]:
        assert dataclasses.astuple(statistics) == figures(array)
    assert len(str(found).splitlines()) == 1 + 6 * 4


def test_statistics_can_be_narrowed_to_some_layers():
    found = network().inspect(X, layers=["0.1"])
    assert [list(group) for group in vars(found).values()] == [
        ["0.1.weight", "0.1.bias"], [], ["0.1"], []
    ]  # fmt: skip
    with pytest.raises(plait.InvalidArgument, match="'head' matches no layer"):
        network().inspect(X, layers=["head"])


class RootOfZero(nn.Module):
    """It is finite, and its gradient is not."""

    def forward(self, x):
        return ops.sqrt(x - x)


@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize(
    ("middle", "x", "message"),
    [
        (nn.Log(), X, r"step: layer 0\.2 \(Log\) is the first to give NaN or inf"),
        (RootOfZero(), X, r"the backward pass of layer 0\.2 \(RootOfZero\) is the first"),
        (None, np.where(X > 1, np.inf, X), "the input holds NaN or inf"),
    ],
)
def test_debug_mode_names_the_first_layer_and_changes_nothing(middle, x, message, precision):
    net = network(middle, debug=True, precision=precision)
    before = net.state_dict()
    with pytest.raises(plait.NonFiniteError, match=message):
        net.step(x, LABELS)
    np.testing.assert_equal(net.state_dict(), before)


def test_debug_mode_covers_every_phase_and_comes_from_the_environment(monkeypatch):
    assert np.isnan(network(nn.Log()).step(X, LABELS))
    monkeypatch.setenv("PLAIT_DEBUG", "1")
    net = network(nn.Log())
    for call in net.predict, net.forward, lambda x: net.evaluate(x, LABELS):
        with pytest.raises(plait.NonFiniteError, match=r"layer 0\.2 \(Log\)"):
            call(X)
    net = network(RootOfZero())
    net.forward(X, LABELS)
    with pytest.raises(plait.NonFiniteError, match=r"backward: the backward pass of layer 0\.2"):
        net.backward()
    net.model[2].bias.load(np.full(3, np.nan))
    with pytest.raises(plait.NonFiniteError, match=r"the parameter 2\.bias holds"):
        net.predict(X)


def test_a_function_is_a_layer_like_any_other():
    b, x = nn.Builder(), -np.ones((4, 3), np.float32)
    net = plait.Network(b.Sequential(b.Identity(), ops.log, b.ReLU()), debug=True)
    with pytest.raises(plait.NonFiniteError, match=r"layer 1 \(log\) is the first"):
        net.predict(x)
    assert [layer.kind for layer in net.summary(x).layers] == ["Identity", "log", "ReLU"]


def test_statistics_find_a_loss_scale_that_fits_and_leave_it_as_it_was():
    model, x, y = nn.Linear(3, 2), np.ones((4, 3), np.float32), np.full((4, 2), 5, np.float32)
    half, full = (plait.Network(model, loss="mse", precision=p) for p in ("float16", None))
    ours, exact = (net.inspect(x, y).gradients["weight"].mean for net in (half, full))
    assert (ours, half.loss_scale) == (pytest.approx(exact, 1e-2), 2**16)
