"""Sharing a list of jobs among a few short-lived threads.

A thread pool would refuse work once the main thread has ended, and would need a thread to start.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from plait.core.interrupts import uninterrupted

T = TypeVar("T")


def share(work: Callable[[T], None], jobs: Iterable[T], threads: int) -> None:
    """Does the work for each job. The caller is one of the threads, and waits for the others."""
    waiting, errors = deque(jobs), list[BaseException]()

    def serve() -> None:
        while not errors:
            try:
                job = waiting.popleft()
            except IndexError:
                return
            work(job)

    def help_out() -> None:
        try:
            serve()
        except BaseException as error:
            errors.append(error)

    helpers: list[threading.Thread] = []
    try:
        # Where the system grants no more threads, the others do their jobs.
        with uninterrupted(), suppress(RuntimeError):
            for _ in range(1, min(threads, len(waiting))):
                helper = threading.Thread(target=help_out, name="plait-helper")
                helper.start()
                helpers.append(helper)
        serve()
    finally:
        waiting.clear()
        with uninterrupted():
            for helper in helpers:
                helper.join()
    if errors:
        raise errors[0]
