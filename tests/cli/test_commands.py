import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import plait

SAMPLE = Path(plait.data.__file__).with_name("fashion_mnist")
# Where Debian's dataset-fashion-mnist puts the full set.
FULL = Path("/usr/share/datasets/fashion-mnist")


def command(*arguments, cwd=None):
    words = [sys.executable, "-m", "plait", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, cwd=cwd)


def accuracy(done):
    assert done.returncode == 0, done.stderr
    return float(re.search(r"test accuracy ([\d.]+)%", done.stdout)[1])


def test_the_demo_learns_and_draws(tmp_path):
    (tmp_path / "runs/demo").mkdir(parents=True)
    assert accuracy(command("demo", cwd=tmp_path)) >= 86
    with Image.open(tmp_path / "runs/demo-2/predictions.png") as picture:
        assert len(picture.getcolors(1 << 20)) > 200


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    done = command("train", SAMPLE, "--epochs", 2, "--batch-size", 125, "--out", folder)
    return folder, accuracy(done)


def test_evaluate_repeats_the_score_that_train_printed(run):
    folder, printed = run
    scores = json.loads(command("evaluate", folder, SAMPLE, "--json").stdout)
    assert printed == pytest.approx(100 * scores["accuracy"])
    assert printed == accuracy(command("evaluate", folder / "best.safetensors", SAMPLE)) > 75
    assert (scores["samples"], scores["split"]) == (1000, "test")
    assert 0 < scores["loss"] < 1


def test_an_error_is_one_line_and_a_failing_status(run, tmp_path):
    for arguments, message in [
        (["train", tmp_path / "nothing"], "there is no such folder"),
        (["train", SAMPLE, "--model", "big"], "--model is 'big'"),
        (["train", SAMPLE, "--epochs", 0], "--epochs is 0"),
        (["train", SAMPLE, "--device", "tpu"], "device is 'tpu'"),
        (["evaluate", tmp_path, SAMPLE], "is it a run folder?"),
        (["evaluate", run[0], tmp_path], "there is no data set here"),
    ]:
        done = command(*arguments, cwd=tmp_path)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
        assert message in done.stderr
    assert not list(tmp_path.iterdir())


def test_an_interrupt_ends_training_quietly_with_its_checkpoint_whole(tmp_path):
    words = [sys.executable, "-m", "plait", "train", SAMPLE, "--epochs", "999", "--out", tmp_path]

    def heed_interrupts():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipe = {"stderr": subprocess.PIPE, "text": True, "preexec_fn": heed_interrupts}
    with subprocess.Popen(words, **pipe) as process:
        next(line for line in process.stderr if line.startswith("epoch 2/"))
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert plait.load_checkpoint(tmp_path).epoch >= 1


@pytest.mark.full
def test_five_epochs_on_the_full_set(tmp_path):
    assert FULL.is_dir(), "install Debian's dataset-fashion-mnist"
    done = command("train", FULL, "--model", "small", "--epochs", 5, "--out", tmp_path)
    assert accuracy(done) >= 91.5


def test_devices_lists_the_processor():
    (device,) = plait.devices()
    listed = json.loads(command("devices", "--json").stdout)
    assert (listed["name"], listed["target"], listed["threads"]) == ("cpu", device.target, 2)
    assert 0 < listed["available_bytes"] <= listed["memory_bytes"]
    assert command("devices").stdout.startswith(f"cpu  {device.description}, {device.target}")


@pytest.mark.parametrize("options", [[], ["--inference"]])
def test_profile_lists_kernels_and_peaks_and_writes_a_trace(tmp_path, options):
    done = command("profile", "small", "--repeats", 1, "--trace", tmp_path / "t.json", *options)
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert all(event["name"] in done.stdout and event["dur"] > 0 for event in events)
    first, others = 28 * 28 * 9 * 32, 14 * 14 * 9 * 32 * 64 + 3136 * 128 + 128 * 10
    products = first + others if options else 2 * first + 3 * others
    assert sum(event["args"]["flops"] for event in events) == 2 * 16 * products
    assert re.search(r"peaks .*: \d+ GFLOP/s, [\d.]+ GB/s", done.stdout)
