"""A run in progress, and what an observer of it is told."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from plait.core import showing
from plait.core.arrays import Array
from plait.core.layout import Shape
from plait.data.feeding.supply import Portion, Supply
from plait.dist.group import gathered
from plait.graph import tree
from plait.runtime import devices
from plait.runtime.inputs import to_array
from plait.train.loop.options import Criterion, FitOptions
from plait.train.loop.scoring import Evaluation, Judge, ScoredBatch
from plait.train.loop.taking import Taking
from plait.train.step.average import Average
from plait.train.step.fused import PLAIN_LOOK, StepLook, StepResult
from plait.train.step.metrics import Metrics, pooled
from plait.train.step.network import Network
from plait.train.step.state import Position
from plait.train.storage.sample_losses import SampleLosses
from plait.train.storage.shift import Shift
from plait.train.tasks.base import Task
from plait.train.use.predictor import tiler_for


@dataclass(frozen=True)
class Epoch:
    """One pass over the training images. `loss` is the mean of its steps' losses, by sample."""

    epoch: int
    loss: float
    samples_per_second: float
    validation: Metrics | None

    def __str__(self) -> str:
        validation = f"  validation {self.validation}" if self.validation else ""
        return f"loss {self.loss:.4f}{validation}  {self.samples_per_second:,.0f} samples/s"


class Epochs(list[Epoch]):
    """A list that prints a line for each epoch."""

    def __repr__(self) -> str:
        return "\n".join(f"epoch {own.epoch}  {own}" for own in self) or "[]"

    def _repr_html_(self) -> str:
        return showing.html(repr(self))


class Observer:
    """Watches a run of `fit`. Subclass it, and override the methods that you need."""

    def before_run(self, run: Run) -> None:
        """Called before the first step. A resumed run has been loaded by now."""

    def wants(self, run: Run, samples: int) -> StepLook:
        """What the next step, of so many samples, should find out beyond its usual result."""
        return PLAIN_LOOK

    def after_step(self, run: Run, result: StepResult) -> None: ...

    def after_validation_batch(self, run: Run, batch: ScoredBatch) -> None: ...

    def after_epoch(self, run: Run, epoch: Epoch) -> None:
        """Called once the epoch has been validated, and its checkpoints written."""

    def after_run(self, run: Run, error: BaseException | None) -> None:
        """Called however the run ends. The error, if there is one, is raised afterwards."""


@dataclass(eq=False, repr=False)
class Run:
    """A call of `fit`, as its observers see it. `epochs` lists the epochs that it has ended.

    `record` has the hashes of all images that the weights have trained on, and `settings` what a
    resumed run is compared with. `output` is the shape of one sample's output, if the task needs
    it. Unless the run `is_scored`, its loss gives the outputs a meaning that the task does not
    know.
    """

    net: Network
    data: Any
    supply: Supply
    taking: Taking
    task: Task
    options: FitOptions
    record: Array
    output: Shape | None
    is_scored: bool
    settings: dict[str, Any] = field(default_factory=dict)
    criterion: Criterion | None = None
    shift: Shift | None = None
    average: Average | None = None
    sample_losses: SampleLosses | None = None
    epochs: list[Epoch] = field(default_factory=Epochs)
    validation: Evaluation | None = None
    samples_per_second: float = 0.0
    is_stopping: bool = False
    has_stalled: bool = False  # Whether its patience has run out.

    def __repr__(self) -> str:
        return f"Run(after {self.where()})"

    @property
    def position(self) -> Position:
        return self.net.train_state.position

    @property
    def steps(self) -> int | None:
        """Of the whole run, if that is known beforehand."""
        return self.supply.steps and self.supply.steps * self.options.epochs

    @property
    def step(self) -> int:
        """How many steps the run has taken, including any before it was resumed."""
        return self.position.steps

    @property
    def is_complete(self) -> bool:
        return self.has_stalled or self.position.epoch >= self.options.epochs

    def stop(self) -> None:
        """Ends the run after this step. If that ends an epoch, the epoch is validated first."""
        self.is_stopping = True

    def confer(self, urgency: int = 0) -> int:
        """Returns the highest of the ranks' numbers. From then on all are stopping, if any was."""
        told = gathered("the next step", self.net.train_state.world, 2 * urgency + self.is_stopping)
        self.is_stopping = any(number % 2 for number in told)
        return max(told) // 2

    def batches(self) -> Iterator[Portion]:
        """The remaining batches of this epoch. It also starts the clock for the speed."""
        at = self.position
        self._first, self._began, self.samples_per_second = at.samples, time.perf_counter(), 0.0
        self._count = 0
        return self.taking.batches(self.supply.epoch(at.epoch + 1, at.batches))

    def take_step(self, portion: Portion, look: StepLook) -> StepResult:
        at, x, count = self.position, portion.x, portion.total
        target = self.taking.target(portion.target, self.task, self.output)
        self._set_rate(self.step)
        short = (self.supply.length or 0) % self.options.batch_size
        is_own = type(self.net).step is Network.step
        look = look._replace(sample_losses=self.sample_losses is not None)
        if short and is_own and not self.step and not self.net.train_state.ranks:
            self.net.fused.check_budget(x, target, short, look)
        result = self.net.step_in_full(x, target, look)
        if count != self._count or result.gradients:
            self._began += result.planning_seconds  # Compiling does not count against the speed.
        self._count, at.batches, at.steps = count, at.batches + 1, at.steps + 1
        at.samples, at.loss_sum = at.samples + count, at.loss_sum + result.loss * count
        if self.average and not self.net.train_state.gradients.steps:
            self.average.follow()
        if self.sample_losses and is_own and result.sample_losses is not None:
            self.sample_losses.add(portion.samples, result.sample_losses)
        if at.batches == self.supply.steps:  # A GPU is still updating when the loss arrives.
            devices.finish(self.net.device)
        self.samples_per_second = (at.samples - self._first) / (time.perf_counter() - self._began)
        return result

    def apply_waiting_gradients(self) -> None:
        """With `accumulate`, gradients left over at an epoch's end are applied at once."""
        if self.net.train_state.gradients.steps:
            self._set_rate(self.step - 1)
            self.net.update()
            if self.average:
                self.average.follow()

    def averaged(self, is_shown: bool = True) -> AbstractContextManager[None]:
        """Within it the network has the average of its weights, if any; or else its latest ones."""
        return self.average.showing(is_shown) if self.average else nullcontext()

    def validated(self, watch: Callable[[ScoredBatch], object] = lambda _: None) -> Evaluation:
        """Scores the network as it is. Its outputs lack the task's shift."""
        task, parts, supply = self.task, list[Metrics](), self.supply
        judge = Judge(
            task if self.is_scored else None, self.options.metrics, self.net.train_state.world
        )
        for portion in self.taking.batches(
            supply.validation(tiler_for(supply.preprocessing, self.net.model))
        ):
            target = self.taking.target(portion.target, task, self.output)
            metrics, outputs = self.net.evaluate_in_full(portion.x, target)
            parts.append(metrics)
            wanted = self.taking.in_layout(portion.target)
            watch(ScoredBatch(portion.x, wanted, outputs, metrics, portion.samples))
            # A rank without samples has run a stand-in, which must not count.
            judge.add(portion, self._real(outputs, len(portion.samples)))
        return judge.result(pooled(parts))

    def _real(self, outputs: Any, count: int) -> Any:
        if not (self.is_scored or self.options.metrics):
            return None
        arrays = tree.mapped(lambda y: to_array(y, "fit"), outputs)
        return self.task.shifted(tree.mapped(lambda y: y[:count] if y.ndim else y, arrays))

    def merit(self, validation: Evaluation) -> list[float]:
        """Higher is better. The loss breaks ties."""
        metrics, scores = validation
        own = self.criterion.merit(metrics) if self.criterion else scores.merit if scores else 0.0
        return [own, -metrics.loss]

    def end_epoch(self, validation: Evaluation | None) -> Epoch:
        at, self.validation = self.position, validation
        metrics, merit = (validation.metrics, self.merit(validation)) if validation else (None, [])
        epoch = Epoch(at.epoch + 1, at.loss_sum / at.samples, self.samples_per_second, metrics)
        is_best = not merit or merit > list(at.best_merit)
        best = (epoch.epoch, merit) if is_best else (at.best_epoch, at.best_merit)
        self.net.train_state.position = Position(epoch.epoch, 0, 0.0, *best, steps=at.steps)
        self.epochs.append(epoch)
        return epoch

    def where(self) -> str:
        at = self.position
        more = f" and {at.samples:,} samples" if at.samples else ""
        return f"{at.epoch} of {self.options.epochs} epochs{more}"

    def _set_rate(self, step: int) -> None:
        if (schedule := self.options.schedule) and self.net.optimizer and self.steps:
            self.net.optimizer.lr_factor = schedule(min(step / self.steps, 1))
