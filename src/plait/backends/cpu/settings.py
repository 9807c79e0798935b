"""The CPU back end's settings, which come from the environment."""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from plait.backends.cpu.jit.cache import DiskCache
from plait.backends.cpu.jit.host import host_machine
from plait.backends.cpu.jit.targets import TARGETS, Machine
from plait.core import options
from plait.core.limits import own_processors

MAX_THREADS = 1024


@dataclass(frozen=True, eq=False)
class Settings:
    machine: Machine
    threads: int
    cache: DiskCache
    # A library with an OpenMP runtime, whose threads run the kernels in place of Plait's own.
    openmp: ctypes.CDLL | None = None

    @staticmethod
    def from_environment() -> "Settings":
        target = os.environ.get("PLAIT_TARGET", "").strip().lower()
        if target:
            options.choice("the environment", "PLAIT_TARGET", target, TARGETS)
        text = os.environ.get("PLAIT_THREADS", "").strip()
        count = int(text) if text.isdecimal() else text or own_processors()
        threads = options.integer("the environment", "PLAIT_THREADS", count, 1, MAX_THREADS)
        folder = os.environ.get("PLAIT_CACHE_DIR") or platformdirs.user_cache_dir("plait")
        cache = DiskCache(Path(folder).expanduser().absolute())
        return Settings(host_machine(target), threads, cache)


_environment = functools.cache(Settings.from_environment)
_overrides: list[Settings] = []


def current() -> Settings:
    """The settings of new plans. The environment is read once, when the first plan is made."""
    return _overrides[-1] if _overrides else _environment()


@contextmanager
def using(settings: Settings) -> Iterator[None]:
    """Makes new plans with other settings, in all threads. For tests and benchmarks."""
    _overrides.append(settings)
    try:
        yield
    finally:
        _overrides.pop()
