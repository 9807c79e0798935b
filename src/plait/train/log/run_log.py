"""The log that `plait monitor` and `plait report` show."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from plait.core import options
from plait.core.errors import DataError, InvalidArgument
from plait.core.files import as_path
from plait.runtime.inputs import to_array
from plait.train.log.events import last_step
from plait.train.log.pictures import picture
from plait.train.log.predictions import Findings
from plait.train.log.recorder import Recorder, share_of
from plait.train.step.metrics import Metrics
from plait.train.step.network import Network
from plait.train.storage import aside
from plait.train.storage.run_folder import EVENTS
from plait.train.tasks.base import are_images

_RESERVED = ("step", "time", "kind")
_MOST_IMAGES, _LARGEST_SIDE = 64, 1024


class RunLog:
    """Records a run in `folder`. With None it writes nothing, which suits all ranks but the first.

    `steps` is how many the run will have, for its progress. A log that is there already needs
    `resume`, which goes on from its last step, or `overwrite`.

    An entry belongs to the latest step, unless `step` is given. Logging a name again at an earlier
    or equal step replaces that name's entries from there on.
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
        resume = options.flag("RunLog", "resume", resume)
        overwrite = options.flag("RunLog", "overwrite", overwrite)
        if resume and overwrite:
            raise InvalidArgument("RunLog: a log can be resumed or overwritten, not both")
        self.recorder, self._replaced, self._is_open = Recorder(), list[Path](), True
        if folder is None:
            return
        path = as_path("RunLog", folder)
        if os.path.lexists(path / EVENTS) and not (resume or overwrite):
            raise DataError(
                f"{path}: it already holds a log; resume it, overwrite it, or choose another folder"
            )
        with suppress(OSError):  # `begin` reports a folder that cannot be written.
            if overwrite and os.path.lexists(path / EVENTS):
                self._replaced = [aside.set_aside(path, {EVENTS: path / EVENTS}, {})]
        self.recorder.begin(path, last_step(path) if resume else 0, steps=total)

    def step(self, net: Network, x: Any, target: Any) -> float:
        """`net.step`, logged with its accuracy, learning rate and speed.

        Now and then it also logs the layers, with their times, weights and gradients.
        """
        self._check("step", net)
        samples = math.prod(getattr(x[0] if isinstance(x, tuple) and x else x, "shape", ())[:1])
        result = net.step_in_full(x, target, self.recorder.before_step(net, samples))
        self.recorder.after_step(net, result)
        return result.loss

    def evaluate(
        self, net: Network, x: Any, target: Any, *, classes: Sequence[str] = ()
    ) -> Metrics:
        """`net.evaluate`, logged as validation, with predictions or reconstructions."""
        self._check("evaluate", net)
        found = Findings(list(map(str, classes)), lambda images: images)
        metrics, outputs = net.evaluate_in_full(x, target)
        self.recorder.after_batch(net, x, target, outputs, found)
        self.recorder.after_validation(metrics)
        with self.recorder.predictions.spending():
            for event in found.events() if self.recorder.events else ():
                self.recorder.add(event | {"split": "validation"} | share_of(net))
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
        if not are_images(batch) or len(batch) > _MOST_IMAGES:
            raise InvalidArgument(
                f"{who}: {name} has shape {batch.shape}; it must be (N, 1 or 3, H, W), with N "
                f"from 1 to {_MOST_IMAGES}"
            )
        if isinstance(captions, str) or len(captions) not in (0, len(batch)):
            raise InvalidArgument(f"{who}: captions must be a list of {len(batch)} texts")
        if self.recorder.events:
            texts = list(map(str, captions)) or [""] * len(batch)
            shown = [picture(x, _LARGEST_SIDE, text) for x, text in zip(batch, texts, strict=True)]
            self._add({"kind": "images", "name": name, "images": shown}, step)

    def text(self, name: str, text: object, *, step: int | None = None) -> None:
        """Logs a text, which is shown as it is, never as markup."""
        name = self._checked_name("text", name)
        self._add({"kind": "text", "name": name, "text": str(text)}, step)

    def close(self) -> None:
        self.end("finished")

    def __enter__(self) -> RunLog:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self.end("finished" if error is None else "interrupted", error)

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

    def _add(self, event: dict[str, Any], step: int | None = None) -> None:
        if step is not None:
            event["step"] = options.integer("RunLog", "step", step, 0, 2**53)
        self.recorder.add(event)

    def end(self, state: str, error: BaseException | None = None) -> None:
        event = {"kind": "run", "state": state}
        if isinstance(error, Exception):
            event |= {"state": "failed", "message": str(error) or type(error).__name__}
        if self._is_open:
            self._add(event)
            aside.discard(self._replaced if state == "finished" else ())
        self._is_open = False
        if self.recorder.events:
            self.recorder.events.close()
