"""The folder of one run: its checkpoints and its log."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

from plait.core import options
from plait.core.errors import DataError, InvalidArgument
from plait.core.files import as_path, write_result
from plait.core.notices import listed, notify
from plait.core.outputs import is_sealed
from plait.dist import Mesh
from plait.dist.group import gathered
from plait.ops.ranks.transfer import ALONE, Group
from plait.train.storage import aside
from plait.train.storage.checkpoint import BEST, LAST, MOMENTS, Checkpoint, to_resume

SPLITS = "training", "validation", "test"
LOG, EVENTS = "log.jsonl", "events.jsonl"
LISTING = "monitor-{}.json"  # For each split.
_OLD_EVENTS = f".{EVENTS}.overwritten"
_FIRST_LINE = b'{"epoch": 1, "loss": '


class RunFolder:
    """In a `with` block, holds a folder for one call of `fit`, which takes it as `out`.

    No other process can train there meanwhile. `saved` is the checkpoint to resume from, or None.
    Nothing in the folder changes until the first save. With a `mesh`, the first rank writes it.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        *,
        resume: bool = False,
        overwrite: bool = False,
        mesh: Mesh | None = None,
    ) -> None:
        self.path = as_path("RunFolder", path)
        self._resume = options.flag("RunFolder", "resume", resume)
        self._overwrite = options.flag("RunFolder", "overwrite", overwrite)
        if resume and overwrite:
            raise InvalidArgument(f"{path}: a run can be resumed or overwritten, not both")
        if not isinstance(mesh, Mesh | None):
            raise InvalidArgument(f"RunFolder: mesh is {mesh!r}; expected a plait.dist.Mesh")
        self.saved: Checkpoint | None = None
        self._group, self._is_ready = mesh.world if mesh else ALONE, False

    def __enter__(self) -> RunFolder:
        is_held, self._is_tidy = False, False
        try:
            is_held = self._group.rank > 0 or self._hold()
        finally:
            is_held = all(gathered("opening the run", self._group, int(is_held)))
        if not is_held:
            raise DataError(f"{self.path}: rank 0 cannot use this folder")
        if self._group.rank and self._resume:
            self.saved = to_resume(self.path)
        self._is_ready = True
        return self

    def check_usable(self, ranks: Group) -> None:
        """A second run would start from an outdated `saved`."""
        if not self._is_ready:
            raise InvalidArgument("fit: a RunFolder serves one call, inside its `with` block")
        if ranks is not self._group:
            raise InvalidArgument("fit: the RunFolder and the network must have the same mesh")

    def _hold(self) -> bool:
        """The lock is on the log itself, so a kill releases it and leaves no file behind."""
        from filelock import lock_descriptor  # Not at the top, since it is slow to import.

        self._made = [x for x in (self.path, *self.path.parents) if not os.path.lexists(x)]
        with writing_in(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._log = os.open(self.path / LOG, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            # A process that saved nothing removes the log as it leaves.
            is_ours = lock_descriptor(self._log, blocking=False) and os.fstat(self._log).st_nlink
            problem = "" if is_ours else "another process is training in this folder"
        except OSError as error:
            problem = f"cannot lock it: {error}"
        if problem:
            os.close(self._log)
            raise DataError(f"{self.path}: {problem}")
        try:
            if self._resume:
                self.saved = to_resume(self.path)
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

    def _logged(self) -> bytes:
        return os.pread(self._log, os.fstat(self._log).st_size, 0)

    def _is_unbegun(self) -> bool:
        """Whether the logs could be those of a run that was killed before its first checkpoint."""
        first, _, rest = self._logged().partition(b"\n")
        is_ours = first[: len(_FIRST_LINE)] == _FIRST_LINE[: len(first)] and not rest
        return is_ours and not self._holds_a_log()

    def finish(self) -> None:
        """The run is complete, so those that it overwrote can go."""
        if not self._group.rank:
            aside.discard(aside.kept_in(self.path))

    def __exit__(self, *_: object) -> None:
        """A run that saved nothing leaves at most its events, which may show what went wrong."""
        self._is_ready = False
        if self._group.rank:
            return
        with suppress(OSError):
            (self.path / _OLD_EVENTS).replace(self.path / EVENTS)
        with suppress(OSError):
            if not self._holds_a_run():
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
        """LAST is written last, since a resumed run does again whatever LAST does not cover."""
        self._is_ready = False
        if self._group.rank:
            return
        content = checkpoint.content()
        with writing_in(self.path):
            self._tidy(content)
            with open(self._log, "a", closefd=False) as log:
                log.write("" if record is None else json.dumps(record) + "\n")
        for name, own in zip((BEST, MOMENTS), checkpoint.apart(), strict=True) if is_best else ():
            write_result(self.path / name, own)
        write_result(self.path / LAST, content)

    def _tidy(self, content: bytes) -> None:
        """Removes what an earlier process wrote beyond the point that this one started from."""
        if self._is_tidy:
            return
        for path in self.path.glob(".*.safetensors.*.partial"):
            path.unlink(missing_ok=True)
        aside.keep_for_good(self.path)
        if self._overwrite and (self._holds_a_run() or os.path.lexists(self.path / _OLD_EVENTS)):
            self._set_aside(content)
        lines = self._logged().splitlines(keepends=True) if self.saved else []
        done = self.saved.epoch if self.saved else 0
        kept = itertools.takewhile(lambda x: x.endswith(b"\n") and _epoch_of(x) <= done, lines)
        os.ftruncate(self._log, sum(map(len, kept)))
        self._is_tidy = True

    def _set_aside(self, content: bytes) -> None:
        """If the new checkpoint cannot be written, the old run has not been touched."""
        write_result(new := self.path / f".{LAST}.new.partial", content)
        moved = {name: self.path / name for name in (BEST, MOMENTS, LAST)}
        moved |= {EVENTS: self.path / _OLD_EVENTS} | {x.name: x for x in self._reports()}
        aside.set_aside(self.path, moved, {LOG: self._logged()})  # That file has the lock.
        new.replace(self.path / LAST)

    def _reports(self) -> Iterator[Path]:
        """What the log and `plait report` have made of the run."""
        yield from (self.path / LISTING.format(name) for name in SPLITS)
        yield from self.path.glob("tensorboard/events.out.tfevents.*.plait")
        if is_sealed(report := self.path / "report.html", "report"):
            yield report


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{folder}: cannot write there: {error.strerror or error}") from error


def _epoch_of(line: bytes) -> int:
    with suppress(KeyError, TypeError, ValueError):
        return int(json.loads(line)["epoch"])
    return 0
