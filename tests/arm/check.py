"""Plait itself on emulated ARM processors, the most telling checks first.

python -m tests.arm.check [CHECK ...] [--out FOLDER]
"""

import sys

from tests.arm import emulator
from tests.checks import ROOT, chosen, run

PYTEST = ["-m", "pytest", "-v", "--tb=short", "--hypothesis-profile=emulated"]
SMALL = ["-n", "auto", "--maxprocesses", "16", "-m", "not full and not large"]
NOT_X86 = "not sse4 and not avx"
CPU = "tests/backends/cpu"
# Each has its limit in seconds, and its command.
CHECKS = {
    "training": (1800, [sys.executable, "-m", "tests.arm.training"]),
    "threads": (900, [*emulator.on("neon"), *PYTEST, *SMALL, f"{CPU}/test_threads.py"]),
    "instructions": (
        1800,
        [
            *emulator.on("neon_bf16"),
            *PYTEST,
            *SMALL,
            f"{CPU}/test_multipliers.py",
            "-k",
            "neon and not spill",
        ],
    ),
    "operators": (
        7200,
        [
            *emulator.on("neon_dot"),
            *PYTEST,
            *SMALL,
            "tests/ops",
            f"{CPU}/test_vmath.py",
            "-k",
            NOT_X86,
        ],
    ),
    "graphs": (
        1800,
        [*emulator.on("neon"), *PYTEST, *SMALL, "tests/stress/test_graphs.py", "-k", "oracle"],
    ),
    "macos": (600, [sys.executable, "-m", "mypy", "--platform=darwin", "--cache-dir=/dev/null"]),
}


def main():
    checks, folder = chosen(CHECKS, ROOT / "build/arm-check")
    if missing := emulator.missing_programs():
        sys.exit(f"arm-check needs these packages of Debian's: {' '.join(missing)}")
    emulator.build()
    sys.exit(not run(checks, folder))


if __name__ == "__main__":
    main()
