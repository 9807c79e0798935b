"""Targets that only the user's loss understands, such as maps of floats, or tuples."""

from collections.abc import Callable
from typing import Any, NoReturn

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.data.feeding.supply import Portion
from plait.graph import tree
from plait.train.tasks.base import Counted, Pictures, Restore, Shown, Task, are_images, side_by_side
from plait.train.tasks.prediction import Prediction

_UNSCORED = "the run has targets of your own, which only its loss and metrics can score"


class OtherTargets(Task):
    reads_as = None

    @staticmethod
    def suits(targets: Any, kind: str | None) -> bool:
        return True

    @staticmethod
    def can_score(loss: object) -> bool:
        return False

    def mean_loss(self, outputs: Array, target: Array) -> NoReturn:
        raise DataError(_UNSCORED)

    def count(self, portion: Portion, outputs: Array) -> NoReturn:
        raise DataError(_UNSCORED)

    def scores(self, counted: Counted) -> None:
        return None

    def answers(self, outputs: Any) -> list[Prediction]:
        parts = tree.leaves(outputs)
        rows = parts[0] if len(parts) == 1 else zip(*parts, strict=True)
        return [Prediction(outputs=row) for row in rows]

    def pictures(self, restore: Restore) -> Pictures:
        return Reconstructions(restore)


class Reconstructions(Pictures):
    def __init__(self, restore: Restore) -> None:
        self._restore, self._shown = restore, list[Shown]()

    @staticmethod
    def suits(target: Array, outputs: Array) -> bool:
        return are_images(outputs) and target.shape == outputs.shape

    def add(self, x: Callable[[], Array], target: Array, outputs: Array) -> None:
        if not self._shown and self.suits(target, outputs):
            self._shown = side_by_side(x(), self._restore, {"target": target, "output": outputs})

    def galleries(self) -> dict[str, list[Shown]]:
        return {"reconstructions": self._shown} if self._shown else {}
