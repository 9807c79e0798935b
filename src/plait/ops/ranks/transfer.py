"""The start and the wait of a transfer. Kernels that lie between the two overlap with it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, NoReturn

from plait.core.arrays import Array
from plait.core.dtypes import INT64
from plait.graph.kinds import Guard, Hold, Host
from plait.graph.nodes import Type, Value
from plait.graph.trace import record_all


class Group:
    """Ranks that take part in a collective together. This process is number `rank` of `size`."""

    rank, size = 0, 1


# A group that needs no MPI.
ALONE = Group()


class Transport(Group, ABC):
    """A group of several. Between two of its ranks, messages keep their order."""

    timeout: float
    pending: set[object]  # Transfers not yet waited for. A run that leaves one fails the job.

    @property
    @abstractmethod
    def failure(self) -> str | None:
        """Why the job cannot go on. It is the same for all groups of this process."""

    @abstractmethod
    def fail(self, message: str) -> NoReturn:
        """Raises `CommError`, now and at any later use. The job ends when this process does."""

    @abstractmethod
    def give_up(self, who: str) -> NoReturn:
        """Fails because the timeout has passed."""

    @abstractmethod
    def poll(self, who: str, is_done: Callable[[], bool]) -> None:
        """Waits until `is_done()` is true, or gives up at the timeout."""

    @abstractmethod
    def all_gather(self, who: str, own: Array) -> Array:
        """Every rank's array, at once."""

    @abstractmethod
    def start(self, messages: Sequence[tuple[int, Array]], *, sends: bool) -> int:
        """Begins to move dense arrays to or from those ranks, and returns a ticket."""

    @abstractmethod
    def wait(self, who: str, ticket: int) -> None: ...

    @abstractmethod
    def running(self, titles: Sequence[str], *, confirms: bool) -> Hold:
        """Makes the context manager for each run of a plan with the transfers `titles`.

        With `confirms`, a run ends only when every other rank's run has succeeded.
        """

    def guard(self, starts: Sequence[Host], device: str) -> Hold:
        titles = [start.title for start in starts if isinstance(start, Start)]
        if device == "cpu":
            return self.running(titles, confirms=False)
        # A rank that aborts NCCL skips its copies but still signals them, so a late rank may see
        # its transfer succeed with stale data.
        return self.running([f"on {device}", *titles], confirms=True)


@dataclass(frozen=True)
class Start(Host):
    """Starts a transfer. Gives the receive buffers, their ticket, and a ticket for the sends."""

    group: Transport
    title: str
    destinations: tuple[int, ...]
    sources: tuple[tuple[int, Type], ...]
    is_dense: ClassVar[bool] = True

    @property
    def guard(self) -> Guard:
        return self.group.guard

    def infer(self, *sent: Value) -> Sequence[Type]:
        return [*(kind for _, kind in self.sources), *[Type((), INT64)] * 2]

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        receives = [(rank, room) for (rank, _), room in zip(self.sources, outputs, strict=False)]
        sends = list(zip(self.destinations, inputs, strict=True))
        outputs[-2][...] = self.group.start(receives, sends=False)
        outputs[-1][...] = self.group.start(sends, sends=True)


@dataclass(frozen=True)
class Wait(Host):
    """Takes `count` receive buffers, the `tickets` to wait for, and sent tensors to keep alive."""

    group: Transport
    title: str
    count: int
    tickets: int
    is_dense: ClassVar[bool] = True
    passes_inputs: ClassVar[bool] = True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [value.type for value in inputs[: self.count]]

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        for ticket in inputs[self.count : self.count + self.tickets]:
            self.group.wait(self.title, int(ticket))


class Transfer(NamedTuple):
    """A started transfer. If nothing uses what it receives, its start and its wait are dropped."""

    op: Start | None
    results: Sequence[Value] = ()
    held: Sequence[Value] = ()

    def wait(self, earlier: Sequence[Transfer] = ()) -> tuple[Value, ...]:
        """What was received. Also ends the sends of `earlier` transfers that used `arrived`."""
        every = [transfer for transfer in (*earlier, self) if transfer.op]
        return self._waiting([t.results[-1] for t in every], [x for t in every for x in t.held])

    def arrived(self) -> tuple[Value, ...]:
        """What was received, without waiting to hear that the sends have arrived too."""
        return self._waiting([], [])

    def _waiting(self, tickets: Sequence[Value], held: Sequence[Value]) -> tuple[Value, ...]:
        if self.op is None:
            return ()
        op = Wait(self.op.group, self.op.title, len(self.op.sources), 1 + len(tickets))
        return record_all(op, *self.results[:-1], *tickets, *held)


def start(
    group: Group,
    title: str,
    sends: Sequence[tuple[int, Value]],
    receives: Sequence[tuple[int, Type]],
) -> Transfer:
    """`title` says what the whole operation is, in words that are the same on every rank."""
    if not receives:
        assert not sends, "a rank that only sends would drop its transfer"
        return Transfer(None)
    assert isinstance(group, Transport)
    op = Start(group, title, tuple(rank for rank, _ in sends), tuple(receives))
    sent = [value for _, value in sends]
    return Transfer(op, record_all(op, *sent), sent)


class Exchange(NamedTuple):
    """A transfer in which each rank gives one piece to every rank. Its own piece stays put."""

    transfer: Transfer
    rank: int
    own: Value

    @staticmethod
    def start(group: Group, title: str, pieces: Sequence[Value]) -> Exchange:
        others = [rank for rank in range(group.size) if rank != group.rank]
        own = pieces[group.rank]
        sends, receives = [(r, pieces[r]) for r in others], [(r, own.type) for r in others]
        return Exchange(start(group, title, sends, receives), group.rank, own)

    def wait(self) -> list[Value]:
        """The piece that each rank gave to this rank, in rank order."""
        received = self.transfer.wait()
        return [*received[: self.rank], self.own, *received[self.rank :]]
