import copy
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import plait
from plait import nn, ops, optim
from tests.reference import pointwise
from tests.support import normal

X, LABELS = normal(0, (64, 1, 28, 28)), np.arange(64) % 10


@pytest.fixture
def net():
    plait.seed(0)
    return plait.Network(plait.models.create("small"), optimizer=optim.Adam())


def test_a_step_allocates_no_tensor(net):
    """NumPy reports its buffers to tracemalloc, and kernels cannot call an allocator."""

    def peak_bytes(batch):
        x, labels = np.resize(X, (batch, 1, 28, 28)), np.resize(LABELS, batch)
        net.step(x, labels)
        tracemalloc.start()
        for _ in range(3):
            net.step(x, labels)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    # What Python's bookkeeping takes does not grow with the batch, and would not hold a filter.
    # The least of a few counts, since a garbage collection empties Python's stock of small objects.
    few, many = (min(peak_bytes(batch) for _ in range(3)) for batch in (64, 1280))
    assert many - few < 4096
    assert many < net.model[2][0].weight.value.nbytes


@pytest.mark.parametrize(
    ("x", "labels", "message"),
    [
        (X, np.where(np.arange(64) == 5, 10, LABELS), "sample 5 has label 10"),
        (X, -LABELS, "sample 1 has label -1"),
        (X, LABELS[:60], r"labels has shape \(60,\); it must be \(64,\)"),
        (X, LABELS.astype(np.float32), "labels are float32"),
        (X, None, "got NoneType"),
        (X.astype(np.float64), LABELS, r"layer 0\.0 .*w is float32 but x is float64"),
        (X.astype(np.uint8), LABELS, "x is uint8"),
        (X.astype(object), LABELS, "type object is not supported"),
        (X[:, 0], LABELS, r"x has shape \(64, 28, 28\)"),
        (X[:, :, :20], LABELS, r"layer 5 \(Linear\): .*\(64, 2240\) and w \(128, 3136\)"),
        (X[:0], LABELS[:0], "an empty batch"),
    ],
)
def test_a_refused_step_changes_nothing(net, x, labels, message):
    twin = plait.Network(plait.models.create("small"), optimizer=optim.Adam())
    twin.model.load_state_dict(net.model.state_dict())
    twin.model[7].seed = net.model[7].seed
    with pytest.raises(plait.InvalidArgument, match=message):
        net.step(x, labels)
    assert net.step(X, LABELS) == twin.step(X, LABELS)
    np.testing.assert_equal(net.model.state_dict(), twin.model.state_dict())


def test_predict_and_evaluate_use_the_newest_weights_and_learn_nothing(net):
    before = net.predict(X)
    net.step(X, LABELS)
    state, logits, metrics = net.model.state_dict(), net.predict(X), net.evaluate(X, LABELS)
    assert not np.array_equal(logits, before)
    assert metrics.loss == pytest.approx(pointwise.cross_entropy(logits, LABELS)[0], rel=1e-5)
    assert (metrics.accuracy, metrics.samples) == (np.mean(logits.argmax(1) == LABELS), 64)
    np.testing.assert_equal(net.model.state_dict(), state)


def test_predict_uses_the_newest_weights_at_every_batch_size(net):
    def check():
        twin = copy.deepcopy(net.model)
        for size in 64, 1, 5:
            np.testing.assert_array_equal(net.predict(X[:size]), twin(X[:size]))
        return net.predict(X).tobytes()

    state, first = net.model.state_dict(), check()
    net.step(X, LABELS)
    second = check()
    net.forward(X, LABELS), net.backward(), net.update()
    assert len({first, second, check()}) == 3
    net.model.load_state_dict(state)
    assert check() == first


def test_several_inputs_a_shared_layer_and_a_loss_of_ones_own():
    class Difference(nn.Module):
        def __init__(self):
            self.shared, self.unused = nn.Linear(3, 1, bias=False), nn.Linear(2, 2)

        def forward(self, a, b):
            return self.shared(a) - self.shared(b)

    def squared(y, target):
        return ops.reshape(ops.transpose(y - target) @ (y - target), ()) / 32

    a, b = normal(0, (32, 3), (32, 3))
    truth = np.array([[1, -2, 0.5]], np.float32)
    net = plait.Network(Difference(), loss=squared, optimizer=optim.SGD(0.1))
    for _ in range(80):
        net.step((a, b), (a - b) @ truth.T)
    np.testing.assert_allclose(net.model.shared.weight.value, truth, atol=1e-4)
    assert net.evaluate((a, b), (a - b) @ truth.T).accuracy is None


def test_bad_networks_are_refused():
    model = nn.Linear(3, 2)
    batch = normal(0, (4, 3)), np.zeros(4, int)
    sgd = {"optimizer": optim.SGD(0.1)}
    for attempt, message in [
        (lambda: plait.Network(ops.relu), "expected nn.Module"),
        (lambda: plait.Network(model, loss="hinge"), "loss is 'hinge'"),
        (lambda: plait.Network(model, optimizer="adam"), "optimizer is 'adam'"),
        (lambda: plait.Network(model).step(*batch), "has no optimizer"),
        (lambda: plait.Network(nn.ReLU(), **sgd).step(*batch), "depends on no parameter"),
        (lambda: plait.Network(model, loss=lambda y, t: y, **sgd).step(*batch), r"shape \(\)"),
    ]:
        with pytest.raises(plait.InvalidArgument, match=message):
            attempt()


def test_a_layer_hidden_in_a_function_is_refused():
    hidden = nn.Linear(3, 3)
    net = plait.Network(nn.Sequential(lambda x: hidden(x), nn.Linear(3, 2)), optimizer=optim.SGD(1))
    with pytest.raises(plait.InvalidArgument, match="not a part of the model"):
        net.step(normal(0, (4, 3)), np.zeros(4, int))


def test_settings_of_the_loss_and_in_a_namespace_are_followed():
    class Weighted(nn.Module):
        def __init__(self):
            self.settings, self.traces = SimpleNamespace(weight=1.0), set()

        def forward(self, y, labels):
            self.latest = ops.cross_entropy(y, labels)
            self.traces.add(self.latest)
            return self.latest * self.settings.weight

    loss, batch = Weighted(), (normal(0, (4, 3)), np.zeros(4, int))
    net = plait.Network(nn.Linear(3, 2), loss=loss)
    first = [net.evaluate(*batch).loss for _ in range(3)][-1]
    loss.settings.weight = 4.0
    assert net.evaluate(*batch).loss == 4 * first
    assert len(loss.traces) == 2


def test_adam_starts_afresh_on_a_layer_that_joins_later():
    model, batch = nn.Sequential(nn.Linear(3, 2)), (normal(0, (4, 3)), np.zeros(4, int))
    net = plait.Network(model, optimizer=optim.Adam(0.001))
    for _ in range(300):
        net.step(*batch)
    model.layers[0] = nn.Linear(3, 2)
    before = model[0].weight.value.copy()
    net.step(*batch)
    np.testing.assert_allclose(np.abs(model[0].weight.value - before), 0.001, rtol=1e-3)


def test_copies_of_a_dropout_layer_drop_different_elements():
    first = nn.Dropout(keep=0.5)
    model = nn.Sequential(nn.Linear(1, 4000), first, copy.deepcopy(first))
    model[0].load_state_dict({"weight": np.zeros((4000, 1)), "bias": np.ones(4000)})
    net = plait.Network(
        model, loss=lambda y, _: ops.reduce(ops.minimum(y, 1), "mean"), optimizer=optim.SGD(0)
    )
    assert net.step(X[:1, 0, 0, :1], LABELS) == pytest.approx(0.25, abs=0.03)
