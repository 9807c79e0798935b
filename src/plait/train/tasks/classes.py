"""What the tasks share whose targets are class numbers, and whose outputs are logits."""

import numpy as np

from plait import ops
from plait.core.arrays import Array
from plait.core.dtypes import FLOATS
from plait.train.step.logits import CROSS_ENTROPY
from plait.train.step.losses import is_cross_entropy
from plait.train.tasks.base import Task
from plait.train.tasks.prediction import Prediction


class ClassTask(Task):
    loss, logits_for = CROSS_ENTROPY, CROSS_ENTROPY

    @staticmethod
    def can_score(loss: object) -> bool:
        return is_cross_entropy(loss)

    def mean_loss(self, outputs: Array, target: Array) -> tuple[float, int]:
        loss = ops.cross_entropy(outputs, target, ignore_index=self.ignore_index)
        return float(loss), int(np.count_nonzero(target != self.ignore_index))

    def names(self, count: int) -> list[str]:
        return list(map(self.name_of, range(count)))

    def answer(self, label: int, probabilities: Array) -> Prediction:
        shares = dict(zip(self.names(len(probabilities)), probabilities.tolist(), strict=True))
        return Prediction(label=self.name_of(label), probabilities=shares)

    def are_logits(self, target: Array, outputs: Array) -> bool:
        """With a loss of the user's own they may be an embedding, or one logit for two classes."""
        counts = target != self.ignore_index
        return bool(
            target.dtype not in FLOATS
            and target.shape == outputs.shape[:1] + outputs.shape[2:]
            and outputs.ndim > 1
            and target.min(initial=0, where=counts) >= 0
            and target.max(initial=1, where=counts) < outputs.shape[1]
        )
