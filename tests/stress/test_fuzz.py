import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.stress.fuzz import READERS


@pytest.mark.parametrize("count", [25, pytest.param(600, marks=pytest.mark.full)])
@pytest.mark.parametrize("reader", READERS)
def test_a_damaged_file_is_read_or_refused_within_the_caps(reader, count):
    words = [sys.executable, "-m", "tests.stress.fuzz", reader, "0", str(count)]
    done = subprocess.run(words, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr[-3000:]
    # A log is shown whatever is in it, and one bad mask is mostly just skipped.
    needed = {"read"} if reader in ("events", "masks") else {"read", "refused"}
    allowed = {"read"} if reader == "events" else {"read", "refused"}
    assert needed <= set(json.loads(done.stdout)) <= allowed, done.stderr[-3000:]
