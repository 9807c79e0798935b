"""Decoding a list of files once, and keeping the pixels on disk for later epochs and runs.

A pack is the pixels of the first files, as many as there is room for; then JSON about every file;
then that text's length and checksum. Whatever a pack lacks is decoded again when it is needed.
"""

from __future__ import annotations

import hashlib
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
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import PIL

from plait.backends.cpu import settings
from plait.core.arrays import Array
from plait.core.dtypes import UINT8
from plait.core.errors import DataError
from plait.data import images
from plait.data.batches import ahead
from plait.data.images import Frame

T = TypeVar("T")
Decoder: TypeAlias = Callable[[Path, Frame], tuple[Array, Any]]

MAX_BYTES = 20 << 30
_END = struct.Struct("<QI")
_ABANDONED_AFTER = 3600


class Entry(NamedTuple):
    """One file: why it cannot be read; or its pixels' checksum, and what its decoder noted."""

    problem: str | None
    checksum: int = 0
    note: Any = None


class DecodedFiles:
    """`entries` has one for each path."""

    def __init__(self, paths: Sequence[Path], frame: Frame, decoder: Decoder) -> None:
        self._paths, self._frame, self._decoder = paths, frame, decoder
        self._shape = (*frame.size, frame.channels)
        self._bytes, self._packed, self._pack = math.prod(self._shape), 0, -1
        self.entries: list[Entry] = []
        path = settings.current().cache.folder / "images" / f"{self._key()}.pack"
        if not self._reopen(path):
            self._decode_all(path)

    def _key(self) -> str:
        digest = hashlib.sha256(Path(images.__file__).read_bytes())
        digest.update(repr((PIL.__version__, self._frame, self._decoder.__name__)).encode())
        here = os.fsencode(Path.cwd())
        for path in self._paths:
            digest.update(os.fsencode(path) + b"\0" + (b"" if path.is_absolute() else here))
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
                self._packed = (end - length) // self._bytes
                with suppress(OSError):
                    path.touch()
                return True
        return False

    def _decode_all(self, path: Path) -> None:
        room, partial = 0, None
        with suppress(OSError):
            room = _make_room(path.parent, len(self._paths) * self._bytes) // self._bytes
            descriptor, name = tempfile.mkstemp(".partial", dir=path.parent)
            self._keep(descriptor)
            partial = Path(name)
        threads = settings.current().threads
        results = ahead(self._attempt, self._paths, threads=threads, depth=4 * threads)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="PIL")
                for row, (pixels, entry) in enumerate(_with_bar(results, len(self._paths))):
                    self.entries.append(entry)
                    if partial and self._packed == row < room and self._append(pixels):
                        self._packed += 1
            text = json.dumps(self.entries).encode()
            if partial and self._append(text + _END.pack(len(text), zlib.crc32(text))):
                with suppress(OSError):
                    partial.replace(path)
        finally:
            results.close()
            if partial:
                partial.unlink(missing_ok=True)

    def _attempt(self, path: Path) -> tuple[bytes, Entry]:
        try:
            pixels, note = self._decoder(path, self._frame)
        except DataError as error:
            return bytes(self._bytes), Entry(str(error))
        return pixels.tobytes(), Entry(None, zlib.crc32(pixels.tobytes()), note)

    def _append(self, content: bytes) -> bool:
        with suppress(OSError):
            return os.pwrite(self._pack, content, self._packed * self._bytes) == len(content)
        return False

    def pixels_of(self, rows: Array) -> Array:
        """As uint8 (N, H, W, C), for rows that have no problem."""
        batch = np.empty((len(rows), *self._shape), UINT8)
        lacking = [
            (place, row)
            for place, row in zip(batch, rows.tolist(), strict=True)
            if not self._unpack(row, place)
        ]
        if lacking:
            threads = settings.current().threads
            list(ahead(self._decode_again, lacking, threads=threads, depth=len(lacking)))
        return batch

    def _unpack(self, row: int, place: Any) -> bool:
        try:
            return (
                row < self._packed
                and os.preadv(self._pack, [place], row * self._bytes) == self._bytes
                and zlib.crc32(place) == self.entries[row].checksum
            )
        except OSError:
            return False

    def _decode_again(self, wanted: tuple[Any, int]) -> None:
        place, row = wanted
        place[...] = self._decoder(self._paths[row], self._frame)[0]
        if zlib.crc32(place) != self.entries[row].checksum:
            raise DataError(f"{self._paths[row]}: it has changed since the data set was loaded")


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
        # A fresh one is likely another split of the same data set.
        if used + wanted > limit and time.time() - moment > _ABANDONED_AFTER:
            pack.unlink(missing_ok=True)
            used -= size
    return max(limit - used, 0)
