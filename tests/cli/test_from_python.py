"""The command is a front over `fit`, and knows a task only by the table."""

import json
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import plait
from plait import optim
from plait.train.tasks import TASKS
from tests.cli.support import inside
from tests.data.files import save
from tests.monitor.support import opened


@pytest.fixture
def folder(tmp_path):
    random = np.random.default_rng(0)
    for name, count in {"a": 40, "b": 12, "c": 20}.items():
        for n in range(count):
            save(tmp_path / f"set/{name}/{n}.png", random.integers(256, size=(8, 8, 3), dtype="u1"))
    return tmp_path / "set"


def test_the_same_settings_give_the_same_bits(folder, tmp_path):
    inside("train", folder, "--epochs", 2, "--seed", 3, "--out", tmp_path / "command")
    data = plait.data.load(folder)
    plait.seed(3)
    model = plait.models.create("small", classes=3, channels=3, size=8)
    plait.fit(
        plait.Network(model, optimizer=optim.Adam(0.005)),
        data,
        epochs=2,
        batch_size=8,
        schedule=optim.one_cycle(),
        augmentation=plait.data.Augmentation(shrink=0.125, colour=0.2),
        seed=3,
        balance=True,
        out=tmp_path / "python",
    )
    for name in "best.safetensors", "last.safetensors":
        a, b = (plait.load_checkpoint(tmp_path / run / name) for run in ("command", "python"))
        assert a.shift.any()
        np.testing.assert_equal((a.state, a.training), (b.state, b.training))


def test_the_task_that_contributing_adds_goes_through_every_command(folder, tmp_path):
    page = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text()
    run = tmp_path / "run"
    with mock.patch.dict(TASKS):
        exec(re.search(r"```python\n(.*?= Grading\n)", page, re.DOTALL)[1], {})
        inside("train", folder, "--task", "grading", "--no-balance", "--epochs", 1, "--out", run)
        said = inside("train", folder, "--resume", "--epochs", 2, "--out", run)
        scores = opened(run).scalars["mean F1: validation"].y
        assert f"validation mean F1 {scores.max():.2%}" in said
        assert f"mean F1 {scores.max():.2%}" in inside("evaluate", run, folder)
        report = json.loads(inside("evaluate", run, folder, "--json"))
        assert report["mean_f1"] == pytest.approx(scores.max())
        for line in map(json.loads, inside("predict", run, folder, "--json").splitlines()):
            median = (np.cumsum(list(line["probabilities"].values())) < 0.5).sum()
            assert line["label"] == "abc"[median]
    with pytest.raises(plait.DataError, match="does not know its task, 'grading'"):
        inside("predict", run, folder)
