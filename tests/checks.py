"""Running a list of long checks for other hardware.

A check that fails or passes its time limit does not stop the next. Each writes its log as it goes,
and then a line in `summary.txt`, so a run that is cut short keeps what it has found.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from signal import SIGINT, SIGKILL

ROOT = Path(__file__).parents[1]
# Seconds for pytest to report its failures after Ctrl-C.
GRACE = 10


def outcome(command, limit, log):
    with log.open("w") as file:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            stdout=file,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    try:
        return "FAILED" if process.wait(limit) else "passed"
    except subprocess.TimeoutExpired:
        process.send_signal(SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        return "STOPPED at its limit"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, SIGKILL)
        process.wait()


def run(checks, folder):
    """Each check is its limit in seconds, and a command. Returns whether all have passed."""
    folder.mkdir(parents=True, exist_ok=True)
    outcomes = []
    with (folder / "summary.txt").open("w") as summary:
        for name, (limit, command) in checks.items():
            start, log = time.monotonic(), folder / f"{name}.log"
            outcomes.append(outcome(command, limit, log))
            for file in summary, sys.stdout:
                seconds = time.monotonic() - start
                print(f"{name}: {outcomes[-1]}, {seconds:.0f} s, see {log}", file=file, flush=True)
    return set(outcomes) == {"passed"}


def chosen(checks, folder):
    """The checks that the command line names, and the folder for their logs."""
    parser = argparse.ArgumentParser()
    parser.add_argument("checks", nargs="*", help=f"default: {' '.join(checks)}")
    parser.add_argument("--out", type=Path, default=folder)
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - set(checks):
        parser.error(f"unknown check: {', '.join(unknown)}")
    return {name: checks[name] for name in arguments.checks or checks}, arguments.out
