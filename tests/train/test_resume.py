import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import plait
from plait import nn, optim
from plait.data import Augmentation, Dataset, Split
from tests.data.files import class_folders, pictures

IMAGES, LABELS = pictures(44)
WHOLE = Split(IMAGES.transpose(0, 3, 1, 2), LABELS)
DATA = Dataset(WHOLE.take(slice(35)), validation=WHOLE.take(slice(35, None)))


def trained(out, *, model_seed=0, at_step=None, network=None, data=DATA, body=None, **options):
    """`at_step` maps the numbers of this call's steps to what happens just before them."""
    plait.seed(model_seed)
    first = body() if body else (nn.Conv(3, 4, 3), nn.BatchNorm(4))
    model = nn.Sequential(*first, nn.Flatten(), nn.Dropout(keep=0.7), nn.Linear(144, 3))
    net = plait.Network(model, **{"optimizer": optim.Adam(0.01)} | (network or {}))
    step, count = net.step, iter(range(10**6))

    def watched(*batch):
        (at_step or {}).get(next(count), int)()
        return step(*batch)

    net.step, augmentation = watched, Augmentation(crop=0.2, flip=True, colour=0.2)
    usual = {"epochs": 3, "batch_size": 8, "schedule": optim.one_cycle(), "progress": False}
    return plait.fit(net, data, augmentation=augmentation, out=out, **usual | options)


def interrupt():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def the_handler_is_put_back():
    yield
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def outcome(folder):
    """The checkpoints byte for byte, and the log without its timings."""
    log = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    files = {path.name: path.read_bytes() for path in folder.iterdir() if "json" not in path.suffix}
    return files, [line | {"samples_per_second": 0} for line in log]


@pytest.mark.parametrize("network", [{}, {"accumulate": 3, "precision": "float16"}])
@pytest.mark.parametrize("stop", [0, 4, 6, 14], ids=["first", "epoch's end", "middle", "last"])
def test_an_interrupted_run_resumes_to_the_bits_of_the_unbroken_one(tmp_path, stop, network):
    trained(tmp_path / "a", network=network)
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path / "b", network=network, at_step={stop: interrupt})
    history = trained(tmp_path / "b", network=network, model_seed=1, resume=True)
    assert [record.epoch for record in history] == [1, 2, 3][stop // 5 :]
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


@pytest.mark.full
def test_stochastic_depth_and_attention_go_on_with_the_same_masks(tmp_path):
    def body():
        attention = nn.MultiheadAttention(36, 2, keep=0.6)
        branch = nn.Sequential(nn.LayerNorm(36), attention, nn.StochasticDepth(keep=0.6))
        return nn.Conv(3, 4, 3), nn.Reshape((4, 36)), nn.Residual(branch)

    trained(tmp_path / "a", body=body)
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path / "b", body=body, at_step={6: interrupt})
    trained(tmp_path / "b", body=body, model_seed=1, resume=True)
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_checkpoints_are_also_written_by_the_clock(tmp_path):
    with pytest.raises(ZeroDivisionError):
        trained(tmp_path, save_every=0, at_step={7: lambda: 1 / 0})
    position = plait.load_checkpoint(tmp_path / "last.safetensors").position
    assert (position.epoch, position.samples) == (1, 16)


def test_resuming_nothing_starts_and_resuming_a_finished_run_changes_nothing(tmp_path):
    assert len(trained(tmp_path, resume=True)) == 3
    before = outcome(tmp_path)
    assert trained(tmp_path, resume=True) == []
    assert outcome(tmp_path) == before


@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: x[:-9] + b"9" + x[-8:]])
def test_a_damaged_checkpoint_is_named_and_the_previous_one_serves(tmp_path, damage, caplog):
    trained(tmp_path / "a")
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path / "b", at_step={12: interrupt})
    last = tmp_path / "b/last.safetensors"
    last.write_bytes(damage(last.read_bytes()))
    with (tmp_path / "b/log.jsonl").open("a") as log:
        log.write('{"epoch": 3, "lo')
    trained(tmp_path / "b", resume=True)
    assert f"{last}: it is damaged" in caplog.text
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_changes_that_would_garble_a_run_are_refused_and_others_are_named(tmp_path, caplog):
    trained(tmp_path)
    before, one_changed = outcome(tmp_path), DATA.train.images.copy()
    one_changed[1] //= 2
    for change, message in [
        ({"batch_size": 4}, "batch size 8, and now 4"),
        ({"network": {"optimizer": optim.SGD(0.1)}}, "optimiser Adam, and now SGD"),
        ({"data": Dataset(Split(DATA.train.images // 2, DATA.train.labels))}, "training pixels"),
        ({"data": Dataset(Split(one_changed, DATA.train.labels))}, "training contents"),
        ({"data": Dataset(WHOLE)}, r"training images \[35, 3, 8, 8\], and now \[44"),
    ]:
        with pytest.raises(plait.DataError, match=f"cannot resume: the run had {message}"):
            trained(tmp_path, resume=True, **change)
    assert outcome(tmp_path) == before
    assert [record.epoch for record in trained(tmp_path, resume=True, epochs=4)] == [4]
    assert "the run had epochs 3, and now 4" in caplog.text


def test_a_run_is_overwritten_only_when_asked_and_only_by_a_checkpoint(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    trained(tmp_path)
    before = outcome(tmp_path)
    with pytest.raises(ZeroDivisionError):
        trained(tmp_path, overwrite=True, at_step={2: lambda: 1 / 0})
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(plait.DataError, match="No space"):
            trained(tmp_path, overwrite=True)
    assert outcome(tmp_path) == before
    trained(tmp_path, overwrite=True, epochs=1)
    assert (len(outcome(tmp_path)[1]), plait.load_checkpoint(tmp_path).epoch) == (1, 1)


def test_a_run_stops_early_and_stays_stopped(tmp_path):
    swapped = Split(DATA.validation.images, (DATA.validation.labels + 1) % 3)
    options = {"data": Dataset(DATA.train, validation=swapped), "epochs": 30, "patience": 2}
    history = trained(tmp_path, **options)
    assert len(history) == plait.load_checkpoint(tmp_path).epoch + 2 < 30
    assert trained(tmp_path, resume=True, **options) == []


def started(data, out, *options):
    words = [sys.executable, "-m", "plait", "train", data, "--out", out, "--resume", *options]
    process = subprocess.Popen(list(map(str, words)), stderr=subprocess.PIPE, text=True)
    next(line for line in process.stderr if line.startswith("--epochs"))
    return process


@pytest.mark.parametrize("kills", [2, pytest.param(200, marks=pytest.mark.full)])
def test_a_run_that_is_killed_at_random_ends_with_the_bits_of_the_unbroken_one(tmp_path, kills):
    data, moments = class_folders(tmp_path / "set", 120, suffix=".jpg"), random.Random(0)
    options = "--epochs", 2 * kills + 2, "--augment", "crop,flip,colour", "--save-every", 0
    with started(data, tmp_path / "a", *options) as process:
        process.communicate()
    last = tmp_path / "b/last.safetensors"

    def version():
        return last.exists() and last.stat().st_mtime_ns

    for _ in range(kills):
        with started(data, tmp_path / "b", *options) as process:
            # Counted in checkpoints, so that the run outlasts the kills on any machine.
            for _ in range(moments.randrange(14)):
                seen = version()
                while version() == seen and process.poll() is None:
                    time.sleep(0.001)
            time.sleep(moments.uniform(0, 0.005))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    with started(data, tmp_path / "b", "--save-every", 0) as process:
        process.communicate()
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15)])
def test_a_signal_saves_the_run_and_a_second_process_is_kept_out(tmp_path, number, status):
    with started(class_folders(tmp_path / "set"), tmp_path / "run", "--epochs", 10**6) as process:
        try:
            next(line for line in process.stderr if line.startswith("epoch 1/"))
            for mode in {}, {"resume": True}, {"overwrite": True}:
                with pytest.raises(plait.DataError, match="another process is training"):
                    trained(tmp_path / "run", **mode)
        finally:
            os.kill(process.pid, number)
        rest = process.stderr.read()
    assert (process.returncode, "Traceback" in rest) == (status, False)
    epoch = plait.load_checkpoint(tmp_path / "run/last.safetensors").epoch
    assert f"interrupted, and saved after {epoch} of" in rest


def test_a_checkpoint_saves_arrays_of_any_strides(tmp_path):
    saved = plait.load_checkpoint(Path(__file__).with_name("format-1.safetensors"))
    saved.state["turned"] = np.arange(12.0).reshape(3, 4).T[::-1]
    saved.save(tmp_path / "copy.safetensors")
    np.testing.assert_equal(plait.load_checkpoint(tmp_path / "copy.safetensors").state, saved.state)


def test_scores_from_other_validation_data_are_never_compared(tmp_path, caplog):
    trained(tmp_path, schedule=None)
    wrong = Split(DATA.validation.images, (DATA.validation.labels + 1) % 3)
    other = Dataset(DATA.train, validation=wrong)
    backward = {"optimizer": optim.Adam(0.01, l2=1000)}
    history = trained(tmp_path, data=other, epochs=6, schedule=None, network=backward, resume=True)
    assert "the validation is not what it was" in caplog.text
    best = max(history, key=lambda x: (x.validation.balanced_accuracy, -x.validation.loss))
    assert best.validation.balanced_accuracy < 1
    assert plait.load_checkpoint(tmp_path).epoch == best.epoch


def test_a_checkpoint_keeps_the_layers_that_were_swapped_into_a_ready_made_model(tmp_path):
    model = plait.models.create("small", classes=3, channels=3, size=8)
    model.layers[1] = nn.AvgPool(2)
    plait.fit(plait.Network(model, optimizer=optim.SGD(0.1)), DATA, epochs=1, out=tmp_path)
    saved, x = plait.load_checkpoint(tmp_path), DATA.preprocessing(DATA.train.images[:3])
    assert saved.description is None
    np.testing.assert_array_equal(saved.model()(x), model(x))
