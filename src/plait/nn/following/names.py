"""How the user's code uses each name, and which code counts as the user's."""

import sys
import sysconfig
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from plait.nn.following.code import SELF, Use, uses_in
from plait.nn.parts import HasParts

IMMUTABLE_TYPE = 1 << 8
_STANDARD = sysconfig.get_path("stdlib") + "/"
_BY_NAME, _WHOLESALE = ("getattr", "hasattr"), ("vars", "asdict", "__dict__", "attrgetter")


class _Reflection(NamedTuple):
    """A read such as getattr(subject, f"conv{n}"), where only the name's `prefix` is known."""

    subject: str | None
    prefix: str
    code: CodeType


class Names:
    """`uses` lists the uses of each name. `read` has the names that are not just written to."""

    def __init__(self, codes: Iterable[CodeType]) -> None:
        self.uses = defaultdict[str | None, list[Use]](list)
        self._reflections: list[_Reflection] = []
        for use in (use for code in codes for use in uses_in(code)):
            self.uses[use.name].append(use)
            if use.name in (*_BY_NAME, *_WHOLESALE):
                self._note_reflection(use)
        self.read = {x.name for own in self.uses.values() for x in own if not x.only_writes}

    def _note_reflection(self, use: Use) -> None:
        subject, asked, *_ = *(use.arguments or ()), None, None
        text = asked[1:] if use.name in _BY_NAME and asked and asked.startswith("'") else ""
        if text.endswith("'"):
            self.uses[text[:-1]].append(Use(text[:-1], use.kind, use.code))
        else:
            subject = None if use.name == "attrgetter" else subject
            self._reflections.append(_Reflection(subject, text, use.code))

    def reads_of(self, name: str | None) -> list[Use]:
        return [use for use in self.uses.get(name, ()) if not use.only_writes]

    def is_passed_around(self, name: str | None, kind: type) -> bool:
        """Whether an object of this name and class may be used whole, as in f(x), not just x.a."""
        own = [x for x in self.uses.get(SELF, ()) if x.attribute is None]
        uses = self.reads_of(name)
        is_bare = not uses or any(use.attribute is None for use in uses)
        return is_bare or not _codes_of(kind).isdisjoint(use.code for use in own)

    def reflected(self, name: str | None, kind: type, keys: Iterable[Any]) -> set[str]:
        """The `keys` of an object that the code may read without naming them, as by getattr."""
        prefixes = [
            prefix
            for subject, prefix, code in self._reflections
            if (subject == SELF and code in _codes_of(kind))
            or (self.is_passed_around(name, kind) if subject is None else subject == name)
        ]
        return {
            key
            for key in (keys if prefixes else ())
            if isinstance(key, str)
            and any(key.startswith(x) if x else not key.startswith("_") for x in prefixes)
        }


def _codes_of(kind: type) -> set[CodeType]:
    members = (getattr(x, "fget", x) for base in kind.__mro__ for x in vars(base).values())
    return {x.__code__ for x in members if isinstance(x, FunctionType)}


class Users:
    """All code is the user's but that of Plait, of Python and of installed packages.

    An installed package counts too if it has made one of the model's `parts` with Plait.
    """

    def __init__(self, parts: Collection[object]) -> None:
        own = [type(x) for x in parts if isinstance(x, HasParts)]
        makers = [
            *(base for kind in set(own) for base in kind.__mro__ if issubclass(base, HasParts)),
            *(x for x in parts if isinstance(x, FunctionType) and _imports_plait(x.__globals__)),
        ]
        self._packages = {"__main__", *(_package(x.__module__) for x in makers)} - {"plait"}

    def have_module(self, space: Mapping[str, Any]) -> bool:
        """Whether the module with these globals is the user's."""
        package, file = _package(space.get("__name__")), str(space.get("__file__"))
        is_installed = "-packages/" in file or file.startswith(_STANDARD)
        is_others = is_installed or package == "plait" or package in sys.builtin_module_names
        return package in self._packages or not is_others

    def have_class(self, kind: type) -> bool:
        module = None if kind.__module__ == "builtins" else sys.modules.get(kind.__module__)
        space = vars(module) if module else {}
        return not kind.__flags__ & IMMUTABLE_TYPE and self.have_module(space)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _imports_plait(space: Mapping[str, Any]) -> bool:
    origins = (
        x.__name__ if type(x) is ModuleType else x.__module__
        for x in space.values()
        if type(x) in (ModuleType, FunctionType)
    )
    return "plait" in map(_package, origins)
