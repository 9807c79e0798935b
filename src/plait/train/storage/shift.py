"""How a checkpoint keeps the shift, and the scale, of a model's outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from plait.core.arrays import Array

_SHIFT, _SCALE, _UNSHIFTED, _AXIS = "shift", "scale", "unshifted/", "scaled axis/"


class Shift(NamedTuple):
    """What is added to the parameters `biases`: so that a rare class is named as readily as any, or
    so that values come in the user's units.

    For values, those and the `weights` are first multiplied by `scale`, along the axis that each
    weight has there. Training never sees any of it. A checkpoint's state has it applied, and its
    training state has the parameters as they were, since undoing it would not give the same bits.
    """

    biases: tuple[str, ...]
    values: Array
    weights: tuple[tuple[str, int], ...] = ()
    scale: Array | None = None

    @staticmethod
    def stored_in(training: Mapping[str, Array]) -> Shift | None:
        names = sorted(as_trained(training))
        weights = tuple((x, int(training[_AXIS + x])) for x in names if _AXIS + x in training)
        biases = tuple(name for name in names if name not in dict(weights))
        return Shift(biases, training[_SHIFT], weights, training.get(_SCALE)) if names else None

    def applied(self, state: Mapping[str, Array]) -> dict[str, Array]:
        """The entries that it changes."""
        scale = np.float32(1) if self.scale is None else self.scale
        weights = {name: _times(state[name], scale, axis) for name, axis in self.weights}
        return weights | {name: state[name] * scale + self.values for name in self.biases}

    def undone(self, state: Mapping[str, Array]) -> dict[str, Array]:
        assert self.scale is not None
        weights = {name: _times(state[name], 1 / self.scale, axis) for name, axis in self.weights}
        return weights | {name: (state[name] - self.values) / self.scale for name in self.biases}

    def store(self, state: dict[str, Array], training: dict[str, Array]) -> None:
        changed = self.applied(state)
        training |= {_SHIFT: self.values} | ({} if self.scale is None else {_SCALE: self.scale})
        training |= {_UNSHIFTED + name: state[name] for name in changed}
        training |= {_AXIS + name: np.array(axis) for name, axis in self.weights}
        state |= changed


def _times(weight: Array, scale: Array | np.float32, axis: int) -> Array:
    return np.moveaxis(np.moveaxis(weight, axis, -1) * scale, -1, axis)


def as_trained(training: Mapping[str, Array]) -> dict[str, Array]:
    """The parameters that a shift has changed, as they were. Empty without a shift."""
    return {n.removeprefix(_UNSHIFTED): x for n, x in training.items() if n.startswith(_UNSHIFTED)}
