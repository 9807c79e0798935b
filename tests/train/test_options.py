"""Several losses, freezing, clipping and accumulation."""

import numpy as np
import pytest
import torch

import plait
from plait import nn, optim
from tests.support import assert_close, kernels, normal

T, F = torch.nn, torch.nn.functional


def twins():
    torch.manual_seed(0)
    theirs = T.Sequential(T.Conv1d(2, 5, 3), T.Tanh(), T.Flatten(), T.Linear(20, 3)).double()
    b = nn.Builder(dtype="float64")
    ours = nn.Sequential(b.Conv(2, 5, (3,)), b.Tanh(), b.Flatten(), b.Linear(20, 3))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def batch(seed, size=6):
    return normal(seed, (size, 2, 6), dtype="float64"), (np.arange(size) + seed) % 3


def assert_follows(ours, theirs):
    for name, array in ours.state_dict().items():
        assert_close(array, theirs.state_dict()[name])


WEIGHT = [1.0, 0.2, 3.0]


@pytest.mark.parametrize(
    ("loss", "peer"),
    [
        ("mse", T.MSELoss()),
        ("huber", T.HuberLoss()),
        (nn.Huber(0.2), T.HuberLoss(delta=0.2)),
        ("binary_cross_entropy", T.BCEWithLogitsLoss()),
        ("cross_entropy", T.CrossEntropyLoss()),
        (
            nn.CrossEntropy(weight=WEIGHT, label_smoothing=0.1),
            T.CrossEntropyLoss(torch.tensor(WEIGHT, dtype=float), label_smoothing=0.1),
        ),
        (nn.GANLoss(), T.BCEWithLogitsLoss()),
        (nn.GANLoss("least_squares"), T.MSELoss()),
        (nn.GANLoss("hinge"), lambda y, t: (1 - y * (2 * t - 1)).relu().mean()),
        (nn.GANLoss("hinge", generator=True), lambda y, t: -(y * (2 * t - 1)).mean()),
    ],
)
def test_each_loss_follows_pytorch_over_several_steps(loss, peer):
    ours, theirs = twins()
    net = plait.Network(ours, loss=loss, optimizer=optim.SGD(0.5))
    optimizer = torch.optim.SGD(theirs.parameters(), 0.5)
    for step in range(4):
        x, labels = batch(step)
        target = labels if isinstance(loss, nn.CrossEntropy) else np.eye(3)[labels]
        optimizer.zero_grad()
        (expected := peer(theirs(torch.tensor(x)), torch.tensor(target))).backward()
        optimizer.step()
        assert net.step(x, target) == pytest.approx(expected.item(), rel=1e-12)
    assert_follows(ours, theirs)


def test_several_inputs_outputs_and_weighted_losses():
    ours, theirs = twins()
    model = nn.Sequential(nn.Add(), ours, nn.Parallel(nn.Tanh(), nn.Exp(), nn.Identity()))
    net = plait.Network(
        model,
        loss=["mse", None, "cross_entropy"],
        loss_weights=[0.25, 9, 2],
        optimizer=optim.SGD(1),
    )
    (x, labels), target = batch(0), normal(1, (6, 3), dtype="float64")
    y = theirs(torch.tensor(x * 3))
    parts = F.mse_loss(y.tanh(), torch.tensor(target)), F.cross_entropy(y, torch.tensor(labels))
    (total := parts[0] / 4 + 2 * parts[1]).backward()
    arrays = (x, 2 * x), (target, None, labels)
    assert net.evaluate(*arrays).accuracy == np.mean(y.argmax(1).numpy() == labels)
    assert net.step(*arrays) == pytest.approx(total.item())
    assert net.losses == pytest.approx((parts[0].item(), None, parts[1].item()))
    torch.optim.SGD(theirs.parameters(), 1).step()
    assert_follows(ours, theirs)
    with pytest.raises(plait.InvalidArgument, match=r"3 losses, so the target must .* \(6,\)"):
        net.step(arrays[0], labels)
    with pytest.raises(plait.InvalidArgument, match="give a tuple of losses"):
        plait.Network(model).evaluate(arrays[0], labels)


@pytest.mark.parametrize(("value", "norm"), [(0.01, None), (None, 0.1), (0.05, 0.1), (None, 1e9)])
def test_clipping_follows_pytorch(value, norm):
    ours, theirs = twins()
    net = plait.Network(ours, optimizer=optim.SGD(1, l2=0.1), clip_value=value, clip_norm=norm)
    optimizer = torch.optim.SGD(theirs.parameters(), 1, weight_decay=0.1)
    for x, labels in map(batch, range(3)):
        optimizer.zero_grad()
        F.cross_entropy(theirs(torch.tensor(x)), torch.tensor(labels)).backward()
        T.utils.clip_grad_value_(theirs.parameters(), value or 1e9)
        found = norm and T.utils.clip_grad_norm_(theirs.parameters(), norm).item()
        optimizer.step()
        net.step(x, labels)
        assert net.gradient_norm == pytest.approx(found)
    assert_follows(ours, theirs)


def test_a_gradient_whose_squares_overflow_is_still_clipped():
    net = plait.Network(
        nn.Linear(1, 1, bias=False),
        loss=lambda y, _: plait.ops.reduce(y, "sum"),
        optimizer=optim.SGD(1),
        clip_norm=2,
    )
    before = net.model.weight.value.item()
    net.step(np.full((1, 1), 1e30, np.float32), None)
    assert net.model.weight.value.item() == pytest.approx(before - 2)


def test_accumulated_steps_of_unequal_batches_are_one_step_of_the_whole():
    (ours, _), (twin, _) = twins(), twins()
    net = plait.Network(ours, optimizer=optim.Adam(0.1), accumulate=3, clip_norm=0.5)
    whole = plait.Network(twin, optimizer=optim.Adam(0.1), clip_norm=0.5)
    for seed in range(2):
        x, labels = batch(seed, 9)
        for part in np.s_[:2], np.s_[2:7], np.s_[7:]:
            assert_follows(ours, twin)
            net.step(x[part], labels[part])
        whole.step(x, labels)
    assert_follows(ours, twin)


def test_fit_applies_what_is_left_at_the_end_of_an_epoch():
    x, labels = batch(0, 10)
    data, models = plait.data.Dataset(plait.data.Split(x, labels)), []
    for size, steps in (10, 1), (4, 5):
        plait.seed(0)
        models.append(nn.Sequential(nn.Flatten(), nn.Linear(12, 3)))
        net = plait.Network(models[-1], optimizer=optim.SGD(0.5), accumulate=steps)
        plait.fit(net, data, epochs=2, batch_size=size, progress=False)
    assert_close(models[1][1].weight.value, models[0][1].weight.value)


def test_a_frozen_backbone_keeps_its_weights_and_statistics_and_skips_its_backward_work():
    backbone = nn.Sequential(nn.Conv(2, 4, (3,)), nn.BatchNorm(4), nn.ReLU(), nn.Flatten())
    model = nn.Sequential(backbone, nn.Linear(16, 3))
    net = plait.Network(model, optimizer=optim.AdamW(0.1, l2=0.1))
    x, labels = batch(0)[0].astype(np.float32), batch(0)[1]
    net.step(x, labels)
    model.freeze("0")
    before, expected = model.state_dict(), net.evaluate(x + 5, labels).loss
    assert net.step(x + 5, labels) == pytest.approx(expected, rel=1e-5)
    changed = [k for k, v in model.state_dict().items() if v.tobytes() != before[k].tobytes()]
    assert changed == ["1.weight", "1.bias"]
    work = [label for task in kernels(net.plan(x, labels)) for label in task]
    assert (work.count("conv_backward_filter"), work.count("conv_backward_data")) == (1, 0)
    model.unfreeze()
    net.step(x, labels)
    assert all(np.any(v != before[k]) for k, v in model.state_dict().items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": nn.MSE}, "loss is the class MSE"),
        ({"loss": ("mse", "mse"), "loss_weights": [1]}, "it must be 2 numbers"),
        ({"clip_norm": 0}, "clip_norm is 0; it must be above 0"),
        ({"accumulate": 0}, "accumulate is 0"),
        ({"precision": "float64"}, "precision is float64"),
        ({"precision": "int8"}, "precision: dtype is int8"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(plait.InvalidArgument, match=message):
        plait.Network(nn.ReLU(), **options)


def test_an_update_that_would_be_refused_stops_the_first_of_the_accumulated_steps():
    optimizer, (x, y) = optim.SGD(0.1, groups={"biass": {"lr": 0}}), normal(0, (4, 3), (4, 2))
    net = plait.Network(nn.Linear(3, 2), loss="mse", optimizer=optimizer, accumulate=2)
    with pytest.raises(plait.InvalidArgument, match="'biass' matches no parameter"):
        net.step(x, y)
    optimizer.set_group("biass")
    first, second, third = (net.step(x, y) for _ in range(3))
    assert first == second > third


def test_a_group_finds_a_shared_parameter_by_any_of_its_names():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), normal(0, (4, 3))
    model[1].weight = model[0].weight
    before, optimizer = model.state_dict(), optim.SGD(0.1, groups={"1.weight": {"lr": 0}})
    plait.Network(model, loss="mse", optimizer=optimizer).step(x, x)
    same = [name for name, now in model.state_dict().items() if np.array_equal(now, before[name])]
    assert same == ["0.weight", "1.weight"]
