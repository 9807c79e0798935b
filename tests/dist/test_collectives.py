import atexit
import gc
import os
import signal
import sys
import time

import numpy as np
import pytest

import plait
from plait import dist, nn, optim
from tests.dist.launch import job, on_ranks
from tests.support import assert_close, normal, python, run, with_gradients

ORACLES = {
    dist.all_reduce: ({}, lambda x: np.stack([x.sum(0)] * 3)),
    dist.all_gather: ({"axis": 1}, lambda x: np.stack([np.concatenate(x, 1)] * 3)),
    dist.reduce_scatter: ({"axis": -1}, lambda x: np.stack(np.split(x.sum(0), 3, -1))),
    dist.all_to_all: ({}, lambda x: np.stack([np.concatenate(p) for p in np.split(x, 3, 1)])),
    dist.broadcast: ({"root": 1}, lambda x: np.stack([x[1]] * 3)),
}


def each_collective():
    group = dist.Mesh().world
    every = normal(0, (3, 3, 2, 6), dtype="float64")
    units = np.eye(every.size).reshape(-1, *every.shape)
    for function, (options, oracle) in ORACLES.items():
        dy, x = (
            normal(1, oracle(every).shape, dtype="float64"),
            np.asfortranarray(every[group.rank]),
        )
        both = with_gradients(lambda x, f=function, o=options: f(x, group=group, **o))
        y, dx = run(both, x, dy[group.rank])
        assert_close(y, oracle(every)[group.rank])
        assert_close(
            dx, np.reshape([np.sum(oracle(u) * dy) for u in units], every.shape)[group.rank]
        )
        np.testing.assert_array_equal(function(x, group=group, **options), y)
    # A large sum is cut into pieces, and still adds in the order of the ranks.
    every = normal(2, (3, 100_001))
    total = dist.all_reduce(own := every[group.rank].copy(), group=group, out=own)
    np.testing.assert_array_equal(total, every[0] + every[1] + every[2])
    plan = plait.plan(lambda x: dist.broadcast(x, group=group), own := every[group.rank].copy())
    np.testing.assert_array_equal(plan(own, out=own), every[0])
    assert dist.all_gather(np.array([group.rank]), group=group).tolist() == [0, 1, 2]
    with pytest.raises(plait.InvalidArgument, match="does not make 3 equal pieces"):
        dist.all_to_all(every[:2], group=group)


def test_each_collective_and_its_gradient():
    on_ranks(3, each_collective)


def own_communicators():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    evens, pairs = world.Split(world.rank % 2), world.Split(world.rank // 2)
    mesh, rank = dist.Mesh.from_communicators(expert=pairs, tensor=evens), np.array([world.rank])
    assert dist.all_gather(rank, group=mesh.tensor).tolist() == [world.rank % 2, world.rank % 2 + 2]
    with pytest.raises(plait.InvalidArgument, match="expert and tensor groups share 2 ranks"):
        dist.Mesh.from_communicators(expert=pairs, tensor=pairs)
    with pytest.raises(plait.InvalidArgument, match="must divide the 4 ranks"):
        dist.Mesh(ep=3)
    mesh = dist.Mesh(ep=2)
    assert dist.all_gather(rank, group=mesh.data).tolist() == [world.rank % 2, world.rank % 2 + 2]
    assert dist.all_gather(rank, group=dist.Mesh(comm=pairs).world).size == 2


def test_meshes_from_the_callers_communicators():
    on_ranks(4, own_communicators)


def disagreements():
    mesh = dist.Mesh(ep=2, tp=2)
    is_odd = mesh.world.rank == 3
    x, weight = normal(0, (2, 3, 2), (1, 4, 5))
    layer = nn.Apply(dist.all_reduce, group=mesh.world)
    layer(x)

    def network(**options):
        usual = {"loss": "mse", "optimizer": optim.SGD(0.1), "mesh": mesh}
        return plait.Network(nn.Linear(2, 2), **usual | options)

    for n, call in enumerate([
        lambda: dist.alltoall_allgather_bmm(x[:, : 3 - is_odd], weight, mesh=mesh),
        lambda: dist.alltoall_allgather_bmm(x, weight[0] if is_odd else weight, mesh=mesh),
        lambda: dist.alltoall_allgather_bmm(
            x, weight, mesh=mesh, activation="relu" if is_odd else None
        ),
        lambda: plait.plan(lambda x: dist.all_gather(x, group=mesh.world, axis=int(is_odd)), x),
        lambda: layer(x[:1] if is_odd else x),  # The others have their plan already.
        lambda: dist.Mesh(ep=1 + is_odd),
        lambda: plait.Network(nn.Linear(2, 3 + is_odd), mesh=mesh),
        lambda: network(optimizer=optim.SGD(0.1 + is_odd)).step(x, x),
        lambda: network(clip_norm=1 if is_odd else None).step(x, x),
        lambda: network(sync_batch_norm=not is_odd),
    ]):  # fmt: skip
        with pytest.raises(plait.InvalidArgument, match=r"disagree: rank 0 .* rank 3") as error:
            call()
        os.write(1, f"{n} {error.value}\n".encode())
    assert_close(layer(x), 4 * x)


def test_ranks_that_disagree_all_get_the_same_error_and_can_go_on():
    lines = on_ranks(4, disagreements).splitlines()
    assert (len(lines), len(set(lines))) == (40, 10)
    assert any("x float32 (2, 3, 2)" in line and "x float32 (2, 2, 2)" in line for line in lines)


def failing(how, folder):
    mesh, data = dist.Mesh(timeout=600), plait.data.fashion_mnist_sample()
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    net = plait.Network(model, optimizer=optim.SGD(0.01), mesh=mesh)

    def schedule(done):
        if 0.11 < done < 0.15:  # In the second epoch.
            mesh.world.timeout = 2 if how == "stalls" else 600
            if mesh.world.rank and how == "raises":
                raise ValueError("my own mistake")
            if mesh.world.rank and how == "exits":
                sys.exit()
            if mesh.world.rank:
                os.kill(os.getpid(), signal.SIGKILL if how == "dies" else signal.SIGSTOP)
        return 1.0

    plait.fit(net, data, epochs=10, batch_size=500, schedule=schedule, out=folder)
    time.sleep(600)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", "my own mistake"),
        ("dies", "plait: rank 1 (on "),
        ("exits", "rank 1 left the job without making this call"),
        ("stalls", "rank 0 has waited 2 s for rank 1, and gets no answer"),
    ],
)
def test_a_failing_rank_ends_the_job_with_the_checkpoint_intact(how, message, tmp_path):
    done = job(2, failing, how, str(tmp_path))
    assert done.returncode != 0
    assert message in done.stderr
    assert done.stderr.count("has died") == (how == "dies")
    assert plait.load_checkpoint(tmp_path / "last.safetensors").epoch == 1


@pytest.mark.parametrize(
    ("before", "environment", "message"),
    [
        ("import mpi4py; mpi4py.rc.initialize = False", {}, "MPI is not running"),
        ("from mpi4py import MPI; plait.dist.Mesh(); MPI.Finalize()", {}, "MPI is not running"),
        ("pass", {"OMPI_COMM_WORLD_SIZE": "4"}, "started 4 ranks, but MPI finds this one alone"),
    ],
)
def test_an_mpi_that_cannot_serve_is_an_error(before, environment, message):
    code = f"""
        import plait
        {before}
        try:
            plait.dist.Mesh()
        except plait.CommError as error:
            print(error)
    """
    assert message in python(code, **environment)


def waiting_in_vain(how):
    from mpi4py import MPI

    if how == "early" and MPI.COMM_WORLD.rank == 3:
        time.sleep(600)
    mesh, x = dist.Mesh(ep=2, timeout=3), np.ones(1)
    if (how, mesh.world.rank) in {("chain", 3), ("apart", 2), ("apart", 3)}:
        time.sleep(600)
    if how == "apart":  # Ranks 2 and 3 are busy, but nobody waits for them.
        other = dist.Mesh(comm=mesh.expert.communicator, timeout=3)
        dist.all_reduce(x, group=other.world if mesh.world.rank else mesh.expert)
    # Rank 0 then waits for rank 2 alone, which waits for rank 3.
    groups = [mesh.expert, mesh.data]
    for group in groups[:: -1 if how == "crossed" and mesh.world.rank in (1, 2) else 1]:
        dist.all_reduce(x, group=group)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("chain", "s for rank 3, and gets no answer"),
        ("crossed", "which are waiting too"),
        ("apart", "which are waiting too"),
        ("early", "before making its first mesh"),
    ],
)
def test_the_blame_goes_to_a_rank_that_is_not_waiting_itself(how, message):
    done = job(4, waiting_in_vain, how)
    errors = [line for line in done.stderr.splitlines() if "CommError: " in line]
    assert done.returncode != 0
    assert errors
    assert all(message in line for line in errors), done.stderr


def leaving_in_peace():
    from mpi4py import MPI

    job = MPI.COMM_WORLD
    if not job.rank:
        atexit.register(lambda: job.send(dist.all_reduce(np.ones(1), group=mesh.expert), 1))
    mesh = dist.Mesh(ep=2)
    with pytest.raises(ChildProcessError):
        os.wait()
    dist.all_reduce(np.ones(1 << 20), group=mesh.world)
    if mesh.world.rank > 1:
        MPI.Finalize() if mesh.world.rank == 2 else sys.exit()
        return
    for _ in range(1 + job.rank):
        time.sleep(0.3 * job.rank)
        assert dist.all_reduce(np.ones(1), group=mesh.expert) == 2
    assert not job.rank or job.recv() == 2


def test_ranks_may_leave_once_they_have_done_their_part():
    done = job(4, leaving_in_peace)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def many_meshes():
    gc.disable()
    for n in range(700):
        mesh = dist.Mesh(tp=1 + n % 2)
        mesh.cycle = mesh
        if n % 50 == 0:
            assert dist.all_reduce(np.ones(1), group=mesh.world) == 2


def test_a_mesh_frees_its_communicators():
    on_ranks(2, many_meshes)
