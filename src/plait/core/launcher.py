"""This process's rank in its job: from the launcher's variables, until a Mesh has asked MPI."""

import os
import re
from dataclasses import dataclass


@dataclass
class Answers:
    """What MPI has said, if it has been asked."""

    rank: int | None = None
    rank_on_this_host: int | None = None
    ranks_on_this_host: int | None = None


from_mpi = Answers()


def _told(*names: str) -> int | None:
    """The number in the first variable that has one. Of a Slurm list like "3,4(x2)", the most."""
    found = (re.findall(r"(?:^|,)([0-9]{1,9})", os.environ.get(name, "")) for name in names)
    return next((max(map(int, counts)) for counts in found if counts), None)


def rank() -> int:
    if from_mpi.rank is not None:
        return from_mpi.rank
    return _told("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID") or 0


def ranks() -> int:
    return _told("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS") or 1


def rank_on_this_host() -> int:
    """It falls back on the rank in the job, since most launchers give a host consecutive ranks."""
    found = (
        from_mpi.rank_on_this_host,
        _told("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK"),
        # Another launcher inside a Slurm job passes the same values on to all its ranks.
        _told("SLURM_LOCALID") if _told("SLURM_PROCID") == rank() else None,
    )
    return next((number for number in found if number is not None), rank())


def ranks_on_this_host() -> int:
    names = "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE"
    return from_mpi.ranks_on_this_host or _told(*names) or 1
