"""The generator behind new weights and the seeds of new dropout layers."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from plait.core import options

_generator = np.random.default_rng(0)


def as_seed(who: str, name: str, value: object) -> int:
    return options.integer(who, name, value, 0, 2**64 - 1)


def seed(value: int) -> None:
    """Seeds the layers made from now on. A process starts as if `seed(0)` had been called."""
    global _generator
    _generator = np.random.default_rng(as_seed("seed", "the seed", value))


def generator() -> np.random.Generator:
    return _generator


@contextmanager
def undisturbed() -> Iterator[None]:
    """Layers made in this block do not change the ones made after it."""
    state = _generator.bit_generator.state
    try:
        yield
    finally:
        _generator.bit_generator.state = state
