import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import python

ROOT = Path(__file__).parents[1]


def shell(*words, cwd):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    shell(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder)
    return next(folder.glob("plait-*-py3-none-any.whl"))


def test_the_wheel_ships_its_types_images_and_licences(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    sample = ["LICENSE", "README.md", "train-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"]
    assert "plait/monitor/assets/app.js" in names
    assert {"plait/py.typed", *(f"plait/data/fashion_mnist/{name}" for name in sample)} < names


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_an_installation_outside_the_checkout_runs_the_demo(source, wheel, tmp_path):
    shell(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    address = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    shell(tmp_path / "env/bin/pip", "install", address, cwd=tmp_path)
    printed = shell(tmp_path / "env/bin/plait", "demo", cwd=tmp_path)
    assert float(re.search(r"test accuracy ([\d.]+)%", printed)[1]) >= 86


def test_importing_plait_imports_no_peer_and_starts_no_thread():
    code = """
import sys, threading, plait
print(bool({'torch', 'ml_dtypes'} & set(sys.modules)), threading.active_count())
"""
    assert python(code) == "False 1\n"
