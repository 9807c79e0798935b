"""Variables and arrays as they were when a model was traced, to compare before each run."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from plait.core.arrays import Array, as_array
from plait.core.errors import InvalidArgument
from plait.graph.nodes import Value
from plait.graph.trace import ArrayCopy

PLAIN = bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype, range, slice
_MANY, _DEEPEST = 64, 4


def is_array(thing: object) -> bool:
    return hasattr(type(thing), "__dlpack__")


def is_same(a: Any, b: Any, depth: int = _DEEPEST) -> bool:
    """Whether a and b are one object, or equal plain values, or containers of such."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is dict:
        a, b = list(a.items()), list(b.items())
    if isinstance(a, tuple | list) and depth:
        return len(a) == len(b) and all(is_same(x, y, depth - 1) for x, y in zip(a, b, strict=True))
    return isinstance(a, PLAIN) and bool(a == b)


def _is_left_behind(thing: object, depth: int = _DEEPEST) -> bool:
    """Whether it is or holds a traced value. A new trace would only store another one there."""
    if isinstance(thing, (Value, *PLAIN)) or not depth:
        return isinstance(thing, Value)
    held = thing if isinstance(thing, tuple | list | dict) else getattr(thing, "__dict__", ())
    if not isinstance(held, tuple | list | dict):
        return False
    own = held.values() if isinstance(held, dict) else held
    return len(own) < _MANY and any(_is_left_behind(x, depth - 1) for x in own)


def _on_the_host(source: Any) -> Array:
    """`source` as a NumPy array. It is not cached, since a tensor may move to other memory."""
    if isinstance(source, np.ndarray):
        return np.asarray(source)
    with suppress(InvalidArgument):  # If it cannot be read, no operator has used it either.
        return as_array(source.detach() if hasattr(source, "detach") else source, "forward")
    return np.empty(0)


def holds_objects(source: Any) -> bool:
    return isinstance(source, np.ndarray) and source.dtype.hasobject


def _is_masked(source: Any) -> bool:
    # Naming np.ma imports it, which a plain array is spared.
    is_masked = type(source) is not np.ndarray and isinstance(source, np.ma.MaskedArray)
    return is_masked and source is not np.ma.masked


def _bits(source: Any) -> Any:
    """The array's bytes, in a form that a bytearray compares quickly, by memcmp."""
    array = _on_the_host(source)
    if _is_masked(source):
        mask = np.ma.getmaskarray(source)
        return b"".join([_bits(array), _bits(mask), repr(source.fill_value).encode()])
    return array.tobytes() if array.dtype.hasobject else array.ravel("K").view(np.uint8).data


def _may_change(source: Any) -> bool:
    if _is_masked(source):  # Read-only data does not fix the mask.
        return True
    while isinstance(source, np.ndarray):
        if source.flags.writeable or not isinstance(source.base, np.ndarray):
            return bool(source.flags.writeable)
        source = source.base
    return True


class ArrayWatch:
    """Watches one array, in one of two ways.

    If the code only hands the array to operators, it is an input: each run refreshes their
    `copies`. Otherwise NumPy may have worked on it during the trace, so a change of its `contents`
    needs another trace.
    """

    def __init__(self, label: str, source: Any) -> None:
        self.label, self.source = label, source
        self.names: list[str | None] = []  # The variables and attributes that hold it.
        self.copies: list[ArrayCopy] = []
        self.contents: bytearray | None = None
        self._type = source.shape, source.dtype
        self._copied: list[bytearray] = []

    def is_in(self, copy: ArrayCopy) -> bool:
        if isinstance(copy.source, np.ndarray) and isinstance(self.source, np.ndarray):
            return np.may_share_memory(copy.source, self.source)
        return copy.source is self.source

    def remember(self) -> None:
        if self.contents is None and _may_change(self.source):
            self.contents = bytearray(_bits(self.source))

    def make_an_input(self, copies: list[ArrayCopy]) -> None:
        if _is_masked(self.source):  # `filled()` gives the data itself only while none is masked.
            self.remember()
            return
        self.copies, self.contents = copies, None
        self._copied = [bytearray(_bits(copy.source)) for copy in copies]

    def moves_to(self, other: Any) -> bool:
        """Whether the plan still fits if `other` replaces the array. An input switches to it."""
        if type(other) is not type(self.source) or (other.shape, other.dtype) != self._type:
            return False
        if len(self.names) > 1 or not self.names[0] or _is_masked(other) or holds_objects(other):
            return False
        if not self.copies:  # An equal array needs no other plan.
            return np.array_equal(_on_the_host(other), _on_the_host(self.source))
        if not all(copy.source is self.source for copy in self.copies):
            return False
        self.source, self.copies = other, [copy._replace(source=other) for copy in self.copies]
        self._copied = [bytearray() for _ in self.copies]
        return True

    def change(self) -> str | None:
        is_kept = (self.source.shape, self.source.dtype) == self._type and (
            self.contents is None or self.contents == _bits(self.source)
        )
        return None if is_kept else self.label

    def refresh(self) -> None:
        for copy, copied in zip(self.copies, self._copied, strict=True):
            if copied != (bits := _bits(copy.source)):
                copy.state.load(_on_the_host(copy.source))
                copied[:] = bits


class Watch:
    """Watches what `read` gives: variables with a label each, or a container's items with one."""

    def __init__(self, labels: Sequence[str], read: Callable[[], list[Any]]) -> None:
        self._labels, self._read, self.values = labels, read, read()
        self.arrays: dict[int, ArrayWatch] = {}  # By their ids.
        self._is_bulk = len(self.values) > _MANY and {*map(type, self.values)} <= {int, float, str}

    def change(self) -> str | None:
        """The label of something that is no longer what it was."""
        now, then = self._read(), self.values
        if self._is_bulk:
            with suppress(Exception):  # An array or a traced value may have come in.
                return None if now == then else self._labels[0]
        if len(now) == len(then) and all(map(operator.is_, now, then)):
            return None
        if len(now) != len(then):
            now, then = ([x for x in own if not _is_left_behind(x)] for own in (now, then))
            if len(now) != len(then):
                return self._labels[0]
        for n, (new, old) in enumerate(zip(now, then, strict=True)):
            if is_same(new, old) or _is_left_behind(new):
                continue
            if (array := self.arrays.get(id(old))) is None or not array.moves_to(new):
                return self._labels[min(n, len(self._labels) - 1)]
            if array.source is new:
                self.arrays = {id(x.source): x for x in self.arrays.values()}
                self.values = [new if x is old else x for x in self.values]
        return None
