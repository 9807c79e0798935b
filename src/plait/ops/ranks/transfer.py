"""The start and the wait of a transfer. Kernels that lie between the two overlap with it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from plait.core.arrays import Array
from plait.core.dtypes import INT64
from plait.graph.kinds import Guard, Host
from plait.graph.nodes import Type, Value
from plait.graph.trace import record_all


class Group:
    """Ranks that take part in a collective together. This process is number `rank` of `size`."""

    rank, size = 0, 1


# A group that needs no MPI.
ALONE = Group()


class Transport(Group, ABC):
    """A group of several. Between two of its ranks, messages keep their order."""

    @abstractmethod
    def _start(
        self, sends: Sequence[tuple[int, Array]], receives: Sequence[tuple[int, Array]]
    ) -> int:
        """Begins to move dense arrays to and from those ranks, and returns a ticket."""

    @abstractmethod
    def _wait(self, who: str, ticket: int) -> None: ...

    @abstractmethod
    def _running(self, titles: Sequence[str]) -> Callable[[], AbstractContextManager[object]]:
        """What must be held by each run of a plan with these transfers."""

    def _guard(self, starts: Sequence[Host]) -> Callable[[], AbstractContextManager[object]]:
        return self._running([start.title for start in starts if isinstance(start, _Start)])


@dataclass(frozen=True)
class _Start(Host):
    """Its results are the buffers that are being filled, and the ticket."""

    group: Transport
    title: str
    destinations: tuple[int, ...]
    sources: tuple[tuple[int, Type], ...]
    is_dense: ClassVar[bool] = True

    @property
    def guard(self) -> Guard:
        return self.group._guard

    def infer(self, *sent: Value) -> Sequence[Type]:
        return [*(kind for _, kind in self.sources), Type((), INT64)]

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        receives = [(rank, room) for (rank, _), room in zip(self.sources, outputs, strict=False)]
        sends = list(zip(self.destinations, inputs, strict=True))
        outputs[-1][...] = self.group._start(sends, receives)


@dataclass(frozen=True)
class _Wait(Host):
    """It takes the start's results and inputs, which keeps all their memory until now."""

    group: Transport
    title: str
    count: int
    is_dense: ClassVar[bool] = True
    passes_inputs: ClassVar[bool] = True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [value.type for value in inputs[: self.count]]

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self.group._wait(self.title, int(inputs[self.count]))


class Transfer(NamedTuple):
    """One that has been started. A wait whose results nothing uses is dropped with its start."""

    op: _Wait | None
    held: tuple[Value, ...]

    def wait(self) -> tuple[Value, ...]:
        return record_all(self.op, *self.held) if self.op else ()


def start(
    group: Group,
    title: str,
    sends: Sequence[tuple[int, Value]],
    receives: Sequence[tuple[int, Type]],
) -> Transfer:
    """`title` says what the whole operation is, in words that are the same on every rank."""
    if not receives:
        assert not sends, "a rank that only sends would drop its transfer"
        return Transfer(None, ())
    assert isinstance(group, Transport)
    sent = [value for _, value in sends]
    started = record_all(_Start(group, title, tuple(r for r, _ in sends), tuple(receives)), *sent)
    return Transfer(_Wait(group, title, len(receives)), (*started, *sent))


class Swap(NamedTuple):
    """A transfer in which each rank gives one piece to every rank. Its own piece stays put."""

    transfer: Transfer
    rank: int
    own: Value

    @staticmethod
    def start(group: Group, title: str, pieces: Sequence[Value]) -> Swap:
        others = [rank for rank in range(group.size) if rank != group.rank]
        own = pieces[group.rank]
        sends, receives = [(r, pieces[r]) for r in others], [(r, own.type) for r in others]
        return Swap(start(group, title, sends, receives), group.rank, own)

    def wait(self) -> list[Value]:
        """What each rank gave to this one, in their order."""
        received = self.transfer.wait()
        return [*received[: self.rank], self.own, *received[self.rank :]]
