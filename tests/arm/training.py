"""A few training steps on each emulated ARM processor, compared with the same steps on this one.

A target fixes the order of every sum, so `PLAIT_TARGET=neon` on x86 must give ARM's very bits, and
`avx2` on ARM those of x86.
"""

import os
import subprocess
import sys
import tempfile

import numpy as np

import plait
from plait import nn, ops, optim
from tests.arm import emulator

# The processor, the target if not its best one, the precision, and whether the bits must agree.
# BFDOT rounds its sums to odd, which its portable definition does not.
CASES = [
    ("neon", None, "float32", True),
    ("neon_dot", None, "float16", True),
    ("neon_dot", "avx2", "float32", True),
    ("neon_bf16", None, "bfloat16", False),
]
BFLOAT16_TOLERANCE = 1.6e-2


def trained(precision):
    """The losses, the weights, and the predictions of the model in floats and in int8."""
    plait.seed(0)
    model = nn.Sequential(
        nn.Conv(1, 32, 3, padding=1, bias=False),
        nn.BatchNorm(32),
        nn.ReLU(),
        nn.MaxPool(2),
        nn.Conv(32, 32, 3, padding=1),
        nn.GroupNorm(4, 32),
        nn.GELU(),
        nn.Dropout(keep=0.9),
        nn.Flatten(),
        nn.Linear(32 * 6 * 6, 10),
    )
    net = plait.Network(model, optimizer=optim.SGD(0.01, momentum=0.9), precision=precision)
    x, labels = ops.random_normal((8, 1, 12, 12), seed=1), np.arange(8)
    found = {"losses": np.array([net.step(x, labels) for _ in range(4)])}
    assert found["losses"][-1] < found["losses"][0]
    found |= net.state_dict() | {"predictions": net.predict(x).astype(np.float32)}
    if precision != "bfloat16":
        found["int8 predictions"] = plait.quantize(model, x, tolerance=None)(x)
    return found


def outcome(python, target, precision):
    with tempfile.TemporaryDirectory() as folder:
        environment = {"PLAIT_TARGET": target or "", "PLAIT_CACHE_DIR": folder}
        command = [*python, "-m", "tests.arm.training", precision, f"{folder}/found.npz"]
        subprocess.run(command, env=os.environ | environment, check=True)
        with np.load(f"{folder}/found.npz") as found:
            return dict(found)


def compare(processor, target, precision, is_exact):
    there = outcome(emulator.on(processor), target, precision)
    here = outcome([sys.executable], target or processor, precision)
    assert there.pop("target") == here.pop("target") == (target or processor)
    errors = {
        name: np.abs(there[name] - x).max() / max(np.abs(x).max(), 1) for name, x in here.items()
    }
    worst = max(errors, key=errors.get)
    is_same = all(there[name].tobytes() == x.tobytes() for name, x in here.items())
    verdict = "the same bits" if is_same else f"{worst} differs by {errors[worst]:.2g}"
    print(f"{precision} for {target or processor} on {processor}: {verdict}")
    return is_same or (not is_exact and errors[worst] <= BFLOAT16_TOLERANCE)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        np.savez(sys.argv[2], target=plait.devices()[0].target, **trained(sys.argv[1]))
    else:
        sys.exit(sum(not compare(*case) for case in CASES))
