"""The observer that writes checkpoints."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from plait.core.interrupts import Interrupts
from plait.data import Preprocessing
from plait.dist.group import gathered
from plait.models.registry import description_of
from plait.nn.versions import version
from plait.stored.format import StoredGraph
from plait.train.loop.run import Epoch, Observer, Run
from plait.train.loop.scoring import ScoredBatch
from plait.train.loop.stopping import check_finite
from plait.train.storage.checkpoint import AVERAGED, LATEST, THRESHOLDS, Checkpoint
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

    def after_validation_batch(self, run: Run, batch: ScoredBatch) -> None:
        self.confer(run)

    def after_epoch(self, run: Run, epoch: Epoch) -> None:
        is_best = run.position.best_epoch == epoch.epoch
        scores = run.validation.scores if run.validation else None
        self._folder.save(
            self._checkpoint(run, scores and scores.thresholds), _log_line(epoch), is_best
        )

    def after_run(self, run: Run, error: BaseException | None) -> None:
        if error is None and run.is_complete:
            self._folder.finish()
        elif error is None and run.position.samples:  # An observer has stopped it within an epoch.
            self._folder.save(self._checkpoint(run))

    def confer(self, run: Run) -> None:
        """`Run.confer`, in which the ranks also settle whether to save now."""
        world = run.net.train_state.world
        is_due = time.monotonic() - self._saved_at >= run.options.save_every
        # 1 means that a save is due, and more is twice a signal's number. Ranks follow the highest.
        urgency = run.confer(2 * (self._interrupts.caught or 0) + is_due)
        if urgency:
            self._folder.save(self._checkpoint(run))
        if urgency > 1:
            self._interrupts.caught = urgency // 2
            self._say(f"interrupted, and saved after {run.where()}")
            gathered("stopping", world, 0)  # Waits for the save: a rank's exit kills the others.
            raise InterruptedRunError

    def _checkpoint(self, run: Run, thresholds: Any = None) -> Checkpoint:
        state = run.net.train_state
        training = state.training_arrays()
        with run.averaged():
            weights = run.net.state_dict()
        if run.average:
            with run.averaged(False):
                training |= {LATEST + name: x for name, x in run.net.state_dict().items()}
            training[AVERAGED] = np.array(run.average.count)
        weights, training = map(state.joined, (weights, training))
        for name, array in (weights | training).items():
            check_finite(float(np.abs(array).max(initial=0)), f"the largest value in {name}")
        if run.shift:
            run.shift.store(weights, training)
        training |= run.sample_losses.arrays(state.world) if run.sample_losses else {}
        training |= {} if thresholds is None else {THRESHOLDS: thresholds}
        self._saved_at, channels = time.monotonic(), (*run.taking.inputs[0].shape, 1)[0]
        return Checkpoint(
            weights,
            description_of(state.model),
            tuple(run.task.classes),
            run.supply.preprocessing or Preprocessing((0,) * channels, (1,) * channels, white=None),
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
            self._recorded = key, graph_for(model, run.taking.inputs)
        return self._recorded[1]


def _log_line(epoch: Epoch) -> dict[str, Any]:
    if (own := epoch.validation) is None:
        return vars(epoch)
    usual = {"loss": own.loss, "accuracy": own.accuracy, "samples": own.samples}
    scores = {title: x if math.isfinite(x) else None for title, x in own.scores.items()}
    return vars(epoch) | {"validation": usual | as_keys(scores)}
