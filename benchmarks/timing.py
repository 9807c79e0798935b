"""Timing calls against each other inside one process."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence

from plait.bench.contestant import timed


def race(
    calls: Mapping[str, Callable[[], object]],
    rounds: int = 7,
    repeats: int = 3,
    pause: float = 0.03,
) -> dict[str, float]:
    """The median seconds of each call. They take turns, so that noise touches them all."""
    seconds = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(pause)  # The last call's threads stop spinning.
            call()
            seconds[name] += [timed(call) for _ in range(repeats)]
    return {name: statistics.median(taken) for name, taken in seconds.items()}


def print_tables(tables: Sequence[Callable[[], None]], usage: str) -> None:
    """Runs those that the command line names, by default all."""
    named = {table.__name__: table for table in tables}
    if set(sys.argv[1:]) - set(named):
        sys.exit(usage)
    for name in sys.argv[1:] or named:
        print(f"\n{named[name].__doc__}\n", flush=True)
        named[name]()
