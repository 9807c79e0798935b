"""Turning the results of steps and validations into events. It only watches, and runs nothing."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from plait.core.arrays import Array
from plait.core.notices import notify
from plait.graph import tree
from plait.nn.passes import is_channels_last
from plait.runtime.inputs import to_array
from plait.train.log.events import FORMAT, Events
from plait.train.log.layers import Update, layers_of
from plait.train.log.predictions import Findings
from plait.train.step.fused import StepResult
from plait.train.step.losses import is_cross_entropy
from plait.train.step.metrics import Metrics
from plait.train.step.network import Network
from plait.train.tasks.base import Scores

# A *look* is a costly record, of the layers or of the predictions. These are the share of the time
# that each kind may take, and the least seconds between two looks.
_SHARE, _PAUSE = 0.002, 2.0


def curves_of(metrics: Metrics, split: str) -> dict[str, float]:
    own = {"accuracy": metrics.accuracy, **metrics.scores}
    return {f"{name}: {split}": figure for name, figure in own.items() if figure is not None}


class _Allowance:
    """Spaces out a costly look. One that took t seconds is next due t / _SHARE later."""

    def __init__(self, subject: str) -> None:
        self._subject, self._due, self._spent = subject, 0.0, 0.0
        self._has_failed = False

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    @contextmanager
    def spending(self) -> Iterator[None]:
        """Times a part of a look. An error in it is only reported, so that training goes on."""
        start = time.monotonic()
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                notify(f"the log leaves out the {self._subject} of this model ({error!r})")
            self._has_failed = True
        self._spent += time.monotonic() - start

    def settle(self, more_seconds: float = 0) -> None:
        pause = max((self._spent + more_seconds) / _SHARE, _PAUSE)
        self._due, self._spent = time.monotonic() + pause, 0.0


class Recorder:
    """`step` counts the steps so far. Until `begin`, it writes nothing."""

    def __init__(self) -> None:
        self.events: Events | None = None
        self.step, self._plan, self._seconds = 0, 0, 0.0
        self._returned: float | None = None  # When the last step returned, if nothing ran since.
        self._update: Update | None = None
        self._layers, self.predictions = _Allowance("layers"), _Allowance("predictions")

    def begin(self, folder: Path, step: int, **about: Any) -> None:
        self.step = step
        opening = {"step": step, "kind": "run", "state": "running", "format": FORMAT}
        self.events = Events(folder, opening | about)

    def add(self, event: Mapping[str, Any]) -> None:
        if self.events:
            self.events.add({"step": self.step, **event})

    def before_step(self, net: Network) -> bool:
        """Whether to time the coming step kernel by kernel, for a look at the layers."""
        # Never the very first step, which compiles and touches its memory for the first time.
        is_fit = self.events and self._plan and net.optimizer and net.fused.next_step_updates
        if looks := bool(is_fit and self._layers.is_due):
            with self._layers.spending():
                self._update = Update(net)
        return looks

    def after_step(self, net: Network, result: StepResult) -> None:
        assert net.optimizer is not None
        now, plan, is_timed = time.perf_counter(), result.plan, result.times is not None
        # A GPU is still updating when the loss arrives, so time it from one return to the next.
        since = None if self._returned is None else now - self._returned
        seconds = result.seconds if net.device == "cpu" else since
        is_warm, self._plan = not plan or id(plan) == self._plan, id(plan) if plan else 0
        self.step, self._returned = self.step + 1, None if is_timed else now
        figures = {
            "loss": result.loss,
            "accuracy": result.accuracy,
            "learning rate": net.optimizer.lr * net.optimizer.lr_factor,
            "gradient norm": result.gradient_norm,
            "samples/s": result.samples / seconds if is_warm and seconds and not is_timed else None,
        }
        self.add({name: figure for name, figure in figures.items() if figure is not None})
        update, self._update, seconds = self._update, None, seconds or result.seconds
        if plan and result.times is not None:
            with self._layers.spending():
                self.add({"kind": "model", **layers_of(net, plan, result.times)})
                statistics = update.statistics() if update else []
                self.add({"kind": "statistics", "parameters": statistics})
            self._layers.settle(max(seconds - self._seconds, 0))  # What the timing itself cost.
        self._seconds = seconds

    def after_batch(
        self, net: Network, x: Any, target: Any, outputs: Any, found: Findings | None
    ) -> None:
        """Gives `found` the output of the first cross-entropy, or else of the first loss."""
        self._returned = None
        if not (self.events and found):
            return
        is_last = is_channels_last(net.model)

        def taken(array: Any, has_channels: bool = True) -> Array:
            host = to_array(array, "RunLog")
            return np.moveaxis(host, -1, 1) if is_last and has_channels and host.ndim > 2 else host

        with self.predictions.spending():
            pairs = [
                own for own in net.train_state.losses.pairs(outputs, target) if own[0] is not None
            ]
            loss, y, wanted = next((pair for pair in pairs if is_cross_entropy(pair[0])), pairs[0])
            if len(tree.leaves(y)) != 1 or len(tree.leaves(wanted)) != 1:
                return  # Only the loss knows which output goes with which target.
            wanted, made = tree.leaves(wanted)[0], taken(tree.leaves(y)[0], False)
            if made.ndim and len(wanted.shape):
                wanted = taken(wanted, len(wanted.shape) == made.ndim)
                found.add(lambda: taken(tree.leaves(x)[0]), wanted, made, loss)

    def after_validation(
        self, net: Network, metrics: Metrics, found: Findings | None, scores: Scores | None
    ) -> None:
        self.add({"loss: validation": metrics.loss} | curves_of(metrics, "validation"))
        ranks = net.train_state.world.size
        note = f"step {self.step:,}, the share of one rank in {ranks}"
        if found:
            with self.predictions.spending():
                for event in found.events(scores):
                    self.add(event | ({"note": note} if ranks > 1 else {}))
            self.predictions.settle()
