"""The observer that logs what a model makes of its data, and the same for a finished run."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.core.tables import amount
from plait.data import Dataset, Split
from plait.data.feeding.supply import Portion
from plait.graph import tree
from plait.nn.passes import is_channels_last
from plait.runtime.inputs import to_array
from plait.train.log.events import Events
from plait.train.log.listings import Listing
from plait.train.log.predictions import Findings
from plait.train.log.recorder import Recorder, curves_of, share_of
from plait.train.log.surveys import MaskSurvey, Remark, survey_for
from plait.train.loop.run import Epoch, Observer, Run
from plait.train.loop.scoring import ScoredBatch, evaluated
from plait.train.tasks.base import Scores, Task
from plait.train.tasks.rows import RowTask
from plait.train.use.predictor import Predictor

_SUSPECTS = 200


class _SplitStudy:
    """One split, as the model of one epoch sees it."""

    def __init__(self, run: Run, task: Task, name: str, is_final: bool) -> None:
        how, is_ours = run.supply.preprocessing, isinstance(run.data, Dataset)
        restore: Callable[[Array], Array] = how.restored if how else lambda x: x
        self.findings, self._name = Findings(task, restore), name
        self.survey = survey_for(task, restore, is_ours) if run.is_scored else None
        self._listing = Listing(run.data, getattr(run.data, name) if is_ours else None, is_final)

    def events(
        self, folder: Path, scores: Scores | None, total: int, **labels: Any
    ) -> Iterator[dict[str, Any]]:
        labels["split"] = self._name
        yield from (event | labels for event in self.findings.events(scores))
        if self.survey and scores:
            yield {"kind": "plots", "plots": self.survey.plots(), **labels}
            about = labels | {"maps": isinstance(self.survey, MaskSurvey)}
            remarks, pictures = self.survey.remarks(scores), self.survey.pictures()
            self._listing.write(folder, about, remarks, pictures, total)
            yield {"kind": "samples", **labels}


class Results(Observer):
    """It comes after `Saving`, which sets the lists of an overwritten run aside."""

    def __init__(self, recorder: Recorder, folder: Path) -> None:
        self._recorder, self._folder, self._is_validating = recorder, folder, False
        self._study: _SplitStudy | None = None

    def _is_due(self, run: Run, is_final: bool) -> bool:
        return bool(self._recorder.events) and (is_final or self._recorder.predictions.is_due)

    def after_validation_batch(self, run: Run, batch: ScoredBatch) -> None:
        if not self._is_validating:
            is_final = _may_end(run, run.position.epoch + 1)
            if self._is_due(run, is_final):
                self._study = _SplitStudy(run, run.task, "validation", is_final)
        self._is_validating, study = True, self._study
        self._recorder.after_batch(
            run.net, batch.x, batch.target, batch.outputs, study.findings if study else None
        )
        if study and study.survey and len(batch.samples):

            def first(arrays: Any) -> Array:
                own = to_array(tree.leaves(arrays)[0], "fit")
                return np.moveaxis(own, -1, 1) if is_channels_last(run.net.model) else own

            with self._recorder.predictions.spending():
                outputs = to_array(batch.outputs, "fit")
                study.survey.add(partial(first, batch.x), batch.samples, batch.target, outputs)

    def after_epoch(self, run: Run, epoch: Epoch) -> None:
        recorder, study, is_final = self._recorder, self._study, _may_end(run, epoch.epoch)
        self._is_validating, self._study = False, None
        if not (study or (self._is_due(run, is_final) and not run.validation)):
            return
        when: dict[str, Any] = {"step": run.step, "epoch": epoch.epoch}
        with recorder.predictions.spending():
            if study and run.validation:
                (metrics, scores), labels = run.validation, when | share_of(run.net)
                for event in study.events(self._folder, scores, metrics.samples, **labels):
                    recorder.add(event)
            if suspects := _suspects(run):
                labels = when | {"split": "training"}
                listing = Listing(run.data, run.data.train, is_final)
                listing.write(self._folder, labels, suspects, {}, len(run.data.train))
                recorder.add({"kind": "samples", **labels})
        recorder.predictions.settle()


def _may_end(run: Run, epoch: int) -> bool:
    patience = run.options.patience or run.options.epochs + 1
    return epoch == run.options.epochs or epoch - run.position.best_epoch >= patience


def _suspects(run: Run) -> list[Remark]:
    if not (run.sample_losses and isinstance(task := run.task, RowTask)):
        return []
    losses, labels = run.sample_losses.means(), run.data.train.labels
    worst = np.argsort(-losses, kind="stable")[:_SUSPECTS].tolist()
    return [
        Remark(n, losses[n], f"labelled {task.told(labels[n])}", f"loss {amount(losses[n])}")
        for n in worst
        if losses[n] > 0
    ]


def tested(run: Run, folder: Path, best: Predictor, epoch: int, name: str, split: Split) -> Scores:
    """Scores a run's saved model once the run is over, and adds the details to its events."""
    best = replace(best, task=replace(run.task, thresholds=best.task.thresholds))
    study = _SplitStudy(run, best.task, name, is_final=True)

    def watch(portion: Portion, outputs: Array) -> None:
        x, outputs = partial(np.asarray, portion.x), best.task.unshifted(outputs)
        study.findings.add(x, portion.target, outputs)
        if study.survey:
            study.survey.add(x, portion.samples, portion.target, outputs)

    metrics, scores = evaluated(best, split, run.data.preprocessing, watch)
    with suppress(DataError), closing(Events(folder)) as events:
        if name == "test":
            events.add({"step": run.step, **curves_of(metrics, name)})
        for event in study.events(folder, scores, len(split), step=run.step, epoch=epoch):
            events.add(event)
    return scores
