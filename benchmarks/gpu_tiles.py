"""Each distinct product of a training step on a GPU, with its own tile and with others.

    python -m benchmarks.gpu_tiles [NETWORK] [--batch-size N] [--precision TYPE]

It is for tuning `tile_for` in backends/gpu/kernels/blocking.py. A time is the least of three,
summed over the task's launches, by the GPU's clock.
"""

import argparse
import itertools
from unittest.mock import patch

import torch

from benchmarks.gpu_contestant import gpu
from plait.backends.gpu.chips import PROCESSORS
from plait.backends.gpu.kernels import blocking
from plait.backends.gpu.kernels.blocking import Tile
from plait.backends.gpu.kernels.builder import Launch
from plait.backends.gpu.lowering import lower
from plait.backends.gpu.runners import BoundLaunch
from plait.bench.contestant import plait_network, timed
from plait.bench.workloads import WORKLOADS, Workload
from plait.core.layout import reach
from plait.graph.tasks import FusedTask

# Rows, sums, columns, warps and stages, with the most registers.
SHAPES = [
    ((64, 64, 64, 4, 3), None),
    ((64, 64, 128, 4, 3), None),
    ((128, 32, 64, 4, 3), 128),
    ((128, 64, 64, 4, 3), None),
    ((128, 64, 128, 4, 3), None),
    ((128, 64, 128, 8, 3), 128),
    ((256, 64, 128, 8, 3), None),
]
TILES = [
    Tile(*shape, busy * PROCESSORS, is_turned, reads_early, registers)
    for (shape, registers), busy, is_turned, reads_early in itertools.product(
        SHAPES, (1, 2, 4), (False, True), (False, True)
    )
]


def identity(launches: list[Launch]) -> tuple:
    return tuple((launch.kernel, launch.programs, launch.integers) for launch in launches)


def choices(task: FusedTask, tiles: list[Tile]) -> dict[Tile | None, list[Launch]]:
    """The task's launches for each tile that changes them. None stands for its own."""
    found = {identity(own := lower(task, gpu().chip)): (None, own)}
    for tile in tiles:
        with patch.object(blocking, "tile_for", return_value=tile):
            launches = lower(task, gpu().chip)
        found.setdefault(identity(launches), (tile, launches))
    return dict(found.values())


def microseconds(task: FusedTask, launches: list[Launch]) -> float:
    sizes = {storage: storage.nbytes for launch in launches for storage in launch.storages()}
    for x in (x for part in task.fragments() for x in (*part.reads, *part.stores) if x.storage):
        end = (x.offset + reach(x.shape, x.strides)[1]) * x.dtype.itemsize
        sizes[x.storage] = max(sizes.get(x.storage, 0), end)
    # Zeros would multiply faster. These bits are ordinary numbers in every float type.
    noise = {"dtype": torch.bfloat16, "device": gpu().place}
    arrays = {s: gpu().imported(torch.randn(size // 2 + 1, **noise)) for s, size in sizes.items()}

    def seconds(launch: Launch) -> float:
        bound, found = BoundLaunch(launch, [(arrays[s], at) for s, at, _ in launch.pointers]), []
        by_the_host = timed(lambda: found.append(gpu().runner.timed(bound)))
        return found[0] or by_the_host

    with gpu().working():
        return 1e6 * min(sum(map(seconds, launches)) for _ in range(3))


def sweep(workload: Workload, precision: str, tiles: list[Tile] = TILES) -> None:
    plan = plait_network(workload, precision=precision, device="cuda").plan(*workload.batch())
    steps = [s for s in plan.executable.program.steps if s.call.detail.startswith("product")]
    tasks = {identity(lower(step.task, gpu().chip)): step for step in steps}.values()
    every = [(step, choices(step.task, tiles)) for step in tasks]
    with gpu().selected():
        gpu().runner.prepare(x for _, own in every for launches in own.values() for x in launches)
    print(f"| product | own, µs | best, µs | its {', '.join(Tile._fields)} |\n|---|---|---|---|")
    for step, own in every:
        times = {tile: microseconds(step.task, launches) for tile, launches in own.items()}
        best = min(times, key=times.get)
        figures = f"{times[None]:.1f} | {times[best]:.1f} | {tuple(best) if best else 'its own'}"
        print(f"| {step.name} | {figures} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("network", nargs="?", default="resnet50", choices=WORKLOADS)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--precision", default="bfloat16")
    arguments = parser.parse_args()
    chosen = WORKLOADS[arguments.network]
    sweep(chosen._replace(shape=(arguments.batch_size, *chosen.shape[1:])), arguments.precision)
