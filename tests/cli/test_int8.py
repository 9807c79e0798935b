import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import plait
from tests.cli.support import inside
from tests.data.files import CLASSES, class_folders, pictures
from tests.onnx.peer import run_in_onnxruntime
from tests.support import configured

TRAINING = "--model", "small", "--epochs", 4, "--batch-size", 9, "--augment", "none"
SCORES = r"^accuracy on (\d+) (\S+) images: ([\d.]+)% in float32, ([\d.]+)% in int8$"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    inside("train", class_folders(folder / 'a "set"', 60), *TRAINING, "--out", folder / "run")
    return folder


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_export_scores_the_runs_own_held_out_images_and_writes_that_model(trained):
    text = inside("export", trained / "run", "small.onnx", "--int8")
    scored = json.loads(inside("evaluate", trained / "run", trained / 'a "set"', "--json"))
    count, _, before, after = re.search(SCORES, text, re.MULTILINE).groups()
    assert (int(count), float(before)) == (scored["samples"], round(100 * scored["accuracy"], 2))
    assert f"calibrated on {60 - int(count)} images" in text
    assert float(after) == 100
    inside("export", trained / "run", "full.onnx")
    assert Path("small.onnx").stat().st_size < 0.4 * Path("full.onnx").stat().st_size
    images, labels = pictures(12, seed=5)
    (logits,) = run_in_onnxruntime("small.onnx", images.transpose(0, 3, 1, 2).astype("f4"))
    np.testing.assert_array_equal(logits.argmax(1), labels)


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_predict_answers_as_in_float32(trained, precision, capsys):
    files = sorted(class_folders(Path("new"), 6, seed=9).glob("*/*"))
    text = inside("predict", trained / "run", *files, "--precision", precision, "--json")
    assert [json.loads(line)["label"] for line in text.splitlines()] == sorted(CLASSES * 2)
    assert text != inside("predict", trained / "run", *files, "--json")
    assert bool(re.search(SCORES, capsys.readouterr().err, re.MULTILINE)) == (precision == "int8")


def test_other_images_serve_when_the_run_does_not_know_its_own(trained):
    shutil.copy(trained / "run/best.safetensors", "best.safetensors")
    with pytest.raises(plait.DataError, match=r"does not say where its data is; pass --data"):
        inside("export", "best.safetensors", "m.onnx", "--int8")
    new = class_folders(Path("new"), 12, seed=9)
    text = inside("export", "best.safetensors", "m.onnx", "--int8", "--data", new)
    assert "calibrated on 6 images" in text
    assert re.search(SCORES, text, re.MULTILINE).groups()[:2] == ("6", "held-out")
    with pytest.raises(plait.InvalidArgument, match="only for --int8"):
        inside("export", "best.safetensors", "m.onnx", "--data", new)
    with pytest.raises(plait.InvalidArgument, match="--precision is 'int4'"):
        inside("predict", "best.safetensors", new, "--precision", "int4")


@pytest.mark.parametrize(
    ("target", "precision"), [(None, "float32"), (None, "bfloat16"), ("avx2", "float32")]
)
def test_train_suggests_bfloat16_only_where_it_may_help(trained, target, precision, capsys):
    with configured(target=target):
        inside("train", trained / 'a "set"', *TRAINING, "--precision", precision)
        helps = precision == "float32" and "bfloat16" in plait.devices()[0].instructions
    assert capsys.readouterr().err.count("--precision bfloat16 may train faster") == helps
