"""Taking paths from callers, and writing files so that a reader never sees half of one."""

import os
import uuid
from pathlib import Path

from plait.core.errors import InvalidArgument


def write_atomically(path: Path, content: bytes, *, durable: bool) -> None:
    """Replaces `path` in one step. With `durable`, the content is on disk before it does."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def as_path(who: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise InvalidArgument(f"{who}: {path!r} is not a path")
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises on "~name".
