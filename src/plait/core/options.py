"""Checks of the plain options that operators, layers and the trainer take.

Each returns the value in its one canonical form, fit to be part of a cache key. `who` is the
caller's name in the error.
"""

import math
import operator
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from plait.core.errors import InvalidArgument
from plait.core.layout import Shape

MAX_RANK = 8
# Sizes and strides below this keep every byte offset inside 64 bits.
MAX_ELEMENTS = 2**56


def integer(
    who: str, name: str, value: Any, least: int | None = 1, most: int = MAX_ELEMENTS
) -> int:
    """An integer from `least` to `most`. `least=None` allows negative ones."""
    try:
        whole = operator.index(value)
    except TypeError:
        whole = None
    if whole is None or isinstance(value, bool):
        raise InvalidArgument(f"{who}: {name} is {value!r}; it must be an integer")
    low = -most if least is None else least
    if whole < low:
        raise InvalidArgument(f"{who}: {name} is {whole}; it must be at least {low}")
    if whole > most:
        raise InvalidArgument(f"{who}: {name} is {whole}; it must be at most {most}")
    return whole


def integers(who: str, name: str, value: Any, count: int, least: int | None = 1) -> Shape:
    """One integer per axis, given as a sequence or as one integer for all."""
    if not isinstance(value, (tuple, list)):
        return (integer(who, name, value, least),) * count
    if len(value) != count:
        raise InvalidArgument(
            f"{who}: {name} is {tuple(value)}; it must be one integer, or {count}: one per axis"
        )
    return tuple(integer(who, name, item, least) for item in value)


def shape(who: str, name: str, value: Any) -> Shape:
    if not isinstance(value, (tuple, list)):
        raise InvalidArgument(f"{who}: {name} is {value!r}; it must be a tuple of sizes")
    sizes = tuple(integer(who, f"a size in {name}", size, 0) for size in value)
    if len(sizes) > MAX_RANK or math.prod(filter(None, sizes)) > MAX_ELEMENTS:
        raise InvalidArgument(
            f"{who}: {name} is {sizes}; a tensor has at most {MAX_RANK} axes and 2**56 elements"
        )
    return sizes


def number(
    who: str, name: str, value: Any, least: float = -math.inf, most: float = math.inf
) -> float:
    """A finite real number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, (int, float, np.integer, np.floating)):
        raise InvalidArgument(f"{who}: {name} is {value!r}; it must be a number")
    try:
        real = float(value)
    except OverflowError:
        real = math.inf
    if not math.isfinite(real):
        raise InvalidArgument(f"{who}: {name} is {real}; it must be finite")
    if not least <= real <= most:
        rule = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise InvalidArgument(f"{who}: {name} is {value}; it must be {rule}")
    return real + 0.0  # Turns -0.0 into 0.0, which it equals as a key.


def byte_count(who: str, name: str, value: Any) -> int:
    """A number of bytes, or a text with a unit, such as "2GB" or "512 MiB"."""
    if not isinstance(value, str):
        return int(number(who, name, value, 1, MAX_ELEMENTS))
    found = re.fullmatch(r"\s*(\d*\.?\d+)\s*(?:([kmgt])(i?))?b?\s*", value.lower(), re.ASCII)
    if not found:
        raise InvalidArgument(f"{who}: {name} is {value!r}; it must be a size such as '2GB'")
    unit = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    return byte_count(who, name, float(found[1]) * unit)


def flag(who: str, name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise InvalidArgument(f"{who}: {name} is {value!r}; it must be True or False")
    return bool(value)


def choice(who: str, name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise InvalidArgument(f"{who}: {name} is {value!r}; it must be one of {listed}")
    return value


def axis_numbers(who: str, axes: Any, rank: int) -> tuple[int, ...]:
    """Sorted axes from one, several, or None for all. Negative ones count from the end."""
    if axes is None:
        return tuple(range(rank))
    given = axes if isinstance(axes, tuple | list) else [axes]
    found = sorted(integer(who, "an axis", axis, -rank, rank - 1) % rank for axis in given)
    if len(set(found)) != len(found):
        raise InvalidArgument(f"{who}: axes {axes} name an axis twice")
    return tuple(found)
