"""What the safe defaults gain and cost. `rare` needs Debian's dataset-fashion-mnist.

python -m benchmarks.defaults [rare] [following]
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import plait
from benchmarks.timing import print_tables
from plait import nn
from plait.bench.contestant import timed
from plait.bench.workloads import WORKLOADS

FULL = "/usr/share/datasets/fashion-mnist"
T_SHIRT, SHIRT = 0, 6
SCALE, USE_MASK, SIZES = 1.0, True, [28, 28]
SETTINGS, ARGUMENTS = {"shift": 0.0, "step": 0}, SimpleNamespace(gain=1.0, epochs=3)
MASK = np.ones((28, 28), np.float32)


def command(*words: object) -> str:
    line = [sys.executable, "-m", "plait", *map(str, words)]
    return subprocess.run(line, capture_output=True, text=True, check=True).stdout


def rare() -> None:
    """`plait train` on 2,400 T-shirts and 100 shirts, tested on 1,000 of each, with three seeds."""
    data, arrays = plait.data.load(FULL, hold_out=0), {}
    for name, split, counts in (
        ("train", data.train, (2400, 100)),
        ("test", data.test, (1000, 1000)),
    ):
        own = [
            split.images[split.labels == x][:n]
            for x, n in zip((T_SHIRT, SHIRT), counts, strict=True)
        ]
        arrays |= {f"x_{name}": np.concatenate(own), f"y_{name}": np.repeat([0, 1], counts)}
    print("| option | shirts found | T-shirts found | balanced accuracy |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := Path(folder, "set.npz"), **arrays)
        for option in "--balance", "--no-balance":
            rows = []
            for seed in range(3):
                run = Path(folder, f"{option}{seed}")
                command("train", file, option, "--seed", seed, "--out", run)
                report = json.loads(command("evaluate", run, file, "--json"))
                recalls = [report["per_class"][label]["recall"] for label in "10"]
                rows.append([*recalls, report["balanced_accuracy"]])
            ranges = (f"{100 * min(own):.0f} to {max(own):.0%}" for own in zip(*rows, strict=True))
            print(f"| `{option}` | {' | '.join(ranges)} |", flush=True)


def scaled(x):
    return x * SCALE * ARGUMENTS.gain + SETTINGS["shift"]


class Reader(nn.Module):
    """It reads globals of each kind, a class attribute and an array, partly in a helper."""

    temperature = 1.0

    def __init__(self) -> None:
        self.body = plait.models.create("small")

    def forward(self, x):
        x = plait.ops.reshape(scaled(x), (-1, 1, *SIZES))
        return self.body(x * MASK if USE_MASK else x) / self.temperature


def following() -> None:
    """The time that a step of `small` spends on seeing whether what `forward` reads has changed."""
    net, batch = (
        plait.Network(Reader(), optimizer=plait.optim.SGD(0.01)),
        WORKLOADS["small"].batch(),
    )
    followed, steps, checks = net.plan(*batch).followed, [], []
    for _ in range(500):  # In turn, so that the check finds the caches as a step leaves them.
        steps.append(timed(lambda: net.step(*batch)))
        checks.append(timed(lambda: [x.is_current() and x.refresh() for x in followed]))
    step, check = statistics.median(steps), statistics.median(checks)
    print("| step, ms | check, ms | share |\n|---|---|---|")
    print(f"| {1e3 * step:.1f} | {1e3 * check:.3f} | {check / step:.2%} |")


if __name__ == "__main__":
    print_tables([rare, following], __doc__)
