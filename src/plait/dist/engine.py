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
from typing import Any, NoReturn

from plait.core.arrays import Array
from plait.core.errors import CommError
from plait.core.extras import require
from plait.dist.roll import Roll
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
            self.roll = Roll(self.mpi)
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

    def give_up(self, who: str, timeout: float) -> NoReturn:
        """Calls the roll first. The rank that this one waits for may be waiting for a third."""
        with self.calling():
            self.roll.ask()
        end = time.monotonic() + _TO_ANSWER
        while self.roll.silent() and time.monotonic() < end:
            time.sleep(_BETWEEN_NOTICES)
            self._listen(who)
        cause = "the others, which are waiting too, so they are not making the same call"
        if silent := self.roll.silent():
            cause = (
                f"{self.roll.named(silent)}, and gets no answer: a rank has stalled, or a host "
                "or a link is down"
            )
        self._fail_all(
            f"{who}: {self.roll.named([self.rank])} has waited {timeout:g} s for {cause}"
        )

    def _listen(self, who: str) -> None:
        with self.calling():
            if failure := self.roll.listen():
                self.fail(failure)
            if not self._has_left and (gone := self.roll.deserters()):
                self._fail_all(
                    f"{who}: {self.roll.named(gone)} left the job without making this call"
                )

    def _fail_all(self, message: str) -> NoReturn:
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

    def wait(self, who: str, ticket: int, timeout: float) -> None:
        self.poll(who, lambda: self._is_done(ticket), timeout)

    def poll(self, who: str, is_done: Callable[[], bool], timeout: float) -> None:
        began, listened = time.monotonic(), 0.0
        try:
            while not is_done():
                if (waited := time.monotonic() - began) > timeout:
                    self.give_up(who, timeout)
                if waited > listened + _BETWEEN_NOTICES:
                    self._listen(who)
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
        atexit.register(self._leave)
        with self.calling():  # MPI deletes this at the start of a program's own call of Finalize.
            key = self.mpi.Comm.Create_keyval(delete_fn=lambda *_: self._leave())
            self.mpi.COMM_SELF.Set_attr(key, None)

    def _leave(self) -> None:
        """Tells the other ranks, and waits until they leave too, as MPI_Finalize would."""
        if not self._has_left:
            self._has_left = True
            try:
                with self.calling():
                    self.roll.leave()
                while not self.roll.have_all_left():
                    time.sleep(_BETWEEN_NOTICES)
                    with self.calling():
                        self.roll.listen()  # A rank that fails ends the job itself.
            except (CommError, KeyboardInterrupt):
                self.abort(1)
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


def end_the_job(status: int) -> None:
    """Ends all ranks, if this process has started to work with others."""
    if engine.cache_info().currsize and engine().ranks > 1:
        engine().abort(status)
