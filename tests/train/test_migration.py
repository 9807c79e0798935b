"""Runs that the release affe012 made go on as they would have."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

import plait
from plait.train.storage import migration
from tests.cli.support import command
from tests.train import format_1_runs as old

CASES = [case.__name__ for case in old.CASES]


@pytest.fixture
def home(tmp_path, monkeypatch, case):
    with tarfile.open(Path(__file__).with_name("format-1-runs.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / case)
    return json.loads(Path("unbroken.json").read_text())


def assert_ends_as(unbroken, run):
    log = list(map(json.loads, Path(run, "log.jsonl").read_text().splitlines()))
    for ours, theirs in zip(log, unbroken[run], strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], 1e-4)
        known = {name: ours["validation"][name] for name in theirs["validation"]}
        assert known == pytest.approx(theirs["validation"], 1e-4)


@pytest.mark.parametrize("case", CASES)
def test_the_command_predicts_scores_and_resumes(home):
    files = [line["file"] for line in home["predictions"]]
    lines = old.command("predict", "command", *files, "--json").splitlines()
    for ours, theirs in zip(map(json.loads, lines), home["predictions"], strict=True):
        assert ours["probabilities"] == pytest.approx(theirs["probabilities"], abs=1e-5)
    report = json.loads(old.command("evaluate", "command", "set", "--json"))
    held = home["command"][0]["validation"]
    assert (report["samples"], report["left_out"]) == (held["samples"], 30 - held["samples"])
    assert report["loss"] == pytest.approx(held["loss"], 1e-4)
    old.command("train", "set", "--out", "command", "--resume")
    assert_ends_as(home, "command")
    assert "epoch" in old.command("train", "set", "--out", "command", "--resume", "--epochs", 4)


@pytest.mark.parametrize("case", CASES)
def test_the_same_program_resumes_with_fit(home, case):
    options = {"encoding": "cp1252"} if case == "windows_1252" else {}
    old.fit(data := plait.data.load("set", **options), "fit")
    assert_ends_as(home, "fit")
    assert data.classes == plait.load_checkpoint("fit").classes


@pytest.mark.parametrize("case", ["windows_1252"])
def test_its_preprocessing_gives_its_own_splits(home):
    own = plait.data.load("set", preprocessing=plait.load_checkpoint("fit").preprocessing)
    data = plait.data.Dataset(
        own.train, validation=own.validation, classes=own.classes, preprocessing=own.preprocessing
    )
    old.fit(data, "fit")
    assert_ends_as(home, "fit")


@pytest.mark.parametrize("case", ["jpeg_folders"])
def test_its_weights_bring_their_images_and_not_their_framing(home):
    old.command("train", "set", "--weights", "command", "--epochs", 1, "--out", "next")
    assert plait.load_checkpoint("next").preprocessing.crop is None
    assert json.loads(old.command("evaluate", "next", "set", "--json"))["samples"] <= 3
    shutil.copy("set/a/0.jpg", "set/a/00.jpg")
    done = command("train", "set", "--out", "command", "--resume")
    assert "does not give the training images that the run had" in done.stderr


@pytest.mark.parametrize(
    ("ranks", "flag", "is_whole"), [(1, None, True), (2, None, False), (2, True, True)]
)
def test_its_batch_norm_and_its_decisions_stay_as_they_were(ranks, flag, is_whole):
    settings = {"ranks": ranks, "command": {"sync_batch_norm": flag}}
    about = {"settings": settings, "preprocessing": {"size": None}, "position": {}}
    command = migration.upgraded(about)["settings"]["notes"]["plait train"]
    assert command == {"sync_batch_norm": is_whole, "balance": False}
