"""A schedule maps the fraction of the run that is done to a factor for the learning rate."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from plait.core import options
from plait.core.errors import InvalidArgument
from plait.runtime.plan import check_arity

Schedule = Callable[[float], float]


def check_schedule(who: str, name: str, schedule: Any) -> None:
    if not callable(schedule):
        raise InvalidArgument(f"{who}: {name} is {schedule!r}; expected one like optim.one_cycle()")
    check_arity(f"{who}: the schedule, such as optim.one_cycle()", schedule, 0.0)


def _half_cosine(distance: float, low: float) -> float:
    """From 1 at distance 0 to `low` at distance 1, where it stays."""
    return low + (1 - low) * (1 + math.cos(math.pi * min(distance, 1))) / 2


def step_decay(at: Sequence[float] = (0.5, 0.75), *, factor: float = 0.1) -> Schedule:
    """Starts at 1, and is multiplied by `factor` at each of the fractions `at`."""
    if not isinstance(at, tuple | list):
        raise InvalidArgument(f"step_decay: at is {at!r}; it must be fractions such as (0.5, 0.75)")
    marks = [options.number("step_decay", "a fraction", mark, 0, 1) for mark in at]
    drop = options.number("step_decay", "factor", factor, 0)
    return lambda done: float(drop ** sum(done >= mark for mark in marks))


def cosine(*, end: float = 0.0) -> Schedule:
    """Falls from 1 to `end` along half a cosine."""
    low = options.number("cosine", "end", end, 0)
    return lambda done: _half_cosine(done, low)


def warmup(length: float, *, then: Schedule | None = None, start: float = 0.0) -> Schedule:
    """Rises linearly from `start` to 1 over the first `length` of the run.

    The schedule `then` is fitted into the rest. Without one, the factor stays 1.
    """
    length = options.number("warmup", "length", length, 0, 1)
    start = options.number("warmup", "start", start, 0)
    if then is not None:
        check_schedule("warmup", "then", then)

    def factor(done: float) -> float:
        if done < length:
            return start + (1 - start) * done / length
        return then((done - length) / (1 - length)) if then and length < 1 else 1.0

    return factor


def one_cycle(*, warmup: float = 0.3, start: float = 0.04, end: float = 0.0) -> Schedule:
    """Rises from `start` to 1 over the first `warmup` of the run, then falls to `end`.

    Both stretches are half a cosine.
    """
    warmup = options.number("one_cycle", "warmup", warmup, 0, 1)
    start = options.number("one_cycle", "start", start, 0)
    end = options.number("one_cycle", "end", end, 0)

    def factor(done: float) -> float:
        if done < warmup:
            return _half_cosine(1 - done / warmup, start)
        return _half_cosine((done - warmup) / (1 - warmup) if warmup < 1 else 0, end)

    return factor
