"""What a module prints: its layers, with their parameters and settings."""

import math
from collections import defaultdict
from dataclasses import fields, is_dataclass
from typing import Any

from plait.core.notices import printable
from plait.graph import tree
from plait.nn import states
from plait.nn.parts import HasParts, Parameter, walk

_MOST_LINES, _MOST_SETTINGS = 200, 8
# Settings with these values are not worth their room.
_USUAL = {
    "stride": 1,
    "dilation": 1,
    "groups": 1,
    "padding": 0,
    "output_padding": 0,
    "propagate_nan": True,
}


def outline(model: HasParts) -> str:
    parts, titles = walk(model), {"": type(model).__name__}
    titles |= {name: type(part).__name__ for name, part in parts if isinstance(part, HasParts)}
    details = defaultdict[str, list[str]](list)
    for name, part in parts:
        owner, _, key = name.rpartition(".")
        if isinstance(part, Parameter):
            titles.setdefault(owner, "")
            shape = "x".join(map(str, part.shape)) or "scalar"
            details[owner].append(f"{key} {shape}" + " frozen" * part.frozen)
    for name, part in [("", model), *parts]:
        details[name] += _settings(part) if isinstance(part, HasParts) else []
    lines = [
        f"{name}{': ' * bool(name)}{titles[name]}({', '.join(details[name])})" for name in titles
    ]
    if len(lines) == 1:
        return printable(lines[0])
    every = states.parameters(parts).values()
    count, frozen = (
        sum(math.prod(p.shape) for p in every if p.frozen or is_all) for is_all in (1, 0)
    )
    heading = (
        f"{lines[0].removesuffix('()')} with {count:,} parameters"
        + f", {frozen:,} of them frozen" * bool(frozen)
    )
    more = [f"and {len(lines) - 1 - _MOST_LINES:,} more layers"] * (len(lines) - 1 > _MOST_LINES)
    return "\n  ".join(map(printable, [heading, *lines[1 : _MOST_LINES + 1], *more]))


def _settings(layer: Any) -> list[str]:
    found = {
        name: x
        for name, x in getattr(layer, "__dict__", {}).items()
        if name[0] != "_" and name != "seed"
    }
    for own in list(found.values()):
        if is_dataclass(own) and not isinstance(own, HasParts | type):
            found |= {field.name: getattr(own, field.name) for field in fields(own)}
    shown = []
    for name, value in found.items():
        each = tuple(x for own in tree.several(value) for x in tree.several(own))
        if each and all(isinstance(x, int | float) for x in each) and len(each) < _MOST_SETTINGS:
            value = each[0] if len(set(each)) == 1 else each
            shown += [f"{name}={value}"] * (value is not False and value != _USUAL.get(name))
    return shown[:_MOST_SETTINGS]
