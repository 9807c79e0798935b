"""Showing how far a long job of many parts has come. A short one shows nothing."""

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_QUIET_SECONDS = 1.0


def _on_the_terminal(text: str) -> None:
    with suppress(AttributeError, OSError, ValueError):  # The stream may be missing or closed.
        if sys.stderr.isatty():
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)


# The last one gets each new state as a line, and an empty one at the end.
viewers: list[Callable[[str], None]] = [_on_the_terminal]


@contextmanager
def counting(what: str, total: int) -> Iterator[Callable[[], None]]:
    """Gives the function to call when a part is done. Any thread may call it."""
    due, done, shown = time.monotonic() + _QUIET_SECONDS, itertools.count(1), False
    show = viewers[-1]

    def advance() -> None:
        nonlocal shown
        number = next(done)
        if time.monotonic() >= due:
            shown = True
            show(f"{what}: {number} of {total}")

    try:
        yield advance
    finally:
        if shown:
            show("")
