import io
import re
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import plait
from plait.cli.app import app

SAMPLE = Path(plait.data.__file__).with_name("fashion_mnist")


def command(*arguments, cwd=None):
    words = [sys.executable, "-m", "plait", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, cwd=cwd)


def accuracy(done, name="accuracy"):
    assert done.returncode == 0, done.stderr
    return float(re.search(rf"{name} ([\d.]+)%", done.stdout)[1])


def inside(*arguments):
    """The command in this process, which saves starting one. Errors are raised."""
    with redirect_stdout(io.StringIO()) as text:
        app(list(map(str, arguments)), standalone_mode=False)
    return text.getvalue()
