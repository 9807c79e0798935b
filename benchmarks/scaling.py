"""How Plait's own step behaves: at its start, in memory, at a larger batch and on more threads.

python -m benchmarks.scaling [start] [batches] [depth] [memory] [budget] [threads]
"""

import dataclasses
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np
import psutil

import plait
from benchmarks.timing import print_tables, race
from plait import nn, optim
from plait.backends.cpu import peaks, settings
from plait.bench.contestant import plait_network, timed
from plait.bench.workloads import SIX, WORKLOADS


def child(name: str, factor: int, steps: int) -> None:
    """Runs in a process of its own, and prints what it measured."""
    workload, process = WORKLOADS[name], psutil.Process()
    workload = workload._replace(shape=(workload.shape[0] * factor, *workload.shape[1:]))
    net, batch = plait_network(workload), workload.batch()
    planned, before = net.plan(*batch).workspace_bytes, process.memory_info().rss
    net.step(*batch)
    first_step_ends, added = time.time(), process.memory_info().rss - before
    seconds = [timed(lambda: net.step(*batch)) for _ in range(steps)]
    figures = {"planned": planned, "added": added, "ends": first_step_ends, "seconds": seconds}
    print(json.dumps(figures))


def measure(name: str, factor: int = 1, steps: int = 0, **environment: str) -> dict:
    code = f"from benchmarks.scaling import child; child({name!r}, {factor}, {steps})"
    command = [sys.executable, "-c", code]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def start() -> None:
    """From the start of a process to the end of its first resnet18 step, as the median of three."""
    seconds = {"empty": [], "warm": []}
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            for taken in seconds.values():
                began = time.time()
                taken.append(measure("resnet18", PLAIT_CACHE_DIR=folder)["ends"] - began)
    for state, taken in seconds.items():
        print(f"{state} cache: {statistics.median(taken):.1f} s")


def batches() -> None:
    """The kernels of resnet18's step at batch 16, and how many others a smaller batch needs."""
    net, batch = plait_network(WORKLOADS["resnet18"]), WORKLOADS["resnet18"].batch()

    def kernels(size: int) -> set[str]:
        steps = net.plan(*(array[:size] for array in batch)).executable.program.steps
        return {repr(step.call.kernel) for step in steps if step.call}

    print(f"batch 16: {len(usual := kernels(16))} kernels")
    for size in 13, 5, 1:
        print(f"batch {size}: {len(kernels(size) - usual)} new ones")


def planning(layers: int) -> None:
    """Runs in a process of its own, and prints the seconds that the second of two plans takes."""
    for count in 12, layers:
        blocks = (
            (nn.Conv(8, 8, 3, padding=1), nn.BatchNorm(8), nn.ReLU()) for _ in range(count // 3)
        )
        model = nn.Sequential(*itertools.chain(*blocks), nn.Flatten(), nn.Linear(512, 2))
        net = plait.Network(model, optimizer=optim.Adam())
        seconds = timed(partial(net.plan, np.zeros((2, 8, 8, 8), np.float32), np.zeros(2, int)))
    print(seconds)


def depth() -> None:
    """Planning a step of convolutions, batch norms and ReLUs with Adam, on a warm cache."""
    seconds = {200: [], 2000: []}
    for layers in [*seconds] * 3:
        code = f"from benchmarks.scaling import planning; planning({layers})"
        seconds[layers].append(float(subprocess.check_output([sys.executable, "-c", code])))
    few, many = map(statistics.median, seconds.values())
    print(
        f"200 layers take {few:.2f} s, and 2,000 take {many:.1f} s: {many / few:.1f} times as long."
    )


def memory() -> None:
    """The plan's figure beside what the first step adds; and growth at ten times the batch."""
    print(
        "| network | planned MB | added MB | time at 10x | memory at 10x |\n|---|---|---|---|---|"
    )
    for name in SIX:
        one, ten = (
            measure(name, 1, 30 if name == "small" else 7),
            measure(name, 10, 9 if name == "small" else 1),
        )
        growth = statistics.median(ten["seconds"]) / statistics.median(one["seconds"])
        print(
            f"| {name} | {one['planned'] / 2**20:.0f} | {one['added'] / 2**20:.0f} "
            f"| {growth:.1f} | {ten['added'] / one['added']:.1f} |",
            flush=True,
        )


def threads() -> None:
    """The speed on two threads over that on one, beside the same ratio for pure multiply-adds."""
    both = [dataclasses.replace(settings.current(), threads=count) for count in (1, 2)]
    print("| network | step | multiply-adds | share of their gain |\n|---|---|---|---|")
    for name in SIX:
        net, batch, calls = plait_network(WORKLOADS[name]), WORKLOADS[name].batch(), {}
        for now in both:
            with settings.using(now):
                plan = net.plan(*batch)
            calls["step", now.threads] = lambda plan=plan, batch=batch: plan(*batch)
            calls["peak", now.threads] = peaks.multiplying(now, items=256)
        t = race(calls, rounds=25, repeats=5 if name == "small" else 1)
        step, peak = (t[kind, 1] / t[kind, 2] for kind in ("step", "peak"))
        print(f"| {name} | {step:.2f} | {peak:.2f} | {(step - 1) / (peak - 1):.0%} |", flush=True)


def budget() -> None:
    """A step within a share of its usual workspace, and within the least that is accepted."""
    print("| network | usual MB | time at 75% | time at 50% | least | time there |")
    print("|---|---|---|---|---|---|")
    for name in "resnet50", "mobilenet_v2", "vit_small":
        workload, batch = WORKLOADS[name], WORKLOADS[name].batch()
        usual = least = plait_network(workload).plan(*batch).workspace_bytes
        try:
            plait_network(workload, memory=1).plan(*batch)
        except plait.DeviceError as refusal:
            least = int(re.search(r"(\d+) bytes", str(refusal))[1])
        sizes = usual, usual * 3 // 4, usual // 2, least
        steps = (partial(plait_network(workload, memory=size).step, *batch) for size in sizes)
        first, *others = race(dict(enumerate(steps)), rounds=9, repeats=1).values()
        times = [f"{seconds / first:.2f}" for seconds in others]
        cells = name, usual >> 20, *times[:2], f"{least / usual:.0%}", times[2]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    print_tables([start, batches, depth, memory, budget, threads], __doc__)
