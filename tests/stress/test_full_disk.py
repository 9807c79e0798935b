"""A limit on the size of files stands in for a full disk: writes stop part of the way, and fail."""

import os
import resource
import shutil
import subprocess
import sys

import pytest

from tests.cli.support import command
from tests.data.files import class_folders

TRAIN = "train", "photos", "--model", "small", "--epochs", "2", "--out", "run"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    class_folders(folder / "photos", 24)
    assert command(*TRAIN, cwd=folder).returncode == 0
    (folder / "model.onnx").write_text("an earlier export")
    return folder


def with_room_for(nbytes, *arguments, cwd, **environment):
    return subprocess.run(
        [sys.executable, "-B", "-m", "plait", *arguments],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, nbytes)),
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | environment,
    )


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != "events.jsonl")
    return {path.relative_to(folder): path.read_bytes() for path in paths}


@pytest.mark.parametrize("room", [0, pytest.param(3000, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "arguments",
    [
        (*TRAIN, "--overwrite"),
        ("train", "photos", "--out", "run", "--resume", "--epochs", "3"),
        ("export", "run", "model.onnx", "--overwrite"),
        ("report", "run"),
    ],
    ids=["overwrite", "resume", "export", "report"],
)
def test_a_command_says_so_in_one_line_and_loses_nothing(trained, tmp_path, arguments, room):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    done = with_room_for(room, *arguments, cwd=tmp_path)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert "cannot write" in done.stderr.splitlines()[-1]
    before, after = contents(trained), contents(tmp_path)
    log = next(name for name in before if name.name == "log.jsonl")
    assert after.pop(log).startswith(before.pop(log))
    assert after == before


def test_what_only_reads_works_with_cold_caches(trained, tmp_path):
    arguments = "evaluate", "run", "photos", "--json"
    done = with_room_for(100, *arguments, cwd=trained, PLAIT_CACHE_DIR=str(tmp_path))
    assert (done.returncode, done.stdout) == (0, command(*arguments, cwd=trained).stdout)
    assert list(tmp_path.rglob("*.partial")) == []
