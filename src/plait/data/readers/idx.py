"""The IDX format of MNIST and its relatives, plain or gzipped.

A file is two zero bytes, a type code, the number of axes, each size as a big-endian 32-bit
integer, and then the values, big-endian and row-major.
"""

import gzip
import io
import math
import re
import struct
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.data.options import refusal
from plait.data.readers.inventory import File, Folder
from plait.data.readers.reading import Part
from plait.data.readers.stored import as_images, as_labels
from plait.data.readers.text import check_fits
from plait.data.readers.words import SPLITS

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(
    rf"(?:.*[-_. ])?({'|'.join(SPLITS)})[-_. ](images|labels)(?:[-_. ]idx\d?)?"
    r"(?:[-_. ](?:ubyte|byte|short|int|float|double))?(?:\.gz)?"
)
_CHUNK = 1 << 24


def read(path: Path) -> Array:
    """The file's array. The content tells if it is compressed, since a name may be wrong."""
    try:
        with path.open("rb") as raw:
            if raw.peek(2)[:2] != b"\x1f\x8b":
                return _parse(path, raw)
            with gzip.GzipFile(fileobj=raw) as unpacked:
                return _parse(path, unpacked)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path}: the gzip data is damaged or cut short ({error})") from error
    except OSError as error:
        raise DataError(f"{path}: {error.strerror or error}") from error


def _parse(path: Path, file: io.BufferedIOBase) -> Array:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES or not 1 <= magic[3] <= 4:
        start = f"starts with bytes {magic.hex(' ')}" if magic else "is empty"
        raise DataError(f"{path}: not an IDX file of 1 to 4 axes; it {start}")
    sizes = file.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise DataError(f"{path}: the file ends inside its header")
    shape, dtype = struct.unpack(f">{magic[3]}I", sizes), np.dtype(_TYPES[magic[2]])
    expected = math.prod(shape) * dtype.itemsize
    if not expected:
        raise DataError(f"{path}: the header gives shape {shape}, which holds no values")
    check_fits(path, f"the header gives shape {shape}", expected)
    # The content grows as it is read, so a header that lies reserves nothing.
    content = bytearray()
    while chunk := file.read(min(_CHUNK, expected + 1 - len(content))):
        content += chunk
    if len(content) != expected:
        found = "more" if len(content) > expected else f"only {len(content)}"
        raise DataError(
            f"{path}: the header gives shape {shape}, which is {expected} bytes; "
            f"the file has {found}"
        )
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def role_of(name: str) -> tuple[str, str] | None:
    """The split, and "images" or "labels", if it is named like an IDX file."""
    match = _NAME.fullmatch(name.lower())
    return (SPLITS[match[1]], match[2]) if match else None


def read_all(root: Folder, every: Sequence[File]) -> dict[str, Part]:
    found: dict[tuple[str, str], dict[str, File]] = defaultdict(dict)
    for file in every:
        if role := role_of(file.name):
            # An archive and what was unpacked from it are one file; the plain one sorts first.
            found[role].setdefault(re.sub(r"(?i)\.gz$", "", str(file)), file)
    files = {key: _only(root, key, list(own.values())) for key, own in found.items()}
    for (split, kind), path in files.items():
        if (split, other := "labels" if kind == "images" else "images") not in files:
            raise DataError(f"{path}: there is no {split} {other} file to go with it")
    splits = dict.fromkeys(split for split, _ in files)
    return {split: _part(files[split, "images"], files[split, "labels"]) for split in splits}


def _only(root: Folder, role: tuple[str, str], files: list[File]) -> Path:
    first = read(files[0].path) if len(files) > 1 else np.empty(0)
    if not all(np.array_equal(first, read(other.path)) for other in files[1:]):
        cause = f"{' and '.join(map(str, files))} differ, and each could be the {' '.join(role)}"
        choices = [(f"for {file}", {"labels": _pattern(file)}) for file in files]
        raise refusal(root.path, cause, *choices)
    return files[0].path


def _pattern(file: File) -> str:
    """A pattern that picks this file and the IDX files that go with it."""
    match = _NAME.fullmatch(file.name.lower())
    start = file.name[: match.start(1)] if match else ""
    return "/".join((".", *file.folder.route, f"{start}{'' if start else 't'}*"))


def _part(images_path: Path, labels_path: Path) -> Part:
    images = as_images(images_path, read(images_path))
    return Part(images_path, images, as_labels(labels_path, read(labels_path), images))
