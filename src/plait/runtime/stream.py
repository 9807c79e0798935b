"""Streams: queues of work that runs in order, while the caller goes on."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from plait.core.errors import DeviceError, InvalidArgument
from plait.runtime import devices


class Event:
    """A point in a stream. Made by `Stream.record`."""

    def __init__(
        self, reached: Future[BaseException | None], check_waiter: Callable[[], None]
    ) -> None:
        self._reached, self._check_waiter = reached, check_waiter

    @property
    def done(self) -> bool:
        """Whether the work before this point has ended."""
        return self._reached.done()

    def synchronize(self) -> None:
        """Waits for the work before this point, and raises its error if it failed."""
        if not self.done:
            self._check_waiter()
        if error := self._reached.result():
            raise error


class Stream:
    """Runs plans and functions in the order given, on a thread of its own.

    After a failure it skips its work until `synchronize` has raised the error. As a context
    manager it synchronises on leaving. `device` is that of its plans, by default the CPU.
    """

    def __init__(self, device: str | None = None) -> None:
        self.gpu = devices.chosen("Stream", device)
        self._process = os.getpid()
        self._thread: int | None = None
        self._error: BaseException | None = None
        self._queue = ThreadPoolExecutor(1, "plait-stream")

    def call(self, function: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
        """Queues `function(*arguments, **keywords)`, which may call any operator."""
        if not callable(function):
            raise InvalidArgument(f"Stream: got {type(function).__name__}; expected a function")

        task: Callable[[], object] = partial(function, *arguments, **keywords)
        task = self.gpu.handed_over(task) if self.gpu else task

        def work() -> None:
            self._thread = threading.get_ident()
            if self._error is None:
                try:
                    task()
                except BaseException as error:
                    self._error = error

        self._check_caller()
        self._queue.submit(work)

    def record(self) -> Event:
        """An event that is done once all the work queued so far has ended."""
        self._check_caller()
        reached = self._queue.submit(lambda: self._error)
        return Event(reached, partial(self._check_caller, may_wait=True))

    def wait(self, event: Event) -> None:
        """Holds back later work until `event` is done. A failure before it fails here too."""
        if not isinstance(event, Event):
            raise InvalidArgument(f"Stream: got {type(event).__name__}; expected an Event")
        self.call(event.synchronize)

    def synchronize(self) -> None:
        """Waits for all queued work. Raises its first error; the stream then works again."""
        self._check_caller(may_wait=True)
        if error := self._queue.submit(lambda: self._error).result():
            self._queue.submit(setattr, self, "_error", None)
            raise error

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.synchronize()

    def _check_caller(self, *, may_wait: bool = False) -> None:
        if os.getpid() != self._process:
            raise DeviceError(
                "Stream: it belongs to the parent process; make a new one after a fork"
            )
        if may_wait and threading.get_ident() == self._thread:
            raise InvalidArgument("Stream: work on a stream cannot wait for that same stream")
