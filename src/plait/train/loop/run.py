"""A run in progress, and what an observer of it is told."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from plait.core.arrays import Array
from plait.core.layout import ceil_div
from plait.data import Dataset
from plait.data.split import epoch_batches
from plait.dist.group import gathered
from plait.runtime import devices
from plait.train.loop.options import FitOptions
from plait.train.loop.scoring import Evaluation, ScoredBatch, as_taken
from plait.train.step.fused import StepResult
from plait.train.step.metrics import Metrics
from plait.train.step.network import Network
from plait.train.step.state import Position
from plait.train.storage.shift import Shift
from plait.train.tasks.base import Task


@dataclass(frozen=True)
class Epoch:
    """One pass over the training images. `loss` is the mean of its steps' losses, by sample."""

    epoch: int
    loss: float
    samples_per_second: float
    validation: Metrics | None

    def __str__(self) -> str:
        parts = [f"loss {self.loss:.4f}"]
        if own := self.validation:
            parts.append(f"validation loss {own.loss:.4f}")
            parts += [f"{title} {figure:.2%}" for title, figure in own.scores.items()]
        return "  ".join([*parts, f"{self.samples_per_second:,.0f} samples/s"])


class Observer:
    """Watches a run of `fit`. Subclass it, and override the methods that you need."""

    def before_run(self, run: Run) -> None:
        """Called before the first step. A resumed run has been loaded by now."""

    def wants_times(self, run: Run) -> bool:
        """Whether the next step should be timed kernel by kernel."""
        return False

    def after_step(self, run: Run, result: StepResult) -> None: ...

    def after_validation_batch(self, run: Run, batch: ScoredBatch) -> None: ...

    def after_epoch(self, run: Run, epoch: Epoch) -> None:
        """Called once the epoch has been validated, and its checkpoints written."""

    def after_run(self, run: Run, error: BaseException | None) -> None:
        """Called however the run ends. The error, if there is one, is raised afterwards."""


@dataclass(eq=False)
class Run:
    """A call of `fit`, as its observers see it. `epochs` lists the epochs that it has ended.

    `record` has the hashes of all images that the weights have trained on, and `settings` what a
    resumed run is compared with.
    """

    net: Network
    data: Dataset
    task: Task
    options: FitOptions
    record: Array
    settings: dict[str, Any]
    shift: Shift | None
    epochs: list[Epoch] = field(default_factory=list)
    validation: Evaluation | None = None
    samples_per_second: float = 0.0
    is_stopping: bool = False
    has_stalled: bool = False  # Whether its patience has run out.

    @property
    def position(self) -> Position:
        return self.net.train_state.position

    @property
    def steps_per_epoch(self) -> int:
        return ceil_div(len(self.data.train), self.options.batch_size)

    @property
    def step(self) -> int:
        """How many steps the run has taken, including any before it was resumed."""
        at = self.position
        return at.epoch * self.steps_per_epoch + ceil_div(at.samples, self.options.batch_size)

    @property
    def is_complete(self) -> bool:
        return self.has_stalled or self.position.epoch >= self.options.epochs

    def stop(self) -> None:
        """Ends the run after this step. If that ends an epoch, the epoch is validated first."""
        self.is_stopping = True

    def agrees_to_stop(self) -> bool:
        """All ranks call it, and it is true for all if any has been asked to stop."""
        self.is_stopping = any(
            gathered("the next step", self.net.train_state.world, self.is_stopping)
        )
        return self.is_stopping

    def batches(self) -> Iterator[tuple[Any, Array]]:
        """The remaining batches of this epoch. It also starts the clock for the speed."""
        own, at = self.options, self.position
        shuffled = epoch_batches(
            self.data.train,
            own.batch_size,
            self.data.preprocessing,
            own.augmentation,
            seed=own.seed,
            epoch=at.epoch + 1,
            start=at.samples,
            group=self.net.train_state.world,
        )
        self._first, self._began, self.samples_per_second = at.samples, time.perf_counter(), 0.0
        return as_taken(self.net, shuffled)

    def take_step(self, x: Any, target: Array, *, timed: bool) -> StepResult:
        at, size = self.position, len(self.data.train)
        count = min(self.options.batch_size, size - at.samples)
        self._set_rate(self.step)
        short, is_own = size % self.options.batch_size, type(self.net).step is Network.step
        if short and is_own and not self.step and not self.net.train_state.ranks:
            self.net.fused.check_budget(x, target, short)
        result = self.net.step_in_full(x, target, timed=timed)
        if count != self.options.batch_size or at.samples == self._first:
            self._began += result.planning_seconds  # Compiling does not count against the speed.
        at.samples, at.loss_sum = at.samples + count, at.loss_sum + result.loss * count
        if at.samples == size:  # A GPU is still updating when the loss arrives.
            devices.finish(self.net.device)
        self.samples_per_second = (at.samples - self._first) / (time.perf_counter() - self._began)
        return result

    def apply_waiting_gradients(self) -> None:
        """With `accumulate`, gradients left over at an epoch's end are applied at once."""
        if self.net.train_state.gradients.steps:
            self._set_rate(self.step - 1)
            self.net.update()

    def end_epoch(self, validation: Evaluation | None) -> Epoch:
        at, self.validation = self.position, validation
        metrics, merit = (validation.metrics, validation.merit) if validation else (None, [])
        epoch = Epoch(at.epoch + 1, at.loss_sum / at.samples, self.samples_per_second, metrics)
        is_best = not merit or merit > list(at.best_merit)
        best = (epoch.epoch, merit) if is_best else (at.best_epoch, at.best_merit)
        self.net.train_state.position = Position(epoch.epoch, 0, 0.0, *best)
        self.epochs.append(epoch)
        return epoch

    def where(self) -> str:
        at = self.position
        more = f" and {at.samples:,} samples" if at.samples else ""
        return f"{at.epoch} of {self.options.epochs} epochs{more}"

    def _set_rate(self, step: int) -> None:
        if (schedule := self.options.schedule) and self.net.optimizer:
            steps = self.options.epochs * self.steps_per_epoch
            self.net.optimizer.lr_factor = schedule(step / steps)
