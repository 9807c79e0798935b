"""How a checkpoint keeps the shift of a model's logits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from plait.core.arrays import Array

_SHIFT, _UNSHIFTED = "shift", "unshifted/"


class Shift(NamedTuple):
    """What is added to the parameter `bias`, so that a rare class is named as readily as any.

    Training never sees it. A checkpoint's state has it added, and its training state has the bias
    as it was, since subtracting would not give the same bits back.
    """

    bias: str
    values: Array

    @staticmethod
    def stored_in(training: Mapping[str, Array]) -> Shift | None:
        names = (name.removeprefix(_UNSHIFTED) for name in training if name.startswith(_UNSHIFTED))
        return next((Shift(name, training[_SHIFT]) for name in names), None)

    def store(self, state: dict[str, Array], training: dict[str, Array]) -> None:
        training |= {_SHIFT: self.values, _UNSHIFTED + self.bias: state[self.bias]}
        state[self.bias] = state[self.bias] + self.values

    def removed(
        self, state: Mapping[str, Array], training: Mapping[str, Array]
    ) -> dict[str, Array]:
        return {**state, self.bias: training[_UNSHIFTED + self.bias]}
