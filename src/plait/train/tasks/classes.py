"""What the tasks share whose targets are class numbers, and whose outputs are logits."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from plait import dist, ops
from plait.core.arrays import Array
from plait.core.dtypes import FLOATS
from plait.ops.ranks.transfer import Group
from plait.train.step.losses import is_cross_entropy
from plait.train.tasks.base import Answer, Pictures, Restore, Scores, Shown, Task
from plait.train.tasks.tally import Tally

# n * GOLDEN % 1 spreads evenly from 0 to 1, however far n counts.
GOLDEN = (5**0.5 - 1) / 2


class ClassTask(Task):
    loss = "cross_entropy"

    def can_score(self, loss: object) -> bool:
        return is_cross_entropy(loss)

    def mean_loss(self, outputs: Array, target: Array) -> tuple[float, int]:
        loss = ops.cross_entropy(outputs, target, ignore_index=self.ignore_index)
        return float(loss), int(np.count_nonzero(target != self.ignore_index))

    def scores(self, counts: Iterable[Tally], ranks: Group) -> Scores | None:
        tally = Tally()
        for own in counts:
            tally.update(own)
        totals = dist.all_reduce(tally.totals(), group=ranks) if ranks.size > 1 else tally.totals()
        return self.judged(tally, totals) if totals.any() else None

    @abstractmethod
    def judged(self, tally: Tally, totals: Array) -> Scores:
        """The tally is this rank's, and the totals are those of all ranks."""

    def answer(self, label: int, probabilities: Array) -> Answer:
        def record() -> dict[str, Any]:
            shares = dict(zip(self.classes, probabilities.tolist(), strict=True))
            return {"label": self.classes[label], "probabilities": shares}

        return Answer((self.classes[label], f"{probabilities[label]:.1%}"), record)


class ClassPictures(Pictures):
    """Shows nothing if the outputs are not logits, as may happen with a loss of the user's own."""

    def __init__(self, task: Task, restore: Restore) -> None:
        self.task, self.restore, self.tally = task, restore, Tally()
        self.confusion = self.tally.pairs

    def add(self, x: Callable[[], Array], target: Array, outputs: Array) -> None:
        counts = target != self.task.ignore_index
        if (
            target.dtype in FLOATS
            or target.shape != outputs.shape[:1] + outputs.shape[2:]
            or target.min(initial=0, where=counts) < 0
            or target.max(initial=1, where=counts) >= outputs.shape[1]
        ):
            self.confusion = None  # Such as one logit for two classes, or an embedding.
        else:
            self.add_logits(x, target, outputs)

    def galleries(self) -> dict[str, list[Shown]]:
        return {} if self.confusion is None else self.chosen()

    @abstractmethod
    def add_logits(self, x: Callable[[], Array], labels: Array, logits: Array) -> None: ...

    @abstractmethod
    def chosen(self) -> dict[str, list[Shown]]: ...
