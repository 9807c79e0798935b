"""Turning many events with the same keys into the points of curves at once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from plait.core.arrays import Array

# The axis for the times of events without a loss. Those may be logged for any step, at any time.
ASIDE = "aside"
_DAMAGE = KeyError, OverflowError, TypeError, ValueError
_Curve = tuple[str, str]  # Its axis, "step" or "time", and its name.
_Points = tuple[Array, Array]
_Piece = tuple[Sequence[int], Array, Array]  # The indices of some events, and their x and y.


def columns(
    alike: Mapping[tuple[str, ...], Sequence[int]], events: Sequence[Any]
) -> tuple[dict[_Curve, _Points], int]:
    """The x and y of each curve in the order of the events, and the number of damaged events.

    `alike` maps each tuple of keys to the indices of the events that have those keys.
    """
    pieces, damaged = defaultdict[_Curve, list[_Piece]](list), 0
    waiting = list(alike.items())
    while waiting:
        keys, numbers = waiting.pop()
        try:
            for curve, piece in _pieces(keys, numbers, events).items():
                pieces[curve].append(piece)
        except _DAMAGE:
            damaged += len(numbers) == 1
            waiting += [(keys, [number]) for number in numbers if len(numbers) > 1]
    return {curve: _in_order(own) for curve, own in pieces.items()}, damaged


def _in_order(pieces: Sequence[_Piece]) -> _Points:
    if len(pieces) == 1:
        return pieces[0][1:]
    numbers, x, y = map(np.concatenate, zip(*pieces, strict=True))
    order = numbers.argsort()
    return x[order], y[order]


def _pieces(
    keys: tuple[str, ...], numbers: Sequence[int], events: Sequence[Any]
) -> dict[_Curve, _Piece]:
    """NaN and the infinities are logged as text, which NumPy converts."""
    values = chain.from_iterable(map(dict.values, map(events.__getitem__, numbers)))
    table = np.fromiter(values, np.float64, len(numbers) * len(keys)).reshape(len(numbers), -1)
    found, axis = dict(zip(keys, table.T, strict=True)), "step" if "step" in keys else "time"
    x = found.pop(axis)
    if not (abs(x) <= 2**53).all() or not np.isfinite(found.get("time", 0)).all():
        raise ValueError
    clock = axis if "loss" in keys else ASIDE
    return {(clock if name == "time" else axis, name): (numbers, x, y) for name, y in found.items()}
