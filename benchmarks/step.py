"""Times a whole training step in Plait and in each of PyTorch's three modes.

    python -m benchmarks.step [NETWORK ...] [--rounds N] [--precision bfloat16] [--chart FILE]

Each contestant has its own process and the same number of threads. They take turns, so that a
noisy minute touches them all. A figure is the median of all of a contestant's steps. In
bfloat16, PyTorch runs under `torch.autocast`. Plait starts with an empty cache of kernels, so that
its peak memory includes compiling.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.chart import chart
from plait.backends.cpu import settings
from plait.bench.race import TORCH_MODES, race
from plait.bench.workloads import WORKLOADS

PROGRAM = "-m", "benchmarks.contestant"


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
        modes, precision = ["plait", *arguments.modes], arguments.precision
        with tempfile.TemporaryDirectory() as folder:
            about = modes, arguments.rounds, now.threads, precision
            results = dict(race(name, *about, program=PROGRAM, cold=folder))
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
