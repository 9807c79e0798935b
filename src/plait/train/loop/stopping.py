"""The observers that end a run before its last epoch."""

import math
from collections.abc import Callable

from plait.core.errors import NonFiniteError
from plait.train.loop.run import Epoch, Observer, Run
from plait.train.loop.scoring import ScoredBatch
from plait.train.step.fused import StepResult


def check_finite(figure: float, name: str) -> None:
    if not math.isfinite(figure):
        raise NonFiniteError(
            f"fit: training diverged: {name} is {figure}; try a lower learning rate"
        )


class Divergence(Observer):
    def after_step(self, run: Run, result: StepResult) -> None:
        check_finite(result.loss, f"the loss of step {run.step}")

    def after_validation_batch(self, run: Run, batch: ScoredBatch) -> None:
        check_finite(batch.metrics.loss, "the validation loss")


class EarlyStopping(Observer):
    def __init__(self, patience: int, say: Callable[[str], None]) -> None:
        self._patience, self._say = patience, say

    def before_run(self, run: Run) -> None:
        if not run.is_complete:
            run.has_stalled = run.position.epoch - run.position.best_epoch >= self._patience

    def after_epoch(self, run: Run, epoch: Epoch) -> None:
        self.before_run(run)

    def after_run(self, run: Run, error: BaseException | None) -> None:
        if run.has_stalled:
            self._say(f"stopping early: epoch {run.position.best_epoch} is still the best")
