import numpy as np
import pytest

import plait
from plait import nn, ops, optim
from tests.support import assert_close, kernels, normal


class Gate(nn.Module):
    def __init__(self):
        self.gain = nn.Parameter(np.linspace(0.5, 2, 6))

    def forward(self, x):
        return ops.tanh(x * self.gain) * (1 if self.training else 0.5)


class NumpyGate(nn.NumpyLayer):
    __init__ = Gate.__init__

    def forward(self, x, gain):
        return np.tanh(x * gain)

    def backward(self, y, dy, x, gain):
        inner = dy * (1 - y * y)
        return inner * gain, (inner * x).sum(0)

    def inference(self, x, gain):
        return self.forward(x, gain) / 2


class Uncertain(nn.Module):
    def __init__(self):
        self.log_scale = nn.Parameter(np.zeros(()))

    def forward(self, y, target):
        return ops.mse(y, target) * ops.exp(-self.log_scale) + self.log_scale


class NumpyUncertain(nn.NumpyLayer):
    __init__ = Uncertain.__init__

    def shape(self, y, target, log_scale):
        return ()

    def forward(self, y, target, log_scale):
        return np.mean((y - target) ** 2) * np.exp(-log_scale) + log_scale

    def backward(self, loss, dloss, y, target, log_scale):
        dy = 2 * (y - target) / y.size * np.exp(-log_scale)
        return dloss * dy, None, dloss * (1 - (loss - log_scale))


def network(gate, loss, **options):
    b = nn.Builder(dtype="float64", seed=0)
    model = nn.Sequential(b.Linear(4, 6), b.BatchNorm(6), gate, b.Linear(6, 2))
    return plait.Network(model, loss=loss, optimizer=optim.Adam(0.05, eps=1e-3), **options)


X, TARGET = normal(0, (8, 4), (8, 2), dtype="float64")


def test_numpy_parts_train_and_predict_like_the_same_parts_made_of_operators():
    composed = network(Gate(), Uncertain())
    fused, phased = (network(NumpyGate(), NumpyUncertain()) for _ in range(2))
    for _ in range(4):
        losses = [fused.step(X, TARGET), phased.forward(X, TARGET)]
        phased.backward(), phased.update()
        assert losses == pytest.approx([composed.step(X, TARGET)] * 2, rel=1e-12)
    expected = composed.state_dict()
    assert expected["loss.log_scale"] != 0
    assert not np.allclose(expected["2.gain"], Gate().gain.value)
    for net in fused, phased:
        assert_close(net.predict(X), composed.predict(X), 1e-10)
        for name, array in net.state_dict().items():
            assert_close(array, expected[name], 1e-10)


def test_a_composed_layer_is_fused_into_its_neighbour():
    model = nn.Sequential(nn.Linear(4, 6, dtype="float64"), Gate())
    assert kernels(model, X) == [("conv", "add", "multiply", "tanh")]


def test_their_parameters_are_saved_with_a_run(tmp_path):
    class Tempered(nn.Module):
        def __init__(self):
            self.heat = nn.Parameter(np.ones((), np.float32))

        def forward(self, logits, labels):
            return ops.cross_entropy(logits * self.heat, labels)

    def make():
        model = nn.Sequential(nn.Linear(4, 6), NumpyGate(), nn.Linear(6, 2))
        model[1].gain = nn.Parameter(np.ones(6, np.float32))
        return plait.Network(model, loss=Tempered(), optimizer=optim.SGD(0.1))

    net, twin, data = make(), make(), plait.data.Dataset(plait.data.Split(X, np.arange(8) % 2))
    plait.fit(net, data, epochs=2, out=tmp_path, progress=False)
    twin.load_state_dict(plait.load_checkpoint(tmp_path).state)
    np.testing.assert_equal(twin.state_dict(), net.state_dict())
    assert twin.state_dict()["loss.heat"] != 1
    assert (twin.model[1].gain.value != 1).all()


def test_an_exception_in_a_backward_method_changes_nothing():
    class Failing(NumpyGate):
        def backward(self, *arrays):
            raise ZeroDivisionError

    net = network(Failing(), "mse")
    before = net.state_dict()
    with pytest.raises(ZeroDivisionError):
        net.step(X, TARGET)
    np.testing.assert_equal(net.state_dict(), before)


def test_a_layer_cannot_run_the_phases_of_its_own_network():
    class Nested(nn.NumpyLayer):
        def forward(self, x):
            return net.forward(np.tile(x, (1000, 1)))

    net = plait.Network(nn.Sequential(Nested(), nn.Linear(4, 2, dtype="float64")))
    with pytest.raises(plait.InvalidArgument, match="phases of its own network"):
        net.forward(X)


def test_what_a_numpy_layer_keeps_on_itself_plans_nothing_again():
    class Keeping(nn.NumpyLayer):
        def __init__(self):
            self.calls, self.seen = 0, []

        def forward(self, x):
            self.mask, self.calls = x > 0, self.calls + 1
            self.seen.append(x.mean())
            return x * self.mask

        def backward(self, y, dy, x):
            return dy * self.mask

    model, x = nn.Sequential(nn.Linear(3, 3), Keeping()), normal(0, (4, 3))
    net = plait.Network(model, loss="mse", optimizer=optim.SGD(0.1))
    net.step(x, x)
    plan = net.plan(x, x)
    net.step(x, x)
    assert (net.plan(x, x), model[1].calls) == (plan, 2)
