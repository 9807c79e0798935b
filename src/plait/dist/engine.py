"""This process's use of MPI: transfers that advance by themselves, and the end of a failed job.

Nothing here blocks inside MPI. Waiting is polling, so that it can time out and take signals.
"""

from __future__ import annotations

import atexit
import functools
import gc
import itertools
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

from plait.core.arrays import Array
from plait.core.errors import CommError
from plait.core.extras import require
from plait.dist.roll import RollCall
from plait.dist.witness import Witness

# Seconds between polls while kernels run, and the longest sleep of a rank that waits. More
# frequent polls slow the kernels by more than they gain.
_BETWEEN_POLLS, _LONGEST_NAP = 2e-3, 1e-3
_SPINNING = 2e-3
_POLLS_AT_ONCE = 4
# Seconds for the ranks to answer a roll call, and between a waiting rank's looks at its notices.
_TO_ANSWER, _BETWEEN_NOTICES = 2.0, 0.02
_TO_ABORT = 5
# MPICH has room for 2,046. From this many on, garbage is collected before more are made.
_MANY_COMMUNICATORS = 1000


class Patience(NamedTuple):
    """How long to wait, and for which ranks of the job."""

    seconds: float
    members: Array


class Engine:
    def __init__(self) -> None:
        try:
            self.mpi = require("mpi4py.MPI", "mpi")
        except RuntimeError as error:
            raise CommError(
                f"MPI cannot be loaded: {' '.join(str(error).split())[:300]}"
            ) from error
        self.failure: str | None = None
        self._lock, self._has_work = threading.RLock(), threading.Event()
        self._pending: dict[int, list[Any]] = {}
        self._abandoned: list[Any] = []
        self._tickets = itertools.count()
        self._owners = weakref.WeakSet[object]()
        self._unowned: list[Any] = []
        self._has_left = False
        with self.calling():
            self.rank: int = self.mpi.COMM_WORLD.rank
            self.ranks: int = self.mpi.COMM_WORLD.size
            self.roll = RollCall(self.mpi)
        if self.ranks > 1:
            self._witness = Witness(self.rank)
            self._end_the_job_on_failure()
            # Most MPI libraries move data only while they are being called.
            if self.mpi.Query_thread() >= self.mpi.THREAD_SERIALIZED:
                threading.Thread(target=self._advance, name="plait-mpi", daemon=True).start()

    @contextmanager
    def calling(self) -> Iterator[None]:
        with self._lock:
            if self.failure:
                raise CommError(f"MPI cannot be used after this failure: {self.failure}")
            if not self._is_running():  # Any other call would end the process.
                raise CommError("MPI is not running: it has not been initialised, or is finalised")
            try:
                yield
            except self.mpi.Exception as error:
                self.fail(f"MPI failed: {' '.join(str(error).split())[:300]}")

    def _is_running(self) -> bool:
        return bool(self.mpi.Is_initialized() and not self.mpi.Is_finalized())

    def fail(self, message: str) -> NoReturn:
        self.abandon(message)
        raise CommError(message)

    def give_up(self, who: str, patience: Patience) -> NoReturn:
        self._call_the_roll(who, patience, lambda: False)
        self._blame(who, patience)

    def _call_the_roll(self, who: str, patience: Patience, is_done: Callable[[], bool]) -> bool:
        """Whether the wait has ended meanwhile."""
        with self.calling():
            self.roll.ask()
        end = time.monotonic() + _TO_ANSWER
        while not (has_ended := is_done()) and time.monotonic() < end:
            time.sleep(_BETWEEN_NOTICES)
            self._listen(who, patience)
        return has_ended

    def _blame(self, who: str, patience: Patience) -> NoReturn:
        cause = "the others, which are waiting too, so they are not making the same call"
        if not self.roll.knows(patience.members):
            cause = "the others, of which one has left or stalled before making its first mesh"
        elif silent := self.roll.silent(patience.members):
            cause = (
                f"{self.roll.named(silent)}, and gets no answer: a rank has stalled, or a host "
                "or a link is down"
            )
        own = self.roll.named([self.rank])
        self.fail_all(f"{who}: {own} has waited {patience.seconds:g} s for {cause}")

    def _listen(self, who: str, patience: Patience) -> None:
        with self.calling():
            if failure := self.roll.listen(patience.members):
                self.fail(failure)
            if gone := self.roll.deserters():
                self.fail_all(
                    f"{who}: {self.roll.named(gone)} left the job without making this call"
                )

    def fail_all(self, message: str) -> NoReturn:
        """A rank that has failed answers no more, so the others would blame it."""
        with self.calling():
            self.roll.report(message)
            self.fail(message)

    def own(self, owner: object, communicator: Any) -> None:
        """Frees the communicator some time after `owner` has gone."""
        self._owners.add(owner)
        # A finaliser may run in the middle of another call of MPI.
        weakref.finalize(owner, self._unowned.append, communicator).atexit = False

    def make_room(self) -> None:
        if len(self._owners) >= _MANY_COMMUNICATORS:
            gc.collect()
        with self.calling():
            while self._unowned:
                self._unowned.pop().Free()

    def count_a_call(self, members: Array) -> None:
        with self._lock:
            self.roll.count_a_call(members)

    def abandon(self, reason: str) -> None:
        """Unfinished transfers point at memory that is about to be reused, so all polling ends."""
        with self._lock:
            self.failure = self.failure or reason
            for request in itertools.chain(*self._pending.values()):
                # Cancelling may fail, and a request keeps its array alive for MPI to write to.
                self._abandoned.append(request)
                with suppress(self.mpi.Exception):
                    if request and self._is_running():
                        request.Cancel()
            self._pending.clear()

    def start(self, post: Callable[[], list[Any]]) -> int:
        with self.calling():
            self._pending[ticket := next(self._tickets)] = post()
            self._has_work.set()
        return ticket

    def wait(self, who: str, ticket: int, patience: Patience) -> None:
        self.poll(who, lambda: self._is_done(ticket), patience)

    def poll(self, who: str, is_done: Callable[[], bool], patience: Patience) -> None:
        began, listened = time.monotonic(), 0.0
        try:
            while not is_done():
                if (waited := time.monotonic() - began) > patience.seconds:
                    if self._call_the_roll(who, patience, is_done):
                        return
                    self._blame(who, patience)
                if waited > listened + _BETWEEN_NOTICES:
                    self._listen(who, patience)
                    listened = waited
                # Ranks may outnumber the processors.
                if waited < _SPINNING:
                    os.sched_yield()
                else:
                    time.sleep(min(waited / 500, _LONGEST_NAP))
        except (KeyboardInterrupt, SystemExit):
            self.abandon(f"{who} was interrupted")
            raise

    def _is_done(self, ticket: int) -> bool:
        with self.calling():
            for _ in range(_POLLS_AT_ONCE):
                if ticket not in self._pending or self.mpi.Request.Testall(self._pending[ticket]):
                    self._pending.pop(ticket, None)
                    return True
        return False

    def _advance(self) -> None:
        with suppress(CommError):
            while self._has_work.wait():
                time.sleep(_BETWEEN_POLLS)
                with self._lock:
                    while self._pending and self._is_done(next(iter(self._pending))):
                        pass
                    if not self._pending:
                        self._has_work.clear()

    def _end_the_job_on_failure(self) -> None:
        """Aborts the job on an error. A plain exit would hang in MPI_Finalize, and so the job."""
        show = sys.excepthook

        def hook(*error: Any) -> None:
            show(*error)
            self.abort(1)

        sys.excepthook = hook
        with self.calling():  # MPI deletes this at the start of a program's own call of Finalize.
            key = self.mpi.Comm.Create_keyval(delete_fn=lambda *_: self.leave())
            self.mpi.COMM_SELF.Set_attr(key, None)

    def leave(self) -> None:
        """Tells the other ranks that this one makes no more calls."""
        with suppress(CommError):
            if not self._has_left:
                self._has_left, end = True, time.monotonic() + _TO_ANSWER
                with self.calling():
                    self.roll.leave()
                    while self.roll.is_sending() and time.monotonic() < end:
                        time.sleep(_LONGEST_NAP)
        if self.failure:
            self.abort(1)
        self._witness.dismiss()

    def abort(self, status: int) -> None:
        self._witness.dismiss()
        # MPI_Abort waits for the launcher, for ever if this rank is cut off from it.
        with suppress(ValueError):  # Only the main thread may do this.
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_TO_ABORT)
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.1)  # Gives the launcher time to pass the output on.
        with self._lock:
            if self._is_running():
                self.mpi.COMM_WORLD.Abort(status)


@functools.cache
def engine() -> Engine:
    return Engine()


def _works_with_others() -> bool:
    return bool(engine.cache_info().currsize) and engine().ranks > 1


def end_the_job(status: int) -> None:
    """Ends all ranks, if this process has started to work with others."""
    if _works_with_others():
        engine().abort(status)


# Registered on import, it runs after the program's own handlers, which may still use a mesh.
@atexit.register
def _leave() -> None:
    if _works_with_others():
        engine().leave()
