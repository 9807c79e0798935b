"""From folders of images to predictions and an exported model."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import plait
from tests.cli.support import accuracy, command
from tests.data.files import CLASSES, class_folders, pictures, save, squares
from tests.onnx.peer import run_in_onnxruntime


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    class_folders(folder / "pets/train", 60)
    class_folders(folder / "pets/test", 9, seed=1)
    (folder / "pets/train/cat/bad.jpg").write_text("not found")
    done = command("train", "pets", "--epochs", 3, cwd=folder)
    assert accuracy(done) == 100
    assert "skipped pets/train/cat/bad.jpg" in done.stderr
    return folder


def test_evaluate_scores_each_class_by_name(home, tmp_path):
    shutil.copytree(home / "pets/test", tmp_path / "set", ignore=shutil.ignore_patterns("cat"))
    shutil.copy(home / "pets/test/cat/000.png", tmp_path / "set/dog")
    report = json.loads(command("evaluate", home / "runs/pets", tmp_path, "--json").stdout)
    assert report["confusion"] == [[0, 0, 0], [1, 3, 0], [0, 0, 3]]
    assert (
        report["per_class"]["dog"].items()
        >= {"precision": 1, "recall": 0.75, "f1": 6 / 7, "support": 4}.items()
    )
    assert report["per_class"]["cat"]["recall"] is None
    shown = command("evaluate", home / "runs/pets", tmp_path).stdout.splitlines()
    assert ["(b)", "dog", "1", "3", "0"] in [line.split() for line in shown]
    (tmp_path / "set/dog").rename(tmp_path / "set/fox")
    assert (
        "the class 'fox', which the model lacks"
        in command("evaluate", home / "runs/pets", tmp_path).stderr
    )


def test_evaluate_leaves_out_what_the_run_and_its_parent_trained_on(home, tmp_path):
    report = json.loads(command("evaluate", "runs/pets", "pets/train", "--json", cwd=home).stdout)
    assert report["left_out"] == 60 - report["samples"] > 40
    assert "flatter" not in command("evaluate", "runs/pets", "pets/test", cwd=home).stderr
    class_folders(tmp_path / "more", 12, seed=3)
    options = "--weights", home / "runs/pets", "--epochs", 1, "--out", tmp_path / "run"
    assert command("train", tmp_path / "more", *options).returncode == 0
    inherited = json.loads(
        command("evaluate", tmp_path / "run", home / "pets/train", "--json").stdout
    )
    assert inherited["left_out"] == report["left_out"]


def test_predict_takes_files_and_folders_and_agrees_with_the_exported_model(home, tmp_path):
    images, labels = pictures(3, seed=2)
    files = [save(tmp_path / f"{n}.png", image) for n, image in enumerate(images)]
    done = command("predict", home / "runs/pets", tmp_path, files[0], "--json")
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(x["file"], x["label"]) for x in lines] == [
        (str(files[n]), CLASSES[n]) for n in (*labels, 0)
    ]
    assert command("export", home / "runs/pets", tmp_path / "m.onnx").returncode == 0
    (logits,) = run_in_onnxruntime(tmp_path / "m.onnx", images.transpose(0, 3, 1, 2).astype("f4"))
    chances = [[line["probabilities"][name] for name in CLASSES] for line in lines[:3]]
    np.testing.assert_allclose(plait.ops.softmax(logits), chances, atol=1e-4)


def test_predict_names_an_unreadable_file_and_goes_on(home):
    done = command(
        "predict", "runs/pets", "pets/train/cat/bad.jpg", "pets/test/dog/001.png", cwd=home
    )
    assert (done.returncode, done.stdout.split()[:2]) == (1, ["pets/test/dog/001.png", "dog"])
    assert "bad.jpg: it is not an image" in done.stderr


def test_a_run_is_kept_unless_asked_and_resumes_with_its_own_options(home, tmp_path):
    shutil.copytree(home / "runs", tmp_path / "runs")
    for options, message in [
        (["--out", "runs/pets"], "it already holds a run"),
        (
            ["--resume", "--batch-size", 4],
            "cannot resume with --batch-size 4: it had --batch-size 8",
        ),
        (["--overwrite"], "--overwrite needs --out"),
        (["--freeze", "0"], "--freeze would keep random weights"),
        (["--model", "unet"], "unet gives maps"),
    ]:
        done = command("train", home / "pets", *options, cwd=tmp_path)
        assert (done.returncode, message in done.stderr) == (1, True), done.stderr
    assert accuracy(command("train", home / "pets", "--resume", "--epochs", 4, cwd=tmp_path)) == 100
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["pets"]
    assert plait.load_checkpoint(tmp_path / "runs/pets/last.safetensors").epoch == 4


def test_fine_tuning_keeps_the_frozen_part_byte_for_byte(home, tmp_path):
    shutil.copytree(home / "pets/train", tmp_path / "set", ignore=shutil.ignore_patterns("dog"))
    options = "--weights", home / "runs/pets", "--freeze", "*", "--out", tmp_path / "run"
    assert accuracy(command("train", tmp_path / "set", *options)) == 100
    old, new = plait.load_checkpoint(home / "runs/pets"), plait.load_checkpoint(tmp_path / "run")
    assert (new.classes, new.preprocessing) == (CLASSES[::2], old.preprocessing)
    changed = {key for key in old.state if old.state[key].tobytes() != new.state[key].tobytes()}
    assert changed == {"8.weight", "8.bias"}


def test_a_segmenter_from_pairs_to_masks(tmp_path):
    images, masks = squares(40)
    for n, (image, mask) in enumerate(zip(images, masks, strict=True)):
        save(tmp_path / f"set/images/{n}.png", image)
        save(tmp_path / f"set/masks/{n}.png", mask)
    options = "--model", "autoencoder", "--size", 17, "--epochs", 12, "--lr", 0.003
    assert accuracy(command("train", "set", *options, cwd=tmp_path), "mean IoU") > 85
    report = json.loads(command("evaluate", "runs/set", "set", "--json", cwd=tmp_path).stdout)
    assert report["per_class"]["255"]["iou"] > 0.85
    save(tmp_path / "wide.png", images[0].repeat(3, 1))
    assert (
        command("predict", "runs/set", "wide.png", "--out", "masks", cwd=tmp_path).returncode == 0
    )
    with Image.open(tmp_path / "masks/wide.png") as mask:
        assert np.mean(np.asarray(mask) == masks[0].repeat(3, 1)) > 0.9
