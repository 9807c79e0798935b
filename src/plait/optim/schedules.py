"""A schedule maps the fraction of the run that is done to a factor for the learning rate."""

import math
from collections.abc import Callable

from plait.core import options

Schedule = Callable[[float], float]


def one_cycle(*, warmup: float = 0.3, start: float = 0.04, end: float = 0.0) -> Schedule:
    """Rises from `start` to 1 over the first `warmup` of the run, then falls to `end`.

    Both stretches are half a cosine.
    """
    warmup = options.number("one_cycle", "warmup", warmup, 0, 1)
    start = options.number("one_cycle", "start", start, 0)
    end = options.number("one_cycle", "end", end, 0)

    def factor(done: float) -> float:
        if done < warmup:
            low, distance = start, 1 - done / warmup
        else:
            low, distance = end, (done - warmup) / (1 - warmup) if warmup < 1 else 0
        return low + (1 - low) * (1 + math.cos(math.pi * distance)) / 2

    return factor
