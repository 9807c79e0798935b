"""A run as its events tell it. Whatever cannot be understood is counted and skipped."""

import itertools
import os
import re
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from plait.monitor.columns import ASIDE, columns
from plait.monitor.following import Follower
from plait.monitor.series import Series
from plait.monitor.shapes import checked
from plait.train.log.events import FORMAT
from plait.train.storage.run_folder import EVENTS, LOG
from plait.train.tasks import TASKS
from plait.train.tasks.base import as_key

EPOCH_MEAN = "loss: epoch mean"
# Of one name's images, texts and statistics, this many are kept, evenly spread.
_KEPT = 16
_MOST_SERIES = 500
_SCORES = {"loss": "loss"} | {as_key(x): x for task in TASKS.values() for x in task.titles}
# The first release gave the split and the epoch of its final results only in words.
_FIRST_NOTE = re.compile(r"(test|validation) split, epoch (\d{1,9})")
_GALLERIES = "predictions", "worst mistakes", "reconstructions"
# Every change to any run has a number of its own, which no restart of the monitor repeats.
_versions = itertools.count(time.time_ns() // 1000)


class WatchedRun:
    """`clock` has the time of each step. At each epoch's last step, `epochs` has its number, and
    `best` that of the best so far. A log that `is_by_epoch` has epochs in place of steps.

    `sittings` has the time of each start or resume, with the seconds that had been spent before it.
    `version` changes with the `histories`, and `revision` with anything.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name, self.is_by_epoch = folder, name, False
        self._follow()

    def _follow(self) -> None:
        self.log = Follower(self.folder / (LOG if self.is_by_epoch else EVENTS), self._forget)
        self._forget()

    def _forget(self) -> None:
        self.scalars: dict[str, Series] = defaultdict(Series)
        self.machine: dict[str, Series] = defaultdict(Series)
        self.clock, self.epochs, self.best = Series(), Series(), Series()
        self.histories: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
        self.about: dict[str, Any] = {}
        self.sittings: list[tuple[float, float]] = []
        self.problem, self._lacks_epochs = "", False
        self.version = self.revision = next(_versions)

    def refresh(self) -> None:
        """Reads what has been added to the events, or to the log of epochs if there are none."""
        if self.is_by_epoch == os.path.lexists(self.folder / EVENTS):
            self.is_by_epoch = not self.is_by_epoch
            self._follow()
        before = self.revision
        for events in filter(None, self.log.added()):
            self._take(
                [x for own in events for x in _from_epoch(own)] if self.is_by_epoch else events
            )
            self.revision = next(_versions)
        if self._lacks_epochs and self.revision != before:
            self._add_the_epochs()

    def _take(self, events: list[Any]) -> None:
        """For speed, lines with the same keys are turned into columns together."""
        alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
        end = 0
        for keys, stretch in itertools.groupby(map(tuple, events)):
            start, end = end, end + len(list(stretch))
            if "kind" not in keys:
                alike[keys] += range(start, end)
                continue
            for event in events[start:end]:
                if event["kind"] == "run":  # This event needs the earlier steps in the curves.
                    self._extend(alike, events)
                self._note(event)
        self._extend(alike, events)

    def _extend(self, alike: dict[tuple[str, ...], list[int]], events: list[Any]) -> None:
        """Adds the events that `alike` lists to the curves, and empties `alike`."""
        points, damaged = columns(alike, events)
        self.log.damaged += damaged
        alike.clear()
        for (axis, name), (x, y) in points.items():
            curves = self.machine if axis == "time" else self.scalars
            if name == "time":
                if axis != ASIDE or "loss" not in self.scalars:
                    self.clock.extend(x, y)
            elif name in curves or len(curves) < _MOST_SERIES:
                curves[name].extend(x, y)

    def _note(self, found: dict[str, Any]) -> None:
        if (event := checked(found)) is None:
            self.log.damaged += 1
        elif event["kind"] == "run":
            self._note_state(event)
        elif event["kind"] == "epoch":
            for series, y in (self.epochs, event["epoch"]), (self.best, event["best"]):
                series.add(event["step"], y)
            self.scalars[EPOCH_MEAN].add(event["step"], float(event["loss"]))
        else:
            self._keep(event)

    def _keep(self, event: dict[str, Any]) -> None:
        if told := _FIRST_NOTE.fullmatch(event.get("note", "")):
            event |= {"split": told[1], "epoch": int(told[2]), "note": ""}
            self.best.add(event["step"], event["epoch"])
        elif event["kind"] == "confusion" or (
            self._lacks_epochs and event.get("name") in _GALLERIES
        ):
            event.setdefault("split", "validation")
        key = event["kind"], event.get("name", ""), event.get("split", "")
        if key in self.histories or len(self.histories) < _MOST_SERIES:
            self.histories[key] = _thinned(self.histories.get(key, []), event)
            self.version = next(_versions)

    def _note_state(self, event: dict[str, Any]) -> None:
        about = self.about
        if event.get("format", FORMAT) > FORMAT:
            self.problem = f"its events have format {event['format']}; upgrade Plait"
        if event["state"] != "running":
            about["ended"] = event["time"]
        else:
            spent = 0.0
            if self.sittings:
                # A run that was killed logged no end, so it ended with its last step.
                (began, spent), times = self.sittings[-1], self.clock.y
                spent += (
                    about.pop("ended", times[times <= event["time"]].max(initial=began)) - began
                )
            self.sittings.append((event["time"], float(spent)))
            about.pop("ended", None)
            if "epochs" in event:
                self._go_back(event["step"])
                self._lacks_epochs |= "options" not in event
        about |= {"message": ""} | event

    def _go_back(self, step: int) -> None:
        """What was logged after the checkpoint that `fit` resumes from no longer holds."""
        for own in self.clock, self.epochs, self.best, *self.scalars.values():
            own.cut(step)
        tested = {f"{score}: test" for score in _SCORES.values()}
        for name, own in list(self.scalars.items()):
            if not len(own) or (name in tested and len(own) == 1):
                del self.scalars[name]
        kept = {key: [x for x in own if x["step"] <= step] for key, own in self.histories.items()}
        self.histories = {key: own for key, own in kept.items() if own and key[2] != "test"}
        self.version = next(_versions)

    def _add_the_epochs(self) -> None:
        """The first release has each epoch's mean loss only in the log of epochs."""
        steps = self.about.get("steps", 0) // max(self.about["epochs"], 1)
        last = self.clock.x[-1] if len(self.clock) else 0
        for record in itertools.chain.from_iterable(
            Follower(self.folder / LOG, lambda: None).added()
        ):
            with suppress(KeyError, OverflowError, TypeError, ValueError):
                epoch, loss = int(record["epoch"]), float(record["loss"])
                if 0 < epoch * steps <= last:
                    self.epochs.add(epoch * steps, epoch)
                    self.scalars[EPOCH_MEAN].add(epoch * steps, loss)


def _from_epoch(record: dict[str, Any]) -> list[dict[str, Any]]:
    """The events that a line of the log of epochs stands for."""
    with suppress(AttributeError, KeyError, TypeError):
        scores, step = record["validation"] or {}, record["epoch"]
        named = {f"{name}: validation": scores.get(key) for key, name in _SCORES.items()}
        curves = {"step": step, "samples/s": record["samples_per_second"]}
        epoch = {"kind": "epoch", "step": step, "time": 0, "epoch": step, "best": 0}
        return [
            epoch | {"loss": record["loss"]},
            curves | {name: x for name, x in named.items() if x is not None},
        ]
    return [{}]


def _thinned(history: list[dict[str, Any]], event: dict[str, Any]) -> list[dict[str, Any]]:
    if event["kind"] not in ("images", "statistics", "text"):
        return [event]
    # Several texts may belong to one step.
    last = event["step"] + (event["kind"] == "text")
    kept = [*(old for old in history if old["step"] < last), event]
    if len(kept) > _KEPT * (4 if event["kind"] == "text" else 1):
        gaps = {n: kept[n + 1]["step"] - kept[n - 1]["step"] for n in range(1, len(kept) - 1)}
        del kept[min(gaps, key=gaps.__getitem__)]
    return kept
