"""Turning the results of steps and validations into events. It only watches, and runs nothing."""

from __future__ import annotations

import time
from collections import deque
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
from plait.train.log.layers import Update, layers_of, median_of
from plait.train.log.predictions import Findings
from plait.train.step.fused import PLAIN_LOOK, StepLook, StepResult
from plait.train.step.losses import is_cross_entropy
from plait.train.step.metrics import Metrics
from plait.train.step.network import Network

# A *look* is a costly record, of the layers or of the predictions. These are the share of the time
# that each kind may take, and the least seconds between two looks.
_SHARE, _PAUSE = 0.002, 2.0
# A look at the layers takes the gradients of one step, and the times of that and some more. The
# log has the median of the latest times.
_TIMED_STEPS, _KEPT_TIMES = 5, 15


def curves_of(metrics: Metrics, split: str) -> dict[str, float]:
    own = {"loss": metrics.loss, "accuracy": metrics.accuracy, **metrics.scores}
    return {f"{name}: {split}": figure for name, figure in own.items() if figure is not None}


def share_of(net: Network) -> dict[str, str]:
    """The note for what only this rank's samples have gone into."""
    ranks = net.train_state.world.size
    return {"note": f"the share of one rank in {ranks}"} if ranks > 1 else {}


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

    def hurry(self) -> None:
        self._due = 0.0

    def charge(self, seconds: float) -> None:
        self._spent += max(seconds, 0)

    def settle(self) -> None:
        pause = max(self._spent / _SHARE, _PAUSE)
        self._due, self._spent = time.monotonic() + pause, 0.0


class Recorder:
    """`step` counts the steps so far. Until `begin`, it writes nothing."""

    def __init__(self) -> None:
        self.events: Events | None = None
        self.step, self._plan, self._seconds = 0, 0, 0.0
        self._returned: float | None = None  # When the last step returned, if nothing ran since.
        self._update: Update | None = None
        self._steps: int | None = None
        self._times = deque[dict[str, Any]](maxlen=_KEPT_TIMES)
        self._samples = self._timed = 0  # Those of the last step; and the steps of this look.
        self._layers, self.predictions = _Allowance("layers"), _Allowance("predictions")

    def begin(self, folder: Path, step: int, **about: Any) -> None:
        self.step, self._steps = step, about.get("steps")
        opening = {"step": step, "kind": "run", "state": "running", "format": FORMAT}
        self.events = Events(folder, opening | about)

    def add(self, event: Mapping[str, Any]) -> None:
        if self.events:
            self.events.add({"step": self.step, **event})

    def before_step(self, net: Network, samples: int) -> StepLook:
        """What to find out from the coming step, which has so many samples."""
        if self._steps == self.step + _TIMED_STEPS + 1:  # One more look shows how the run ends.
            self._layers.hurry()
        # Never the very first step, which compiles and touches its memory for the first time; nor
        # an epoch's short last batch, which would need a plan of its own.
        is_usual, self._samples = samples >= self._samples, samples
        if not (self._layers.is_due and is_usual and self.events and self._plan):
            return PLAIN_LOOK
        if not (net.optimizer and net.fused.next_step_updates):
            return PLAIN_LOOK
        if self._timed:
            return StepLook(times=True)
        with self._layers.spending():
            self._update = Update(net)
        return StepLook(times=True, gradients=True)

    def after_step(self, net: Network, result: StepResult) -> None:
        assert net.optimizer is not None
        now, plan, is_timed = time.perf_counter(), result.plan, result.times is not None
        # A GPU is still updating when the loss arrives, so time it from one return to the next.
        since = None if self._returned is None else now - self._returned
        seconds = result.seconds if net.device == "cpu" else since
        is_warm, self._plan = not plan or id(plan) == self._plan, id(plan) if plan else 0
        self.step, self._returned = self.step + 1, None if is_timed else now
        figures = {
            "step": self.step,
            "loss": result.loss,
            "accuracy": result.accuracy,
            "learning rate": net.optimizer.rate,
            "gradient norm": result.gradient_norm,
            "samples/s": result.samples / seconds if is_warm and seconds and not is_timed else None,
        }
        if self.events:
            self.events.add({name: x for name, x in figures.items() if x is not None})
        if is_timed:
            self._look_into(net, result)
        elif is_warm:
            self._seconds = seconds or result.seconds

    def _look_into(self, net: Network, result: StepResult) -> None:
        update, self._update, is_first = self._update, None, not self._times
        self._timed = (self._timed + 1) % _TIMED_STEPS
        if self._seconds:  # What looking has added to the step. The first plan is made only once.
            self._layers.charge(result.seconds - self._seconds - result.planning_seconds * is_first)
        with self._layers.spending():
            if result.plan and result.times is not None:
                self._times.append(layers_of(net, result.plan, result.times))
                if len(self._times) < _TIMED_STEPS or not self._timed:
                    self.add({"kind": "model", **median_of(self._times)})
            if update:
                found = update.statistics(result.gradients or {})
                self.add({"kind": "statistics", "parameters": found})
        if not self._timed:
            self._layers.settle()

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

    def after_validation(self, metrics: Metrics) -> None:
        self.add(curves_of(metrics, "validation"))
