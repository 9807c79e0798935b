"""Ranks with a GPU each. Without GPUs, the interpreter computes and gloo carries the transfers."""

import numpy as np
import pytest
import torch

import plait
from plait import dist
from plait.runtime import devices
from tests.backends.gpu.test_training import batch, network
from tests.dist.launch import on_ranks
from tests.support import (
    assert_close,
    hasten_the_interpreter,
    is_interpreted,
    normal,
    with_gradients,
)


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
    if is_interpreted():
        hasten_the_interpreter()
    mesh = dist.Mesh(ep=ep, tp=tp, timeout=120)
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
def test_collectives_experts_and_training_follow_the_cpu(ep, tp, monkeypatch):
    if torch.cuda.device_count() < ep * tp:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    on_ranks(ep * tp, following_the_cpu, ep, tp)
