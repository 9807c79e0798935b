"""The training loop."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import numpy as np

from plait.core import options
from plait.core.arrays import Array
from plait.core.errors import DataError, InvalidArgument, NonFiniteError
from plait.core.files import as_path
from plait.core.interrupts import Interrupts
from plait.core.layout import ceil_div
from plait.core.notices import notify
from plait.data import Augmentation, Dataset, Split, identity
from plait.data.batches import epoch_batches
from plait.dist.group import agree, gathered
from plait.models.registry import describe, description_of
from plait.nn.parts import pass_history
from plait.optim.schedules import Schedule
from plait.runtime import devices
from plait.train import migration, snapshot
from plait.train.checkpoint import Checkpoint, Position
from plait.train.decision import Shift
from plait.train.history import History, StateDict, avoiding, histories_in
from plait.train.log.events import EVENTS, Events
from plait.train.log.predictions import Predictions
from plait.train.log.run_log import RunLog, figures_of
from plait.train.metrics import Metrics, is_cross_entropy
from plait.train.migration import FirstPreprocessing
from plait.train.network import Network
from plait.train.progress import Display
from plait.train.recipe import SAVE_EVERY, Recipe, check_resumable, settings_of
from plait.train.resuming import resumed
from plait.train.run_folder import RunFolder
from plait.train.scoring import as_taken, evaluated
from plait.train.tally import Scores
from plait.train.validation import merit, validated, with_scores


@dataclass(frozen=True)
class Epoch:
    """One pass over the training images. `loss` is the mean of its steps' losses, by sample."""

    epoch: int
    loss: float
    samples_per_second: float
    validation: Metrics | None

    def __str__(self) -> str:
        scores = ""
        if self.validation:
            scores = f"  validation loss {self.validation.loss:.4f}"
            if (own := self.validation).mean_iou is not None:
                scores += f"  mean IoU {own.mean_iou:.2%}"
            elif own.balanced_accuracy is not None:
                scores += f"  accuracy {own.accuracy:.2%}  balanced {own.balanced_accuracy:.2%}"
        return f"loss {self.loss:.4f}{scores}  {self.samples_per_second:,.0f} samples/s"


def fit(
    net: Network,
    data: Dataset,
    *,
    epochs: int,
    batch_size: int = 128,
    schedule: Schedule | None = None,
    augmentation: Augmentation | None = None,
    patience: int | None = None,
    seed: int = 0,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    save_every: float = SAVE_EVERY,
    progress: bool = True,
    after_epoch: Callable[[Epoch, RunLog], object] | None = None,
) -> list[Epoch]:
    """Trains `net` on shuffled batches, and returns a record of each epoch that this call ends.

    `schedule` scales the optimiser's rate. `seed` fixes the order and the augmentation. The run
    stops early once `patience` epochs have passed without a better validation score.

    With a mesh, `batch_size` is that of all ranks together, and the first shows and saves the run.

    With `out`, checkpoints go to that folder after each epoch, every `save_every` seconds, and on
    Ctrl-C or SIGTERM. A run that is there already needs `resume` or `overwrite`.
    `after_epoch` gets each epoch's record, and the run's log to add to.
    """
    if not isinstance(net, Network) or net.optimizer is None:
        raise InvalidArgument("fit: net must be a plait.Network with an optimizer")
    if not isinstance(data, Dataset):
        raise InvalidArgument(f"fit: data is {type(data).__name__}; expected plait.data.Dataset")
    if after_epoch is not None and not callable(after_epoch):
        raise InvalidArgument(f"fit: after_epoch is {after_epoch!r}; expected a function")
    recipe = Recipe(epochs, batch_size, schedule, augmentation, patience, seed, save_every)
    modes = {"resume": resume, "overwrite": overwrite}
    if any([options.flag("fit", *mode) for mode in modes.items()]) and out is None:  # noqa: C419
        raise InvalidArgument("fit: resume and overwrite need out, the run's folder")
    held = None if out is None else RunFolder(as_path("fit", out), group=net._world, **modes)
    with held or nullcontext() as folder:
        return Run(net, data, recipe, folder, progress, after_epoch).train()


class _InterruptedError(BaseException):
    pass


@dataclass
class Run:
    """`command` has the options of `plait train`, for the checkpoints to keep. A resumed run keeps
    the `shift` that it had."""

    net: Network
    data: Dataset
    recipe: Recipe
    folder: RunFolder | None
    progress: bool = True
    after_epoch: Callable[[Epoch, RunLog], object] | None = None
    command: Mapping[str, Any] = field(default_factory=dict)
    shift: Shift | None = None

    def __post_init__(self) -> None:
        self._adopt_the_history()
        if self.data.ignore_index is not None:
            self.net._objective.ignore(self.data.ignore_index)
        if self.recipe.patience and not self.data.validation:
            raise InvalidArgument("fit: stopping early needs a validation split")
        saved, self._world = self.folder.saved if self.folder else None, self.net._world
        if ranks := self.net._objective.ranks:
            ranks.go_on_from(saved._settings if saved else None)
        self._settings = settings_of(self.net, self.data, self.recipe)
        self._settings["command"] = self.command
        self._at, self._saved_at = Position(), time.monotonic()
        self._interrupts = Interrupts(enabled=self.folder is not None)
        if self.folder and saved:
            hint = migration.HINT * isinstance(saved.preprocessing, FirstPreprocessing)
            check_resumable(self.folder.path, saved._settings, self._settings, hint)
            self._at = resumed(self.net, self.data, self.recipe, self.folder.path, saved)
            self.shift = Shift.stored_in(saved._training)
        for name, value in {"position": self._at, **self._settings}.items():
            agree("fit", [self._world], f"with the {name} {value}")
        size = len(self.data.train)
        done = self._at.epoch * size + self._at.samples
        self._display = Display(
            self.recipe.epochs * size, done, enabled=self.progress and not self._world.rank
        )
        if done:
            self._display.line(f"resuming after {self._where()}")

    @property
    def _shifted_by(self) -> Array | None:
        return self.shift.values if self.shift else None

    def _predictions(self) -> Predictions:
        restore, is_counted = (
            self.data.preprocessing._restored,
            is_cross_entropy(self.net._objective.losses[0]),
        )
        return Predictions(self.data.classes, restore, self._shifted_by, is_counted=is_counted)

    def _adopt_the_history(self) -> None:
        """What the weights have trained on before is never scored, and stays in the record."""
        saved, model = self.folder.saved if self.folder else None, self.net.model
        if saved and isinstance(saved.preprocessing, FirstPreprocessing):
            if migration.resume_with(self.data, model, saved.preprocessing, saved.state):
                describe(model, description_of(model) and saved.description)
                notify("this run is from an earlier release, so its data is read as it was then")
            earlier = identity.NOTHING if saved._record is None else saved._record
        else:
            self.data, earlier = avoiding(
                self.data, [saved._history] if saved else histories_in(model)
            )
        self._record = np.union1d(earlier, self.data._record())

    def train(self) -> list[Epoch]:
        optimizer, history = self.net.optimizer, list[Epoch]()
        assert optimizer is not None
        factor = optimizer.lr_factor
        pass_history(
            StateDict({}, History(self._record, self._settings["reading"])), self.net.model
        )
        try:
            with self._interrupts, self._display.live(), self._open_log() as self._log:
                while self._at.epoch < self.recipe.epochs and not self._has_stalled():
                    history.append(self._epoch())
                    if self.after_epoch:
                        self.after_epoch(history[-1], self._log)
            if self.folder:
                self.folder.finish()
        except _InterruptedError:
            pass
        finally:
            optimizer.lr_factor = factor
        self._interrupts.deliver()
        return history

    def _open_log(self) -> RunLog:
        steps = ceil_div(len(self.data.train), self.recipe.batch_size)
        step = self._at.epoch * steps + ceil_div(self._at.samples, self.recipe.batch_size)
        log, about = RunLog(None), description_of(self.net.model)
        facts = [
            about.name if about else type(self.net.model).__name__,
            f"{len(self.data.train):,} images",
            f"batch {self.recipe.batch_size}",
            self._settings["optimiser"],
            self._settings["precision"],
            self.net.device + f" on {self._world.size} ranks" * (self._world.size > 1),
        ]
        epochs = self.recipe.epochs
        if self.folder and (path := self.folder.for_events()):
            try:
                facts = list(filter(None, facts))
                log._begin(path, step, steps=steps * epochs, epochs=epochs, facts=facts)
            except DataError as error:
                notify(f"{error}; this run will have no {EVENTS}")
        return log

    def test(self, best: Network, split: Split, name: str, epoch: int) -> Scores:
        """Scores the saved model, after the run. The log gets the details."""
        data, found = self.data, self._predictions()
        about = data.preprocessing, data.classes, data.ignore_index, self._shifted_by
        scores, _, loss, samples = evaluated(
            best, split, *about, self._settings["background"], found
        )
        if self.folder and self._log._events:
            with suppress(DataError), closing(Events(self.folder.path)) as events:
                step, note = {"step": self._log._step}, {"note": f"{name} split, epoch {epoch}"}
                for event in found.events():
                    events.add(step | event | note)
                if name == "test":
                    metrics = with_scores(Metrics(loss, None, samples), scores)
                    events.add(step | figures_of(metrics, name))
        return scores

    def _where(self) -> str:
        more = f" and {self._at.samples:,} samples" if self._at.samples else ""
        return f"{self._at.epoch} of {self.recipe.epochs} epochs{more}"

    def _has_stalled(self) -> bool:
        patience, best = self.recipe.patience, self._at.best_epoch
        if is_stalled := patience is not None and self._at.epoch - best >= patience:
            self._display.line(f"stopping early: epoch {best} is still the best")
        return is_stalled

    def _epoch(self) -> Epoch:
        at, rate = self._at, self._steps()
        if self.net._accumulator.steps:
            self._set_rate(at.samples - 1)
            self.net.update()  # An epoch's last few steps do not wait for the next one's.
        record = Epoch(at.epoch + 1, at.loss_sum / at.samples, rate, self._validate())
        own = merit(record.validation, self.data)
        is_best = not own or own > list(at.best_merit)
        best = (record.epoch, own) if is_best else (at.best_epoch, at.best_merit)
        self._at = Position(record.epoch, 0, 0.0, *best)
        if self.folder:
            self.folder.save(self._checkpoint(), dataclasses.asdict(record), is_best)
        self._display.line(f"epoch {record.epoch}/{self.recipe.epochs}  {record}")
        return record

    def _steps(self) -> float:
        """Trains on the rest of the epoch, and returns the samples per second."""
        net, at, recipe, train = self.net, self._at, self.recipe, self.data.train
        size = recipe.batch_size
        shuffled = epoch_batches(
            train,
            size,
            self.data.preprocessing,
            recipe.augmentation,
            seed=recipe.seed,
            epoch=at.epoch + 1,
            start=at.samples,
            group=self._world,
        )
        first, rate, mark = at.samples, 0.0, time.perf_counter()
        for x, labels in as_taken(net, shuffled):
            step, count = self._set_rate(at.samples), min(size, len(train) - at.samples)
            # Compiling a new batch size does not count against the speed.
            if count != size or at.samples == first:
                devices.finish(net.device)
                start = time.perf_counter()
                net._bind_step(net._objective.batch("plan", x, labels), scored=True)
                mark += time.perf_counter() - start
            loss = _finite(self._log.step(net, x, labels), f"the loss of step {step + 1}")
            at.samples, at.loss_sum = at.samples + count, at.loss_sum + loss * count
            if at.samples == len(train):  # A GPU goes on after the loss has come.
                devices.finish(net.device)
            rate = (at.samples - first) / (time.perf_counter() - mark)
            title = f"epoch {at.epoch + 1}/{recipe.epochs}"
            self._display.advance(title, count, rate, at.loss_sum / at.samples)
            self._save_if_due()
        return rate

    def _set_rate(self, sample: int) -> int:
        """For the step that has this sample of the epoch. Returns that step's number in the run."""
        recipe, steps = self.recipe, ceil_div(len(self.data.train), self.recipe.batch_size)
        step = self._at.epoch * steps + sample // recipe.batch_size
        if recipe.schedule and self.net.optimizer:
            self.net.optimizer.lr_factor = recipe.schedule(step / (recipe.epochs * steps))
        return step

    def _validate(self) -> Metrics | None:
        if not self.data.validation:
            return None
        is_last = self._at.epoch + 1 == self.recipe.epochs
        found = self._predictions() if is_last or self._log._predictions.is_due else None

        def watch(metrics: Metrics, x: Any, labels: Array, outputs: Any) -> None:
            self._log._show(self.net, x, labels, outputs, found)
            _finite(metrics.loss, "the validation loss")
            self._save_if_due()

        metrics = validated(
            self.net,
            self.data,
            self.recipe.batch_size,
            self._shifted_by,
            watch,
            found.tally if found else None,
        )
        self._log._validated(metrics, found, self._world.size)
        return metrics

    def _save_if_due(self) -> None:
        if not self.folder:
            return
        is_due = time.monotonic() - self._saved_at >= self.recipe.save_every
        # The ranks' clocks and signals differ, so they go by the most urgent.
        urgency = max(gathered("saving", self._world, 2 * (self._interrupts.caught or 0) + is_due))
        if urgency:
            self.folder.save(self._checkpoint())
        if urgency > 1:
            self._interrupts.caught = urgency // 2
            self._display.line(f"interrupted, and saved after {self._where()}")
            gathered("stopping", self._world, 0)  # A rank that ends takes the others with it.
            raise _InterruptedError

    def _checkpoint(self) -> Checkpoint:
        state, training = (
            snapshot.joined(self.net, own)
            for own in (self.net.state_dict(), snapshot.capture(self.net))
        )
        for name, array in (state | training).items():
            _finite(float(np.abs(array).max(initial=0)), f"the largest value in {name}")
        if self.shift:
            self.shift.store(state, training)
        self._saved_at = time.monotonic()
        about = description_of(self.net.model), self.data.classes, self.data.preprocessing
        return Checkpoint(state, *about, self._at, self._settings, training, self._record)


def _finite(figure: float, name: str) -> float:
    if not math.isfinite(figure):
        raise NonFiniteError(
            f"fit: training diverged: {name} is {figure}; try a lower learning rate"
        )
    return figure
