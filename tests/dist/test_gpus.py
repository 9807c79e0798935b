"""Ranks on GPUs. Without any, the interpreter computes and gloo carries the transfers.

With too few GPUs the ranks share them, which NCCL allows if it takes each for another host's.
"""

import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import plait
from plait import dist
from plait.backends.gpu import discovery, transport
from plait.core import launcher
from plait.runtime import devices
from tests.backends.gpu.test_training import batch, network
from tests.dist.launch import job, on_ranks
from tests.support import (
    assert_close,
    hasten_the_interpreter,
    is_interpreted,
    normal,
    with_gradients,
)


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")


def joined(**options):
    if is_interpreted():
        hasten_the_interpreter()
    elif torch.cuda.device_count() < launcher.ranks():
        os.environ["NCCL_HOSTID"] = f"host-{launcher.rank()}"
    return dist.Mesh(timeout=120, **options)


def collectives(mesh):
    def function(x):
        y = dist.all_to_all(dist.all_gather(x, group=mesh.world), group=mesh.world)
        y = dist.broadcast(y * y, group=mesh.world, root=1) + dist.all_reduce(y, group=mesh.world)
        return dist.reduce_scatter(y, group=mesh.world)

    yield function, normal(mesh.world.rank, (3, 5), (3, 5), dtype="float64")


def experts(mesh):
    for shard in "hidden", "tokens":

        def function(x, w1, w2, shard=shard):
            y = dist.alltoall_allgather_bmm(x, w1, mesh=mesh, shard=shard, activation="silu")[0]
            return dist.bmm_reducescatter_alltoall(y, w2, mesh=mesh, shard=shard)

        x = (2 * mesh.ep, 3, 6 // mesh.tp if shard == "hidden" else 6)
        yield function, normal(mesh.world.rank, x, (2, 6, 5), (2, 5, 6), x, dtype="float64")


def following_the_cpu(ep, tp):
    mesh = joined(ep=ep, tp=tp)
    for function, arrays in *collectives(mesh), *experts(mesh):
        expected = plait.plan(with_gradients(function), *arrays)(*arrays)
        found = plait.plan(with_gradients(function), *map(plait.to_device, arrays))(*arrays)
        for actual, exact in zip(found, expected, strict=True):
            assert_close(actual, exact)

    alone, many = (
        network("cpu", "float64"),
        network("cuda", "float64", mesh=mesh, sync_batch_norm=True),
    )
    alone.model[5].keep = many.model[5].keep = 1.0
    for seed in range(2):
        x, labels = batch(seed, 7, "float64")
        own = np.array_split(np.arange(7), mesh.world.size)[mesh.world.rank]
        assert many.step(x[own], labels[own]) == pytest.approx(alone.step(x, labels), rel=1e-9)

    with devices.using("cuda" if mesh.world.rank else "cpu"):
        with pytest.raises(plait.InvalidArgument, match=r"the ranks disagree.*on cuda"):
            dist.all_reduce(np.ones(3), group=mesh.world)


@pytest.mark.parametrize(("ep", "tp"), [(2, 1), pytest.param(2, 2, marks=pytest.mark.full)])
def test_collectives_experts_and_training_follow_the_cpu(ep, tp):
    on_ranks(ep * tp, following_the_cpu, ep, tp)


def on_one_gpu():
    mesh, x = dist.Mesh(timeout=120), plait.to_device(np.ones(3), "cuda:0")
    if is_interpreted():
        discovery._uuids["cuda:0"] = "the-same"
    with pytest.raises(plait.DeviceError, match="ranks 0 and 1 of a group are both on the GPU"):
        dist.all_reduce(x, group=mesh.world)
    assert dist.all_reduce(np.ones(1), group=mesh.world) == 2
    os.environ["NCCL_HOSTID"] = f"host-{mesh.world.rank}"
    assert dist.all_reduce(x, group=mesh.world).numpy().tolist() == [2, 2, 2]


def test_ranks_on_one_gpu_are_refused_and_can_go_on():
    on_ranks(2, on_one_gpu)


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, f"there is no {path.name}"
        time.sleep(0.05)


def before(owner, name, action):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: (action(), original(*arguments))[1])


def stalling(how, folder):
    """Rank 1 stalls until rank 0 has given up. Then it must fail too, and never leaves."""
    mesh, folder = joined(ep=2), Path(folder)
    rank, gpu = mesh.world.rank, devices.resolve("test", "cuda")

    def both(x):
        started = [dist.all_reduce(x, group=own) for own in (mesh.world, mesh.expert)]
        return started[0] + started[1]

    x = plait.to_device(np.ones(1 << 12, np.float32))
    plan, environment = plait.plan(both, x), dict(os.environ)
    if how != "connecting":
        assert (plan(x).numpy() == 4).all()
        assert (dict(os.environ), torch.distributed.is_initialized()) == (environment, False)
    dist.all_reduce(np.ones(1), group=mesh.world)
    mesh.world.timeout = mesh.expert.timeout = 2

    def held_up():
        """As when a kernel is loaded, which waits for the whole GPU."""
        if is_interpreted():
            next(own for own in threading.enumerate() if own.name == "plait-link").join()
        else:
            torch.cuda.synchronize(gpu.number)

    if rank and how == "connecting":
        before(transport._Link, "_connect", lambda: wait_for(folder / "0"))
    elif rank:
        before(transport._Link, "start", lambda: wait_for(folder / "0"))
    elif how == "held up":
        before(transport.DeviceTransfer, "wait", held_up)
    with pytest.raises(plait.CommError, match=None if rank else "rank 0 has waited 2 s"):
        plan(x)
    with pytest.raises(plait.CommError):
        plan(x)
    if not is_interpreted():
        torch.cuda.synchronize(gpu.number)
    assert (x.numpy() == 1).all()
    (folder / str(rank)).touch()
    if rank:
        time.sleep(60)
        (folder / "outlived").touch()
    wait_for(folder / "1")


@pytest.mark.parametrize("how", ["connecting", "waiting", "held up"])
def test_a_stalled_rank_is_an_error_on_all_and_ends_the_job(how, tmp_path):
    done = job(2, stalling, how, str(tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"], done.stderr[-6000:]
    assert done.returncode != 0
    assert "Traceback" not in done.stderr, done.stderr[-6000:]


def leaving(folder):
    """Rank 1 starts the transfer, which can therefore succeed, but then abandons its run."""
    mesh, folder = joined(), Path(folder)
    rank, x = mesh.world.rank, plait.to_device(np.ones(3))
    assert (dist.all_reduce(x, group=mesh.world).numpy() == 2).all()
    mesh.world.timeout = 2

    def interrupt():
        wait_for(folder / "arrived")
        raise KeyboardInterrupt

    finish = transport._Link.finish
    transport._Link.finish = lambda *own: (finish(*own), (folder / "arrived").touch())
    if rank:
        before(transport.DeviceTransfer, "wait", interrupt)
    with pytest.raises(KeyboardInterrupt if rank else plait.CommError):
        dist.all_reduce(x, group=mesh.world)
    with pytest.raises(plait.CommError, match="in the middle" if rank else "has waited"):
        dist.all_reduce(x, group=mesh.world)
    (folder / str(rank)).touch()
    wait_for(folder / str(1 - rank))


def test_no_rank_returns_results_of_a_run_that_another_abandoned(tmp_path):
    done = job(2, leaving, str(tmp_path))
    left = sorted(path.name for path in tmp_path.iterdir())
    assert left == ["0", "1", "arrived"], done.stderr[-6000:]
    assert done.returncode != 0


@pytest.mark.parametrize("own", [{}, {"TORCH_NCCL_BLOCKING_WAIT": "0"}])
def test_the_watchdog_is_turned_off_only_while_a_link_is_made(monkeypatch, own):
    monkeypatch.setattr(os, "environ", dict(own))
    assert transport._without_a_watchdog(os.environ.get, "TORCH_NCCL_BLOCKING_WAIT") == "1"
    assert os.environ == own
