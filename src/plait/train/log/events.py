"""Appending to a run's events. docs/monitor.md has the format."""

import atexit
import json
import math
import mmap
import os
import re
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from plait.core.notices import notify
from plait.train.log.machine import Gauges
from plait.train.storage.run_folder import EVENTS, writing_in

FORMAT = 1
_FLUSH_SECONDS, _FLUSHES_PER_SAMPLE = 1.0, 5
_encode = json.JSONEncoder(separators=(",", ":")).encode


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become text. No figure needs more than seven digits."""
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else str(value)
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, dict):
        return {_plain(key): _plain(part) for key, part in value.items()}
    return [_plain(part) for part in value] if isinstance(value, list | tuple) else value


def encoded(content: Any) -> str:
    return _encode(_plain(content))


def last_step(folder: Path) -> int:
    """The step of the log's last training step or change of state."""
    with suppress(OSError, ValueError), (folder / EVENTS).open("rb") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = content.rfind(b"\n") + 1
            # A logged text cannot match these keys, since its quotes are escaped.
            mark = max(content.rfind(key, 0, end) for key in (b'"learning rate":', b'"state":'))
            start = content.rfind(b'"step":', 0, max(mark, 0))
            if found := re.match(rb'"step": ?(\d{1,15})', content[start : start + 32]):
                return int(found[1])
    return 0


def data_of(folder: Path) -> Path | None:
    """Where the run's data was when it last trained."""
    with suppress(OSError, ValueError), (folder / EVENTS).open("rb") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            start = max(content.rfind(b'"data path":'), 0)
            if found := re.match(
                rb'"data path":("(?:[^"\\]|\\.)*")', content[start : start + 65536]
            ):
                return Path(json.loads(found[1]))
    return None


class Events:
    """Writes the `first` events at once, and later ones every second from a thread.

    Once the file is open, a failed write gives a notice and no error.
    """

    def __init__(self, folder: Path, *first: dict[str, Any]) -> None:
        self._path = folder / EVENTS
        with writing_in(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
            size = os.fstat(self._file).st_size
            self._is_torn = size > 0 and os.pread(self._file, 1, size - 1) != b"\n"
        self._waiting: deque[tuple[float, dict[str, Any]]] = deque((time.time(), x) for x in first)
        self._closing, self._has_failed, self._process = threading.Event(), False, os.getpid()
        self._writing = threading.Lock()
        self.flush()
        self._thread = threading.Thread(target=self._keep_writing, name="plait-log", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def add(self, event: dict[str, Any]) -> None:
        self._waiting.append((time.time(), event))

    def close(self) -> None:
        if not self._closing.is_set() and os.getpid() == self._process:
            self._closing.set()
            self._thread.join()
            os.close(self._file)
            atexit.unregister(self.close)

    def _keep_writing(self) -> None:
        machine, flushes = None, 0
        with suppress(OSError, psutil.Error):
            machine = Gauges()
        while not self._closing.wait(_FLUSH_SECONDS):
            if machine and flushes % _FLUSHES_PER_SAMPLE == 0:
                with suppress(OSError, psutil.Error):
                    self.add(machine.sample())
            flushes += 1
            self.flush()
        self.flush()

    def flush(self) -> None:
        with self._writing:
            self._write()

    def _write(self) -> None:
        lines = [""] * self._is_torn
        while self._waiting:
            when, event = self._waiting.popleft()
            lines.append(_encode({"time": round(when, 3)} | _plain(event)))
        content = "".join(f"{line}\n" for line in lines).encode()
        try:
            while content:
                self._is_torn = True
                content = content[os.write(self._file, content) :]
            self._is_torn = False
        except OSError as error:
            if not self._has_failed:
                notify(f"{self._path}: some events are lost: {error.strerror or error}")
            self._has_failed = True
