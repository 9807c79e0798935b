"""The training loop."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike

import numpy as np

from plait.core import options
from plait.core.arrays import Array
from plait.core.errors import InvalidArgument, NonFiniteError
from plait.core.files import as_path
from plait.core.layout import ceil_div, channels_last
from plait.core.seeding import as_seed
from plait.data.dataset import Dataset, Preprocessing, Split
from plait.models.registry import description_of
from plait.nn.passes import is_channels_last
from plait.optim import Optimizer
from plait.optim.schedules import Schedule, check_schedule
from plait.train.checkpoint import Checkpoint
from plait.train.metrics import Metrics
from plait.train.network import Network
from plait.train.progress import Display
from plait.train.run_folder import RunFolder

EVALUATION_BATCH = 250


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
            if self.validation.accuracy is not None:
                scores += f"  accuracy {self.validation.accuracy:.2%}"
        return f"loss {self.loss:.4f}{scores}  {self.samples_per_second:,.0f} samples/s"

    @property
    def merit(self) -> float:
        """Higher is better. Without a validation split all epochs tie, and the later one wins."""
        if self.validation is None:
            return 0.0
        return (
            -self.validation.loss if self.validation.accuracy is None else self.validation.accuracy
        )


def fit(
    net: Network,
    data: Dataset,
    *,
    epochs: int,
    batch_size: int = 128,
    schedule: Schedule | None = None,
    seed: int = 0,
    out: str | PathLike[str] | None = None,
    progress: bool = True,
) -> list[Epoch]:
    """Trains `net` on shuffled batches, and returns a record of each epoch.

    `schedule` scales the optimiser's rate, and `seed` fixes the order of the samples. With `out`,
    the log and the last and best checkpoints go to that folder, which must not hold a run yet.
    """
    if not isinstance(net, Network) or net.optimizer is None:
        raise InvalidArgument("fit: net must be a plait.Network with an optimizer")
    if not isinstance(data, Dataset):
        raise InvalidArgument(f"fit: data is {type(data).__name__}; expected plait.data.Dataset")
    if schedule is not None:
        check_schedule("fit", "schedule", schedule)
    run = _Run(
        net,
        net.optimizer,
        data,
        options.integer("fit", "epochs", epochs),
        options.integer("fit", "batch_size", batch_size),
        schedule,
        as_seed("fit", "seed", seed),
        Display(epochs * len(data.train), enabled=progress),
        None if out is None else RunFolder(as_path("fit", out)),
    )
    return run.train()


def score(
    net: Network, split: Split, preprocessing: Preprocessing, batch_size: int = EVALUATION_BATCH
) -> Metrics:
    """The metrics of a whole split."""
    parts = [
        net.evaluate(x, labels) for x, labels in _batches(net, split, batch_size, preprocessing)
    ]
    loss = math.fsum(part.loss * part.samples for part in parts) / len(split)
    if parts[0].accuracy is None:
        return Metrics(loss, None, len(split))
    hits = sum(round((part.accuracy or 0) * part.samples) for part in parts)
    return Metrics(loss, hits / len(split), len(split))


def _batches(
    net: Network, split: Split, size: int, preprocessing: Preprocessing, order: Array | None = None
) -> Iterator[tuple[Array, Array]]:
    """In the axis order that the model takes."""
    is_last = is_channels_last(net.model)
    for x, labels in split.batches(size, preprocessing, order):
        yield x.transpose(channels_last(x.ndim)) if is_last else x, labels


@dataclass
class _Run:
    net: Network
    optimizer: Optimizer
    data: Dataset
    epochs: int
    batch_size: int
    schedule: Schedule | None
    seed: int
    display: Display
    folder: RunFolder | None

    def train(self) -> list[Epoch]:
        history: list[Epoch] = []
        factor = self.optimizer.lr_factor
        try:
            with self.display.live():
                for number in range(1, self.epochs + 1):
                    history.append(self._epoch(number))
                    self.display.line(f"epoch {number}/{self.epochs}  {history[-1]}")
                    self._save(history)
        finally:
            self.optimizer.lr_factor = factor
            if self.folder:
                self.folder.release_if_empty()
        return history

    def _epoch(self, number: int) -> Epoch:
        train, preprocessing = self.data.train, self.data.preprocessing
        order = np.random.default_rng([self.seed, number]).permutation(len(train))
        steps = ceil_div(len(train), self.batch_size)
        seen, total, seconds, mark = 0, 0.0, 0.0, time.perf_counter()
        batches = _batches(self.net, train, self.batch_size, preprocessing, order)
        for step, (x, labels) in enumerate(batches, (number - 1) * steps):
            if self.schedule:
                self.optimizer.lr_factor = self.schedule(step / (self.epochs * steps))
            # Compiling a new batch size does not count against the speed.
            if len(x) != self.batch_size or not seen:
                start = time.perf_counter()
                self.net.plan(x, labels)
                mark += time.perf_counter() - start
            loss = self.net.step(x, labels)
            self._check(loss, f"the loss of step {step + 1}")
            seen, total, seconds = seen + len(x), total + loss * len(x), time.perf_counter() - mark
            self.display.advance(
                f"epoch {number}/{self.epochs}", len(x), seen / seconds, total / seen
            )
        if self.net._accumulator.steps:
            self.net.update()  # An epoch's last few steps do not wait for the next one's.
        validation = self.data.validation and score(
            self.net, self.data.validation, preprocessing, self.batch_size
        )
        return Epoch(number, total / seen, seen / seconds, validation or None)

    def _check(self, figure: float, name: str) -> None:
        if not math.isfinite(figure):
            raise NonFiniteError(
                f"fit: training diverged: {name} is {figure}; try a lower learning rate"
            )

    def _save(self, history: list[Epoch]) -> None:
        if not self.folder:
            return
        model, latest = self.net.model, history[-1]
        state = self.net.state_dict()
        for name, array in state.items():
            self._check(float(np.abs(array).max(initial=0)), f"the largest value in {name}")
        checkpoint = Checkpoint(
            state, description_of(model), self.data.classes, self.data.preprocessing, latest.epoch
        )
        self.folder.save(checkpoint, is_best=all(latest.merit >= e.merit for e in history))
        self.folder.log(dataclasses.asdict(latest))
