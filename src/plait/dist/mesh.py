"""The ranks of a job, arranged along three axes."""

from __future__ import annotations

import os
from typing import Any

from plait.core import launcher, options
from plait.core.errors import CommError, InvalidArgument
from plait.dist.engine import Patience, engine
from plait.dist.group import Common, MpiGroup, agree
from plait.ops.ranks.transfer import Group

TIMEOUT = 300.0


class Mesh:
    """The groups `expert`, `tensor` and `data` that this rank is in, and `world`.

    World rank = (data position * ep + expert position) * tp + tensor position. All ranks of
    `comm`, by default the whole job, must make the mesh. A rank waits `timeout` seconds at most.
    """

    world: Group
    expert: Group
    tensor: Group
    data: Group

    def __init__(
        self, *, ep: int = 1, tp: int = 1, comm: Any = None, timeout: float | None = None
    ) -> None:
        common = _checked_timeout(timeout), Common()
        if comm is None and engine().ranks == 1 < launcher.ranks():
            raise CommError(
                f"Mesh: the launcher started {launcher.ranks()} ranks, but MPI finds this one "
                "alone; use the mpiexec of the MPI that mpi4py loads, or srun's option --mpi"
            )
        self.world = world = _copy("comm", comm, engine().mpi.COMM_WORLD, *common)
        agree("Mesh", [world], f"ep={ep!r}, tp={tp!r}")
        _locate(world)
        ep, tp = options.integer("Mesh", "ep", ep), options.integer("Mesh", "tp", tp)
        if world.size % (ep * tp):
            raise InvalidArgument(
                f"Mesh: ep * tp is {ep * tp}, which must divide the {world.size} ranks; start a "
                f"multiple of that, as with mpiexec -n {ep * tp}"
            )
        self.tensor, self.expert = _axis(world, 1, tp), _axis(world, tp, ep)
        self.data = _axis(world, ep * tp, world.size // (ep * tp))

    @classmethod
    def from_communicators(
        cls,
        *,
        expert: Any = None,
        tensor: Any = None,
        data: Any = None,
        world: Any = None,
        timeout: float | None = None,
    ) -> Mesh:
        """From mpi4py communicators, which it copies. An axis that is left out has one rank.

        `world` has the ranks of all three together, by default the whole job.
        """
        mesh, mpi = cls.__new__(cls), engine().mpi
        common = _checked_timeout(timeout), Common()
        mesh.world = _copy("world", world, mpi.COMM_WORLD, *common)
        given = {"expert": expert, "tensor": tensor, "data": data}
        axes = {name: _copy(name, own, mpi.COMM_SELF, *common) for name, own in given.items()}
        mesh.expert, mesh.tensor, mesh.data = axes.values()
        agree("Mesh", [mesh.world], ", ".join(f"{name} {own.size}" for name, own in axes.items()))
        _locate(mesh.world)
        for a, b in ("expert", "tensor"), ("expert", "data"), ("tensor", "data"):
            with engine().calling():
                shared = mpi.Group.Intersection(*(axes[n].communicator.group for n in (a, b))).size
            if shared > 1:
                raise InvalidArgument(
                    f"Mesh: the {a} and {b} groups share {shared} ranks; expected only this one"
                )
        if (count := mesh.ep * mesh.tp * mesh.data.size) != mesh.world.size:
            raise InvalidArgument(
                f"Mesh: the three groups span {count} ranks, and the world has {mesh.world.size}"
            )
        return mesh

    @property
    def ep(self) -> int:
        return self.expert.size

    @property
    def tp(self) -> int:
        return self.tensor.size

    def __repr__(self) -> str:
        return f"Mesh(ep={self.ep}, tp={self.tp}, rank {self.world.rank} of {self.world.size})"

    def __deepcopy__(self, memo: Any) -> Mesh:
        return self


def _copy(name: str, given: Any, default: Any, timeout: float, common: Common) -> MpiGroup:
    """A group on a copy of the communicator, so that our messages never mix with the caller's."""
    source, copies = default if given is None else given, []
    if not isinstance(source, engine().mpi.Intracomm) or not source:
        raise InvalidArgument(f"Mesh: {name} is {given!r}; expected an mpi4py communicator")

    def post() -> list[Any]:
        copy, request = source.Idup()
        copies.append(copy)
        return [request]

    engine().make_room()
    with engine().calling():
        engine().count_a_call(members := engine().roll.members(source))
    engine().wait("Mesh", engine().start(post), Patience(timeout, members))
    return MpiGroup(copies[0], timeout, common)


def _axis(world: MpiGroup, stride: int, size: int) -> MpiGroup:
    position = world.rank // stride % size
    with engine().calling():
        own = world.communicator.Split(world.rank - position * stride, position)
    return MpiGroup(own, world.timeout, world.common)


def _locate(world: MpiGroup) -> None:
    """Asks MPI where the ranks are. That blocks, so call it only right after `agree`."""
    mpi, answers = engine().mpi, launcher.from_mpi
    if engine().ranks == 1:
        return
    answers.rank = engine().rank
    with engine().calling():
        engine().roll.join(world.communicator)
        # The meshes of several parts of a job would each count from 0, and take the same GPUs.
        if world.communicator.Compare(mpi.COMM_WORLD) == mpi.UNEQUAL:
            return
        host = world.communicator.Split_type(mpi.COMM_TYPE_SHARED, answers.rank)
        # An MPI without shared memory finds every rank alone, and the launcher may know better.
        if host.size > 1 or launcher.ranks_on_this_host() == 1:
            answers.rank_on_this_host, answers.ranks_on_this_host = host.rank, host.size
        host.Free()


def _checked_timeout(given: Any) -> float:
    if given is not None or not (text := os.environ.get("PLAIT_TIMEOUT", "").strip()):
        return options.number("Mesh", "timeout", TIMEOUT if given is None else given, 1e-3)
    value = float(text) if text.replace(".", "", 1).isdecimal() else text
    return options.number("the environment", "PLAIT_TIMEOUT", value, 1e-3)
