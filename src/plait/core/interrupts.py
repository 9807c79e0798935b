"""Ctrl-C and SIGTERM: putting them off, and leaving nothing half done when they come."""

from __future__ import annotations

import contextvars
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Interrupts:
    """Notes a signal in `caught`, for `deliver`. A second one takes effect at once."""

    def __init__(self, *, enabled: bool) -> None:
        self.caught: int | None = None
        self._enabled = enabled and threading.current_thread() is threading.main_thread()
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Interrupts:
        for number in (signal.SIGINT, signal.SIGTERM) if self._enabled else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def _note(self, number: int, _: object) -> None:
        self.caught = number
        self.__exit__()

    def deliver(self) -> None:
        """Does what the signal would have done: by default, raise KeyboardInterrupt or exit."""
        if self.caught is not None:
            signal.raise_signal(self.caught)


@contextmanager
def uninterrupted(*, enabled: bool = True) -> Iterator[Interrupts]:
    """A signal that comes within the block takes effect after it."""
    interrupts = Interrupts(enabled=enabled)
    try:
        with interrupts:
            yield interrupts
    finally:
        interrupts.deliver()


def contained(function: Callable[P, T]) -> Callable[P, T]:
    """Runs a function in a copy of the context, so that Ctrl-C leaves no context variable set."""

    @functools.wraps(function)
    def run(*arguments: P.args, **keywords: P.kwargs) -> T:
        return contextvars.copy_context().run(function, *arguments, **keywords)

    return run
