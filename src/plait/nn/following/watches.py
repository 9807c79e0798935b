"""Variables and arrays as they were when a model was traced, to compare before each run."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from plait.core.arrays import Array, as_array
from plait.core.errors import InvalidArgument
from plait.graph.nodes import Value
from plait.graph.trace import Copy

PLAIN = bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype, range, slice
MISSING = object()


def is_array(thing: object) -> bool:
    return hasattr(type(thing), "__dlpack__")


def is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    return isinstance(a, PLAIN) and bool(a == b)


def _is_left_behind(thing: object) -> bool:
    """Whether it is what an earlier trace stored, which a new one would only store again."""
    if isinstance(thing, tuple | list):
        return any(map(_is_left_behind, thing))
    return isinstance(thing, Value)


def _have_equal_bits(a: Array, b: Array) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if a.dtype.hasobject or a.itemsize not in (1, 2, 4, 8):
        return a.tobytes() == b.tobytes()
    return not (a.view(kind := f"u{a.itemsize}") != b.view(kind)).any()


class ArrayWatch:
    """If the code only hands it to operators, it is an input: each run refreshes their `copies`.

    Otherwise NumPy may have worked on it during the trace, and a change needs another trace.
    """

    def __init__(self, label: str, source: Any) -> None:
        self.label, self.source = label, source
        self.names: list[str | None] = []  # The variable or attribute of each way to it.
        self.copies: list[Copy] = []
        self._type = source.shape, source.dtype
        self._contents: Array | None = None

    @property
    def array(self) -> Array:
        if isinstance(self.source, np.ndarray):
            return np.asarray(self.source)
        with suppress(InvalidArgument):  # What an operator cannot read, no operator has got.
            return as_array(getattr(self.source, "detach", lambda: self.source)(), self.label)
        return np.empty(0)

    def remember(self) -> None:
        self._contents = self.array.copy(order="K") if self._contents is None else self._contents

    def make_an_input(self, copies: list[Copy]) -> None:
        self.copies, self._contents = copies, None

    def moves_to(self, other: Any) -> bool:
        """Whether another array can take its place in the same plan, and then it does."""
        is_fit = type(other) is np.ndarray and (other.shape, other.dtype) == self._type
        is_whole = all(copy.array is self.source for copy in self.copies)
        if not (
            is_fit
            and is_whole
            and self._contents is None
            and len(self.names) == 1
            and self.names[0]
        ):
            return False
        self.source, self.copies = other, [copy._replace(array=other) for copy in self.copies]
        return True

    def change(self) -> str | None:
        is_kept = (self.source.shape, self.source.dtype) == self._type and (
            self._contents is None or _have_equal_bits(self.array, self._contents)
        )
        return None if is_kept else self.label

    def refresh(self) -> None:
        for copy in self.copies:
            if not _have_equal_bits(copy.array, copy.state.value):
                copy.state.load(copy.array)


class Watch:
    """`read` gives some variables, with a label for each; or a container's items, with one."""

    def __init__(self, labels: Sequence[str], read: Callable[[], Sequence[Any]]) -> None:
        self._labels, self._read, self.values = labels, read, list(read())
        self.arrays: dict[int, ArrayWatch] = {}  # By their ids.

    def change(self) -> str | None:
        """The label of something that is no longer what it was."""
        now, then = self._read(), self.values
        if len(now) == len(then) and all(map(operator.is_, now, then)):
            return None
        if len(self._labels) != len(then) or len(now) != len(then):
            now, then = ([x for x in own if not _is_left_behind(x)] for own in (now, then))
            if len(now) != len(then):
                return self._labels[0]
        for n, (new, old) in enumerate(zip(now, then, strict=True)):
            if is_same(new, old) or _is_left_behind(new):
                continue
            if (array := self.arrays.get(id(old))) is None or not array.moves_to(new):
                return self._labels[min(n, len(self._labels) - 1)]
            self.arrays[id(new)] = self.arrays.pop(id(old))
            self.values = [new if x is old else x for x in self.values]
        return None
