"""Following a run's events. Whatever cannot be understood is counted and skipped."""

import itertools
import os
import stat
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from plait.core.errors import DataError
from plait.core.extras import require
from plait.monitor.columns import columns
from plait.monitor.series import Series
from plait.monitor.shapes import checked
from plait.train.log.events import FORMAT
from plait.train.storage.run_folder import EVENTS, LOG
from plait.train.tasks import TASKS
from plait.train.tasks.base import as_key

_CHUNK, _LONGEST_LINE = 1 << 18, 1 << 28
# A live run writes every five seconds.
_SILENCE = 30.0
# Of one name's images, texts and statistics, this many are kept, evenly spread.
_KEPT = 16
_MOST_SERIES = 500

_SCORES = {as_key(title): title for task in TASKS.values() for title in task.titles}


class WatchedRun:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name, self._loads = folder, name, require("orjson", "monitor").loads
        # Grows whenever `histories` changes. It starts at the time, so a restart repeats none.
        self.version = time.time_ns() // 1000
        self._forget()

    def _forget(self) -> None:
        self.scalars: dict[str, Series] = defaultdict(Series)
        self.machine: dict[str, Series] = defaultdict(Series)
        self.clock = Series()
        self.histories: dict[tuple[str, str], list[dict[str, Any]]] = {}
        self.about: dict[str, Any] = {}
        self._identity: tuple[int, bytes] = 0, b""
        self._offset = self._damaged = 0
        self._written = self._earlier_seconds = 0.0
        self._problem, self._is_by_epoch = "", False
        self.version += 1

    def refresh(self) -> None:
        """Reads what has been added to the events, or to the log of epochs if there are none."""
        by_epoch = not os.path.lexists(self.folder / EVENTS)
        path = self.folder / (LOG if by_epoch else EVENTS)
        try:
            # A link could lead out of the folder, and a pipe would never end.
            if os.path.realpath(self.folder) != str(self.folder):
                raise OSError("its folder has become a link")
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with os.fdopen(os.open(path, flags), "rb") as file:
                if not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                    raise OSError("it is not a file")
                head, (inode, known) = file.read(64), self._identity
                is_replaced = status.st_ino != inode or not head.startswith(known)
                if is_replaced or status.st_size < self._offset:
                    self._forget()
                self._identity, self._written = (status.st_ino, head), status.st_mtime
                self._is_by_epoch = by_epoch
                self._read(file)
        except OSError as error:
            if self._offset:
                self._forget()
            cause = "it is a link" if os.path.islink(path) else error.strerror or error
            self._problem = "" if isinstance(error, FileNotFoundError) else f"{path.name}: {cause}"

    def _read(self, file: Any) -> None:
        file.seek(self._offset)
        while chunk := file.read(_CHUNK) + file.readline(_LONGEST_LINE):
            end = chunk.rfind(b"\n") + 1
            # The last line may be half written. One that is endless is damage.
            end = len(chunk) if len(chunk) - end >= _LONGEST_LINE else end
            self._offset += end
            self._take(self._parsed(chunk[:end]))
            if end < len(chunk):
                return

    def _parsed(self, lines: bytes) -> list[Any]:
        with suppress(ValueError):
            events: list[Any] = self._loads(b"[" + lines[:-1].replace(b"\n", b",") + b"]")
            return events
        events = []
        for line in filter(bytes.strip, lines.split(b"\n")):
            try:
                events.append(self._loads(line))
            except ValueError:
                self._damaged += 1
        return events

    def _take(self, events: list[Any]) -> None:
        """For speed, lines with the same keys are turned into columns together."""
        events = list(map(_from_epoch, events)) if self._is_by_epoch else events
        if set(map(type, events)) != {dict}:
            self._damaged += sum(type(event) is not dict for event in events)
            events = [event for event in events if type(event) is dict]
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
        self._damaged += damaged
        alike.clear()
        for (axis, name), (x, y) in points.items():
            curves = self.scalars if axis == "step" else self.machine
            if name == "time":
                self.clock.extend(x, y)
            elif name in curves or len(curves) < _MOST_SERIES:
                curves[name].extend(x, y)

    def _note(self, found: dict[str, Any]) -> None:
        if (event := checked(found)) is None:
            self._damaged += 1
        elif event["kind"] == "run":
            self._note_state(event)
        else:
            key = event["kind"], event.get("name", "")
            if key in self.histories or len(self.histories) < _MOST_SERIES:
                self.histories[key] = _thinned(self.histories.get(key, []), event)
                self.version += 1

    def _note_state(self, event: dict[str, Any]) -> None:
        if event.get("format", FORMAT) > FORMAT:
            self._problem = f"its events have format {event['format']}; upgrade Plait"
        if "format" in event and "began" in self.about:
            # A run that was killed logged no end, so it ended with its last step.
            times = self.clock.y[self.clock.y <= event["time"]]
            self.about.setdefault("ended", times.max(initial=self.about["began"]))
            self._earlier_seconds += self.about.pop("ended") - self.about["began"]
        self.about |= {"message": ""} | event
        if event["state"] == "running":
            self.about |= {"began": event["time"], "first_step": event["step"]}
            if "epochs" in event:
                self._go_back(event["step"])
        else:
            self.about["ended"] = event["time"]

    def _go_back(self, step: int) -> None:
        """What was logged after the checkpoint that `fit` resumes from no longer holds."""
        for own in self.clock, *self.scalars.values():
            own.cut(step)
        for name, own in list(self.scalars.items()):
            if not len(own.x) or name in (f"{score}: test" for score in _SCORES.values()):
                del self.scalars[name]
        kept = {key: [x for x in own if x["step"] <= step] for key, own in self.histories.items()}
        self.histories = {key: own for key, own in kept.items() if own}
        self.version += 1

    def progress(self) -> dict[str, Any]:
        about, steps, times = self.about, self.clock.x, self.clock.y
        state = about.get("state", "stopped" if self.scalars else "empty")
        if state == "running" and time.time() - self._written > _SILENCE:
            state = "stopped"
        step = int(max(own.x[-1] for own in self.scalars.values())) if self.scalars else 0
        step = int(self.scalars["loss"].x[-1]) if "loss" in self.scalars else step
        last_step_time = times[-1] if len(times) else 0
        now = about.get("ended", self._written if state == "running" else last_step_time)
        found = {
            "state": state,
            "step": step,
            "unit": "epoch" if self._is_by_epoch else "step",
            "seconds": self._earlier_seconds + max(now - about.get("began", now), 0),
            "damaged": self._damaged,
            **{key: about.get(key) for key in ("steps", "epochs", "facts")},
            "message": self._problem or about.get("message", ""),
        }
        # The pace, pauses included, is that of the latter half of the steps since the last start.
        sitting = np.flatnonzero(times >= about.get("began", np.inf))
        if state == "running" and about.get("steps") and len(sitting) > 2:
            first = sitting[len(sitting) // 2]
            pace = (times[-1] - times[first]) / max(steps[-1] - steps[first], 1)
            found["seconds_left"] = float(max(about["steps"] - step, 0) * pace)
        return found

    def view(
        self, points: int, known_version: int = 0, low: float = -np.inf, high: float = np.inf
    ) -> dict[str, Any]:
        """All that the page shows. The histories are left out if `known_version` is current."""
        found = {
            "name": self.name,
            "version": self.version,
            "progress": self.progress(),
            "scalars": [
                [name, own.outline(points, low, high)] for name, own in self.scalars.items()
            ],
            "machine": [[name, own.outline(points // 2)] for name, own in self.machine.items()],
        }
        if known_version != self.version:
            found["details"] = list(self.histories.values())
        return found


def _from_epoch(record: Any) -> Any:
    with suppress(AttributeError, KeyError, TypeError):
        scores = record["validation"] or {}
        names = {"loss": "loss", **_SCORES}
        named = {f"{name}: validation": scores.get(key) for key, name in names.items()}
        own = {
            "step": record["epoch"],
            "loss": record["loss"],
            "samples/s": record["samples_per_second"],
        }
        return own | {name: x for name, x in named.items() if x is not None}
    return None


def _thinned(history: list[dict[str, Any]], event: dict[str, Any]) -> list[dict[str, Any]]:
    if event["kind"] in ("model", "confusion"):
        return [event]
    # Several texts may belong to one step.
    last = event["step"] + (event["kind"] == "text")
    kept = [*(old for old in history if old["step"] < last), event]
    if len(kept) > _KEPT * (4 if event["kind"] == "text" else 1):
        gaps = {n: kept[n + 1]["step"] - kept[n - 1]["step"] for n in range(1, len(kept) - 1)}
        del kept[min(gaps, key=gaps.__getitem__)]
    return kept


def is_run(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in (EVENTS, LOG))


def open_runs(paths: Iterable[Path]) -> list[WatchedRun]:
    """A folder that holds runs, and is not a run itself, stands for all the runs in it."""
    folders: list[Path] = []
    for path in paths:
        try:
            inside = [own for own in sorted(path.iterdir()) if not own.is_symlink() and is_run(own)]
        except OSError as error:
            raise DataError(f"{path}: it is not a run folder: {error.strerror or error}") from error
        folders += [path] if is_run(path) or not inside else inside
    folders = list(dict.fromkeys(folder.resolve() for folder in folders))
    names = [folder.name for folder in folders]
    titles = (f.name if names.count(f.name) == 1 else f"{f.parent.name}/{f.name}" for f in folders)
    readable = (title.encode(errors="replace").decode() for title in titles)
    return list(map(WatchedRun, folders, readable))
