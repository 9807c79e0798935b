"""Running a test module's function on several ranks, under the real mpiexec."""

import subprocess
import sys
from pathlib import Path

from benchmarks.hosts import MPIEXEC

ROOT = Path(__file__).parents[2]


def words(ranks, *arguments):
    return list(
        map(str, [MPIEXEC, "-n", ranks, "-genv", "PLAIT_THREADS", 1, sys.executable, *arguments])
    )


def job(ranks, function, *arguments):
    module = ".".join(Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("").parts)
    code = f"import {module} as module; module.{function.__name__}(*{arguments!r})"
    command = words(ranks, "-c", code)
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=500)


def on_ranks(ranks, function, *arguments):
    """The function's assertions must hold on every rank."""
    done = job(ranks, function, *arguments)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout
