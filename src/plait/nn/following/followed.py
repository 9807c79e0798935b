"""What one pass of a model has read, for the cache of plans to check before each run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np

from plait.graph.state import State, looked_at
from plait.graph.trace import Copy, Trace
from plait.nn.following.code import span_at
from plait.nn.following.drawing import refusing_draws
from plait.nn.following.search import Search
from plait.nn.following.watches import ArrayWatch, Watch
from plait.nn.parts import version, walk


class Followed:
    """It is made before the pass, so that what the pass itself changes counts as a change."""

    def __init__(self, model: object, found: Search) -> None:
        self._model, self._version, self._arrays = model, version(model), [*found.arrays.values()]
        self._watches: list[Watch | ArrayWatch] = [*found.watches, *self._arrays]
        for watch in self._arrays:
            if any(name is not None and not _only_measures(found, name) for name in watch.names):
                watch.remember()

    def settle(self, found: Search, copies: list[Copy], states: list[State]) -> None:
        """After the pass, which gave operators these `copies`, and read these states in Python."""
        if states:
            label = f"the value of {states[0]!r}"
            self._watches.append(Watch([label], lambda: [state._version for state in states]))
        own = {
            watch: [copy for copy in copies if np.may_share_memory(copy.array, watch.array)]
            for watch in self._arrays
        }
        for watch, taken in own.items():
            if taken and all(_is_only_handed_on(found, name, own) for name in watch.names):
                watch.make_an_input(taken)
            elif taken:
                watch.remember()
        self._arrays = [watch for watch in self._arrays if watch.copies]

    def is_current(self) -> bool:
        return not any(watch.change() for watch in self._watches)

    def refresh(self) -> None:
        for watch in self._arrays:
            watch.refresh()

    def cause(self) -> str | None:
        then, now = dict(self._version), dict(version(self._model))
        own = (name for name in then | now if then.get(name) != now.get(name))
        return next(own, None) or next(filter(None, (x.change() for x in self._watches)), None)


def _only_measures(found: Search, name: str) -> bool:
    return bool(uses := found.uses[name]) and all(use.only_measures for use in uses)


def _is_only_handed_on(found: Search, name: str | None, own: dict[ArrayWatch, list[Copy]]) -> bool:
    """Whether each use of this name was seen to be, by itself, an argument of an operator."""
    seen = {
        (copy.code, span_at(copy.code, copy.offset))
        for watch, copies in own.items()
        for copy in copies
        if name in watch.names
    }
    takers = Counter((x.code, x.taker) for x in found.uses[name] if not x.only_measures)
    return bool(takers) and all(x in seen and x[1] and n == 1 for x, n in takers.items())


@contextmanager
def following(model: object, now: Trace) -> Iterator[None]:
    """The block traces the model."""

    def states() -> int:
        return sum(isinstance(part, State) for _, part in walk(model))

    found, before = Search.of(model), states()
    followed, now.copies = Followed(model, found), []
    token = looked_at.set(read := list[State]())
    try:
        with refusing_draws(found, lambda: states() > before) if found.codes else nullcontext():
            yield
        followed.settle(found, now.copies, read)
    finally:
        looked_at.reset(token)
        now.copies = None
    now.followed.append(followed)
