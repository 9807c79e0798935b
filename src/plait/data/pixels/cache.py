"""Decoding a list of files once, and keeping the pixels on disk for later epochs and runs.

A *pack* is a file with the pixels of as many images as there is room for, then JSON about every
image, then that text's length and checksum. What a pack lacks is decoded again when it is needed.
"""

import hashlib
import itertools
import json
import math
import os
import shutil
import struct
import tempfile
import time
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np
import PIL

from plait.backends.cpu import settings
from plait.core import sources
from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.data.originals import Original
from plait.data.workers import ahead

T = TypeVar("T")
N = TypeVar("N", bound=tuple[Any, ...])

MAX_BYTES = 20 << 30
_END = struct.Struct("<QI")
_ABANDONED_AFTER = 3600
# Small files take less time to decode than to hand to a thread.
_FILES_AT_ONCE = 8


class Entry(NamedTuple):
    """One file: why it cannot be read; or its pixels' type, shape and checksum, and a note."""

    problem: str | None
    dtype: str = "uint8"
    shape: Sequence[int] = (0, 0, 0)
    checksum: int = 0
    note: Any = None

    @property
    def channels(self) -> int:
        return self.shape[2]


class DecodedFiles(Generic[N]):
    """`entries` has one for each path. `decode` gives (H, W, C) and a note, in the way `how`."""

    def __init__(
        self,
        paths: Sequence[Path],
        how: object,
        decode: Callable[[Path], tuple[Array, N]],
        kind: Callable[..., N],
    ) -> None:
        self._paths, self._how, self._decode, self._intact = paths, how, decode, set[int]()
        self._packed, self._pack = 0, -1
        self.entries: list[Entry] = []
        path = settings.current().cache.folder / "images" / f"{self._key(kind.__name__)}.pack"
        if not self._reopen(path):
            self._decode_all(path)
        sizes = (math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in self.entries)
        self._starts = [0, *itertools.accumulate(sizes)]
        self.notes: list[N] = [entry.note and kind(*entry.note) for entry in self.entries]

    def _key(self, kind: str) -> str:
        about = sources.digest(), PIL.__version__, self._how, kind
        digest = hashlib.sha256(repr(about).encode())
        digest.update(os.fsencode(Path.cwd()) * any(not path.is_absolute() for path in self._paths))
        for path in self._paths:
            digest.update(os.fsencode(path) + b"\0")
            with suppress(OSError):
                found = path.stat()
                digest.update(b"%d %d %d" % (found.st_size, found.st_mtime_ns, found.st_ctime_ns))
        return digest.hexdigest()[:32]

    def _keep(self, descriptor: int) -> None:
        """An open pack stays readable even if another process evicts it."""
        self._pack = descriptor
        weakref.finalize(self, os.close, descriptor)

    def _reopen(self, path: Path) -> bool:
        with suppress(OSError, ValueError, struct.error):
            self._keep(os.open(path, os.O_RDONLY))
            end = os.fstat(self._pack).st_size - _END.size
            length, checksum = _END.unpack(os.pread(self._pack, _END.size, end))
            text = os.pread(self._pack, min(length, end), max(end - length, 0))
            if zlib.crc32(text) == checksum:
                self.entries = [Entry(*entry) for entry in json.loads(text)]
                self._packed = end - length
                with suppress(OSError):
                    path.touch()
                return True
        return False

    def _decode_all(self, path: Path) -> None:
        room, partial, decoded = 0, None, 0
        threads, paths = settings.current().threads, self._paths
        some = [paths[n : n + _FILES_AT_ONCE] for n in range(0, len(paths), _FILES_AT_ONCE)]
        attempts = ahead(
            lambda own: list(map(self._attempt, own)), some, threads=threads, depth=2 * threads
        )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="PIL")
                for pixels, entry in _with_bar(itertools.chain.from_iterable(attempts), len(paths)):
                    if pixels and not decoded:
                        room, partial = self._begin(path.parent, len(paths) * len(pixels))
                    if self._packed == decoded <= room - len(pixels) and self._append(pixels):
                        self._packed += len(pixels)
                    decoded += len(pixels)
                    self.entries.append(entry)
            text = json.dumps(self.entries).encode()
            if partial and self._append(text + _END.pack(len(text), zlib.crc32(text))):
                with suppress(OSError):
                    partial.replace(path)
        finally:
            attempts.close()
            if partial:
                partial.unlink(missing_ok=True)

    def _begin(self, folder: Path, wanted: int) -> tuple[int, Path | None]:
        """The room for a new pack, and its file."""
        with suppress(OSError):
            room = _make_room(folder, wanted)
            descriptor, name = tempfile.mkstemp(".partial", dir=folder)
            self._keep(descriptor)
            return room, Path(name)
        return 0, None

    def _attempt(self, path: Path) -> tuple[bytes, Entry]:
        try:
            pixels, note = self._decode(path)
        except DataError as error:
            return b"", Entry(str(error))
        content = pixels.tobytes()
        return content, Entry(None, pixels.dtype.name, pixels.shape, zlib.crc32(content), note)

    def _append(self, content: bytes) -> bool:
        with suppress(OSError):
            return os.pwrite(self._pack, content, self._packed) == len(content)
        return False

    def pixels_of(self, rows: Sequence[int]) -> list[Array]:
        """The pixels of these files, whose entries must have no problem."""
        found = {row: self._unpacked(row) for row in rows}
        if lacking := [row for row, pixels in found.items() if pixels is None]:
            threads = settings.current().threads
            again = ahead(self._decoded_again, lacking, threads=threads, depth=len(lacking))
            found |= zip(lacking, again, strict=True)
        return cast(list[Array], [found[row] for row in rows])

    def original(self, row: int) -> Original:
        """It reads only the rows that are asked for, once the whole has been checked."""
        (height, *line), dtype = self.entries[row].shape, np.dtype(self.entries[row].dtype)
        width = math.prod(line) * dtype.itemsize

        def rows(top: int, bottom: int) -> Array:
            if row in self._intact:
                with suppress(OSError, TypeError):  # The pack may have been cut short since.
                    content = os.pread(
                        self._pack, (bottom - top) * width, self._starts[row] + top * width
                    )
                    return np.ndarray((bottom - top, *line), dtype, content)
            if (pixels := self._unpacked(row)) is None:
                return self._decoded_again(row)[top:bottom]
            self._intact.add(row)
            return pixels[top:bottom]

        return Original((height, line[0]), rows)

    def _unpacked(self, row: int) -> Array | None:
        (start, end), entry = self._starts[row : row + 2], self.entries[row]
        try:
            content = os.pread(self._pack, end - start, start) if end <= self._packed else b""
        except OSError:
            return None
        if len(content) != end - start or zlib.crc32(content) != entry.checksum:
            return None
        return np.ndarray(entry.shape, entry.dtype, content)

    def _decoded_again(self, row: int) -> Array:
        pixels = self._decode(self._paths[row])[0]
        if zlib.crc32(pixels.tobytes()) != self.entries[row].checksum:
            raise DataError(f"{self._paths[row]}: it has changed since the data set was loaded")
        return pixels


def _with_bar(results: Iterable[T], count: int) -> Iterable[T]:
    from rich.console import Console
    from rich.progress import track

    if not (console := Console(stderr=True)).is_terminal:
        return results
    return track(results, "decoding", count, console=console, transient=True)


def _make_room(folder: Path, wanted: int) -> int:
    """Evicts the least recently used packs, and returns how many bytes a new one may take."""
    for each in folder.parent, folder:  # The kernels beside it must stay private too.
        each.mkdir(parents=True, exist_ok=True, mode=0o700)
    for partial in folder.glob("*.partial"):
        if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER:
            partial.unlink(missing_ok=True)
    packs = sorted((p.stat().st_mtime, p.stat().st_size, p) for p in folder.glob("*.pack"))
    used = sum(size for _, size, _ in packs)
    limit = min(MAX_BYTES, (shutil.disk_usage(folder).free + used) // 2)
    for moment, size, pack in packs:
        # A recent pack is likely another split of the same data set, so it stays.
        if used + wanted > limit and time.time() - moment > _ABANDONED_AFTER:
            pack.unlink(missing_ok=True)
            used -= size
    return max(limit - used, 0)
