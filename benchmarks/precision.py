"""What bfloat16 and int8 cost in accuracy, and what bfloat16 gains on each target.

    python -m benchmarks.precision [scratch] [tuned] [targets]

The first two need Debian's dataset-fashion-mnist.
"""

import dataclasses
import re
import statistics
import tempfile
from pathlib import Path

import numpy as np

import plait
from benchmarks.defaults import FULL, command
from benchmarks.timing import print_tables, race
from plait.backends.cpu import settings
from plait.backends.cpu.jit.host import host_machine, native_targets
from plait.bench.contestant import plait_step
from plait.bench.workloads import WORKLOADS

TARGETS = "avx2", "avx512", "avx512_bf16", "avx512_amx", "neon", "neon_bf16"


def accuracies(data: object, folder: str, *options: object) -> None:
    """The int8 model is made from the one that was trained in float32."""
    print("| seed | float32 | bfloat16 | int8 | layers in int8 |\n|---|---|---|---|---|")
    rows = []
    for seed in range(3):
        runs = {kind: Path(folder, f"{kind}{seed}") for kind in ("float32", "bfloat16")}
        said = [
            command("train", data, *options, "--seed", seed, "--precision", kind, "--out", run)
            for kind, run in runs.items()
        ]
        exported = command("export", runs["float32"], Path(folder, "model.onnx"), "--int8")
        found = [re.search(r"test accuracy ([\d.]+)%", text)[1] for text in said]
        found.append(re.search(r"(?m)^accuracy on 10,000 test .* ([\d.]+)% in int8", exported)[1])
        rows.append(list(map(float, found)))
        layers = re.search(r"\d+ of \d+", exported)[0]
        print(f"| {seed} | {'% | '.join(found)}% | {layers} |", flush=True)
    means = (f"{statistics.mean(column):.2f}%" for column in zip(*rows, strict=True))
    print(f"| mean | {' | '.join(means)} | |")


def scratch() -> None:
    """`plait train` with its defaults on all of Fashion-MNIST."""
    with tempfile.TemporaryDirectory() as folder:
        accuracies(FULL, folder)


def tuned() -> None:
    """resnet18 fine-tuned on 3,000 images at 96 pixels, and tested on 10,000."""
    data = plait.data.load(FULL, hold_out=0)
    splits = {"train": data.train.take(slice(3000)), "test": data.test}
    arrays = {f"x_{name}": own.images for name, own in splits.items()}
    arrays |= {f"y_{name}": own.labels for name, own in splits.items()}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := Path(folder, "set.npz"), **arrays)
        accuracies(file, folder, "--weights", "timm/resnet18.a1_in1k", "--size", 96, "--epochs", 5)


def targets() -> None:
    """A bfloat16 step's time over a float32 step's, with and without bfloat16 instructions."""
    names = "small", "resnet18", "resnet50", "mobilenet_v2", "vit_small"
    print(f"| target | {' | '.join(names)} |\n|---{'|---' * len(names)}|")
    for target in (name for name in native_targets() if name in TARGETS):
        ratios = []
        with settings.using(dataclasses.replace(settings.current(), machine=host_machine(target))):
            for name in names:
                steps = {
                    kind: plait_step(WORKLOADS[name], kind) for kind in ("float32", "bfloat16")
                }
                seconds = race(steps, rounds=7, repeats=1, pause=0)
                ratios.append(f"{seconds['bfloat16'] / seconds['float32']:.2f}")
        print(f"| `{target}` | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    print_tables([scratch, tuned, targets], __doc__)
