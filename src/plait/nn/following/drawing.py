"""Refusing random numbers that are drawn while a model is traced, since they would never change."""

import os
import pickle
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np

from plait.core.errors import InvalidArgument
from plait.nn.following.code import uses_in
from plait.nn.following.search import Search

_GENERATORS = np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random
# Code that uses one of these names may ask the system for random bytes.
_MAKERS = "default_rng", "SeedSequence", "PCG64", "MT19937", "Philox", "SFC64", "Random"
_SYSTEM = "urandom", "SystemRandom", "secrets"


def refusal(source: str) -> InvalidArgument:
    return InvalidArgument(
        f"forward: it draws random numbers from {source}. It is traced once, so every step would "
        "get the same ones. Use nn.Noise or nn.Dropout, or ops.random_normal, ops.random_uniform "
        "or ops.dropout with an offset that changes, or draw in a nn.NumpyLayer. For fixed "
        "numbers, seed a generator inside forward"
    )


def _state(generator: Any) -> bytes:
    own = generator.get_state() if hasattr(generator, "manual_seed") else generator
    return own.numpy().tobytes() if hasattr(own, "numpy") else pickle.dumps(own)


class Draws:
    """Watches the generators that a model's code may use.

    `certain` names a generator that the code has surely drawn from. `possible` names one that has
    changed, but that the code may have seeded first or another thread may have used. Then only a
    second trace can tell.
    """

    def __init__(self, found: Search) -> None:
        self.certain: str | None = None
        self.possible: str | None = None
        uses, met = found.names.uses, found.met.values()
        torch: Any = sys.modules.get("torch")
        kinds = (*_GENERATORS, torch.Generator) if hasattr(torch, "Generator") else _GENERATORS
        self._codes = {use.code for code in found.codes for use in uses_in(code)}
        self._seeds = any(x.arguments is not None for n in ("seed", "manual_seed") for x in uses[n])
        # RandomState asks the system for a seed even when it is given one, so `_hook` cannot tell.
        if uses["RandomState"] or any(x is np.random.RandomState for x, _ in met):
            self.possible = "a RandomState without a seed"
        met_own = {label: x for x, label in met if isinstance(x, kinds)}
        self._own = {n: x for n, x in met_own.items() if not isinstance(x, random.SystemRandom)}
        has_system_random = len(self._own) < len(met_own)
        self._asks_the_system = has_system_random or any(uses[n] for n in (*_MAKERS, *_SYSTEM))
        # A library may draw from these on the model's behalf.
        self._shared: dict[str, Any] = {"np.random": np.random.mtrand._rand}  # noqa: SLF001
        if hasattr(torch, "default_generator"):
            self._shared["PyTorch"] = torch.default_generator

    @contextmanager
    def watching(self) -> Iterator[None]:
        every, threads = self._shared | self._own, threading.enumerate()
        before = {label: _state(generator) for label, generator in every.items()}
        hooks = self._asks_the_system and not self.possible and sys.getprofile() is None
        if hooks:
            sys.setprofile(self._hook)
        elif self._asks_the_system:
            self.possible = "a generator without a seed"
        try:
            yield
        finally:
            if hooks:
                sys.setprofile(None)
            threads += threading.enumerate()
            others = (x for x in threads if x is not threading.current_thread())
            is_alone = all(thread.name.startswith("plait") for thread in others)
            for label, generator in every.items():
                if _state(generator) != before[label]:
                    self._note(label, is_certain=is_alone or label in self._own)

    def _note(self, source: str, *, is_certain: bool) -> None:
        self.possible = source
        self.certain = self.certain or (source if is_certain and not self._seeds else None)

    def _hook(self, frame: FrameType, event: str, called: object) -> None:
        """A profiler that spots generators without a seed, since they ask the system for one."""
        is_seeding = event == "call" and frame.f_code is random.Random.seed.__code__
        if called is os.urandom or (is_seeding and frame.f_locals["a"] is None):
            while frame.f_back and frame.f_globals.get("__name__") in ("random", "secrets"):
                frame = frame.f_back
            if frame.f_code in self._codes:
                self._note("a generator without a seed", is_certain=True)
