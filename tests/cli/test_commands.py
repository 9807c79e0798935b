import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import plait
from tests.cli.support import SAMPLE, accuracy, command
from tests.data.files import pictures

# Where Debian's dataset-fashion-mnist puts the full set.
FULL = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    (folder / "runs/demo").mkdir(parents=True)
    return folder, accuracy(command("demo", cwd=folder))


def test_the_demo_learns_and_draws(demo):
    assert demo[1] >= 86
    with Image.open(demo[0] / "runs/demo-2/predictions.png") as picture:
        assert len(picture.getcolors(1 << 20)) > 200


@pytest.mark.full
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_the_demo_ends_within_a_point_in_16_bits(demo, precision, tmp_path):
    assert abs(accuracy(command("demo", "--precision", precision, cwd=tmp_path)) - demo[1]) <= 1


@pytest.mark.full
def test_summary_shows_layers_and_less_memory_in_16_bits():
    shown = [
        command("summary", "small", "--batch-size", 100, "--precision", precision).stdout
        for precision in ("float32", "bfloat16", "float16")
    ]
    assert re.search(r"2\.0 +Conv +100x64x14x14 +18,432 +722\.5 M", shown[0])
    assert "parameters: 421,738" in shown[0]
    full, *halves = (float(re.search(r"step: .*, ([\d.]+) MiB", text)[1]) for text in shown)
    assert max(halves) < 0.9 * full


def test_size_gives_and_finds_sizes():
    assert command("size", 28, "--kernel", 3, "--stride", 2).stdout == "13\n"
    rows = command("size", 28, "--kernel", 3, "--wanted", 14, "--dilation", 1).stdout.splitlines()
    assert [row.split() for row in rows] == [["stride", "padding", "dilation"], ["2", "1", "1"]]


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
        (["train", SAMPLE, "--precision", "int8"], "--precision is 'int8'"),
        (["summary", "big"], "the model is 'big'"),
        (["size", 5, "--kernel", 3, "--wanted", 50], "try --transposed"),
        (["evaluate", tmp_path, SAMPLE], "is it a run folder?"),
        (["evaluate", run[0], tmp_path], "there is no data set here"),
    ]:
        done = command(*arguments, cwd=tmp_path)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
        assert message in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.full
def test_five_epochs_on_the_full_set(tmp_path):
    assert FULL.is_dir(), "install Debian's dataset-fashion-mnist"
    done = command("train", FULL, "--model", "small", "--epochs", 5, "--out", tmp_path)
    assert accuracy(done) >= 91.5


def test_devices_lists_the_processor():
    device, *_ = plait.devices()
    listed = json.loads(command("devices", "--json").stdout.splitlines()[0])
    assert (listed["name"], listed["target"], listed["threads"]) == ("cpu", device.target, 2)
    assert 0 < listed["available_bytes"] <= listed["memory_bytes"]
    line = command("devices").stdout.splitlines()[0]
    assert line.startswith(f"cpu  {device.description}, {device.target}")
    assert all(f", {kind} on {name}" in line for kind, name in listed["instructions"].items())


@pytest.mark.parametrize("options", [[], ["--inference"]])
def test_profile_lists_kernels_and_peaks_and_writes_a_trace(tmp_path, options):
    done = command(
        "profile", "small", "--repeats", 1, "--trace", tmp_path / "t.json", "--kernels", *options
    )
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert all(event["name"] in done.stdout and event["dur"] > 0 for event in events)
    first, others = 28 * 28 * 9 * 32, 14 * 14 * 9 * 32 * 64 + 3136 * 128 + 128 * 10
    products = first + others if options else 2 * first + 3 * others
    assert sum(event["args"]["flops"] for event in events) == 2 * 16 * products
    assert re.search(r"peaks .*: \d+ GFLOP/s in float32, [\d.]+ GB/s", done.stdout)


def test_profile_sums_every_kernel_by_kind_and_by_layer_on_one_screen():
    text = command("profile", "resnet9", "--repeats", 1, "--batch-size", 2).stdout
    head, *tables, _ = text.split("\n\n")
    total, count = re.search(r"total ([\d.]+) ms in (\d+) kernels", head).groups()
    assert len(text.splitlines()) <= 32
    assert max(map(len, text.splitlines())) <= 100
    kinds, layers = ([re.split("  +", row) for row in own.splitlines()[1:]] for own in tables)
    for rows in kinds, layers:
        times = [float(row[2]) for row in rows]
        assert sum(int(row[1]) for row in rows) == int(count)
        assert sum(times) == pytest.approx(float(total), abs=0.06)
        assert times[:-1] == sorted(times[:-1], reverse=True)
    assert any(row[0].startswith("conv") for row in kinds)
    weights = plait.models.create("resnet9").state_dict()
    assert any(f"{row[0]}.weight" in weights for row in layers)


@pytest.mark.full
def test_the_commands_run_on_a_gpu_and_their_checkpoint_on_the_cpu(tmp_path):
    images, labels = pictures(12, 8)
    np.savez(tmp_path / "set.npz", images=images, labels=labels)
    words = "train", "set.npz", "--epochs", 1, "--batch-size", 12, "--out", "run"
    done = command(*words, "--device", "cuda", cwd=tmp_path)
    assert (done.returncode, "on cuda:0" in done.stderr) == (0, True), done.stderr
    on_the_gpu, on_the_cpu = (
        json.loads(command("evaluate", "run", "set.npz", "--json", *where, cwd=tmp_path).stdout)
        for where in (["--device", "cuda"], [])
    )
    assert on_the_gpu["loss"] == pytest.approx(on_the_cpu["loss"], 1e-4)


def test_a_folder_that_holds_no_run_gets_no_report(tmp_path):
    (tmp_path / "1.jpg").touch()
    assert "is it a run folder?" in command("report", tmp_path).stderr
    assert not (tmp_path / "report.html").exists()
