import re
import subprocess
import sys
from pathlib import Path

import plait

SAMPLE = Path(plait.data.__file__).with_name("fashion_mnist")


def command(*arguments, cwd=None):
    words = [sys.executable, "-m", "plait", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, cwd=cwd)


def accuracy(done):
    assert done.returncode == 0, done.stderr
    return float(re.search(r"accuracy ([\d.]+)%", done.stdout)[1])
