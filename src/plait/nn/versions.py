"""Noticing when a model's parts change."""

import operator
from collections.abc import Hashable, Sequence
from itertools import chain, filterfalse
from typing import Any

import numpy as np

from plait.nn.parts import SETTINGS, HasParts, Parameter, attributes_of, is_record, walk


def version(model: object) -> tuple[tuple[str, Hashable], ...]:
    """Changes when a part is added, removed, replaced or frozen, or a setting changes.

    Of an array only the shape and type count. `following` watches its contents.
    """
    parts = [("", model), *walk(model)]
    return tuple([(name, x if isinstance(x, SETTINGS) else _part_key(x)) for name, x in parts])


def _part_key(part: object) -> Hashable:
    return (part.shape, part.dtype) if type(part) is np.ndarray else _Same(part)


class _Same:
    """Equal to another wrapper of the very same object, which it keeps alive."""

    __slots__ = ("is_frozen", "part")

    def __init__(self, part: object) -> None:
        self.part, self.is_frozen = part, isinstance(part, Parameter) and part.frozen

    def __hash__(self) -> int:
        return id(self.part)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Same)
            and other.part is self.part
            and other.is_frozen == self.is_frozen
        )


class _Snapshot:
    """A model's version, and the contents of all that `walk` has looked into for it."""

    def __init__(self, model: object) -> None:
        opened: list[Any] = []
        parts = [model, *(part for _, part in walk(model, opened))]
        holders = [x for x in parts if isinstance(x, HasParts) or is_record(x)]
        self._plain = list(filter(_is_plain, holders))
        self._others = list(filterfalse(_is_plain, holders))
        modules = (x for x in self._plain if isinstance(x, HasParts))
        opened += (getattr(x, x.__plait_numbered__) for x in modules if x.__plait_numbered__)
        self._dicts = [x for x in opened if isinstance(x, dict)]
        self._lists = [x for x in opened if not isinstance(x, dict)]
        self._parameters = [x for x in parts if isinstance(x, Parameter)]
        self._arrays = [x for x in parts if type(x) is np.ndarray]
        self.model, self._version, self._then = model, version(model), self._contents()
        self._hash = hash(self._version)

    def _contents(self) -> tuple[Sequence[Any], Sequence[Any]]:
        """What must stay equal, and what must stay the very same object."""
        maps = [*map(vars, self._plain), *map(_parts_of, self._others), *self._dicts]
        equal = [*map(len, maps), *map(len, self._lists), *chain.from_iterable(maps)]
        equal += map(operator.attrgetter("frozen"), self._parameters)
        equal += map(operator.attrgetter("shape", "dtype"), self._arrays)
        values = chain(map(operator.methodcaller("values"), maps), self._lists)
        return equal, list(chain.from_iterable(values))

    def is_current(self) -> bool:
        (equal, same), (was_equal, was_same) = self._contents(), self._then
        return equal == was_equal and all(map(operator.is_, same, was_same))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Snapshot) and other._version == self._version


def _is_plain(holder: Any) -> bool:
    """Whether its own dict holds its parts. `vars` fetches that much faster."""
    has_its_own_way = isinstance(holder, HasParts) and (
        type(holder).__plait_parts__ is not HasParts.__plait_parts__
    )
    return not has_its_own_way and attributes_of(holder) is getattr(holder, "__dict__", None)


def _parts_of(holder: Any) -> Any:
    return holder.__plait_parts__() if isinstance(holder, HasParts) else attributes_of(holder)


class Versions:
    """Gives a key that changes with a model's `version`, at a twentieth of the cost.

    Walking a model takes longer than running a small one on one image.
    """

    def __init__(self) -> None:
        self._last: _Snapshot | None = None

    def of(self, model: object) -> Hashable:
        if not ((last := self._last) and last.model is model and last.is_current()):
            self._last = last = _Snapshot(model)
        return last

    def __reduce__(self) -> tuple[Any, ...]:
        return Versions, ()
