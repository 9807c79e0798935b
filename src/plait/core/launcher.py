"""What an MPI launcher has told this process, without starting MPI."""

import os
import re


def _first(*names: str, default: int = 1) -> int:
    """Of a list of Slurm's, such as "3,4(x2)" for three hosts, the largest count."""
    found = (re.findall(r"(?:^|,)([0-9]{1,9})", os.environ.get(name, "")) for name in names)
    return next((max(default, *map(int, counts)) for counts in found if counts), default)


def rank() -> int:
    return _first("PMI_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", default=0)


def ranks() -> int:
    return _first("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def rank_on_this_host() -> int:
    return _first("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID", default=0)


def ranks_on_this_host() -> int:
    return _first("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")
