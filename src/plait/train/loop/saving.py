"""The observer that writes checkpoints."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from plait.core.interrupts import Interrupts
from plait.dist.group import gathered
from plait.models.registry import description_of
from plait.nn.versions import version
from plait.stored.format import StoredGraph
from plait.train.loop.run import Epoch, Observer, Run
from plait.train.loop.scoring import ScoredBatch
from plait.train.loop.stopping import check_finite
from plait.train.step.fused import StepResult
from plait.train.storage.checkpoint import Checkpoint
from plait.train.storage.graphs import graph_for
from plait.train.storage.run_folder import RunFolder
from plait.train.tasks.base import as_keys


class InterruptedRunError(KeyboardInterrupt):
    """Ends the loop once a signal has been answered with a checkpoint."""


class Saving(Observer):
    """It saves after each epoch, every `save_every` seconds, and when a signal has been caught."""

    def __init__(
        self, folder: RunFolder, interrupts: Interrupts, say: Callable[[str], None]
    ) -> None:
        self._folder, self._interrupts, self._say = folder, interrupts, say
        self._saved_at = time.monotonic()
        self._recorded: tuple[object, StoredGraph | str] = None, ""

    def after_step(self, run: Run, result: StepResult) -> None:
        self._save_if_due(run)

    def after_validation_batch(self, run: Run, batch: ScoredBatch) -> None:
        self._save_if_due(run)

    def after_epoch(self, run: Run, epoch: Epoch) -> None:
        is_best = run.position.best_epoch == epoch.epoch
        self._folder.save(self._checkpoint(run), _log_line(epoch), is_best)

    def after_run(self, run: Run, error: BaseException | None) -> None:
        if error is None and run.is_complete:
            self._folder.finish()
        elif error is None and run.position.samples:  # An observer has stopped it within an epoch.
            self._folder.save(self._checkpoint(run))

    def _save_if_due(self, run: Run) -> None:
        world = run.net.train_state.world
        is_due = time.monotonic() - self._saved_at >= run.options.save_every
        # 1 means that a save is due, and more is twice a signal's number. Ranks follow the highest.
        urgency = max(gathered("saving", world, 2 * (self._interrupts.caught or 0) + is_due))
        if urgency:
            self._folder.save(self._checkpoint(run))
        if urgency > 1:
            self._interrupts.caught = urgency // 2
            self._say(f"interrupted, and saved after {run.where()}")
            gathered("stopping", world, 0)  # Waits for the save: a rank's exit kills the others.
            raise InterruptedRunError

    def _checkpoint(self, run: Run) -> Checkpoint:
        state = run.net.train_state
        weights, training = map(state.joined, (run.net.state_dict(), state.training_arrays()))
        for name, array in (weights | training).items():
            check_finite(float(np.abs(array).max(initial=0)), f"the largest value in {name}")
        if run.shift:
            run.shift.store(weights, training)
        self._saved_at = time.monotonic()
        return Checkpoint(
            weights,
            description_of(state.model),
            run.data.classes,
            run.data.preprocessing,
            state.position,
            run.settings,
            training,
            run.record,
            self._graph(run),
        )

    def _graph(self, run: Run) -> StoredGraph | str:
        """A user's `forward` may read variables that have changed, so it is recorded every time."""
        model = run.net.model
        key = description_of(model) and version(model)
        if not key or key != self._recorded[0]:
            self._recorded = key, graph_for(model, run.data)
        return self._recorded[1]


def _log_line(epoch: Epoch) -> dict[str, Any]:
    if (own := epoch.validation) is None:
        return vars(epoch)
    usual = {"loss": own.loss, "accuracy": own.accuracy, "samples": own.samples}
    return vars(epoch) | {"validation": usual | as_keys(own.scores)}
