"""Object code, and other results that take long to make, on disk.

An entry is the SHA-256 of its key and payload, then the payload. No fault of the cache is an error;
it only costs time.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from plait.core.errors import DataError
from plait.core.files import read_bytes, write_atomically

_DIGEST_BYTES = 32
_SUFFIX = ".kernel"
_WRITES_PER_TRIM = 256


class DiskCache:
    """Keeps about `capacity` bytes of the entries used last."""

    def __init__(self, folder: Path, capacity: int = 256 << 20) -> None:
        self.folder = folder
        self._capacity = capacity
        self._writes = 0

    def read(self, key: str) -> bytes | None:
        path = self.folder / (key + _SUFFIX)
        try:
            entry = read_bytes(path)
        except DataError:
            return None
        digest, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if digest != _digest(key, payload):
            return None
        with suppress(OSError):
            os.utime(path)
        return payload

    def write(self, key: str, payload: bytes) -> None:
        with suppress(OSError):
            # Whoever can write here can run code in this process.
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            entry = _digest(key, payload) + payload
            write_atomically(self.folder / (key + _SUFFIX), entry, durable=False)
            if self._writes % _WRITES_PER_TRIM == 0:
                self._trim()
        self._writes += 1

    def _trim(self) -> None:
        entries = []
        for path in self.folder.glob(f"*{_SUFFIX}*"):
            with suppress(OSError):  # Another process may be trimming too.
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self._capacity:
                path.unlink(missing_ok=True)


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
