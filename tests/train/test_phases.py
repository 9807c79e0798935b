import copy
import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import plait
from plait import nn, ops, optim
from tests.support import assert_close, normal


def assert_alike(found, expected, tolerance=1e-11):
    assert list(found) == list(expected)
    for name, array in found.items():
        assert_close(array, expected[name], tolerance)


def encoder(dtype="float64"):
    b = nn.Builder(dtype=dtype, seed=0)
    return nn.Sequential(
        b.Conv(3, 8, 3, padding=1, bias=False), b.BatchNorm(8), b.PReLU(8), b.MaxPool(2),
        b.Residual(b.Neutral(8, (5, 3), 3)), b.Dropout(keep=0.8), b.LRN(),
    )  # fmt: skip


def head(seed=1, dtype="float64"):
    b = nn.Builder(dtype=dtype, seed=seed)
    return nn.Sequential(b.Flatten(), b.Linear(128, 4))


def batch(size, seed=0, dtype="float64"):
    return normal(seed, (size, 3, 8, 8), dtype=dtype), (np.arange(size) + seed) % 4


def classifier(dtype="float64", **options):
    model = nn.Sequential(encoder(dtype), head(dtype=dtype))
    return plait.Network(model, optimizer=optim.Adam(0.01, eps=1e-4, l2=0.01), **options)


@pytest.mark.parametrize(
    "options", [{}, {"clip_norm": 0.1}, pytest.param({"debug": True}, marks=pytest.mark.full)]
)
def test_separate_phases_give_the_weights_of_step_while_the_batch_size_changes(options):
    fused, phased = classifier(**options), classifier(**options)
    for step, size in enumerate([4, 7, 4, 7]):
        x, labels = batch(size, step)
        assert phased.forward(x, labels) == pytest.approx(fused.step(x, labels), rel=1e-12)
        x[...], labels[...] = np.nan, 0  # What the backward pass needs has been saved.
        phased.predict(batch(4)[0])
        assert phased.backward() is None
        phased.update()
        assert phased.gradient_norm == pytest.approx(fused.gradient_norm)
    assert_alike(phased.state_dict(), fused.state_dict())


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_the_phases_of_a_real_network_follow_its_step(precision):
    model, (x, labels) = (
        plait.models.create("small"),
        (normal(0, (32, 1, 28, 28)), np.arange(32) % 10),
    )
    fused, phased = (
        plait.Network(copy.deepcopy(model), optimizer=optim.SGD(1), precision=precision)
        for _ in range(2)
    )
    fused.step(x, labels), phased.forward(x, labels), phased.backward(), phased.update()
    moves = [
        {name: array - model.state_dict()[name] for name, array in net.state_dict().items()}
        for net in (phased, fused)
    ]
    assert_alike(*moves, {"float32": 1e-4, "bfloat16": 1.6e-2, "float16": 2e-3}[precision])


def gradients_of(model, x, target, **options):
    net = plait.Network(model, **options)
    net.forward(x, target, input_gradient=True)
    return net.backward(), net.gradients()


def without_dropout():
    """A mask depends on its layer's path, which differs between the two ways to write a model."""
    model = encoder()
    model[5].keep = 1.0
    return model


def prefixed(*nets, prefixes=("0", "1")):
    pairs = zip(prefixes, nets, strict=True)
    return {f"{p}.{name}": grad for p, net in pairs for name, grad in net.gradients().items()}


def test_chained_networks_get_the_gradients_of_one_model():
    (x, labels), first, second = batch(5), plait.Network(without_dropout()), plait.Network(head())
    dx, expected = gradients_of(nn.Sequential(without_dropout(), head()), x, labels)
    second.forward(first.forward(x, input_gradient=True), labels, input_gradient=True)
    assert_close(first.backward(second.backward()), dx)
    assert_alike(prefixed(first, second), expected)


def test_gradients_add_where_two_networks_share_an_input():
    (x, labels), target = batch(5), normal(1, (5, 4), dtype="float64")
    whole = nn.Sequential(without_dropout(), nn.Parallel(head(1), head(2)))
    dx, expected = gradients_of(whole, x, (labels, target), loss=("cross_entropy", "huber"))
    trunk = plait.Network(without_dropout())
    left, right = plait.Network(head(1)), plait.Network(head(2), loss="huber")
    code = trunk.forward(x, input_gradient=True)
    (
        left.forward(code, labels, input_gradient=True),
        right.forward(code, target, input_gradient=True),
    )
    dcode = left.backward()
    assert right.backward(out=dcode, blend=(1, 1)) is dcode
    assert_close(trunk.backward(dcode), dx)
    assert_alike(prefixed(trunk, left, right, prefixes=("0", "1.0", "1.1")), expected)


def test_a_given_gradient_adds_to_that_of_the_loss_and_may_skip_outputs():
    class Pair(nn.Module):
        def forward(self, a, count, b):
            return a * b, ops.tanh(a) * ops.cast(count, "float64"), a

    (a, b, dy), count = normal(0, *[(3, 2)] * 3, dtype="float64"), np.full((3, 2), 2)
    net = plait.Network(Pair(), loss=("mse", None, None))
    net.forward((a, count, b), (dy, None, None), input_gradient=True)
    da, dcount, db = net.backward((None, dy, dy))
    assert dcount is None
    assert_close(da, (a * b - dy) * b / 3 + 2 * dy / np.cosh(a) ** 2 + dy)
    assert_close(db, (a * b - dy) * a / 3)


def test_backward_passes_accumulate_until_the_update():
    net, batches = plait.Network(head(), optimizer=optim.SGD(1)), []
    for seed, size in enumerate([3, 5]):
        batches.append((normal(seed, (size, 128), dtype="float64"), np.arange(size) % 4))
    first, second = (gradients_of(head(), *part)[1] for part in batches)
    before = net.state_dict()
    for blend, part in zip([(9, 9), (0.5, 2)], batches, strict=True):
        net.forward(*part), net.backward(parameter_blend=blend)
    total = {name: 18 * first[name] + second[name] / 2 for name in first}
    assert_alike(net.gradients(), total)
    net.update()
    assert net.gradients() == {}
    assert_alike(net.state_dict(), {name: before[name] - total[name] for name in total})


def test_a_parameter_that_joins_later_starts_from_no_gradient():
    net, (x, labels) = plait.Network(head()), (normal(0, (4, 128), dtype="float64"), np.arange(4))
    once = gradients_of(head(), x, labels)[1]
    net.forward(x, labels), net.backward(), net.discard_gradients()
    for change in net.model.freeze, net.model.unfreeze:
        change("1.bias")
        net.forward(x, labels), net.backward()
    assert_alike(net.gradients(), {"1.weight": 2 * once["1.weight"], "1.bias": once["1.bias"]})


def test_a_network_can_pass_gradients_through_without_keeping_its_own():
    net, (x, labels) = plait.Network(head()), (normal(0, (4, 128), dtype="float64"), np.arange(4))
    for scale in 1, 2:
        net.forward(x * scale, labels, input_gradient=True, parameter_gradients=False)
        assert_close(net.backward(), gradients_of(head(), x * scale, labels)[0])
    assert net.gradients() == {}


def test_phases_allocate_no_activation():
    net = plait.Network(plait.models.create("small"), optimizer=optim.Adam())
    x, labels = normal(0, (256, 1, 28, 28)), np.arange(256) % 10
    for is_measured in False, True:
        tracemalloc.start() if is_measured else None
        net.forward(x, labels), net.backward(), net.update()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_phases_out_of_order_are_refused_and_lose_nothing():
    net, twin, (x, labels) = classifier(), classifier(), batch(4)

    def refused(message, call, *arguments, **options):
        with pytest.raises(plait.InvalidArgument, match=message):
            call(*arguments, **options)

    refused("no forward pass is waiting", net.backward)
    refused("no gradient is waiting", net.update)
    y = net.forward(x)
    refused("had no target, so dy is needed", net.backward)
    refused(r"gradient 0 is float64 \(2, 4\); .* \(4, 4\)", net.backward, y[:2])
    refused("input_gradient=True", net.backward, y, out=x)
    refused("sample 0 has label -1", net.forward, x, labels - 1)
    twin.forward(x)
    net.forward(x, labels, input_gradient=True), twin.forward(x, labels)
    refused(r"out is float64 \(2, 3, 8, 8\)", net.backward, out=x[:2])
    net.backward(), twin.backward()
    refused("no forward pass is waiting", net.backward)
    refused("gradients from backward are waiting", net.step, x, labels)
    assert_alike(net.gradients(), twin.gradients())
    net.forward(x, labels), net.update()
    refused(r"weight has changed since the forward pass", net.backward)


@pytest.mark.parametrize("factor", [0, 0.5])
def test_the_blend_also_weighs_gradients_that_a_pass_does_not_reach(factor):
    heads = nn.Parallel(nn.Linear(3, 2), nn.Linear(3, 2))
    net = plait.Network(nn.Sequential(heads, lambda a, b: {"a": a, "b": b}))
    x, dy = normal(0, (4, 3), (4, 2))
    net.forward(x)
    net.backward({"b": dy, "a": -dy})
    net.forward(x)
    net.backward({"a": dy}, parameter_blend=(1, factor))
    assert_close(net.gradients()["0.1.bias"], factor * dy.sum(0))


class Rounded(nn.NumpyLayer):
    def forward(self, x):
        return x.round()


def test_what_has_no_gradient_is_no_fault_until_one_is_needed():
    model = nn.Sequential(nn.ReLU(), Rounded(), nn.Linear(3, 2), nn.Parallel(nn.Tanh(), Rounded()))
    net, (x, y) = plait.Network(model, loss=("mse", None)), normal(0, (4, 3), (4, 2))
    net.forward(x, (y, None))
    with pytest.raises(plait.Unsupported, match="Rounded: it has no backward"):
        net.backward((None, y))
    net.backward()
    found = net.inspect(x, (y, None))
    assert found.gradients["2.bias"].mean == pytest.approx(net.gradients()["2.bias"].mean())
    assert "0" not in found.output_gradients


def test_a_call_holds_no_input_once_it_has_returned():
    net, x = plait.Network(nn.Linear(3, 2)), normal(0, (4, 3))
    net.predict(x.copy())
    gc.disable()
    try:
        net.predict(x)
        held = weakref.ref(x)
        del x
        assert held() is None
    finally:
        gc.enable()
