"""Metrics, the best epoch, the average of the weights, mixed targets and the user's units."""

import json

import numpy as np
import pytest
import torch

import plait
from plait import nn, optim
from plait.data import Dataset, Split
from plait.data.changes import MixedTargets
from tests.data.files import pictures, squares
from tests.monitor.support import opened
from tests.support import assert_close, normal
from tests.train.test_pipelines import StopAt

IMAGES, LABELS = pictures(40)
SPLIT = Split(IMAGES.transpose(0, 3, 1, 2), LABELS)
DATA = Dataset(SPLIT.take(slice(24)), validation=SPLIT.take(slice(24, None)))
QUIET = {"batch_size": 6, "progress": False}


def network(outputs=3, **options):
    plait.seed(0)
    layers = nn.Conv(3, 2, 3), nn.BatchNorm(2), nn.Flatten(), nn.Linear(72, outputs)
    return plait.Network(nn.Sequential(*layers), optimizer=optim.Adam(0.01), **options)


def test_a_metric_gets_the_whole_split_and_is_shown(tmp_path, capsys):
    net, seen = network(), []

    def spread(outputs, targets):
        seen.append((outputs, targets))
        return outputs.std() * 100

    (epoch,) = plait.fit(net, DATA, epochs=1, batch_size=6, metrics={"mine": spread}, out=tmp_path)
    ((outputs, targets),) = seen
    assert_close(outputs, net.predict(DATA.preprocessing(DATA.validation.images)))
    np.testing.assert_array_equal(targets, LABELS[24:])
    figure = epoch.validation.scores["mine"]
    assert f"mine {figure:.4g} " in capsys.readouterr().err
    assert json.loads((tmp_path / "log.jsonl").read_text())["validation"]["mine"] == figure
    assert opened(tmp_path).scalars["mine: validation"].y == pytest.approx([figure])


@pytest.mark.parametrize(
    ("name", "best", "epoch"),
    [
        ("mine", "mine", 3),
        ("mine", "min:mine", 2),
        ("my_MAE", "my_MAE", 2),
        ("error", "max:error", 3),
    ],
)
def test_best_names_the_figure_that_picks_the_checkpoint(tmp_path, name, best, epoch):
    figures = iter([np.nan, 1, 5, 3, 4, 2])
    options = {"metrics": {name: lambda *_: next(figures)}, "best": best, "patience": 2}
    epochs = plait.fit(network(), DATA, epochs=6, out=tmp_path, **QUIET, **options)
    assert (plait.load_checkpoint(tmp_path).epoch, len(epochs)) == (epoch, epoch + 2)


def test_a_metric_of_maps_is_the_mean_over_the_samples():
    images, masks = squares(10)
    split = Split(images[:, None], masks // 255)
    net = plait.Network(nn.Conv(1, 2, 1), optimizer=optim.SGD(0.1))
    metrics = {"level": lambda outputs, masks: outputs[:, 0].mean()}
    data = Dataset(split, validation=split)
    (epoch,) = plait.fit(net, data, epochs=1, metrics=metrics, **QUIET)
    wanted = net.predict(data.preprocessing(split.images))[:, 0].mean()
    assert epoch.validation.scores["level"] == pytest.approx(wanted, abs=1e-6)


def test_the_average_follows_its_formula_and_leaves_training_alone(tmp_path):
    states = []

    class Keep(plait.Observer):
        def after_step(self, run, result):
            states.append(run.net.state_dict())

    plain, net = network(), network()
    plait.fit(plain, DATA, epochs=5, observers=[Keep()], **QUIET)
    epochs = plait.fit(net, DATA, epochs=5, average=0.6, out=tmp_path, save_every=0, **QUIET)
    saved = plait.load_checkpoint(tmp_path / "last.safetensors")
    for name in "0.weight", "1.running_var", "3.bias":
        mean = 0
        for n, state in enumerate(states):
            mean += (state[name] - mean) * (1 - min(0.6, n / (n + 9)))
        assert_close(saved.state[name], mean)
        np.testing.assert_array_equal(net.state_dict()[name], saved.state[name])
        np.testing.assert_array_equal(saved.training[f"latest/{name}"], states[-1][name])
    loss = net.evaluate(DATA.preprocessing(DATA.validation.images), DATA.validation.labels).loss
    assert epochs[-1].validation.loss == pytest.approx(loss, 1e-4)
    assert "latest/0.weight" not in plait.load_checkpoint(tmp_path).training


def test_the_loss_of_mixed_targets_is_that_of_soft_ones():
    x, share = normal(0, (6, 3, 8, 8)), np.full(6, 0.7, np.float32)
    first, second, (ours, theirs) = LABELS[:6], LABELS[1:7], (network(), network())
    soft = (0.7 * np.eye(3)[first] + 0.3 * np.eye(3)[second]).astype(np.float32)
    assert ours.step(x, MixedTargets(first, second, share)) == pytest.approx(theirs.step(x, soft))
    assert_close(ours.state_dict()["3.weight"], theirs.state_dict()["3.weight"], 1e-4)


def test_standardised_values_come_back_in_the_users_units(tmp_path):
    values = np.c_[1990 + 5.0 * LABELS, LABELS / -1e4]
    split = Split(SPLIT.images, values)
    data = Dataset(split.take(slice(24)), validation=split.take(slice(24, None)))
    x, options = data.preprocessing(split.images[24:]), {"standardize": True, **QUIET}
    net = network(2, loss="mse")
    plait.fit(net, data, epochs=20, out=tmp_path / "whole", schedule=optim.cosine(), **options)
    assert (abs(net.predict(x) - values[24:]).mean(0) < values.std(0) / 3).all()
    saved = plait.load_checkpoint(tmp_path / "whole/last.safetensors")
    np.testing.assert_array_equal(saved.model()(x), net.predict(x))
    assert saved.shift is None
    rough = saved.predict(split.images[24:], precision="bfloat16")
    np.testing.assert_allclose([own.values["0"] for own in rough], net.predict(x)[:, 0], atol=0.3)
    (more,) = plait.fit(net, data, epochs=1, schedule=lambda _: 0.01, **options)
    assert more.validation.scores["relative error"] < 0.4
    for more in {"observers": [StopAt(9)]}, {"resume": True}:
        cut = {"out": tmp_path / "cut", "schedule": optim.cosine(), **more}
        plait.fit(network(2, loss="mse"), data, epochs=20, **options, **cut)
    last = [(tmp_path / run / "last.safetensors").read_bytes() for run in ("whole", "cut")]
    assert last[0] == last[1]


def test_dice_with_cross_entropy_and_its_gradient():
    logits, labels = (
        normal(0, (2, 4, 5, 6)),
        np.random.default_rng(0).choice([0, 1, 3, 9], (2, 5, 6)),
    )
    x, target = torch.tensor(logits, dtype=torch.float64, requires_grad=True), torch.tensor(labels)
    chances = x.softmax(1) * (target != 9)[:, None]
    scores = [
        2 * chances[:, n][target == n].sum() / (chances[:, n].sum() + (target == n).sum())
        for n in (0, 1, 3)
    ]
    wanted = torch.nn.functional.cross_entropy(x, target, ignore_index=9) + 1 - sum(scores) / 3
    wanted.backward()
    loss = nn.DiceCrossEntropy(ignore_index=9)
    value, pullback = plait.vjp(lambda y: loss(y, labels), logits)
    assert_close(value, wanted.detach().numpy())
    assert_close(pullback(np.float32(1))[0], x.grad.numpy())
    assert loss(logits, np.full_like(labels, 9)) == 0


def test_a_channels_last_model_learns_maps_of_floats():
    builder = nn.Builder(layout="nhwc")
    net = plait.Network(builder.Conv(3, 3, 1), loss="mse", optimizer=optim.Adam(0.1))
    split = Split(SPLIT.images, SPLIT.images / 255)
    epochs = plait.fit(net, Dataset(split, validation=split), epochs=10, **QUIET)
    assert epochs[-1].validation.loss < 1e-3
