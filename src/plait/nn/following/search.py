"""Finding the variables that a model's own code can read.

The search starts at the model's parts, and enters the user's functions, classes and modules, but
not those of libraries. It follows only the attributes whose names occur in the user's code.
"""

from __future__ import annotations

import array
import configparser
import functools
import importlib.util
import os
import sys
from collections import ChainMap, UserDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from plait.graph.nodes import Value
from plait.graph.state import State
from plait.nn.following.code import GLOBAL, IMPORT, Use, uses_in
from plait.nn.following.names import IMMUTABLE_TYPE, Names, Users
from plait.nn.following.watches import PLAIN, ArrayWatch, Watch, holds_objects, is_array, is_same
from plait.nn.parts import HISTORY, PLANS, HasParts, walk
from plait.nn.versions import version

_MISSING = object()
_ALWAYS = "forward", "shape", "__getattr__", "__getattribute__"
_UNCALLED = {"__repr__", "__del__", "__init_subclass__", "__getstate__", "__setstate__"}
_MAKING = {"__init__", "__post_init__", "__new__"}
# Where a library's wrapper keeps the function that it wraps.
_WRAPPED = "__wrapped__", "func", "pyfunc", "registry"
# Mappings that are cheap to list. Others may read their items from a file.
_IN_MEMORY = (
    dict, UserDict, ChainMap, MappingProxyType, type(os.environ),
    configparser.RawConfigParser, configparser.SectionProxy,
)  # fmt: skip
# The items of `table` get the name "table[]", so that the uses of `table` are not taken for theirs.
_ITEM = "[]"


class Search:
    """One round of the search. It knows the `names` in the code that earlier rounds have found.

    A *label* says where a variable is, for messages. A *name* is what the code calls it.
    """

    def __init__(self, model: object, codes: set[CodeType]) -> None:
        self.codes, self._known, self.names = set(codes), codes, Names(codes)
        self.watches: list[Watch] = []
        self.arrays: dict[int, ArrayWatch] = {}
        self.met: dict[int, tuple[Any, str]] = {}  # Every object, with its label.
        self._done: set[tuple[int, object]] = set()
        self._users = Users([model, *(part for _, part in walk(model))])
        self._waiting = deque[tuple[Any, str, str | None]]()
        self._model(model, "")
        while self._waiting:
            self._enter(*self._waiting.popleft())

    @staticmethod
    def of(model: object) -> Search:
        known, found = 0, Search(model, set())
        while len(found.codes) > known:
            known, found = len(found.codes), Search(model, found.codes)
        return found

    def _is_new(self, thing: object, way: object, label: str) -> bool:
        self.met.setdefault(id(thing), (thing, label))
        is_new = (id(thing), way) not in self._done
        self._done.add((id(thing), way))
        return is_new

    def _meet(self, thing: Any, label: str, name: str | None) -> None:
        """Queues `thing` to be searched or, if it is an array, watches it.

        `name` is the variable or attribute that holds it. That is "" if the code reaches the thing
        without a name, and None if no code is known to read it.
        """
        if isinstance(thing, (*PLAIN, Value, State)) or thing is _MISSING:
            return
        if is_array(thing):
            watch = self.arrays.setdefault(id(thing), ArrayWatch(label, thing))
            watch.names.append(name and name.removesuffix(_ITEM))
            if name is None or not holds_objects(thing):
                return
        if self._is_new(thing, name, label):
            self._waiting.append((thing, label, name))

    def _watch(
        self, labels: Sequence[str], names: Sequence[str | None], read: Callable[[], list[Any]]
    ) -> None:
        """Watches the values that `read` gives. One label and one name may serve for them all."""
        self.watches.append(watch := Watch(labels, read))
        for n, thing in enumerate(watch.values):
            self._meet(thing, labels[n % len(labels)], names[n % len(names)])
            if id(thing) in self.arrays:
                watch.arrays[id(thing)] = self.arrays[id(thing)]

    def _asked(self, label: str, name: str | None, ask: Callable[[], Any]) -> None:
        """Watches a computed value, such as a property, unless each `ask` makes a new object."""

        def read() -> list[Any]:
            with suppress(Exception):
                return [ask()]
            return [_MISSING]

        (first,), (second,) = read(), read()
        if first is second or (isinstance(first, (*PLAIN, tuple)) and is_same(first, second)):
            self._watch([label], [name], read)

    def _entries(
        self, space: Any, keys: Iterable[str], label: str, name: str | None = None
    ) -> None:
        """Watches attributes or, given the dict's `name`, items. `label` has {} for the key."""
        if own := [key for key in sorted(keys) if self._is_new(space, (key, name), label)]:
            labels, missing = [label.replace("{}", key) for key in own], [_MISSING] * len(own)
            self._watch(labels, [name] if name else own, lambda: list(map(space.get, own, missing)))

    def _attributes(self, space: Mapping[str, Any], label: str, named: set[str]) -> None:
        """Watches the attributes that are `named`, including any that are added later."""
        self._entries(space, named.intersection(space), label + ".{}")
        absent, size = named.difference(space), len(space)
        if self._is_new(space, "absent", label):
            self.watches.append(
                Watch([label], lambda: [len(space) == size or absent.isdisjoint(space)])
            )

    def _named(self, name: str | None, kind: type, space: Iterable[Any], *more: str) -> set[str]:
        return self.names.read.union(more, self.names.reflected(name, kind, space))

    def _model(self, model: object, label: str) -> None:
        """Searches the arrays and objects that a model holds. Its `version` covers the rest."""
        for path, module in [("", model), *walk(model)]:
            if isinstance(module, HasParts) and self._is_new(module, HasParts, label):
                self._class(type(module), None, is_passed_around=True)
                prefix = "".join(f"{part}." for part in (label, path) if part)
                parts = {} if module.__plait_untraced__ else module.__plait_parts__()
                is_ours = not self._users.have_class(type(module))
                unnamed = parts if is_ours else self.names.reflected(None, type(module), parts)
                for key in (key for key in parts if key not in (PLANS, HISTORY)):
                    if key in self.names.read:
                        name: str | None = key
                    else:
                        name = "" if key in unnamed else None
                    self._part(module, key, parts[key], f"{prefix}{key}", name)

    def _part(self, module: HasParts, key: str, part: Any, label: str, name: str | None) -> None:
        leaves = _leaves(part)
        if any(map(is_array, leaves)):
            is_attribute = vars(module).get(key) is part
            space = (lambda: vars(module)) if is_attribute else module.__plait_parts__
            self._watch([label], [name], lambda: [space().get(key)])
            return
        for leaf in leaves:
            if name is not None or isinstance(leaf, FunctionType | MethodType | functools.partial):
                self._meet(leaf, label, name if leaf is part else name and name + _ITEM)

    def _enter(self, thing: Any, label: str, name: str | None) -> None:
        uses = self.names.reads_of(name)
        if isinstance(thing, HasParts):
            if (id(thing), HasParts) not in self._done:
                then = version(thing)
                self.watches.append(Watch([label], lambda: [version(thing) == then]))
                self._model(thing, label)
        elif isinstance(thing, ModuleType):
            self._module(thing, label, name, uses)
        elif isinstance(thing, type):
            is_called = not uses or any(use.arguments is not None for use in uses)
            is_made = name != "__class__" and (is_called or not issubclass(thing, HasParts))
            self._class(thing, name, is_passed_around=is_made, is_made=is_made)
        elif isinstance(thing, FunctionType) and self._users.have_module(thing.__globals__):
            self._function(thing)
        else:
            self._contents(thing, label, name, uses)
            self._object(thing, label, name, uses)

    def _module(
        self, module: ModuleType, label: str, name: str | None, uses: Sequence[Use]
    ) -> None:
        if self._users.have_module(space := vars(module)):
            self._attributes(space, label, self._named(name, ModuleType, space))
            return
        # In a library, follow only the settings and random generators that the code names.
        direct = {use.attribute for use in uses if use.attribute and use.attribute in space}
        self._entries(space, {key for key in direct if not callable(space[key])}, label + ".{}")
        for key in direct or self.names.read.intersection(space):
            if isinstance(space[key], ModuleType | MethodType | BuiltinMethodType):
                self._meet(space[key], f"{label}.{key}", key)

    def _class(
        self, kind: type, name: str | None, *, is_passed_around: bool, is_made: bool = False
    ) -> None:
        """Watches a class's members. Special methods count too, since x[0] does not name one."""
        if not self._is_new(kind, (name, is_passed_around, is_made), kind.__name__):
            return
        untraced = getattr(kind, "__plait_untraced__", ())
        unused = _UNCALLED.union(untraced, () if is_made else _MAKING)
        for base in filter(self._users.have_class, kind.__mro__):
            members = vars(base).items() if is_passed_around else ()
            methods = (n for n, x in members if isinstance(x, FunctionType | staticmethod))
            special = (n for n in methods if n.startswith("__"))
            named = self._named(name, kind, vars(base), *special, *_ALWAYS) - unused
            self._attributes(vars(base), base.__name__, named)

    def _function(self, function: FunctionType) -> None:
        code, space, label = function.__code__, function.__globals__, function.__qualname__
        self.codes.add(code)
        if code not in self._known:
            return  # The next round will know how it uses its names.
        read = [use for use in uses_in(code) if not use.only_writes]
        texts = code.co_consts if any(use.name == "globals" for use in read) else ()
        named = {use.name for use in read if use.kind == GLOBAL}
        self._entries(space, named.union(x for x in texts if isinstance(x, str)), "{}")
        for use in read:
            text = ((use.arguments or [None])[0] or "").strip("'")
            if use.name == "getenv" and text:
                self._asked(text, "", functools.partial(os.getenv, text))
            if use.kind == IMPORT or (use.name == "import_module" and text):
                with suppress(ImportError, ValueError):
                    whole = importlib.util.resolve_name(text or use.name, space.get("__package__"))
                    self._entries(sys.modules, {whole, whole.partition(".")[0]}, "{}", "")
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if names := [name for name in cells if any(use.name == name for use in read)]:
            own = [cells[name] for name in names]
            self._watch(names, names, lambda: list(map(_content, own)))
        # A notebook's reloader swaps the code.
        self._watch(
            [label],
            [""],
            lambda: [function.__code__, function.__defaults__, function.__kwdefaults__],
        )
        if vars(function):
            self._attributes(vars(function), label, self._named(None, FunctionType, (), *_WRAPPED))

    def _contents(self, thing: Any, label: str, name: str | None, uses: Sequence[Use]) -> None:
        inner, keys = name and name.removesuffix(_ITEM) + _ITEM, {use.key for use in uses}
        is_counted = uses and all(
            x.only_measures and x.key is None and x.attribute is None for x in uses
        )
        if isinstance(thing, tuple | frozenset):
            for item in thing:
                self._meet(item, label, inner)
        elif isinstance(thing, Mapping) and keys and None not in keys:
            for key in map(str, keys):
                if isinstance(thing, dict):
                    self._entries(thing, [key], label + "['{}']", inner)
                else:
                    self._asked(
                        f"{label}[{key!r}]", inner, functools.partial(thing.__getitem__, key)
                    )
        elif name is not None and _is_a_torch_module(thing):
            # Of `layer.weight` only that is read, and `_object` watches it.
            if not uses or any(hasattr(type(thing), x.attribute or "__call__") for x in uses):
                self._watch([label], [inner], functools.partial(_torch_items, thing))
        elif isinstance(thing, (list, set, deque, bytearray, array.array, np.ndarray, *_IN_MEMORY)):
            items = functools.partial(_items, thing)
            if is_counted and all(isinstance(x, PLAIN) for x in items()):
                self._watch([label], [""], lambda: [len(thing)])
            else:
                self._watch([label], [inner], items)

    def _object(self, thing: Any, label: str, name: str | None, uses: Sequence[Use]) -> None:
        kind = type(thing)
        if isinstance(thing, functools.partial):
            self._meet((thing.func, thing.args, thing.keywords), label, "")
        elif isinstance(thing, MethodType | BuiltinMethodType):
            self._meet((thing.__self__, getattr(thing, "__func__", None)), label, "")
        elif isinstance(thing, property | staticmethod | classmethod):
            self._meet(thing.fget if isinstance(thing, property) else thing.__func__, label, "")
        space = vars(thing) if kind.__dictoffset__ else None
        if space is not None:
            self._attributes(space, label, self._named(name, kind, space, *_WRAPPED))
        is_users = self._users.have_class(kind)
        if is_users:
            self._class(kind, name, is_passed_around=self.names.is_passed_around(name, kind))
        # Also watch slots, and attributes that a library computes, as its settings objects do.
        asked = {use.attribute for use in uses}
        is_mutable = not kind.__flags__ & IMMUTABLE_TYPE
        for key in self.names.read.difference(space or ()):
            member = getattr(kind, key, None)
            is_slot = is_mutable and isinstance(member, MemberDescriptorType)
            is_computed = member is None or (isinstance(member, property) and not is_users)
            if is_slot or (key in asked and is_computed):
                self._asked(f"{label}.{key}", key, functools.partial(getattr, thing, key))


def _leaves(part: object) -> list[Any]:
    """What a module's attribute holds in plain lists, tuples and dicts."""
    found, seen = [], set()
    waiting: list[Any] = [part]
    while waiting:
        if type(own := waiting.pop()) not in (list, tuple, dict):
            found.append(own)
        if isinstance(own, list | tuple | dict) and id(own) not in seen:
            seen.add(id(own))
            waiting += own.values() if isinstance(own, dict) else own
    return found


def _is_a_torch_module(thing: object) -> bool:
    torch_nn: Any = sys.modules.get("torch.nn")
    return isinstance(thing, getattr(torch_nn, "Module", ()))


def _torch_items(module: object) -> list[Any]:
    """The layers, tensors and settings that one of PyTorch's modules holds, with their names."""
    space = vars(module)
    public = {key: x for key, x in space.items() if not key.startswith("_")}
    tables = public, space["_modules"], space["_parameters"], space["_buffers"]
    return [item for table in tables for item in _items(table)]


def _items(container: Any) -> list[Any]:
    if isinstance(container, np.ndarray):
        return list(np.asarray(container).ravel().tolist())
    return [*container, *container.values()] if isinstance(container, Mapping) else list(container)


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING
