"""The folder of one run: its checkpoints and its log."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from plait.core.errors import DataError
from plait.train.checkpoint import BEST, LAST, Checkpoint

LOG = "log.jsonl"


class RunFolder:
    """Claims a folder that holds no run yet. Creating the log is the claim, so only one wins."""

    def __init__(self, path: Path) -> None:
        self.path = path
        taken = DataError(f"{path}: it already holds a run; choose another folder, or delete it")
        if any(os.path.lexists(path / name) for name in (BEST, LAST)):
            raise taken
        with self._writing():
            path.mkdir(parents=True, exist_ok=True)
            try:
                (path / LOG).touch(exist_ok=False)
            except FileExistsError:
                raise taken from None

    def log(self, record: Mapping[str, Any]) -> None:
        with self._writing(), (self.path / LOG).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def save(self, checkpoint: Checkpoint, *, is_best: bool) -> None:
        for name in (LAST, BEST) if is_best else (LAST,):
            checkpoint.save(self.path / name)

    def release_if_empty(self) -> None:
        """A run that failed before it saved anything should not block the next try."""
        if not os.path.lexists(self.path / LAST):
            with suppress(OSError):
                (self.path / LOG).unlink()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(
                f"{self.path}: cannot write there: {error.strerror or error}"
            ) from error


def unused_folder(stem: Path) -> Path:
    """`stem`, or else the first of `stem-2`, `stem-3` and so on that does not exist."""
    path, number = stem, 1
    while os.path.lexists(path):
        number += 1
        path = stem.with_name(f"{stem.name}-{number}")
    return path
