"""Times a whole training step in Plait and in each of PyTorch's three modes.

    python -m benchmarks.step [NETWORK ...] [--rounds N] [--precision bfloat16] [--chart FILE]

Each contestant has its own process and the same number of threads. They take turns, so that a
noisy minute touches them all. A figure is the median of all of a contestant's steps. In
bfloat16, PyTorch runs under `torch.autocast`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.chart import chart
from benchmarks.workloads import WORKLOADS
from plait.backends.cpu import settings

TORCH_MODES = ("eager", "channels_last", "compile")


class Result(NamedTuple):
    milliseconds: float
    peak_megabytes: float
    first_seconds: float


def race(
    name: str,
    modes: list[str],
    rounds: int,
    threads: int,
    cold: str | None = None,
    precision: str = "float32",
) -> dict[str, Result]:
    """With a `cold` folder, each contestant gets an empty cache of kernels in it."""
    environment = os.environ | {"PLAIT_THREADS": str(threads), "OMP_NUM_THREADS": str(threads)}
    with ExitStack() as stack:
        processes, firsts = {}, {}
        for mode in modes:
            environment |= {"PLAIT_CACHE_DIR": f"{cold}/{name}/{mode}"} if cold else {}
            command = [sys.executable, "-m", "benchmarks.contestant", name, mode, precision]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = subprocess.Popen(command, env=environment, text=True, bufsize=1, **pipes)
            processes[mode] = stack.enter_context(process)
            if not (line := process.stdout.readline()):
                sys.exit(f"{name} failed to start in mode {mode}")
            firsts[mode] = json.loads(line)
        turns = {mode: [] for mode in modes}
        for _ in range(rounds):
            for mode, process in processes.items():
                time.sleep(0.3)  # The last contestant's threads stop spinning.
                process.stdin.write("go\n")
                turns[mode].append(json.loads(process.stdout.readline()))
    return {
        mode: Result(
            1e3 * statistics.median(s for turn in taken for s in turn["seconds"]),
            taken[-1]["peak_bytes"] / 2**20,
            firsts[mode],
        )
        for mode, taken in turns.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--modes", nargs="+", choices=TORCH_MODES, default=TORCH_MODES)
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--chart", type=Path, help="write the ratios there as SVG")
    arguments = parser.parse_args()
    if unknown := set(arguments.networks) - set(WORKLOADS):
        parser.error(f"unknown network: {', '.join(unknown)}")
    now = settings.current()
    print(f"target {now.machine.target.name}, {now.threads} threads\n")
    print("| network | Plait, ms | PyTorch's best, ms | speed ratio | peak MB | memory ratio |")
    print("|---|---|---|---|---|---|")
    ratios = {}
    for name in arguments.networks or WORKLOADS:
        results = race(
            name,
            ["plait", *arguments.modes],
            arguments.rounds,
            now.threads,
            precision=arguments.precision,
        )
        ours = results.pop("plait")
        best = min(results, key=lambda mode: results[mode].milliseconds)
        time_to_beat = results[best].milliseconds
        ratios[name] = time_to_beat / ours.milliseconds
        least = min(result.peak_megabytes for result in results.values())
        print(
            f"| {name} | {ours.milliseconds:.1f} | {time_to_beat:.1f} ({best}) "
            f"| {ratios[name]:.2f} | {ours.peak_megabytes:.0f} / {least:.0f} "
            f"| {ours.peak_megabytes / least:.2f} |",
            flush=True,
        )
    print(f"| geometric mean | | | {statistics.geometric_mean(ratios.values()):.2f} | | |")
    if arguments.chart:
        arguments.chart.write_text(chart(ratios))


if __name__ == "__main__":
    main()
