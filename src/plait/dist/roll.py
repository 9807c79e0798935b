"""Finding out which rank the others wait for in vain: one that has left, or that does not answer.

Ranks send each other short notices on communicators of their own. A rank reads them only while it
waits, so they cost a healthy job nothing. The caller holds the engine's lock.
"""

from __future__ import annotations

import socket
from collections.abc import Iterable
from typing import Any

import numpy as np

from plait.core.arrays import Array

_NOTICE, _FAREWELL = 0, 1  # Tags.
_ASKS, _ANSWERS, _FAILED = "asks", "answers", "failed"
_MOST_NAMED = 8


class RollCall:
    """Ranks go by their numbers in the whole job."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._rank = mpi, mpi.COMM_WORLD.rank
        self._channels: dict[frozenset[int], Any] = {}
        self._routes: dict[int, tuple[Any, int]] = {}
        self._hosts: dict[int, str] = {}
        # The collective calls that this rank has begun with each other, and those that each
        # rank that has left had begun with this one.
        self._calls = np.zeros(mpi.COMM_WORLD.size, np.int64)
        self._left: dict[int, int] = {}
        self._farewells: dict[int, tuple[Any, Any]] = {}
        self._answers: dict[int, list[int]] = {}  # The ranks that each is waiting for.
        self._sending: list[Any] = []

    def members(self, communicator: Any) -> Array:
        own, job = communicator.Get_group(), self._mpi.COMM_WORLD.Get_group()
        ranks = own.Translate_ranks(None, job)
        own.Free()
        job.Free()
        return np.array([rank for rank in ranks if rank != self._mpi.UNDEFINED], np.int64)

    def join(self, communicator: Any) -> None:
        """It blocks until all of the communicator's ranks have called it."""
        members = self.members(communicator).tolist()
        if len(members) < communicator.size or (key := frozenset(members)) in self._channels:
            return
        self._channels[key] = channel = communicator.Dup()
        # One message to each, since MPI may block for ever in a first one over a link that is cut.
        hosts = channel.alltoall([socket.gethostname()] * len(members))
        for place, (rank, host) in enumerate(zip(members, hosts, strict=True)):
            self._hosts[rank] = host
            if rank != self._rank and rank not in self._routes:
                self._routes[rank] = channel, place
                # It may arrive within MPI_Finalize, when Python's own memory has gone.
                room = self._mpi.Alloc_mem(self._calls.itemsize)
                self._farewells[rank] = channel.Irecv(room, place, _FAREWELL), room

    def count_a_call(self, members: Array) -> None:
        self._calls[members] += 1

    def named(self, ranks: Iterable[int]) -> str:
        spans_hosts = len(set(self._hosts.values())) > 1
        names = [f"{n} (on {self._hosts[n]})" if spans_hosts else str(n) for n in sorted(ranks)]
        if len(names) > _MOST_NAMED:
            names[_MOST_NAMED - 1 :] = [f"{len(names) - _MOST_NAMED + 1} more"]
        *first, last = names
        return f"ranks {', '.join(first)} and {last}" if first else f"rank {last}"

    def listen(self, awaited: Array) -> str | None:
        """Reads the notices, and returns why the job has failed if another rank says so."""
        failure = None
        for channel in self._channels.values():
            while message := channel.improbe(tag=_NOTICE):
                rank, kind, content = message.recv()
                if kind == _ASKS:
                    self._tell([rank], _ANSWERS, awaited.tolist())
                elif kind == _ANSWERS:
                    self._answers[rank] = content
                else:
                    failure = content
        for rank, (request, room) in list(self._farewells.items()):
            if request.Test():
                self._left[rank] = int(np.frombuffer(room, self._calls.dtype)[0])
                del self._farewells[rank]
        self.is_sending()
        return failure

    def is_sending(self) -> bool:
        self._sending = [request for request in self._sending if not request.Test()]
        return bool(self._sending)

    def deserters(self) -> list[int]:
        """The ranks that have left without making a call that this one has begun with them."""
        return [rank for rank, calls in self._left.items() if calls < self._calls[rank]]

    def ask(self) -> None:
        self._answers.clear()
        self._tell(self._routes, _ASKS)

    def knows(self, members: Array) -> bool:
        return all(rank in self._hosts for rank in members.tolist())

    def silent(self, awaited: Array) -> set[int]:
        """The ranks that have not answered `ask`, of the awaited ones and those they wait for."""
        reached, pending = {self._rank}, awaited.tolist()
        while pending:
            if (rank := pending.pop()) not in reached:
                reached.add(rank)
                pending += self._answers.get(rank, [])
        return (reached & self._routes.keys()) - self._answers.keys() - self._left.keys()

    def report(self, failure: str) -> None:
        self._tell(self._routes, _FAILED, failure)

    def leave(self) -> None:
        for rank, (channel, place) in self._routes.items():
            self._sending.append(channel.Isend(self._calls[rank:][:1].tobytes(), place, _FAREWELL))
        for request, _ in self._farewells.values():
            request.Free()
        self._farewells.clear()

    def _tell(self, ranks: Iterable[int], kind: str, content: object = None) -> None:
        for rank in ranks:
            channel, place = self._routes[rank]
            self._sending.append(channel.isend((self._rank, kind, content), place, _NOTICE))
