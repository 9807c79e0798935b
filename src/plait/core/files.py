"""Taking paths from callers, and writing files so that a reader never sees half of one."""

import fcntl
import os
import reprlib
import stat
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from plait.core.errors import DataError, InvalidArgument


def write_atomically(path: Path, content: bytes, *, durable: bool) -> None:
    """Replaces `path` in one step. With `durable`, the content reaches the disk first."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            if durable:
                file.flush()
                _sync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        _sync_folder(path.parent)


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There that only reaches the drive's own cache.
        with suppress(OSError):  # Network volumes refuse it.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _sync_folder(folder: Path) -> None:
    """Makes a rename survive a power cut, on the file systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def write_result(path: Path, content: bytes) -> None:
    """Writes a file that a user asked for."""
    try:
        if path.exists() and not path.is_file():
            raise ValueError("it is a folder" if path.is_dir() else "it is a device or a pipe")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content, durable=True)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"{path}: cannot write it: {cause}") from error


def read_bytes(path: Path, check_size: Callable[[int], None] | None = None) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{path}: it is not a file")
        if check_size:
            check_size(status.st_size)
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"{path}: {error.strerror or error}") from error


def as_path(who: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise InvalidArgument(f"{who}: {reprlib.repr(path)} is not a path")
    return Path(os.path.expanduser(path))  # Path.expanduser raises on "~name".


def numbered(stem: Path, is_free: Callable[[Path], bool] = lambda _: False) -> Path:
    """The first of `stem`, `stem-2` and so on that does not exist, or `is_free`."""
    path, number = stem, 1
    while os.path.lexists(path) and not is_free(path):
        number += 1
        path = stem.with_name(f"{stem.name}-{number}")
    return path
