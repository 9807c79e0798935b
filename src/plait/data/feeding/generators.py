"""Seeding the random numbers that a user's code draws, wherever it keeps its generators."""

import functools
import itertools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from plait.nn.parts import attributes_of

# A search looks at this many objects, and at this many items of one list or dict.
_MOST_OBJECTS, _MOST_ITEMS = 20_000, 200
# The code of these packages draws only from generators that it is given, or from the global ones.
_KNOWN = {*sys.stdlib_module_names, "numpy", "torch", "torchvision", "PIL", "plait"}


class _Generator(NamedTuple):
    seed: Callable[[int], object]
    state: Callable[[], Any]
    restore: Callable[[Any], object]


class Generators:
    """The global generators of Python, NumPy and PyTorch, and those that the `roots` can reach."""

    def __init__(self, *roots: object) -> None:
        self._roots = roots
        self.search()

    def search(self) -> None:
        """Code may import a library, or make a generator, only when it is first called."""
        torch = sys.modules.get("torch")
        usual = [random, np.random, *([torch.default_generator] if torch else [])]
        found = [*usual, *(x for x in _reached(self._roots) if not isinstance(x, ModuleType))]
        self._every = list(filter(None, map(_generator, found)))

    def seed(self, *key: int) -> np.random.Generator:
        """Gives each a state of its own that depends on the key alone, and returns one more."""
        sequence = np.random.SeedSequence(key)
        first, last, *seeds = sequence.generate_state(len(self._every) + 2).tolist()
        for generator, seed in zip(self._every, seeds, strict=True):
            generator.seed(seed)
        if opencv := sys.modules.get("cv2"):
            opencv.setRNGSeed(last >> 1)
        return np.random.default_rng([first, last])

    def states(self) -> list[tuple[_Generator, Any]]:
        return [(generator, generator.state()) for generator in self._every]

    @staticmethod
    def restore(states: Iterable[tuple[_Generator, Any]]) -> None:
        for generator, state in states:
            generator.restore(state)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """The rest of the program finds the generators as it left them."""
        before = self.states()
        try:
            yield
        finally:
            self.restore(before)


def _generator(thing: Any) -> _Generator | None:
    kind, torch = type(thing), sys.modules.get("torch")
    if thing is random or (issubclass(kind, random.Random) and kind is not random.SystemRandom):
        return _Generator(thing.seed, thing.getstate, thing.setstate)
    if thing is np.random or issubclass(kind, np.random.RandomState):
        return _Generator(thing.seed, lambda: thing.get_state(legacy=False), thing.set_state)
    if torch and issubclass(kind, torch.Generator):
        return _Generator(thing.manual_seed, thing.get_state, thing.set_state)
    if not issubclass(kind, np.random.Generator):
        return None
    bits = thing.bit_generator
    restore = functools.partial(setattr, bits, "state")
    return _Generator(lambda seed: restore(type(bits)(seed).state), lambda: bits.state, restore)


def _reached(roots: Iterable[object]) -> list[object]:
    """In an order that depends only on the program, the nearest first."""
    seen, waiting = dict[int, object](), deque(roots)
    while waiting and len(seen) < _MOST_OBJECTS:
        thing = waiting.popleft()
        if id(thing) not in seen and type(thing) not in (str, bytes, int, float, np.ndarray):
            seen[id(thing)] = thing
            waiting.extend(_neighbours(thing))
    return list(seen.values())


def _neighbours(thing: Any) -> Iterable[object]:
    kind = type(thing)
    if issubclass(kind, list | tuple | dict):
        yield from itertools.islice(
            thing.values() if issubclass(kind, dict) else thing, _MOST_ITEMS
        )
    elif kind is FunctionType:
        yield from () if _is_known(thing) else _used_by(thing)
    elif kind is functools.partial:
        yield from (thing.func, thing.args, thing.keywords)
    elif kind in (MethodType, staticmethod, classmethod, type(len)):
        yield from (getattr(thing, name, None) for name in ("__self__", "__func__"))
    elif issubclass(kind, type):
        yield from (dict(vars(base)) for base in thing.__mro__ if not _is_known(base))
    elif not issubclass(kind, ModuleType) and not str(kind.__module__).startswith("plait."):
        yield kind
        with suppress(Exception):  # A proxy may raise anything for any attribute, as pydantic's do.
            yield from attributes_of(thing).values()


def _is_known(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] in _KNOWN


def _used_by(function: FunctionType) -> Iterator[object]:
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    names = _names(function.__code__)
    for thing in (function.__globals__[name] for name in names if name in function.__globals__):
        yield thing
        if isinstance(thing, ModuleType) and thing.__name__.partition(".")[0] not in _KNOWN:
            yield from (vars(thing)[name] for name in names if name in vars(thing))


def _names(code: CodeType) -> list[str]:
    inner = (own for own in code.co_consts if isinstance(own, CodeType))
    return [*code.co_names, *(name for own in inner for name in _names(own))]
