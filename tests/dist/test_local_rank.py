"""Which of its host's GPUs a rank takes, whatever the launcher tells it."""

import os

import pytest

from plait import dist
from plait.backends.gpu import discovery
from plait.core import launcher
from tests.dist.launch import on_ranks

# What the ranks inherit when another launcher starts them from a batch script.
BATCH = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0"}


@pytest.mark.parametrize(
    ("told", "expected"),
    [
        ({}, 0),
        ({"PMI_RANK": "5", "MPI_LOCALRANKID": "0"}, 0),
        ({"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_LOCAL_RANK": "1"} | BATCH, 1),
        ({"PMIX_RANK": "5", "SLURM_PROCID": "5", "SLURM_LOCALID": "1"}, 1),
        ({"PMIX_RANK": "3"} | BATCH, 3),
        ({"PMI_RANK": "2"}, 2),
    ],
)
def test_before_a_mesh_the_launchers_variables_decide(monkeypatch, told, expected):
    monkeypatch.setattr(os, "environ", told)
    assert launcher.rank_on_this_host() == expected


def under_a_silent_launcher(gpus):
    """Returns MPI's world. From now on, `discovery.gpu` returns a GPU's number."""
    from mpi4py import MPI

    for name in "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS":
        del os.environ[name]
    os.environ.update(BATCH)
    discovery.count, discovery._opened = lambda: gpus, lambda number, process: number
    return MPI.COMM_WORLD


def on_two_hosts(how):
    job = under_a_silent_launcher(gpus=4)
    if job.rank == 3:  # It waits for no other rank, and the answer does not stick.
        assert discovery.gpu(None) == 0
    if how == "reversed":
        dist.Mesh.from_communicators(data=(own := job.Split(0, -job.rank)), world=own)
    else:
        dist.Mesh()
    dist.Mesh(comm=job.Split(job.rank // 2))
    assert job.allgather(discovery.gpu(None)) == [0, 0, 1, 1]
    assert launcher.ranks_on_this_host() == 2


@pytest.mark.parametrize("how", ["plain", "reversed"])
def test_a_mesh_of_the_whole_job_asks_mpi(monkeypatch, how):
    monkeypatch.setenv("MPIR_CVAR_NUM_CLIQUES", "2")  # MPICH deals the ranks to two "hosts".
    on_ranks(4, on_two_hosts, how)


def in_parts(gpus, expected):
    job = under_a_silent_launcher(gpus)
    dist.Mesh(comm=job.Split(job.rank // 2))
    assert job.allgather(discovery.gpu(None)) == expected


@pytest.mark.parametrize(("gpus", "expected"), [(4, [0, 1, 2]), (1, [0, 0, 0])])
def test_meshes_of_parts_of_a_job_take_different_gpus_of_those_they_see(gpus, expected):
    on_ranks(3, in_parts, gpus, expected)


def without_shared_memory():
    mesh = dist.Mesh()
    assert (launcher.rank_on_this_host(), launcher.ranks_on_this_host()) == (mesh.world.rank, 2)


def test_the_launcher_is_believed_if_mpi_finds_each_rank_alone(monkeypatch):
    monkeypatch.setenv("MPIR_CVAR_NOLOCAL", "1")
    on_ranks(2, without_shared_memory)
