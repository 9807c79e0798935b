"""The observer that keeps a run's events, for the monitor."""

import os
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from plait.core.errors import DataError
from plait.core.notices import notify
from plait.data import Dataset, Split
from plait.models.registry import description_of
from plait.train.log.events import Events
from plait.train.log.predictions import Findings
from plait.train.log.recorder import curves_of
from plait.train.log.run_log import RunLog
from plait.train.loop.run import Epoch, Observer, Run
from plait.train.loop.scoring import ScoredBatch, evaluated
from plait.train.step.fused import StepResult
from plait.train.storage.run_folder import EVENTS, RunFolder
from plait.train.storage.settings import COMMAND
from plait.train.tasks.base import Scores
from plait.train.use.predictor import Predictor


class Logging(Observer):
    def __init__(self, folder: RunFolder | None) -> None:
        self.log, self._folder = RunLog(None), folder
        self._recorder, self._is_validating = self.log.recorder, False
        self._found: Findings | None = None

    def before_run(self, run: Run) -> None:
        if not (self._folder and (path := self._folder.for_events())):
            return
        net, epochs, about = run.net, run.options.epochs, description_of(run.net.model)
        ranks, command = net.train_state.world.size, run.settings["notes"].get(COMMAND, {})
        is_ours = isinstance(run.data, Dataset)
        images = len(run.data.train) if is_ours else run.supply.length
        facts = [
            about.name if about else command.get("model") or type(net.model).__name__,
            images and f"{images:,} images",
            images and f"batch {run.options.batch_size}",
            run.settings["optimiser"],
            run.settings["precision"],
            net.device + f" on {ranks} ranks" * (ranks > 1),
        ]
        known: dict[str, Any] = {"steps": run.steps, "epochs": epochs}
        if is_ours and (source := run.data.loaded_from):
            known["data path"] = os.path.abspath(source.path)
        try:
            self._recorder.begin(path, run.step, **known, facts=list(filter(None, facts)))
        except DataError as error:
            notify(f"{error}; this run will have no {EVENTS}")

    def wants_times(self, run: Run) -> bool:
        return self._recorder.before_step(run.net)

    def after_step(self, run: Run, result: StepResult) -> None:
        self._recorder.after_step(run.net, result)

    def after_validation_batch(self, run: Run, batch: ScoredBatch) -> None:
        if not self._is_validating:
            is_last = run.position.epoch + 1 == run.options.epochs
            how = run.supply.preprocessing
            if is_last or self._recorder.predictions.is_due:
                self._found = Findings(run.task, how.restored if how else lambda x: x)
        self._is_validating = True
        self._recorder.after_batch(run.net, batch.x, batch.target, batch.outputs, self._found)

    def after_epoch(self, run: Run, epoch: Epoch) -> None:
        if run.validation:
            metrics, scores = run.validation
            self._recorder.after_validation(run.net, metrics, self._found, scores)
        self._is_validating, self._found = False, None

    def after_run(self, run: Run, error: BaseException | None) -> None:
        self.log.end("finished" if run.is_complete and not error else "interrupted", error)


class AfterEpoch(Observer):
    """The option `after_epoch` of `fit`."""

    def __init__(self, function: Callable[[Epoch, RunLog], object], log: RunLog) -> None:
        self._function, self._log = function, log

    def after_epoch(self, run: Run, epoch: Epoch) -> None:
        self._function(epoch, self._log)


def tested(run: Run, folder: Path, best: Predictor, epoch: int, name: str, split: Split) -> Scores:
    """Scores a run's saved model once the run is over, and adds the details to its events."""
    found = Findings(run.task, run.data.preprocessing.restored)
    best = replace(best, task=replace(run.task, thresholds=best.task.thresholds))
    metrics, scores = evaluated(best, split, run.data.preprocessing, found)
    with suppress(DataError), closing(Events(folder)) as events:
        for event in found.events(scores):
            events.add({"step": run.step, **event, "note": f"{name} split, epoch {epoch}"})
        if name == "test":
            events.add({"step": run.step, **curves_of(metrics, name)})
    return scores
