"""Everything that needs a GPU, the most telling first.

    python -m tests.gpu_check [CHECK ...] [--out FOLDER]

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
PYTEST = ["-m", "pytest", "-v", "--tb=short", "-n", "auto", "--maxprocesses", "16", "-k"]
ON_THE_GPU = [*PYTEST, "(cuda or gpu) and not compiling"]
# Each has its limit in seconds, and Python's arguments.
CHECKS = {
    "training": (120, [*ON_THE_GPU, "tests/backends/gpu", "tests/train", "tests/data"]),
    "bfloat16": (300, ["-m", "benchmarks.gpu", "bfloat16_steps"]),
    "operators": (300, [*ON_THE_GPU, "tests/ops", "tests/stress/test_graphs.py"]),
    "ranks": (180, [*ON_THE_GPU, "tests/dist"]),
    "kernels": (120, ["-m", "benchmarks.gpu", "operators"]),
    "jpeg": (60, ["-m", "benchmarks.jpeg"]),
    "float32": (300, ["-m", "benchmarks.gpu", "float32_steps"]),
}
# Seconds for pytest to report its failures after Ctrl-C.
GRACE = 10


def outcome(arguments, limit, log):
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=ROOT,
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
    """Whether all have passed."""
    folder.mkdir(parents=True, exist_ok=True)
    outcomes = []
    with (folder / "summary.txt").open("w") as summary:
        for name, (limit, arguments) in checks.items():
            start, log = time.monotonic(), folder / f"{name}.log"
            outcomes.append(outcome(arguments, limit, log))
            for file in summary, sys.stdout:
                seconds = time.monotonic() - start
                print(f"{name}: {outcomes[-1]}, {seconds:.0f} s, see {log}", file=file, flush=True)
    return set(outcomes) == {"passed"}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checks", nargs="*", help=f"default: {' '.join(CHECKS)}")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check")
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - set(CHECKS):
        parser.error(f"unknown check: {', '.join(unknown)}")
    # Without a GPU the tests would use the interpreter, and pass.
    os.environ.pop("TRITON_INTERPRET", None)
    import plait

    try:
        plait.Stream("cuda")
    except plait.DeviceError as error:
        sys.exit(str(error))
    sys.exit(not run({name: CHECKS[name] for name in arguments.checks or CHECKS}, arguments.out))


if __name__ == "__main__":
    main()
