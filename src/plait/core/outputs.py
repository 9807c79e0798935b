"""The files that commands write. Each has a seal, so that a command can tell its own from a user's.

A seal names the command, and has a hash of all the bytes before it. So a file that someone has
worked on since, such as a corrected mask, counts as theirs.
"""

import hashlib
import os
import re
import struct
import zlib
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from plait.core.errors import DataError
from plait.core.files import as_path, read_bytes, write_result

# Puts a text near the end of a file's content, where the format's readers pass over it.
Format: TypeAlias = Callable[[bytes, bytes], bytes]

_DIGITS, _MOST_AFTER = 16, 16
_PNG_END = 12
# What each format has after the seal. The hash does not cover it.
_AFTER = re.compile(rb'|"}| -->\n|.{8}IEND.{4}', re.DOTALL)


def png(content: bytes, text: bytes) -> bytes:
    chunk = b"tEXtSoftware\0" + text
    length, checksum = struct.pack(">I", len(chunk) - 4), struct.pack(">I", zlib.crc32(chunk))
    return content[:-_PNG_END] + length + chunk + checksum + content[-_PNG_END:]


def json_object(content: bytes, text: bytes) -> bytes:
    return content[:-1] + b', "made_by": "%s"}' % text


def html(content: bytes, text: bytes) -> bytes:
    return content + b"<!-- %s -->\n" % text


def onnx(content: bytes, text: bytes) -> bytes:
    """Appends the text as the model's `doc_string`, field 6. Protobuf allows a field at the end."""
    return content + bytes([6 << 3 | 2, len(text)]) + text


def _hash(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[:_DIGITS].encode()


def is_sealed(path: Path, command: str) -> bool:
    """Whether the file is just as the command made it."""
    with suppress(DataError):
        content, name = read_bytes(path), f"plait {command} ".encode()
        start = content.rfind(name, -(len(name) + _DIGITS + _MOST_AFTER))
        seal = name + _hash(content[:start])
        is_intact = start > 0 and content.startswith(seal, start)
        return is_intact and bool(_AFTER.fullmatch(content, start + len(seal)))
    return False


class OutputFile:
    """A file for `command` to write. The constructor refuses a file that must not be replaced.

    `inputs` has the real paths of the files that the command reads.
    """

    def __init__(
        self, path: Path, command: str, *, overwrite: bool, inputs: Container[str] = ()
    ) -> None:
        # Writing makes the missing folders, after which "new/.." leads somewhere.
        path = as_path(command, path)
        self.path = Path(os.path.realpath(path.parent), path.name) if ".." in path.parts else path
        self._name = f"plait {command} ".encode()
        if overwrite or not os.path.lexists(self.path):
            return
        if os.path.realpath(self.path) in inputs:
            raise DataError(f"{path}: it is an input too; write elsewhere, or pass --overwrite")
        if not is_sealed(self.path, command):
            raise DataError(
                f"{path}: it exists already, and is not as plait {command} made it; write "
                "elsewhere, or pass --overwrite"
            )

    def write(self, content: bytes, kind: Format) -> None:
        draft = kind(content, blank := self._name + b"0" * _DIGITS)
        write_result(self.path, kind(content, self._name + _hash(draft[: draft.rindex(blank)])))
