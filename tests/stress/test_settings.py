"""A checkpoint whose checksum fits, but one of whose settings is of the wrong kind."""

import json
import shutil

import pytest

import plait
from plait.train.storage.tensor_files import read_tensors
from tests.cli.support import inside
from tests.data import files
from tests.stress.fuzz import save_with_checksum

GONE = ...


def variants(settings, wrong, above=()):
    """Each way to put `wrong` in place of one value, with the keys that lead there."""
    for key, value in settings.items():
        rest = {name: x for name, x in settings.items() if name != key}
        yield (*above, key), rest if wrong is GONE else rest | {key: wrong}
        if isinstance(value, dict):
            for place, inner in variants(value, wrong, (*above, key)):
                yield place, rest | {key: inner}


@pytest.mark.parametrize(
    "wrong",
    [
        [["a"]],
        *(pytest.param(x, marks=pytest.mark.full) for x in ("a", {"a": []}, -1.5, None, GONE)),
    ],
    ids=str,
)
def test_every_command_works_or_says_what_is_wrong(wrong, tmp_path):
    data, good, run = files.class_folders(tmp_path / "set", 30), tmp_path / "a", tmp_path / "b"
    inside("train", data, "--model", "small", "--epochs", 1, "--out", good)
    (good / "best.safetensors").unlink()
    arrays, metadata = read_tensors(good / "last.safetensors")
    about = json.loads(metadata["plait"])
    del about["checksum"]
    refused = set()
    for place, settings in variants(about["settings"], wrong):
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(good, run)
        save_with_checksum(run / "last.safetensors", arrays, about | {"settings": settings})
        for attempt in (
            lambda: repr(plait.load_checkpoint(run)),
            lambda: inside("evaluate", run, data),
            lambda: inside("train", data, "--out", run, "--resume", "--epochs", 2, "--seed", 0),
        ):
            try:
                attempt()
            except plait.Error:
                refused.add(place)
    assert ("notes", "plait train") in refused
    assert ("schedule",) not in refused
