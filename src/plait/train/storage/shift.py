"""How a checkpoint keeps the shift of a model's logits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from plait.core.arrays import Array

_SHIFT, _UNSHIFTED = "shift", "unshifted/"


class Shift(NamedTuple):
    """What is added to the parameters `biases`, so that a rare class is named as readily as any.

    Training never sees it. A checkpoint's state has it added, and its training state has the bias
    as it was, since subtracting would not give the same bits back.
    """

    biases: tuple[str, ...]
    values: Array

    @staticmethod
    def stored_in(training: Mapping[str, Array]) -> Shift | None:
        names = tuple(sorted(unshifted_bias(training)))
        return Shift(names, training[_SHIFT]) if names else None

    def store(self, state: dict[str, Array], training: dict[str, Array]) -> None:
        training[_SHIFT] = self.values
        for name in self.biases:
            training[_UNSHIFTED + name], state[name] = state[name], state[name] + self.values


def unshifted_bias(training: Mapping[str, Array]) -> dict[str, Array]:
    """The bias as it was trained, under its name in the state dict. Empty without a shift."""
    return {n.removeprefix(_UNSHIFTED): x for n, x in training.items() if n.startswith(_UNSHIFTED)}
