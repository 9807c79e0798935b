"""Reading a file of JSON lines as it grows."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from plait.core.extras import require

_CHUNK, _LONGEST_LINE = 1 << 18, 1 << 28


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """A file of a run. A link could lead out of its folder, and a pipe would never end."""
    if os.path.realpath(path.parent) != str(path.parent):
        raise OSError("its folder has become a link")
    if os.path.islink(path):
        raise OSError("it is a link")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise OSError("it is not a file")
        yield file


class Follower:
    """It calls `forget` when the file has gone, or been replaced. `damaged` counts bad lines."""

    def __init__(self, path: Path, forget: Callable[[], None]) -> None:
        self.path, self._forget, self._loads = path, forget, require("orjson", "monitor").loads
        self.offset = self.damaged = 0
        self.written, self.problem, self._identity = 0.0, "", (0, b"")

    def _start_again(self) -> None:
        if self.offset:
            self.offset = self.damaged = 0
            self._forget()

    def added(self) -> Iterator[list[dict[str, Any]]]:
        """The objects of the lines that are new, some at a time."""
        self.problem = ""
        try:
            with opened(self.path) as file:
                status, head, (inode, known) = (
                    os.fstat(file.fileno()),
                    file.read(64),
                    self._identity,
                )
                is_replaced = status.st_ino != inode or not head.startswith(known)
                if is_replaced or status.st_size < self.offset:
                    self._start_again()
                self._identity, self.written = (status.st_ino, head), status.st_mtime
                yield from self._read(file)
        except OSError as error:
            self._start_again()
            if not isinstance(error, FileNotFoundError):
                self.problem = f"{self.path.name}: {error.strerror or error}"

    def _read(self, file: IO[bytes]) -> Iterator[list[dict[str, Any]]]:
        file.seek(self.offset)
        while chunk := file.read(_CHUNK) + file.readline(_LONGEST_LINE):
            end = chunk.rfind(b"\n") + 1
            # The last line may be half written. One that is endless is damage.
            end = len(chunk) if len(chunk) - end >= _LONGEST_LINE else end
            self.offset += end
            found = self._parsed(chunk[:end])
            if set(map(type, found)) != {dict}:
                self.damaged += sum(type(own) is not dict for own in found)
                found = [own for own in found if type(own) is dict]
            yield found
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
                self.damaged += 1
        return events
