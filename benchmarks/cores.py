"""A simulation of a step on many cores, from its kernels' times on one.

    python -m benchmarks.cores [NETWORK] [--batch N]

Threads take each call's items in turn, as soon as the calls that it waits for are done. An item
takes its measured time, or longer if its bytes must queue for the memory. All bytes count as coming
from there, each tensor once for each call. With this machine's bandwidth, the model is checked
against the real time on two threads.
"""

import argparse
import dataclasses
import heapq
import statistics
from collections.abc import Sequence
from typing import NamedTuple
from unittest import mock

from plait.backends.cpu import peaks, settings
from plait.backends.cpu.jit.team import Segment
from plait.backends.steps import timing
from plait.bench.contestant import plait_network, timed
from plait.bench.workloads import WORKLOADS

SYNC_SECONDS, BANDWIDTH = 2e-6, 400e9


class Work(NamedTuple):
    """One kernel call."""

    items: int
    seconds: float
    nbytes: int
    lead: int


def simulated(calls: Sequence[Work], threads: int, bandwidth: float) -> float:
    """The seconds until all calls are done."""
    free, memory, ends = [0.0] * threads, 0.0, [0.0]  # ends[n]: when the first n calls are done.
    for n, call in enumerate(calls):
        opens, last = ends[n - call.lead], ends[n]
        for item in range(call.items):
            start = max(heapq.heappop(free), opens) + SYNC_SECONDS * (item < threads)
            memory = max(memory, start) + call.nbytes / call.items / bandwidth
            end = max(start + call.seconds / call.items, memory)
            heapq.heappush(free, end)
            last = max(last, end)
        ends.append(last)
    return ends[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("network", nargs="?", default="resnet18", choices=WORKLOADS)
    parser.add_argument("--batch", type=int, default=64)
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.network]
    workload = workload._replace(shape=(arguments.batch, *workload.shape[1:]))
    net, batch = plait_network(workload), workload.batch()
    one, two = (dataclasses.replace(settings.current(), threads=count) for count in (1, 2))
    runs, real = [], []
    for _ in range(6):
        with settings.using(one), timing() as times:
            net.step(*batch)
            by_step = {id(step): seconds for step, seconds in times}
            runs.append([by_step[id(step)] for step in net.plan(*batch).executable.program.steps])
        with settings.using(two):
            real.append(timed(lambda: net.step(*batch)))
    with settings.using(two), mock.patch.object(Segment, "run"):
        in_python = statistics.median(timed(lambda: net.step(*batch)) for _ in range(9))
    seconds = list(map(statistics.median, zip(*runs[1:], strict=True)))

    def work(threads: int) -> list[Work]:
        """The order of the calls, and what they wait for, depend on the number of threads."""
        with settings.using(dataclasses.replace(one, threads=threads)):
            program = net.plan(*batch).executable.program
        whole = dict(zip(map(id, program.steps), seconds, strict=True))
        return [
            Work(len(items), whole[id(step)] * share, int(step.nbytes * share), lead)
            for (step, items), lead in zip(program.turns, program.leads(program.turns), strict=True)
            for share in [len(items) / step.call.items]
        ]

    calls = work(2)
    alone, here = sum(call.seconds for call in calls) + in_python, peaks.peak_bandwidth(two)
    guess, measured = simulated(calls, 2, here) + in_python, statistics.median(real[1:])
    print(
        f"One thread takes {1e3 * alone:.0f} ms, and moves {sum(c.nbytes for c in calls):,} bytes."
    )
    print(
        f"With {here / 1e9:.0f} GB/s, two are simulated at {1e3 * guess:.0f} ms, and take "
        f"{1e3 * measured:.0f} ms: {guess / measured - 1:+.0%}.\n"
    )
    print("| threads | simulated speed-up | if every call waited for the last |\n|---|---|---|")
    for threads in 8, 16, 32, 64:
        ways = (calls := work(threads)), [call._replace(lead=0) for call in calls]
        gains = (alone / (simulated(way, threads, BANDWIDTH) + in_python) for way in ways)
        print(f"| {threads} | {' | '.join(f'{gain:.1f}' for gain in gains)} |")


if __name__ == "__main__":
    main()
