"""Everything that needs a GPU, the most telling first.

python -m tests.gpu_check [CHECK ...] [--out FOLDER]
"""

import os
import sys

from tests.checks import ROOT, chosen, run

PYTHON = [sys.executable, "-m"]
PYTEST = [*PYTHON, "pytest", "-v", "--tb=short", "-n", "auto", "--maxprocesses", "16", "-k"]
ON_THE_GPU = [*PYTEST, "(cuda or gpu) and not compiling"]
CHECKS = {
    "training": (120, [*ON_THE_GPU, "tests/backends/gpu", "tests/train", "tests/data"]),
    "bfloat16": (300, [*PYTHON, "benchmarks.gpu", "bfloat16_steps"]),
    "compile": (120, [*ON_THE_GPU, "tests/pytorch/test_on_gpu.py"]),
    "operators": (300, [*ON_THE_GPU, "tests/ops", "tests/stress/test_graphs.py"]),
    "ranks": (180, [*ON_THE_GPU, "tests/dist"]),
    "kernels": (120, [*PYTHON, "benchmarks.gpu", "operators"]),
    "jpeg": (60, [*PYTHON, "benchmarks.jpeg"]),
    "float32": (300, [*PYTHON, "benchmarks.gpu", "float32_steps"]),
}


def main():
    checks, folder = chosen(CHECKS, ROOT / "build/gpu-check")
    # Without a GPU the tests would use the interpreter, and pass.
    os.environ.pop("TRITON_INTERPRET", None)
    import plait

    try:
        plait.Stream("cuda")
    except plait.DeviceError as error:
        sys.exit(str(error))
    sys.exit(not run(checks, folder))


if __name__ == "__main__":
    main()
