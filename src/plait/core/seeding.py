"""The generator behind new weights and the seeds of new dropout layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from plait.core import options

_generator = np.random.default_rng(0)
_own: ContextVar[np.random.Generator | None] = ContextVar("generator", default=None)


def as_seed(who: str, name: str, value: object) -> int:
    return options.integer(who, name, value, 0, 2**64 - 1)


def seed(value: int) -> None:
    """Seeds the layers made from now on. A process starts as if `seed(0)` had been called."""
    global _generator
    _generator = np.random.default_rng(as_seed("seed", "the seed", value))


def generator() -> np.random.Generator:
    return _own.get() or _generator


@contextmanager
def drawing_from(own: np.random.Generator) -> Iterator[None]:
    """Layers made in this block, by this thread, draw from `own`."""
    token = _own.set(own)
    try:
        yield
    finally:
        _own.reset(token)
