"""Finding the variables that a model's own code can read.

The search starts at the model's parts, and enters the user's functions, classes and modules, but
not those of libraries. Of an object it takes the attributes whose names occur in that code.
"""

from __future__ import annotations

import functools
import inspect
import sys
import sysconfig
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from plait.graph.nodes import Value
from plait.graph.state import State
from plait.nn.following.code import GLOBAL, IMPORT, TEXT, Use, uses_in
from plait.nn.following.watches import MISSING, PLAIN, ArrayWatch, Watch, is_array, is_same
from plait.nn.parts import HISTORY, PLANS, HasParts, version, walk

# With one of these, code can read attributes that it does not name.
_REFLECTIONS = {"getattr", "hasattr", "attrgetter", "vars", "__dict__", "asdict", "globals"}
_UNCALLED = {"__repr__", "__del__", "__init_subclass__", "__getstate__", "__setstate__"}
_MAKING = {"__init__", "__post_init__", "__new__"}
_IMMUTABLE_TYPE = 1 << 8
# Marks a container's name in what it holds. What follows that name in the code is not about those.
_ITEM = "[]"


class Search:
    """One round. `uses` are those of the `codes` that earlier rounds have found."""

    def __init__(self, model: object, codes: Iterable[CodeType]) -> None:
        self.codes = set(codes)
        self.uses = defaultdict[str | None, list[Use]](list)
        every = [use for code in self.codes for use in uses_in(code)]
        asking = [use for use in every if use.name in _REFLECTIONS]
        self._reflects = not all(use.key for use in asking)
        texts = {use.key for use in asking}
        for use in every:
            if use.kind != TEXT or self._reflects or use.name in texts:
                self.uses[use.name].append(use)
        self._named = {x.name for own in self.uses.values() for x in own if not x.only_writes}
        self.watches: list[Watch] = []
        self.arrays: dict[int, ArrayWatch] = {}
        self.met: dict[int, tuple[Any, str]] = {}  # Every object, with its label.
        self._entered: set[tuple[int, object]] = set()
        self._modules: set[int] = set()
        parts = [model, *(part for _, part in walk(model))]
        own = (x if isinstance(x, FunctionType) else type(x) for x in parts if callable(x))
        self._packages = {str(x.__module__).partition(".")[0] for x in own} - {
            "plait", "numpy", *sys.stdlib_module_names,
        }  # fmt: skip
        self._waiting = deque[tuple[Any, str, str | None]]()
        self._model(model, "")
        while self._waiting:
            self._enter(*self._waiting.popleft())

    @staticmethod
    def of(model: object) -> Search:
        known, found = 0, Search(model, ())
        while len(found.codes) > known:
            known, found = len(found.codes), Search(model, found.codes)
        return found

    def _is_the_users(self, space: Mapping[str, Any]) -> bool:
        """For a module's globals. An installed package counts if a part of the model is from it."""
        package, file = str(space.get("__name__")).partition(".")[0], str(space.get("__file__"))
        if package == "__main__" or package in self._packages:
            return True
        is_installed = "-packages/" in file or file.startswith(sysconfig.get_path("stdlib") + "/")
        return not (is_installed or package == "plait" or package in sys.builtin_module_names)

    def _is_users_class(self, kind: type) -> bool:
        module = None if kind.__module__ == "builtins" else sys.modules.get(kind.__module__)
        return not kind.__flags__ & _IMMUTABLE_TYPE and self._is_the_users(
            vars(module) if module else {}
        )

    def _meet(self, thing: Any, label: str, name: str | None) -> None:
        """`name` is the variable or attribute that holds it.

        It is "" if the thing is read in another way, and None if no code is known to read it.
        """
        if isinstance(thing, (*PLAIN, Value, State)) or thing is MISSING:
            return
        if is_array(thing):
            self.arrays.setdefault(id(thing), ArrayWatch(label, thing)).names.append(
                name and name.removesuffix(_ITEM)
            )
        elif (id(thing), name) not in self._entered:
            self._entered.add((id(thing), name))
            self.met.setdefault(id(thing), (thing, label))
            self._waiting.append((thing, label, name))

    def _watch(
        self, labels: Sequence[str], names: Sequence[str | None], read: Callable[[], Sequence[Any]]
    ) -> None:
        """One label and name may stand for all that is read."""
        self.watches.append(watch := Watch(labels, read))
        for n, thing in enumerate(watch.values):
            self._meet(thing, labels[n % len(labels)], names[n % len(names)])
            if id(thing) in self.arrays:
                watch.arrays[id(thing)] = self.arrays[id(thing)]

    def _entries(
        self, space: Mapping[str, Any], keys: Iterable[str], label: str, name: str | None = None
    ) -> None:
        """Attributes; or with the `name` of the dict, items. `label` has {} for the key."""
        own = [key for key in sorted(keys) if (id(space), (key, name)) not in self._entered]
        self._entered.update((id(space), (key, name)) for key in own)
        self.met.setdefault(id(space), (space, label))
        if own:
            labels = [label.replace("{}", key) for key in own]
            missing = [MISSING] * len(own)
            self._watch(labels, [name] if name else own, lambda: list(map(space.get, own, missing)))

    def _attributes(
        self,
        space: Mapping[str, Any],
        label: str,
        more: Iterable[str] = (),
        less: Iterable[str] = (),
    ) -> None:
        """Those that the code names, and any of those names that is added later."""
        every = (key for key in space if self._reflects and isinstance(key, str) and key[:1] != "_")
        named = self._named.union(more, every).difference(less)
        self._entries(space, named.intersection(space), label + ".{}")
        absent, size = named.difference(space), len(space)
        self.watches.append(
            Watch([label], lambda: [len(space) == size or absent.isdisjoint(space)])
        )

    def _model(self, model: object, label: str) -> None:
        """Its attributes are in its `version`, but not what is inside arrays and other objects."""
        for path, module in [("", model), *walk(model)]:
            if not isinstance(module, HasParts) or id(module) in self._modules:
                continue
            self._modules.add(id(module))
            self._meet(type(module), type(module).__name__, None)
            prefix = "".join(f"{part}." for part in (label, path) if part)
            for key, part in () if module._untraced else module._parts().items():
                if key not in (PLANS, HISTORY):
                    self._part(module, key, part, f"{prefix}{key}")

    def _part(self, module: HasParts, key: str, part: Any, label: str) -> None:
        leaves, name = _leaves(part), key if key in self._named else None
        if not self._is_users_class(type(module)) or (self._reflects and is_array(part)):
            name = name or ""
        if any(map(is_array, leaves)):
            is_plain = vars(module).get(key) is part
            space = (lambda: vars(module)) if is_plain else module._parts
            self._watch([label], [name], lambda: [space().get(key)])
            return
        for leaf in leaves:
            if name is not None or callable(leaf):
                self._meet(leaf, label, name if leaf is part else name and name + _ITEM)

    def _enter(self, thing: Any, label: str, name: str | None) -> None:
        uses = [use for use in self.uses.get(name, ()) if not use.only_writes]
        if isinstance(thing, HasParts):
            if id(thing) not in self._modules:
                self.watches.append(Watch([label], _comparing(functools.partial(version, thing))))
                self._model(thing, label)
        elif isinstance(thing, ModuleType):
            self._module(thing, label)
        elif isinstance(thing, type):
            is_called = not uses or any(use.arguments is not None for use in uses)
            self._class(thing, is_called=is_called and name is not None)
        elif isinstance(thing, FunctionType) and self._is_the_users(thing.__globals__):
            self._function(thing)
        else:
            self._contents(thing, label, name, uses)
            self._object(thing, label, uses)

    def _module(self, module: ModuleType, label: str) -> None:
        if self._is_the_users(space := vars(module)):
            self._attributes(space, label)
            return
        # A library's generators of random numbers, and the environment.
        for key in self._named.intersection(space):
            if key == "environ" or isinstance(
                space[key], ModuleType | MethodType | BuiltinMethodType
            ):
                self._meet(space[key], f"{label}.{key}", key)

    def _class(self, kind: type, *, is_called: bool) -> None:
        unused = _UNCALLED.union(() if is_called else _MAKING, getattr(kind, "_untraced", ()))
        for base in filter(self._is_users_class, kind.__mro__):
            special = (n for n, x in vars(base).items() if n[:2] == "__" and inspect.isfunction(x))
            self._attributes(vars(base), base.__name__, [*special, "forward", "shape"], unused)

    def _function(self, function: FunctionType) -> None:
        code, space, label = function.__code__, function.__globals__, function.__qualname__
        self.codes.add(code)
        read = [use for use in uses_in(code) if not use.only_writes]
        kinds = (GLOBAL, TEXT) if "globals" in self._named else (GLOBAL,)
        self._entries(space, {use.name for use in read if use.kind in kinds}, "{}")
        for name in {use.name for use in read if use.kind == IMPORT}:
            package = space.get("__package__") or ""
            modules = {name, name.partition(".")[0], f"{package}.{name}".strip(".")}
            self._entries(sys.modules, modules, "{}")
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if names := [name for name in cells if any(use.name == name for use in read)]:
            own = [cells[name] for name in names]
            self._watch(names, names, lambda: list(map(_content, own)))
        # A notebook's reloader swaps the code.
        self._watch(
            [label],
            [""],
            lambda: (function.__code__, function.__defaults__, function.__kwdefaults__),
        )
        if vars(function):
            self._attributes(vars(function), label)

    def _contents(self, thing: Any, label: str, name: str | None, uses: Sequence[Use]) -> None:
        inner = name and name.removesuffix(_ITEM) + _ITEM
        if isinstance(thing, tuple | frozenset):
            for item in thing:
                self._meet(item, label, inner)
        elif isinstance(thing, list | set | deque | bytearray):
            self._watch([label], [inner], lambda: list(thing))
        elif isinstance(thing, Mapping) and uses and all(use.key for use in uses):
            self._entries(thing, {str(use.key) for use in uses}, label + "['{}']", inner)
        elif isinstance(thing, dict):
            self._watch([label], [inner], lambda: _items(thing))

    def _object(self, thing: Any, label: str, uses: Sequence[Use]) -> None:
        kind = type(thing)
        if isinstance(thing, functools.partial):
            self._meet((thing.func, thing.args, thing.keywords), label, "")
        elif isinstance(thing, MethodType | BuiltinMethodType):
            self._meet((thing.__self__, getattr(thing, "__func__", None)), label, "")
        elif isinstance(thing, property | functools.cached_property):
            self._meet(thing.fget if isinstance(thing, property) else thing.func, label, "")
        elif isinstance(thing, staticmethod | classmethod):
            self._meet(thing.__func__, label, "")
        if (space := vars(thing) if kind.__dictoffset__ else None) is not None:
            self._attributes(space, label, ["__wrapped__"])
        if is_users := self._is_users_class(kind):
            self._meet(kind, kind.__name__, None)
        # Slots; and what a library works out when asked, as its objects of settings do.
        asked = {use.attribute for use in uses if not is_users}
        for key in self._named.difference(space or ()):
            member = getattr(kind, key, None)
            is_computed = isinstance(member, property) or (
                member is None and hasattr(kind, "__getattr__")
            )
            is_slot = (
                isinstance(member, MemberDescriptorType) and not kind.__flags__ & _IMMUTABLE_TYPE
            )
            if is_slot or (is_computed and key in asked):
                self._asked(thing, key, f"{label}.{key}")

    def _asked(self, thing: object, key: str, label: str) -> None:
        def read() -> list[Any]:
            with suppress(Exception):
                return [getattr(thing, key)]
            return [MISSING]

        if is_same(*read(), *read()):  # What is made anew each time cannot be compared.
            self._watch([label], [key], read)


def _leaves(part: object) -> list[Any]:
    """What a module's attribute holds in lists, tuples and dicts."""
    found, waiting, seen = [], [part], set()
    while waiting:
        if not isinstance(own := waiting.pop(), list | tuple | dict):
            found.append(own)
        elif id(own) not in seen:
            seen.add(id(own))
            waiting += own.values() if isinstance(own, dict) else own
    return found


def _items(entries: dict[Any, Any]) -> list[Any]:
    return [x for pair in entries.items() if not isinstance(pair[1], Value) for x in pair]


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _comparing(read: Callable[[], object]) -> Callable[[], list[bool]]:
    then = read()
    return lambda: [read() == then]
