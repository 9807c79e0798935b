"""Whatever happens to the kernel cache may cost time, and nothing else."""

import os
import random
import shutil
import subprocess
import sys
import time

import pytest

from tests.stress.fuzz import damaged_bytes

TRAINING = """
import hashlib, numpy as np, plait
from plait import nn, optim
plait.seed(0)
model = nn.Sequential(nn.Conv(2, 8, 3), nn.BatchNorm(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 3))
net = plait.Network(model, optimizer=optim.Adam())
net.step(plait.ops.random_normal((4, 2, 6, 6), seed=0), np.arange(4) % 3)
print(hashlib.sha256(b"".join(x.tobytes() for x in net.state_dict().values())).hexdigest())
"""


def start(folder, before=""):
    environment = os.environ | {"PLAIT_CACHE_DIR": str(folder)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, "-c", before + TRAINING], env=environment, **pipes)


def printed(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    return folder, printed(start(folder))


def vandalise(r, folder):
    for path in folder.rglob("*.kernel"):
        try:
            content = path.read_bytes()
            path.unlink()
            r.choice([path.write_bytes, path.write_bytes, len])(damaged_bytes(r, content))
        except OSError:  # A writer has just replaced it.
            continue


@pytest.mark.parametrize("rounds", [1, pytest.param(8, marks=pytest.mark.full)])
def test_processes_fill_it_at_once_while_it_is_damaged_and_deleted(warm, tmp_path, rounds):
    r = random.Random(0)
    for _ in range(rounds):
        processes = [start(tmp_path / "cache") for _ in range(3)]
        while any(process.poll() is None for process in processes):
            time.sleep(0.1)
            vandalise(r, tmp_path)
            if r.random() < 0.1:
                shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        assert set(map(printed, processes)) == {warm[1]}


def test_entries_that_are_no_files(warm, tmp_path):
    shutil.copytree(warm[0], tmp_path, dirs_exist_ok=True)
    makers = [os.mkdir, os.mkfifo, lambda path: path.symlink_to(path), lambda path: path.touch()]
    entries = sorted(tmp_path.rglob("*.kernel"))
    assert len(entries) >= len(makers)
    for path, make in zip(entries, makers, strict=False):
        path.unlink()
        make(path)
    assert printed(start(tmp_path)) == warm[1]


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_read_only_one(warm, tmp_path, is_warm):
    """Permissions do not bind root, so an audit hook refuses the writes."""
    refusing = f"""
import os, sys
def refuse(event, details):
    writes = event in ("os.mkdir", "os.utime", "os.remove") or (event == "open" and details[2] & 3)
    if writes and str(details[0]).startswith({str(tmp_path)!r}):
        raise OSError(30, "Read-only file system")
sys.addaudithook(refuse)
"""
    if is_warm:
        shutil.copytree(warm[0], tmp_path, dirs_exist_ok=True)
    before = set(tmp_path.rglob("*"))
    assert printed(start(tmp_path, refusing)) == warm[1]
    assert set(tmp_path.rglob("*")) == before
