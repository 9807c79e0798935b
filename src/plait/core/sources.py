"""Which Plait this process runs, for the keys of what it caches on disk."""

import functools
import hashlib
import os
import platform
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np

_PACKAGE = Path(__file__).parents[1]


def _stamps() -> dict[str, tuple[int, int, int]]:
    found = {}
    for folder, below, names in os.walk(_PACKAGE):
        below[:] = set(below) - {"__pycache__"}
        for path in (f"{folder}/{name}" for name in names if name.endswith((".py", ".pyc"))):
            with suppress(OSError):  # An editor's lock may be a link to nothing.
                status = Path(path).stat()
                found[path] = status.st_size, status.st_mtime_ns, status.st_ino
    return found


_AT_IMPORT = _stamps()


@functools.cache
def digest() -> str:
    """A hash of Plait's source; or a random one, if the source has changed since the import."""
    total = hashlib.sha256(f"{platform.python_version()} {np.__version__}".encode())
    with suppress(OSError):
        for path in sorted(map(Path, _AT_IMPORT)):
            total.update(os.fsencode(path.relative_to(_PACKAGE)) + b"\0" + path.read_bytes())
        if _AT_IMPORT and _stamps() == _AT_IMPORT:
            return total.hexdigest()
    return uuid.uuid4().hex
