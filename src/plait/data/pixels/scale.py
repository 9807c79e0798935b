"""The one scale that the files of a data set are read on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plait.core.arrays import Array
from plait.data.pixels.frame import BYTES, FLOATS, INTEGERS, Note

_BITS = 8, 10, 12, 14, 16
# A few files may have a hot pixel.
_USUAL = 0.95


class Scale(NamedTuple):
    """The value of white in what the model gets, in files of integers, and in files of floats.

    Without a `white`, the values are on no such scale, and stay as they are.
    """

    white: float | None = 255.0
    integer_white: float = 65535.0
    float_white: float = 1.0

    def factor(self, kind: str) -> float:
        own = {BYTES: 255.0, INTEGERS: self.integer_white, FLOATS: self.float_white}[kind]
        return 1.0 if self.white is None else self.white / own

    def applied(self, values: Array, kind: str) -> Array:
        factor = self.factor(kind)
        if factor == 1:
            return values
        return np.multiply(values, factor, dtype=np.float64).astype(np.float32)


def white_of_range(low: float, high: float) -> float | None:
    """White for values in this range: 1, 255 or None. Resizing and noise overshoot a little."""
    if low > -0.25 and high < 1.5:
        return 1.0
    return 255.0 if high < 320 and low >= (-high / 4 if high > 100 else 0) else None


def _white_of(notes: Sequence[Note], kind: str) -> float | None:
    low = float(np.quantile([note.low for note in notes], 1 - _USUAL, method="lower"))
    high = float(np.quantile([note.high for note in notes], _USUAL, method="higher"))
    if kind == FLOATS:
        usual = float(np.median([note.high for note in notes]))
        if white := white_of_range(low, usual if usual < 1.5 else high):
            return white
    return next((2.0**n - 1 for n in _BITS if low >= 0 and high < 2**n), None)


def measured(notes: Sequence[Note], model: Scale | None) -> Scale:
    """The scale of the training files. A model that has learned from deep files keeps its scale."""
    by_kind = {kind: [note for note in notes if note.kind == kind] for kind in (INTEGERS, FLOATS)}
    whites = {kind: _white_of(own, kind) for kind, own in by_kind.items() if own}
    if model and whites and model.white is None:
        return model
    if model and model.white == model.integer_white and INTEGERS in whites:
        whites[INTEGERS] = model.white
    if model and model.white == model.float_white != 1 and FLOATS in whites:
        whites[FLOATS] = model.white
    if None in whites.values():
        # Files of 8 bits among them must stay readable, and no value is scaled.
        return Scale(255.0, 255.0, 255.0) if any(x.kind == BYTES for x in notes) else Scale(None)
    if len(whites) > 1 and whites[FLOATS] != 1:
        whites = dict.fromkeys(whites, max(filter(None, whites.values())))
    usual = model or Scale()
    floats = whites.get(FLOATS) or usual.float_white
    # Floats that go beyond 1 are taken for the same data as the integers, in another type.
    fallback = floats if FLOATS in whites and floats > 1 else usual.integer_white
    integers = whites.get(INTEGERS) or fallback
    return Scale(whites.get(INTEGERS) or whites.get(FLOATS) or 255.0, integers, floats)
