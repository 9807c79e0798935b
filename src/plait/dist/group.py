"""A group of ranks on an MPI communicator."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import InvalidArgument
from plait.dist.engine import Patience, engine
from plait.graph.kinds import Hold
from plait.ops.ranks.transfer import Group, Transport

# MPI counts in 32 bits.
_LONGEST_MESSAGE = 1 << 30
_DIGEST, _NOTE = 16, 496


def _messages(array: Array) -> list[Array]:
    assert array.flags.c_contiguous
    flat = array.reshape(-1).view(np.uint8)
    return [flat[n : n + _LONGEST_MESSAGE] for n in range(0, len(flat), _LONGEST_MESSAGE)]


@dataclass(eq=False)
class Common:
    """What the groups of a mesh share. The `settled` runs need no handshake, if they come next."""

    lock: threading.RLock = field(default_factory=threading.RLock)
    settled: list[Hold] = field(default_factory=list)


class MpiGroup(Transport):
    """It owns its communicator."""

    def __init__(self, communicator: Any, timeout: float, common: Common) -> None:
        self.communicator, self.timeout, self.common = communicator, timeout, common
        self.pending = set()
        engine().own(self, communicator)
        with engine().calling():
            self.rank, self.size = communicator.rank, communicator.size
            self._members = engine().roll.members(communicator)

    def __repr__(self) -> str:
        return f"Group(rank {self.rank} of {self.size})"

    def __deepcopy__(self, memo: Any) -> MpiGroup:
        return self

    @property
    def failure(self) -> str | None:
        return engine().failure

    @property
    def _patience(self) -> Patience:
        return Patience(self.timeout, self._members)

    def fail(self, message: str) -> NoReturn:
        engine().fail(message)

    def give_up(self, who: str) -> NoReturn:
        engine().give_up(who, self._patience)

    def poll(self, who: str, is_done: Callable[[], bool]) -> None:
        engine().poll(who, is_done, self._patience)

    def start(self, messages: Sequence[tuple[int, Array]], *, sends: bool) -> int:
        post = self.communicator.Isend if sends else self.communicator.Irecv
        ticket = engine().start(
            lambda: [post(part, rank, 0) for rank, array in messages for part in _messages(array)]
        )
        self.pending.add(ticket)
        return ticket

    def wait(self, who: str, ticket: int) -> None:
        engine().wait(who, ticket, self._patience)
        self.pending.discard(ticket)

    def running(self, titles: Sequence[str], *, confirms: bool) -> Hold:
        return _GroupRun(self, _claim("; ".join(titles)), confirms)

    @contextmanager
    def run(self, run: _GroupRun) -> Iterator[None]:
        """Each run compares the ranks' plans, since their caches make them plan at other times."""
        with self._alone("a plan"):
            if run in self.common.settled:
                self.common.settled.remove(run)
            else:
                _compare("a plan", [self], run.claim)
            engine().count_a_call(self._members)
            earlier = set(self.pending)
            try:
                yield
            finally:
                if self.pending - earlier:
                    engine().abandon("a run ended in the middle of its transfers")
            if run.confirms:
                _compare("a plan", [self], _ENDED)

    @contextmanager
    def _alone(self, who: str) -> Iterator[None]:
        if not self.common.lock.acquire(blocking=False):
            raise InvalidArgument(f"{who}: another thread is running a collective on this mesh")
        try:
            yield
        finally:
            self.common.lock.release()

    def all_gather(self, who: str, own: Array) -> Array:
        every = np.empty((self.size, *own.shape), own.dtype)
        with self._alone(who):
            if self.common.settled:  # The others are in the middle of that run's transfers.
                engine().fail_all(
                    f"{who}: rank {engine().rank} has failed to start the step before"
                )
            engine().count_a_call(self._members)
            ticket = engine().start(lambda: [self.communicator.Iallgather(own, every)])
            engine().wait(who, ticket, self._patience)
        return every


@dataclass(frozen=True)
class _GroupRun:
    """A group's part in each run of a plan."""

    group: MpiGroup
    claim: bytes
    confirms: bool

    def __call__(self) -> AbstractContextManager[None]:
        return self.group.run(self)


def _claim(text: str) -> bytes:
    """What a rank says that it is about to do, in a message of one length."""
    encoded = text.encode(errors="replace")
    return hashlib.sha256(encoded).digest()[:_DIGEST] + encoded[:_NOTE].ljust(_NOTE)


_ENDED = _claim("the end of a plan")


def _compare(
    who: str, groups: Sequence[Group], claim: bytes, own: tuple[int, int] = (0, 0)
) -> Array:
    """Refuses claims that differ, and returns a row of each rank's numbers."""
    every: Array = np.frombuffer(claim + np.array(own, np.int64).tobytes(), np.uint8)
    for group in groups:
        every = group.all_gather(who, every) if isinstance(group, MpiGroup) else every
    claims, numbers = np.split(every.reshape(-1, len(claim) + 8 * len(own)), [len(claim)], 1)
    if (differs := (claims != claims[0]).any(1)).any():
        first, other = (_text(claims[n]) for n in (0, differs.argmax()))
        raise InvalidArgument(
            f"the ranks disagree: rank 0 has {first}, and rank {differs.argmax()} has {other}"
        )
    return numbers.copy().view(np.int64)


def _text(claim: Array) -> str:
    return claim[_DIGEST:].tobytes().decode(errors="replace").rstrip(" ")


def agree(who: str, groups: Sequence[Group], what: str) -> None:
    """Raises the same error on all ranks unless all give one `what`. Inner groups come first."""
    _compare(who, groups, _claim(f"{who} {what}"))


def gathered(who: str, group: Group, number: int, what: str = "") -> tuple[int, ...]:
    """Every rank's number. It is a barrier too, and the ranks must agree on `what`."""
    if group.size == 1:
        return (number,)
    return tuple(_compare(who, [group], _claim(f"{who} {what}"), (number, 0))[:, 0].tolist())


def settling(
    who: str, group: Group, number: int, what: str, guess: object, holds: Sequence[Hold] | None
) -> tuple[tuple[int, ...], bool]:
    """Like `gathered`, for a rank that may already have the plan with these `holds` ready to run.

    It also says whether all ranks have, from the same `guess`. Then this handshake stands for those
    of that plan's next run.
    """
    if not isinstance(group, MpiGroup) or group.size == 1:
        return (number,), holds is not None
    runs = [
        run
        for run in holds or ()
        if isinstance(run, _GroupRun) and run.group.common is group.common
    ]
    digest = hashlib.sha256(repr((guess, [run.claim for run in runs])).encode()).digest()
    ready = 0 if holds is None else int.from_bytes(digest[:7]) + 1
    numbers, every = _compare(who, [group], _claim(f"{who} {what}"), (number, ready)).T.tolist()
    if is_settled := bool(ready) and set(every) == {ready}:
        group.common.settled = list(runs)
    return tuple(numbers), is_settled
