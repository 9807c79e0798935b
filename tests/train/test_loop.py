import errno
import io
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import plait
from plait import nn, optim
from plait.data import Dataset, Split
from tests.support import normal


def blobs(count, seed=0):
    """Two classes that differ in their mean."""
    labels = np.arange(count) % 2
    return Split(normal(seed, (count, 1, 8, 8)) + labels[:, None, None, None].astype("f4"), labels)


def trained(out=None, *, lr=3e-3, **options):
    plait.seed(0)
    net = plait.Network(plait.models.create("small", classes=2, size=8), optimizer=optim.Adam(lr))
    data = Dataset(blobs(96), validation=blobs(32, 1), classes=["dark", "bright"])
    settings = {"epochs": 3, "batch_size": 32, "out": out, "progress": False} | options
    return net, data, plait.fit(net, data, **settings)


def test_a_run_learns_and_leaves_its_log_and_checkpoints(tmp_path):
    net, data, history = trained(tmp_path, schedule=optim.one_cycle())
    assert history[-1].loss < history[0].loss
    assert history[-1].validation.accuracy > 0.9
    assert net.optimizer.lr == 3e-3
    log = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [(line["epoch"], line["loss"]) for line in log] == [(e.epoch, e.loss) for e in history]
    last = plait.load_checkpoint(tmp_path / "last.safetensors")
    assert (last.epoch, last.classes, last.preprocessing) == (3, data.classes, data.preprocessing)
    np.testing.assert_equal(last.model().state_dict(), net.model.state_dict())
    best = max(history, key=lambda e: (e.validation.accuracy, -e.validation.loss))
    assert plait.load_checkpoint(tmp_path).epoch == best.epoch


def test_the_seed_fixes_the_whole_run():
    first, again, other = (trained(seed=seed)[0].model.state_dict() for seed in (1, 1, 2))
    np.testing.assert_equal(first, again)
    assert not np.array_equal(first["5.weight"], other["5.weight"])


def test_a_last_batch_of_one_sample_over_one_pixel_maps_gives_no_nan():
    model = nn.Sequential(nn.Conv(1, 4, 8), nn.BatchNorm(4), nn.Flatten(), nn.Linear(4, 2))
    net = plait.Network(model, optimizer=optim.SGD(0.05))
    (epoch,) = plait.fit(net, Dataset(blobs(101)), epochs=1, batch_size=10, progress=False)
    assert np.isfinite(epoch.loss)
    assert all(np.isfinite(array).all() for array in model.state_dict().values())
    assert model.state_dict()["1.num_batches_tracked"] == 11


def test_the_bar_shows_speed_loss_and_time_left(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    trained(progress=True)
    bars = [line for line in screen.getvalue().splitlines() if "left" in line]
    assert any("samples/s" in bar and "loss" in bar and "00:00" in bar for bar in bars)


def test_an_existing_run_is_never_overwritten(tmp_path):
    trained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(plait.DataError, match="already holds a run"):
        trained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_diverging_run_stops_with_its_last_good_checkpoint(tmp_path):
    with pytest.raises(plait.Error, match=r"training diverged: the loss of step \d+ is nan"):
        trained(tmp_path, schedule=lambda done: 1 if done < 1 / 3 else 1e38)
    checkpoint = plait.load_checkpoint(tmp_path / "last.safetensors")
    assert checkpoint.epoch == 1
    assert all(np.isfinite(array).all() for array in checkpoint.state.values())


def test_a_run_that_saved_nothing_frees_its_folder(tmp_path):
    with pytest.raises(plait.Error, match="diverged"):
        trained(tmp_path, lr=1e38)
    assert len(trained(tmp_path)[2]) == 3


def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    trained(tmp_path)
    path = tmp_path / "last.safetensors"
    before, names = path.read_bytes(), set(tmp_path.iterdir())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(plait.DataError, match=r"last\.safetensors: cannot write it: No space"):
        plait.load_checkpoint(path).save(path)
    assert (path.read_bytes(), set(tmp_path.iterdir())) == (before, names)


def test_damaged_and_foreign_checkpoints_are_named(tmp_path):
    trained(tmp_path)
    good, bad = (tmp_path / "best.safetensors").read_bytes(), tmp_path / "bad.safetensors"

    def described(text):
        return safetensors.numpy.save({"w": np.ones(1)}, text and {"plait": text})

    for content, message in [
        (good[: len(good) // 2], "it is damaged"),
        (b"", "it is damaged"),
        (described(None), "not a Plait checkpoint"),
        (described('{"format": 99}'), "its format is 99; .*upgrade"),
        (described('{"format": 1}'), "description is damaged"),
        (described("[1"), "description is damaged"),
    ]:
        bad.write_bytes(content)
        with pytest.raises(plait.DataError, match=rf"bad\.safetensors: .*{message}"):
            plait.load_checkpoint(bad)


def test_the_first_format_still_loads_and_resumes(tmp_path):
    shutil.copy(Path(__file__).with_name("format-1.safetensors"), tmp_path / "last.safetensors")
    checkpoint = plait.load_checkpoint(tmp_path)
    assert (checkpoint.epoch, checkpoint.classes) == (2, ("dark", "bright"))
    model = nn.Sequential(nn.Conv(1, 4, 8), nn.BatchNorm(4), nn.Flatten(), nn.Linear(4, 2))
    model.load_state_dict(checkpoint.state)
    images = blobs(50, 7)
    assert (model(checkpoint.preprocessing(images.images)).argmax(1) == images.labels).all()
    with pytest.raises(plait.DataError, match=r"saved without its graph"):
        checkpoint.model()
    net = plait.Network(model, optimizer=optim.Adam(0.03))
    data = Dataset(blobs(96), classes=checkpoint.classes)
    (third,) = plait.fit(net, data, epochs=3, batch_size=8, out=tmp_path, resume=True)
    assert third.loss < 0.05
