"""The observer that keeps a run's events, for the monitor."""

import os
from collections.abc import Callable
from typing import Any

from plait.core.errors import DataError
from plait.core.notices import notify
from plait.data import Dataset
from plait.train.log.listings import read_as
from plait.train.log.run_log import RunLog
from plait.train.loop.describing import facts_of, options_of
from plait.train.loop.run import Epoch, Observer, Run
from plait.train.step.fused import StepLook, StepResult
from plait.train.storage.run_folder import EVENTS, RunFolder


class Logging(Observer):
    def __init__(self, folder: RunFolder | None) -> None:
        self.log, self._folder = RunLog(None), folder
        self._recorder = self.log.recorder

    def before_run(self, run: Run) -> None:
        if not (self._folder and (path := self._folder.for_events())):
            return
        known: dict[str, Any] = {"steps": run.steps, "epochs": run.options.epochs}
        known |= {"facts": facts_of(run), "options": options_of(run)}
        is_ours = isinstance(run.data, Dataset)
        if is_ours and (source := run.data.loaded_from):
            known["data path"] = os.path.abspath(source.path)
        try:
            self._recorder.begin(path, run.step, **known)
        except DataError as error:
            notify(f"{error}; this run will have no {EVENTS}")
        if is_ours:
            self._recorder.add({"kind": "data", "text": read_as(run.data)})

    def wants(self, run: Run, samples: int) -> StepLook:
        return self._recorder.before_step(run.net, samples)

    def after_step(self, run: Run, result: StepResult) -> None:
        self._recorder.after_step(run.net, result)

    def after_epoch(self, run: Run, epoch: Epoch) -> None:
        best = run.position.best_epoch if epoch.validation else 0
        self._recorder.add(
            {"kind": "epoch", "epoch": epoch.epoch, "loss": epoch.loss, "best": best}
        )
        if epoch.validation:
            self._recorder.after_validation(epoch.validation)
        if self._recorder.events:  # A resumed run never logs again what a checkpoint covers.
            self._recorder.events.flush()

    def after_run(self, run: Run, error: BaseException | None) -> None:
        self.log.end("finished" if run.is_complete and not error else "interrupted", error)


class AfterEpoch(Observer):
    """The option `after_epoch` of `fit`."""

    def __init__(self, function: Callable[[Epoch, RunLog], object], log: RunLog) -> None:
        self._function, self._log = function, log

    def after_epoch(self, run: Run, epoch: Epoch) -> None:
        self._function(epoch, self._log)
