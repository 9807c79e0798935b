"""Two ranks of one thread each: the fused operators, and data-parallel training.

python -m benchmarks.ranks [fused] [overlap] [training] [batch_norm]

`overlap` and `batch_norm` make two network namespaces, so they need root, `ip` and `tc`.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from unittest import mock

import numpy as np

import plait
from benchmarks.hosts import MPIEXEC, Hosts, hosts, limit
from benchmarks.timing import print_tables
from plait import dist, ops
from plait.backends.cpu.jit.team import Segment
from plait.bench.contestant import keep_freed_memory
from plait.bench.workloads import WORKLOADS
from plait.dist.group import gathered

# Experts on each rank, and C, H and M.
LOCAL, ROWS, HIDDEN, INNER = 4, 512, 1024, 1024
# Bytes on the link for each byte of data.
_WITH_HEADERS = 1.03
_RUNS = 5
_SLOW_LINK = 400_000_000


def together(mesh: dist.Mesh, calls: dict[str, Callable[[], object]], rounds: int = 25) -> dict:
    """The median seconds of each call on its slowest rank. The calls take turns."""
    seconds = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            gathered("start", mesh.world, 0)
            start = time.perf_counter_ns()
            call()
            seconds[name].append(max(gathered("end", mesh.world, time.perf_counter_ns() - start)))
    return {name: statistics.median(taken[1:]) / 1e9 for name, taken in seconds.items()}


def planned(function: Callable, *arrays: np.ndarray) -> Callable[[], np.ndarray]:
    plan = plait.plan(function, *arrays)
    out = plan(*arrays)
    return lambda: plan(*arrays, out=out)


def steps(library, mesh: dist.Mesh, shard: str) -> dict[str, Callable]:
    """Each operator's movement of data, from one library's collectives, views and transposes."""
    exchange, gather, scatter, reshape, transpose = library
    ep, axis = mesh.ep, 2 if shard == "hidden" else 1

    def inward(x):
        x = gather(exchange(x), axis)
        apart = reshape(x, (ep, LOCAL, *x.shape[1:]))
        return reshape(transpose(apart, (1, 0, 2, 3)), (LOCAL, -1, HIDDEN))

    def outward(z):
        apart = transpose(reshape(z, (LOCAL, ep, ROWS, HIDDEN)), (1, 0, 2, 3))
        return exchange(scatter(reshape(apart, (ep * LOCAL, ROWS, HIDDEN)), axis))

    return {"inward": inward, "outward": outward}


def our_library(mesh: dist.Mesh) -> tuple:
    return (
        lambda x: dist.all_to_all(x, group=mesh.expert),
        lambda x, axis: dist.all_gather(x, group=mesh.tensor, axis=axis),
        lambda x, axis: dist.reduce_scatter(x, group=mesh.tensor, axis=axis),
        ops.reshape,
        ops.transpose,
    )


def gloo_library(mesh: dist.Mesh) -> tuple:
    import torch
    import torch.distributed as gloo

    def exchange(x):
        if mesh.ep == 1:
            return x
        gloo.all_to_all_single(y := torch.empty(x.shape), x.contiguous())
        return y

    def gather(x, axis):
        if mesh.tp == 1:
            return x
        gloo.all_gather(parts := [torch.empty_like(x) for _ in range(2)], x)
        return torch.cat(parts, axis)

    def scatter(x, axis):
        if mesh.tp == 1:
            return x
        parts = [part.contiguous() for part in x.chunk(2, axis)]
        gloo.reduce_scatter(y := torch.empty_like(parts[0]), parts)
        return y

    return exchange, gather, scatter, torch.reshape, torch.permute


def contestants(mesh: dist.Mesh, shard: str, units: int = INNER) -> dict[str, tuple]:
    """For each operator: its inputs, its fused form, and its form from `steps` and a silu."""
    own = (ROWS, HIDDEN // mesh.tp) if shard == "hidden" else (ROWS // mesh.tp, HIDDEN)
    inner, options = units // mesh.tp, {"mesh": mesh, "shard": shard}

    def arrays(*shapes):
        return [ops.random_normal(shape, seed=mesh.world.rank, std=0.1) for shape in shapes]

    return {
        "alltoall_allgather_bmm": (
            arrays((mesh.ep * LOCAL, *own), (LOCAL, HIDDEN, inner), (LOCAL, 1, inner)),
            lambda *x: dist.alltoall_allgather_bmm(*x, activation="silu", **options)[0],
            lambda move, silu: lambda x, w, bias: silu(move["inward"](x) @ w + bias),
        ),
        "bmm_reducescatter_alltoall": (
            arrays((LOCAL, mesh.ep * ROWS, inner), (LOCAL, inner, HIDDEN)),
            lambda *x: dist.bmm_reducescatter_alltoall(*x, **options),
            lambda move, silu: lambda x, w: move["outward"](x @ w),
        ),
    }


def fused_on_ranks(store: str) -> None:
    import torch

    keep_freed_memory()
    torch.set_num_threads(1)
    rank = dist.Mesh().world.rank
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for ep, tp, shard in (2, 1, "hidden"), (1, 2, "hidden"), (1, 2, "tokens"):
        mesh = dist.Mesh(ep=ep, tp=tp)
        for name, (arrays, fused, apart) in contestants(mesh, shard).items():
            theirs = apart(steps(gloo_library(mesh), mesh, shard), torch.nn.functional.silu)
            tensors = list(map(torch.from_numpy, arrays))
            calls = {
                "fused": planned(fused, *arrays),
                "apart": planned(apart(steps(our_library(mesh), mesh, shard), ops.silu), *arrays),
                "gloo": lambda theirs=theirs, tensors=tensors: theirs(*tensors),
            }
            for call in calls.values():
                np.testing.assert_allclose(call(), calls["fused"](), atol=1e-4)
            t = together(mesh, calls)
            ratios = f"{t['apart'] / t['fused']:.2f} | {t['gloo'] / t['fused']:.2f}"
            if not rank:
                print(
                    f"| `{name}` | {ep}, {tp} | {shard} | {1e3 * t['fused']:.0f} | {ratios} |",
                    flush=True,
                )


def beside(group: dist.Group, call: Callable[[], object], sent: np.ndarray) -> Callable[[], None]:
    """The call, during a transfer that it has nothing to do with. No schedule could hide more."""
    peer, room = 1 - group.rank, sent.copy()

    def both() -> None:
        tickets = group.start([(peer, room)], sends=False), group.start([(peer, sent)], sends=True)
        call()
        for ticket in tickets:
            group.wait("beside", ticket)

    return both


def resting(call: Callable[[], object], seconds: float) -> Callable[[], None]:
    """The call, with sleeps in place of its kernels. That leaves the cores to the network.

    The sleeps add up to `seconds`, and each has its kernels' share of that.
    """
    run, taken = Segment.run, Counter[Segment]()

    def timed(segment: Segment, *arguments: object) -> None:
        start = time.perf_counter()
        run(segment, *arguments)
        taken[segment] += time.perf_counter() - start

    with mock.patch.object(Segment, "run", timed):
        for _ in range(5):
            call()
    scale = seconds / taken.total()

    def asleep(segment: Segment, *_: object) -> None:
        time.sleep(taken[segment] * scale)

    def rested() -> None:
        with mock.patch.object(Segment, "run", asleep):
            call()

    return rested


def overlap_on_ranks(spaces: list[str], units: int) -> None:
    mesh = dist.Mesh(ep=2)
    for name, (arrays, fused, apart) in contestants(mesh, "hidden", units).items():
        staying = dict.fromkeys(("inward", "outward"), lambda x: x)
        rows = ops.random_normal((LOCAL, 2 * ROWS, arrays[1].shape[1]), seed=0)
        moved = ops.random_normal((2 * LOCAL, ROWS, HIDDEN), seed=0)
        multiply, whole = (
            planned(apart(staying, ops.silu), rows, *arrays[1:]),
            planned(fused, *arrays),
        )
        runs = []
        for _ in range(_RUNS):
            # The link is set so that the transfer takes as long as the product does on both ranks.
            seconds = together(mesh, {"multiply": multiply}, rounds=9)["multiply"]
            if not mesh.world.rank:
                limit(spaces, round(8 * moved.nbytes / 2 / seconds * _WITH_HEADERS))
            calls = {
                "multiply": multiply,
                "transfer": planned(our_library(mesh)[0], moved),
                "fused": whole,
                "unrelated": beside(mesh.expert, multiply, moved[:LOCAL]),
                "resting": resting(whole, seconds),
            }
            product, transfer, *others = together(mesh, calls, 25 * INNER // units).values()
            shares = [(product + transfer - taken) / transfer for taken in others]
            runs.append([product, transfer, others[0], *shares])
        if not mesh.world.rank:
            columns = np.transpose(runs)
            cells = [f"{1e3 * np.median(own):.0f}" for own in columns[:3]]
            cells += [f"{np.median(x):.0%} ({x.min():.0%} to {x.max():.0%})" for x in columns[3:]]
            print(f"| `{name}` | {units} | {' | '.join(cells)} |", flush=True)


def training_on_ranks() -> None:
    mesh, batch = dist.Mesh(), WORKLOADS["resnet9"].batch()
    nets = {
        name: plait.Network(
            plait.models.create("resnet9"), optimizer=plait.optim.SGD(0.01, momentum=0.9), mesh=own
        )
        for name, own in (("apart", None), ("together", mesh))
    }
    t = together(mesh, {name: lambda net=net: net.step(*batch) for name, net in nets.items()})
    rates = " | ".join(f"{2 * len(batch[0]) / seconds:.0f}" for seconds in t.values())
    if not mesh.world.rank:
        print(f"| {rates} | {t['apart'] / t['together']:.0%} |")


def batch_norm_on_ranks(link: str) -> None:
    mesh = dist.Mesh()
    for name in "resnet9", "resnet18":
        batch, calls = WORKLOADS[name].batch(), {}
        for is_whole in False, True:
            optimizer = plait.optim.SGD(0.01, momentum=0.9)
            net = plait.Network(
                plait.models.create(name), optimizer=optimizer, mesh=mesh, sync_batch_norm=is_whole
            )
            calls[is_whole] = partial(net.step, *batch)
        own, whole = together(mesh, calls, rounds=9).values()
        if not mesh.world.rank:
            times = f"{1e3 * own:.0f} | {1e3 * whole:.0f} | {whole / own - 1:.0%}"
            print(f"| {name} | {len(batch[0])} | {link} | {times} |", flush=True)


def launch(call: str, on: Hosts | None = None, **environment: str) -> None:
    arguments = "-c", f"import benchmarks.ranks as module; module.{call}"
    command = on.command(*arguments) if on else [MPIEXEC, "-n", "2", sys.executable, *arguments]
    subprocess.run(command, env=os.environ | {"PLAIT_THREADS": "1"} | environment, check=True)


def fused() -> None:
    """On one host, the fused operators' speed over that of the same steps one after another."""
    print("| operator | ep, tp | shard | fused, ms | over ours | over PyTorch's on gloo |")
    print("|---" * 6 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        launch(f"fused_on_ranks({folder + '/store'!r})", GLOO_SOCKET_IFNAME="lo")


def overlap() -> None:
    """Over TCP on a link that is as slow as the product, how much of the transfer is hidden."""
    titles = "hidden | of an unrelated transfer | with the cores free"
    print(f"| operator | M | multiply, ms | transfer, ms | fused, ms | {titles} |")
    print("|---" * 8 + "|", flush=True)
    with hosts(2) as both:
        for units in INNER, 4 * INNER:
            launch(f"overlap_on_ranks({both.spaces}, {units})", both)


def batch_norm() -> None:
    """A step with batch norm over the whole batch, beside one with each rank's own."""
    print("| network | samples per rank | link | by rank, ms | whole batch, ms | cost |")
    print("|---" * 6 + "|", flush=True)
    launch("batch_norm_on_ranks('shared memory')")
    with hosts(2) as both:
        limit(both.spaces, _SLOW_LINK)
        launch(f"batch_norm_on_ranks('{_SLOW_LINK / 1e6:.0f} Mbit/s')", both)


def training() -> None:
    """resnet9's samples per second, with 64 samples on each rank."""
    print("| two processes apart | two ranks | share |\n|---|---|---|", flush=True)
    launch("training_on_ranks()")


if __name__ == "__main__":
    print_tables([fused, training, overlap, batch_norm], __doc__)
