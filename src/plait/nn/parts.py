"""Finding a model's parts by name."""

import argparse
import functools
import math
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import is_dataclass
from fnmatch import fnmatchcase
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from plait import ops
from plait.core import options
from plait.core.arrays import as_array
from plait.core.dtypes import FLOATS
from plait.core.errors import InvalidArgument
from plait.core.layout import Order, Shape
from plait.graph import trace
from plait.graph.formula import Term
from plait.graph.kinds import mapped
from plait.graph.nodes import Value
from plait.graph.state import State

# The attribute that holds a module's plans. It is no part of the model.
PLANS = "_plait_plans"
# The attribute that says what a module's weights were trained on. A state dict may have it too.
HISTORY = "_plait_history"
SETTINGS = (bool, int, float, str, type(None), np.generic)
_DATA = (int, float, np.generic, np.ndarray)
MAX_DEPTH = 500
# Tracing takes up to 12 Python frames per level of nesting. Shallow models fit the usual limit.
_FRAMES_PER_LEVEL, _USUAL_FRAMES, _SHALLOW = 12, 1000, 16


class Shard(NamedTuple):
    """Says that a parameter is the part `box` of a tensor of `shape`, divided over a mesh."""

    mesh: object
    shape: Shape
    box: tuple[slice, ...]


class Parameter(State):
    """A tensor that an optimiser trains, unless it is `frozen`. It holds a copy of `initial`.

    `order` lists the axes as they should lie in memory, outermost first.
    """

    frozen = False
    shard: Shard | None = None

    def __init__(self, initial: Any, *, order: Order | None = None) -> None:
        if (dtype := as_array(initial, "Parameter").dtype) not in FLOATS:
            raise InvalidArgument(f"Parameter: got {dtype}; a parameter must be a float array")
        super().__init__(initial, order=order)

    __hash__ = object.__hash__

    # Two parameters are told apart by `is`, so that they can be looked for in lists.
    def __eq__(self, other: object) -> Any:
        return ops.equal(self, other) if isinstance(other, _DATA) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return ops.not_equal(self, other) if isinstance(other, _DATA) else NotImplemented


class Counter(State):
    """An integer that a training step advances. A state dict may lack it."""

    def __init__(self, *, in_state_dict: bool) -> None:
        super().__init__(np.zeros((), np.int64))
        self.in_state_dict = in_state_dict

    def advance(self) -> Value:
        """Records adding 1, and returns the new count."""
        count = mapped(_next, self)
        trace.current().assign(self, count)
        return count


def _next(count: Term) -> Term:
    return count + 1


class HasParts:
    """What `walk` can look into. The odd names cannot clash with a user's own attributes."""

    __plait_untraced__: ClassVar[tuple[str, ...]] = ()  # The methods that run at every step.
    __plait_numbered__: ClassVar[str] = ""  # A list attribute whose items are parts "0", "1", ...

    def __plait_parts__(self) -> Mapping[str, Any]:
        """The attributes. Each key becomes one component of a dotted name, such as "fc.weight"."""
        own = attributes_of(self)
        if not (listed := self.__plait_numbered__):
            return own
        others = {name: part for name, part in own.items() if name != listed}
        return {str(n): part for n, part in enumerate(getattr(self, listed))} | others


def attributes_of(thing: Any) -> Mapping[str, Any]:
    own = getattr(thing, "__dict__", {})
    if not (slots := _slots(thing.__class__)):
        return own
    return {name: getattr(thing, name) for name in slots if hasattr(thing, name)} | own


@functools.lru_cache(maxsize=1024)
def _slots(kind: Any) -> tuple[str, ...]:
    members = (pair for base in reversed(kind.__mro__) for pair in vars(base).items())
    return tuple(
        name
        for name, member in members
        if isinstance(member, MemberDescriptorType) and name != "__dict__"
    )


def is_record(part: object) -> bool:
    return isinstance(part, SimpleNamespace | argparse.Namespace) or is_dataclass(part)


def walk(model: object, opened: list[Any] | None = None) -> list[tuple[str, Any]]:
    """Every module and every leaf below `model`, with its dotted name.

    The lists and dicts on the way are appended to `opened`.
    """
    found: list[tuple[str, Any]] = []
    if isinstance(model, HasParts):
        _visit(
            "",
            model.__plait_parts__().items(),
            (id(model),),
            found,
            [] if opened is None else opened,
        )
    return found


def _visit(
    prefix: str,
    parts: Iterable[tuple[Any, Any]],
    above: tuple[int, ...],
    found: list[tuple[str, Any]],
    opened: list[Any],
) -> None:
    if len(above) > _SHALLOW:
        _make_room(len(above), prefix)
    for key, part in parts:
        if isinstance(part, SETTINGS):
            found.append((f"{prefix}{key}", part))
            continue
        # A part may refer back to a module above it, or be a value that `forward` left behind.
        if key in (PLANS, HISTORY) or id(part) in above or isinstance(part, Value):
            continue
        name = f"{prefix}{key}"
        if isinstance(part, list | tuple):
            opened.append(part)
            _visit(name + ".", enumerate(part), (*above, id(part)), found, opened)
        elif isinstance(part, dict):
            opened.append(part)
            _visit(name + ".", part.items(), (*above, id(part)), found, opened)
        else:
            found.append((name, part))
            if isinstance(part, HasParts):
                _visit(
                    name + ".", part.__plait_parts__().items(), (*above, id(part)), found, opened
                )
            elif is_record(part):
                _visit(name + ".", attributes_of(part).items(), (*above, id(part)), found, opened)


def _make_room(depth: int, prefix: str) -> None:
    if depth > MAX_DEPTH:
        raise InvalidArgument(
            f"the model: its part {prefix[:40]}... lies inside more than {MAX_DEPTH} modules, "
            "lists and dicts, which is the limit"
        )
    if (needed := _USUAL_FRAMES + _FRAMES_PER_LEVEL * depth) > sys.getrecursionlimit():
        sys.setrecursionlimit(needed)


def pass_history(state: object, model: object) -> None:
    """Replaces the model's training history with that of the state dict that it has loaded."""
    for _, part in walk(model):
        if isinstance(part, HasParts):
            getattr(part, "__dict__", {}).pop(HISTORY, None)
    vars(model).pop(HISTORY, None)
    if history := getattr(state, HISTORY, None):
        vars(model)[HISTORY] = history


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern, with shell wildcards, names this part or a module above it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def matching(who: str, kind: str, names: Collection[str], patterns: Iterable[Any]) -> set[str]:
    """The names that any pattern matches. A pattern that matches none is an error."""
    found: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise InvalidArgument(f"{who}: got {pattern!r}; expected a name such as 'layer1.*'")
        if not (own := {name for name in names if matches(name, pattern)}):
            tops = list(dict.fromkeys(name.split(".")[0] for name in names))
            listed = ", ".join(tops[:12] + ["..."] * (len(tops) > 12)) or "nothing: there are none"
            raise InvalidArgument(
                f"{who}: {pattern!r} matches no {kind}; their names start with {listed}"
            )
        found |= own
    return found


def checked_shape(who: str, size: Any) -> Shape:
    """The shape of a parameter that has a value for each channel, or each element of a sample."""
    sizes = size if isinstance(size, tuple | list) else [size]
    shape = options.shape(who, "size", options.integers(who, "size", sizes, len(sizes)))
    options.integer(who, "the number of elements", math.prod(shape), most=2**31)
    return shape
