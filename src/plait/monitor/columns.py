"""Turning many events with the same keys into the points of curves at once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plait.core.arrays import Array

_DAMAGE = KeyError, OverflowError, TypeError, ValueError
_Curve = tuple[str, str]  # Its axis, "step" or "time", and its name.


def columns(
    alike: Mapping[tuple[str, ...], Sequence[int]], events: Sequence[Any]
) -> tuple[dict[_Curve, Array], int]:
    """The x and y of each curve in the order of the events, and how many of those are damaged.

    `alike` has the numbers of the events that have each set of keys.
    """
    pieces, damaged = defaultdict[_Curve, list[Array]](list), 0
    waiting = list(alike.items())
    while waiting:
        keys, numbers = waiting.pop()
        try:
            for curve, piece in _pieces(keys, numbers, events).items():
                pieces[curve].append(piece)
        except _DAMAGE:
            damaged += len(numbers) == 1
            waiting += [(keys, [number]) for number in numbers if len(numbers) > 1]
    joined = {curve: np.concatenate(own, axis=1) for curve, own in pieces.items()}
    return {curve: own[1:, own[0].argsort(kind="stable")] for curve, own in joined.items()}, damaged


def _pieces(
    keys: tuple[str, ...], numbers: Sequence[int], events: Sequence[Any]
) -> dict[_Curve, Array]:
    """NaN and the infinities are there as text, which NumPy reads."""
    rows, axis = [events[n] for n in numbers], "step" if "step" in keys else "time"
    found = {key: np.array([row[key] for row in rows], np.float64) for key in keys}
    x = found.pop(axis)
    if x.ndim != 1 or not (abs(x) <= 2**53).all() or not np.isfinite(found.get("time", 0)).all():
        raise ValueError
    return {(axis, name): np.stack([numbers, x, y]) for name, y in found.items()}
