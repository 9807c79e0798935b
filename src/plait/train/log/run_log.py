"""The log that `plait monitor` and `plait report` show."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np

from plait.backends.steps import Times, timing
from plait.core import options
from plait.core.arrays import Array
from plait.core.errors import DataError, InvalidArgument
from plait.core.files import as_path
from plait.core.notices import notify
from plait.graph import tree
from plait.nn.passes import is_channels_last
from plait.runtime.inputs import to_array
from plait.train import aside
from plait.train.log.events import EVENTS, FORMAT, Events, last_step
from plait.train.log.layers import Update, layers_of
from plait.train.log.pictures import picture
from plait.train.log.predictions import Predictions
from plait.train.metrics import Metrics, ignored_by, is_cross_entropy
from plait.train.network import Network

_RESERVED = ("step", "time", "kind")
_MOST_IMAGES, _LARGEST_SIDE = 64, 1024
# The share of the time that each kind of closer look may take, and the least seconds between two.
_SHARE, _PAUSE = 0.002, 2.0


def figures_of(metrics: Metrics, split: str) -> dict[str, float | None]:
    """By the names of their curves."""
    balanced = metrics.balanced_accuracy if metrics.mean_iou is None else None
    own = {
        "accuracy": metrics.accuracy,
        "balanced accuracy": balanced,
        "mean IoU": metrics.mean_iou,
    }
    return {f"{name}: {split}": figure for name, figure in own.items() if figure is not None}


class _Allowance:
    """A look that took t seconds is next due t / _SHARE later."""

    def __init__(self, subject: str) -> None:
        self._subject, self._due, self._spent = subject, 0.0, 0.0
        self._has_failed = False

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    @contextmanager
    def spending(self) -> Iterator[None]:
        """A model that the look cannot make sense of must still train."""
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


class RunLog:
    """Records a run in `folder`; with None, as for all ranks but the first, nowhere.

    `steps` is how many the run will have, for its progress. A log that is there already needs
    `resume`, which goes on from its last step, or `overwrite`.

    What is logged belongs to the latest step unless it names another. Logging a step again replaces
    it and the later ones of that name.
    """

    def __init__(
        self,
        folder: str | PathLike[str] | None,
        *,
        steps: int | None = None,
        resume: bool = False,
        overwrite: bool = False,
    ) -> None:
        total = None if steps is None else options.integer("RunLog", "steps", steps)
        if options.flag("RunLog", "resume", resume) & options.flag(
            "RunLog", "overwrite", overwrite
        ):
            raise InvalidArgument("RunLog: a log can be resumed or overwritten, not both")
        self._events: Events | None = None
        self._replaced: list[Path] = []
        self._step, self._is_open, self._plan, self._seconds = 0, True, 0, 0.0
        self._returned: float | None = None  # When a step did that a GPU may not have finished.
        self._layers, self._predictions = _Allowance("layers"), _Allowance("predictions")
        if folder is None:
            return
        path = as_path("RunLog", folder)
        if os.path.lexists(path / EVENTS) and not (resume or overwrite):
            raise DataError(
                f"{path}: it already holds a log; resume it, overwrite it, or choose another folder"
            )
        with suppress(OSError):  # Opening it says what is wrong.
            if overwrite and os.path.lexists(path / EVENTS):
                self._replaced = [aside.set_aside(path, {EVENTS: path / EVENTS}, {})]
        self._begin(path, last_step(path) if resume else 0, steps=total)

    def _begin(self, folder: Path, step: int, **about: Any) -> None:
        self._step = step
        opening = {"step": step, "kind": "run", "state": "running", "format": FORMAT}
        self._events = Events(folder, opening | about)

    def step(self, net: Network, x: Any, target: Any) -> float:
        """`net.step`, logged with its accuracy, learning rate and speed.

        Now and then it also logs the layers, with their times, weights and gradients.
        """
        self._check("step", net)
        # The first step with a plan compiles it, and touches its memory for the first time.
        updates = net._accumulator.steps + 1 >= net._steps_per_update
        looks = self._events and self._plan and net.optimizer and updates and self._layers.is_due
        update = None
        if looks:
            with self._layers.spending():
                update = Update(net)
        watch: AbstractContextManager[Times] = timing() if looks else nullcontext([])
        start = time.perf_counter()
        with watch as times:
            metrics, plan = net._scored_step(x, target)
        end, self._step = time.perf_counter(), self._step + 1
        # A GPU goes on after the loss has come, so a whole step lies between two returns.
        began = start if net.device == "cpu" else self._returned
        seconds, self._returned = end - (began or start), None if looks else end
        assert net.optimizer is not None
        figures = {"loss": metrics.loss, "accuracy": metrics.accuracy}
        figures["learning rate"] = net.optimizer.lr * net.optimizer.lr_factor
        figures["gradient norm"] = net.gradient_norm
        is_warm, self._plan = not plan or id(plan) == self._plan, id(plan) if plan else 0
        figures["samples/s"] = (
            metrics.samples / seconds if is_warm and began and not looks else None
        )
        self._scalars(figures)
        if looks and plan:
            with self._layers.spending():
                self._add({"kind": "model", **layers_of(net, plan, times)})
                self._add(
                    {"kind": "statistics", "parameters": update.statistics() if update else []}
                )
            self._layers.settle(max(seconds - self._seconds, 0))  # It ran kernel by kernel.
        self._seconds = seconds
        return metrics.loss

    def evaluate(
        self, net: Network, x: Any, target: Any, *, classes: Sequence[str] = ()
    ) -> Metrics:
        """`net.evaluate`, logged as validation, with predictions or reconstructions."""
        self._check("evaluate", net)
        found = Predictions(list(map(str, classes)), lambda images: images)
        metrics, outputs = net._evaluate(x, target, with_outputs=True)
        self._show(net, x, target, outputs, found)
        self._validated(metrics, found, net._world.size)
        return metrics

    def scalar(self, name: str, value: Any, *, step: int | None = None) -> None:
        """A point on the curve `name`. Names that agree up to a colon share a chart."""
        if (name := self._checked_name("scalar", name)) in _RESERVED:
            raise InvalidArgument(f"RunLog.scalar: the names {', '.join(_RESERVED)} are taken")
        try:
            number = float(value.__float__())
        except (AttributeError, TypeError, ValueError, OverflowError):
            raise InvalidArgument(
                f"RunLog.scalar: {name} is {value!r}; expected a number"
            ) from None
        self._add({name: number}, step)

    def images(
        self, name: str, images: Any, *, captions: Sequence[str] = (), step: int | None = None
    ) -> None:
        """Up to 64 of (1 or 3, H, W): bytes or numbers from 0 to 1. Others are stretched."""
        who, name = "RunLog.images", self._checked_name("images", name)
        batch = to_array(images, who)
        batch = batch[None] if batch.ndim == 3 else batch
        if (
            batch.ndim != 4
            or batch.shape[1] not in (1, 3)
            or not batch.size
            or len(batch) > _MOST_IMAGES
        ):
            raise InvalidArgument(
                f"{who}: {name} has shape {batch.shape}; it must be (N, 1 or 3, H, W), with N "
                f"from 1 to {_MOST_IMAGES}"
            )
        if isinstance(captions, str) or len(captions) not in (0, len(batch)):
            raise InvalidArgument(f"{who}: captions must be a list of {len(batch)} texts")
        if self._events:
            texts = list(map(str, captions)) or [""] * len(batch)
            shown = [picture(x, _LARGEST_SIDE, text) for x, text in zip(batch, texts, strict=True)]
            self._add({"kind": "images", "name": name, "images": shown}, step)

    def text(self, name: str, text: object, *, step: int | None = None) -> None:
        """It is shown as it is, never as markup."""
        self._add(
            {"kind": "text", "name": self._checked_name("text", name), "text": str(text)}, step
        )

    def close(self) -> None:
        self._end("finished")

    def __enter__(self) -> RunLog:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if isinstance(error, Exception):
            self._end("failed", message=str(error) or type(error).__name__)
        self._end("finished" if error is None else "interrupted")

    def _check(self, method: str, net: Any) -> None:
        if not isinstance(net, Network):
            raise InvalidArgument(f"RunLog.{method}: got {type(net).__name__}; expected a Network")
        self._checked_name(method, method)

    def _checked_name(self, method: str, name: Any) -> str:
        if not self._is_open:
            raise InvalidArgument(f"RunLog.{method}: the log is closed")
        if not isinstance(name, str) or not name:
            raise InvalidArgument(f"RunLog.{method}: name is {name!r}; it must be text")
        return name

    def _add(self, event: Mapping[str, Any], step: int | None = None) -> None:
        step = self._step if step is None else options.integer("RunLog", "step", step, 0, 2**53)
        if self._events:
            self._events.add({"step": step, **event})

    def _scalars(self, figures: Mapping[str, float | None]) -> None:
        self._add({name: figure for name, figure in figures.items() if figure is not None})

    def _end(self, state: str, **details: Any) -> None:
        if self._is_open:
            self._add({"kind": "run", "state": state, **details})
            aside.discard(self._replaced if state == "finished" else ())
        self._is_open = False
        if self._events:
            self._events.close()

    def _show(
        self, net: Network, x: Any, target: Any, outputs: Any, found: Predictions | None
    ) -> None:
        self._returned = None
        if not (self._events and found):
            return
        is_last = is_channels_last(net.model)

        def taken(array: Any, has_channels: bool = True) -> Array:
            host = to_array(array, "RunLog")
            return np.moveaxis(host, -1, 1) if is_last and has_channels and host.ndim > 2 else host

        with self._predictions.spending():
            pairs = [pair for pair in net._objective.pairs(outputs, target) if pair[0] is not None]
            loss, y, wanted = next((pair for pair in pairs if is_cross_entropy(pair[0])), pairs[0])
            if len(tree.leaves(y)) != 1 or len(tree.leaves(wanted)) != 1:
                return  # Only the loss knows which goes with which.
            wanted, made = tree.leaves(wanted)[0], taken(tree.leaves(y)[0], False)
            if made.ndim and len(wanted.shape):
                wanted = taken(wanted, len(wanted.shape) == made.ndim)
                found.add(lambda: taken(tree.leaves(x)[0]), wanted, made, ignored_by(loss))

    def _validated(self, metrics: Metrics, found: Predictions | None, ranks: int) -> None:
        self._scalars({"loss: validation": metrics.loss} | figures_of(metrics, "validation"))
        note = (
            {"note": f"step {self._step:,}, the share of one rank in {ranks}"} if ranks > 1 else {}
        )
        if found:
            with self._predictions.spending():
                for event in found.events():
                    self._add(event | note)
            self._predictions.settle()
