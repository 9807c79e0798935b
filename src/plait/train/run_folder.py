"""The folder of one run: its checkpoints and its log."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from plait.core.errors import DataError, InvalidArgument
from plait.core.files import write_result
from plait.core.notices import listed, notify
from plait.dist.group import gathered
from plait.ops.ranks.transfer import ALONE, Group
from plait.train import aside
from plait.train.checkpoint import BEST, LAST, Checkpoint, first_whole
from plait.train.log.events import EVENTS

LOG = "log.jsonl"
_FIRST_LINE = b'{"epoch": 1, "loss": '
_OLD_EVENTS = f".{EVENTS}.overwritten"


class RunFolder:
    """Holds a folder for one process. The hold is a lock on the log, so a kill releases it.

    `saved` is the checkpoint to resume from, if any. Until the first save, nothing is changed.
    An overwritten run is then set aside until `finish`.
    Of a group of ranks, the first holds and writes it.
    """

    def __init__(self, path: Path, *, resume: bool, overwrite: bool, group: Group = ALONE) -> None:
        if resume and overwrite:
            raise InvalidArgument(f"{path}: a run can be resumed or overwritten, not both")
        self.path, self._resume, self._overwrite = path, resume, overwrite
        self.saved: Checkpoint | None = None
        self._group, self._is_tidy = group, False

    def __enter__(self) -> RunFolder:
        is_held = False
        try:
            is_held = self._group.rank > 0 or self._hold()
        finally:
            is_held = all(gathered("opening the run", self._group, int(is_held)))
        if not is_held:
            raise DataError(f"{self.path}: rank 0 cannot use this folder")
        if self._group.rank and self._resume:
            self.saved = first_whole(self.path, (LAST, BEST))
        return self

    def _hold(self) -> bool:
        self._made = [
            folder for folder in (self.path, *self.path.parents) if not os.path.lexists(folder)
        ]
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            self._log = os.open(self.path / LOG, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            fcntl.flock(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Whoever held it may have removed it on leaving.
            if not os.fstat(self._log).st_nlink:
                raise BlockingIOError
        except OSError as error:
            os.close(self._log)
            busy = "another process is training in this folder"
            cause = busy if isinstance(error, BlockingIOError) else f"cannot lock it: {error}"
            raise DataError(f"{self.path}: {cause}") from error
        try:
            if self._resume:
                self.saved = first_whole(self.path, (LAST, BEST))
                if not self.saved and not self._is_unbegun():
                    raise DataError(
                        f"{self.path}: there is no checkpoint to resume, and its {LOG} or {EVENTS} "
                        "would be lost; overwrite it, or choose another folder"
                    )
            elif (self._holds_a_run() or self._holds_a_log()) and not self._overwrite:
                raise DataError(
                    f"{self.path}: it already holds a run; resume it, overwrite it, or choose "
                    "another folder"
                )
        except BaseException:
            self.__exit__()
            raise
        return True

    def _is_unbegun(self) -> bool:
        """Whether it has at most what a run leaves that is killed before its first checkpoint."""
        first, _, rest = os.pread(self._log, 1 << 16, 0).partition(b"\n")
        is_ours = first[: len(_FIRST_LINE)] == _FIRST_LINE[: len(first)] and not rest
        return is_ours and not self._holds_a_log()

    def finish(self) -> None:
        """The run is complete, so those that it overwrote can go."""
        if not self._group.rank:
            aside.discard(aside.kept_in(self.path))

    def __exit__(self, *_: object) -> None:
        """A run that saved nothing leaves at most its events, which may show what went wrong."""
        if self._group.rank:
            return
        with suppress(OSError):
            (self.path / _OLD_EVENTS).replace(self.path / EVENTS)
        with suppress(OSError):
            if not os.fstat(self._log).st_size and not self._holds_a_run():
                (self.path / LOG).unlink()
                for folder in self._made:
                    folder.rmdir()
        os.close(self._log)
        if self._is_tidy and (kept := aside.kept_in(self.path)):
            notify(
                f"the overwritten run is kept in {listed(kept)} until this one has finished; to "
                "keep it longer, rename that folder"
            )

    def for_events(self) -> Path | None:
        """Where this rank logs. The events of an overwritten run go with its checkpoints."""
        if self._group.rank:
            return None
        events, old = self.path / EVENTS, self.path / _OLD_EVENTS
        with suppress(OSError):
            old.replace(events)  # An overwriting run was killed before it saved.
        with suppress(OSError):
            if self._overwrite and (self._holds_a_run() or self._holds_a_log()):
                events.replace(old)
            elif not self.saved and not self._holds_a_log():
                events.unlink()
        return self.path

    def _holds_a_log(self) -> bool:
        """Whether its events were begun by a `RunLog` of the user's, which counts no epochs."""
        with suppress(OSError):
            if (self.path / EVENTS).is_file():
                with (self.path / EVENTS).open("rb") as file:
                    return bool(first := file.readline(1 << 16)) and b'"epochs":' not in first
        return False

    def _holds_a_run(self) -> bool:
        has_checkpoint = any(os.path.lexists(self.path / name) for name in (BEST, LAST))
        return has_checkpoint or os.fstat(self._log).st_size > 0

    def save(
        self, checkpoint: Checkpoint, record: Mapping[str, Any] | None = None, is_best: bool = False
    ) -> None:
        """The last checkpoint comes last: after a kill, what it does not cover is done again."""
        if self._group.rank:
            return
        content = checkpoint._content()
        with self._writing():
            self._tidy(content)
            line = b"" if record is None else json.dumps(record).encode() + b"\n"
            while line:
                line = line[os.write(self._log, line) :]
        for name in (BEST, LAST) if is_best else (LAST,):
            write_result(self.path / name, content)

    def _tidy(self, content: bytes) -> None:
        """Removes what an earlier process wrote beyond the point that this one started from."""
        if self._is_tidy:
            return
        for path in self.path.glob(".*.safetensors.*.partial"):
            path.unlink(missing_ok=True)
        aside.keep_for_good(self.path)
        if self._overwrite and (self._holds_a_run() or os.path.lexists(self.path / _OLD_EVENTS)):
            self._set_aside(content)
        kept = 0
        for line in os.pread(self._log, os.fstat(self._log).st_size, 0).splitlines(keepends=True):
            if not (self.saved and line.endswith(b"\n")) or _epoch_of(line) > self.saved.epoch:
                break
            kept += len(line)
        os.ftruncate(self._log, kept)
        self._is_tidy = True

    def _set_aside(self, content: bytes) -> None:
        """If the new checkpoint cannot be written, the old run has not been touched."""
        write_result(new := self.path / f".{LAST}.new.partial", content)
        moved = {name: self.path / name for name in (BEST, LAST)}
        moved |= {EVENTS: self.path / _OLD_EVENTS} | {x.name: x for x in self._reports()}
        log = os.pread(self._log, os.fstat(self._log).st_size, 0)  # Its file holds the lock.
        aside.set_aside(self.path, moved, {LOG: log})
        new.replace(self.path / LAST)

    def _reports(self) -> Iterator[Path]:
        """What `plait report` has made of the run."""
        yield from self.path.glob("tensorboard/events.out.tfevents.*.plait")
        with suppress(OSError), (report := self.path / "report.html").open("rb") as file:
            if b"<title>Plait</title>" in file.read(1024):
                yield report

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(
                f"{self.path}: cannot write there: {error.strerror or error}"
            ) from error


def _epoch_of(line: bytes) -> int:
    with suppress(KeyError, TypeError, ValueError):
        return int(json.loads(line)["epoch"])
    return 0
