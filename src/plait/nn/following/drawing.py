"""Refusing random numbers that are drawn while a model is traced, since they would never change."""

from __future__ import annotations

import os
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from plait.core.errors import InvalidArgument
from plait.nn.following.code import span_at, uses_in
from plait.nn.following.search import Search

_KEPT = np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random
_MAKERS = {
    "default_rng", "RandomState", "SeedSequence", "PCG64", "MT19937", "Philox", "SFC64",
    "Random", "SystemRandom", "secrets", "urandom",
}  # fmt: skip


def _states(found: Search) -> dict[str, Callable[[], bytes]]:
    """A way to read each generator that the code may draw from without seeding it."""
    generators = {label: x for x, label in found.met.values() if isinstance(x, _KEPT)}
    # A library may draw for it. But so may another thread, for reasons of its own.
    others = (x for x in threading.enumerate() if x is not threading.current_thread())
    if all(thread.name.startswith("plait") for thread in others):
        generators.setdefault("np.random", np.random.mtrand._rand)
    is_seeded = any(use.arguments for name in ("seed", "manual_seed") for use in found.uses[name])
    readers = {
        label: partial(pickle.dumps, x)
        for label, x in generators.items()
        if not isinstance(x, random.SystemRandom)
        and (isinstance(x, np.random.Generator) or not is_seeded)
    }
    torch: Any = sys.modules.get("torch")
    if id(torch) in found.met and not is_seeded:
        return {**readers, "torch": lambda: torch.get_rng_state().numpy().tobytes()}
    return {**readers}


@contextmanager
def _noting_unseeded(found: Search, drawn: list[str]) -> Iterator[None]:
    """A generator without a seed asks the system for one, which a profiling hook can see."""
    codes = {use.code for code in found.codes for use in uses_in(code)}
    # It asks even when it is given one.
    seeded = {(x.code, x.around) for x in found.uses["RandomState"] if x.arguments}

    def hook(frame: FrameType, event: str, called: object) -> None:
        is_unseeded = event == "call" and frame.f_code is random.Random.seed.__code__
        if called is os.urandom or (is_unseeded and frame.f_locals["a"] is None):
            while frame.f_back and frame.f_globals.get("__name__") in ("random", "secrets"):
                frame = frame.f_back
            code = frame.f_code
            if code in codes and (code, span_at(code, frame.f_lasti)) not in seeded:
                drawn.append(f"a generator without a seed, in {code.co_qualname}")

    is_system = any(isinstance(x, random.SystemRandom) for x, _ in found.met.values())
    if sys.getprofile() or not (is_system or any(found.uses[name] for name in _MAKERS)):
        yield
        return
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(None)


@contextmanager
def refusing_draws(found: Search, has_grown: Callable[[], bool]) -> Iterator[None]:
    """A model that `has_grown` parameters in this block has drawn their first values."""
    readers, drawn = _states(found), list[str]()
    before = {label: read() for label, read in readers.items()}
    try:
        with _noting_unseeded(found, drawn):
            yield
    finally:  # Such numbers are often float64, and the error about that would mislead.
        drawn += [label for label, read in readers.items() if read() != before[label]]
        if drawn and not has_grown():
            raise InvalidArgument(
                f"forward: it draws random numbers from {drawn[0]}. It is traced once, so every "
                "step would get the same ones. Use nn.Noise or nn.Dropout, or ops.random_normal, "
                "ops.random_uniform or ops.dropout with an offset that changes, or draw in a "
                "nn.NumpyLayer; for fixed numbers, seed a generator inside forward"
            )
