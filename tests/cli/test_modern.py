"""The commands with ConvNeXt and the vision transformer."""

import json
import shutil
import signal

import pytest

import plait
from tests.cli.support import inside
from tests.data.files import CLASSES, class_folders
from tests.train.test_pretrained_modern import VIT, saved_by_timm

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pets")
    class_folders(folder / "train", 54, side=20)
    class_folders(folder / "test", 6, side=20, seed=1)
    return folder


@pytest.fixture(autouse=True)
def the_runs_are_removed(tmp_path):
    """Each takes over 500 MB."""
    yield
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    ("name", "precision"),
    [("convnext_tiny", "float16"), ("vit_small", "float32"), ("vit_small", "bfloat16")],
)
def test_it_learns_from_images_that_must_be_enlarged(name, precision, pets, tmp_path, caplog):
    options = "--model", name, "--epochs", 3, "--precision", precision, "--out", tmp_path
    assert "accuracy 100.00%" in inside("train", pets, *options)
    assert caplog.messages == [f"the images are enlarged from 20x20 to 32x32 for {name}"]
    assert json.loads(inside("evaluate", tmp_path, pets, "--json"))["accuracy"] == 1
    line = json.loads(inside("predict", tmp_path, pets / "test/dog/001.png", "--json"))
    assert line["label"] == "dog"


def test_a_size_that_is_given_is_kept(pets, tmp_path, caplog):
    with pytest.raises(plait.InvalidArgument, match="images are 20x20; it needs at least 32x32"):
        inside("train", pets, "--model", "convnext_tiny", "--size", 20, "--out", tmp_path)
    inside("train", pets, "--model", "vit_small", "--size", 35, "--epochs", 1, "--out", tmp_path)
    inside("evaluate", tmp_path, pets)
    assert caplog.text.count("the images are 35x35, and it sees only their top left 32x32") == 1


@pytest.mark.parametrize(("architecture", "head"), [("convnext_tiny", "head.fc"), (VIT, "head")])
def test_fine_tuning_a_frozen_network_and_then_its_run(architecture, head, pets, tmp_path):
    saved_by_timm(tmp_path / "timm", architecture)
    source = tmp_path / "timm"
    for size in (32, 32), (32, 48):
        run, side = tmp_path / f"run{size[1]}", "{}x{}".format(*size)
        options = "--weights", source, "--size", side, "--freeze", "*", "--epochs", 1
        inside("train", pets, *options, "--out", run)
        old = plait.load_pretrained(source).model(CLASSES, size=size).state_dict()
        new = plait.load_checkpoint(run).state
        changed = {key for key in old if old[key].tobytes() != new[key].tobytes()}
        assert changed == {f"{head}.weight", f"{head}.bias"}
        source = run


@pytest.mark.parametrize("name", ["convnext_tiny", "vit_small"])
def test_a_resumed_run_ends_with_the_same_bytes(name, pets, tmp_path, monkeypatch):
    def stop(self, run, result):
        if run.step == 4:
            signal.raise_signal(signal.SIGINT)

    options = "--model", name, "--epochs", 2
    inside("train", pets, *options, "--out", tmp_path / "whole")
    with monkeypatch.context() as patch:
        patch.setattr("plait.cli.training._Heading.after_step", stop)
        inside("train", pets, *options, "--out", tmp_path / "cut")
    assert plait.load_checkpoint(tmp_path / "cut/last.safetensors").epoch == 0
    inside("train", pets, "--resume", "--out", tmp_path / "cut")
    whole, cut = (tmp_path / run / "last.safetensors" for run in ("whole", "cut"))
    assert whole.read_bytes() == cut.read_bytes()
