"""Many processes, on MPI. It needs the extra `mpi`."""

from plait.dist.collectives import all_gather, all_reduce, all_to_all, broadcast, reduce_scatter
from plait.dist.experts import alltoall_allgather_bmm, bmm_reducescatter_alltoall
from plait.dist.mesh import Mesh
from plait.dist.mixture import MixtureOfExperts
from plait.ops.ranks.transfer import Group

__all__ = [
    "Group",
    "Mesh",
    "MixtureOfExperts",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "alltoall_allgather_bmm",
    "bmm_reducescatter_alltoall",
    "broadcast",
    "reduce_scatter",
]
