"""Text files."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import webencodings

from plait.core.arrays import format_bytes
from plait.core.errors import DataError
from plait.core.files import read_bytes
from plait.core.limits import available_memory
from plait.data.options import Choice, refusal

MAX_LINE = 1 << 24
_COMMON_ENCODINGS = "cp1252", "gbk", "cp1251", "shift_jis"
_SHOWN_ENCODINGS, _SHOWN_BYTES = 3, 60


def check_fits(path: Path, what: str, nbytes: int) -> None:
    if nbytes > (free := available_memory()):
        raise DataError(
            f"{path}: {what}, which is {format_bytes(nbytes)}; {format_bytes(free)} of memory is "
            "available. Only image files can be streamed"
        )


def read_whole(path: Path) -> bytes:
    return read_bytes(path, lambda nbytes: check_fits(path, "it is read whole", nbytes))


def read(path: Path, encoding: str | None) -> str:
    """Decodes the file as its BOM says, or else as `encoding` does, which is UTF-8 by default."""
    content = read_whole(path)
    if content.startswith((b"PK\3\4", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")):
        raise DataError(f"{path}: it is an archive or a workbook, not text; save it as CSV")
    name = encoding or "utf-8"
    try:
        codec = webencodings.Encoding(name, codecs.lookup(name))
        text: str = webencodings.decode(content, codec, "strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"line {line} is not {error.encoding.upper()} text"
        raise refusal(path, cause, *readings(error)) from error
    if "\0" in text[:8]:
        cause = "it has zero bytes, as UTF-16 without a BOM has"
        wide = "utf-16-le" if text[0] != "\0" else "utf-16-be"
        raise refusal(path, cause, ("if it is that", {"encoding": wide}))
    return text


def readings(error: UnicodeDecodeError) -> list[Choice]:
    """Encodings to suggest, each with how it would read the line that has the bad byte."""
    content, place = error.object, error.start
    start = max(*(content.rfind(end, 0, place) + 1 for end in (b"\n", b"\r")), place - _SHOWN_BYTES)
    line, found = content[start : place + _SHOWN_BYTES].splitlines()[0], list[Choice]()
    is_whole = start + len(line) < place + _SHOWN_BYTES
    for name in _COMMON_ENCODINGS:
        with suppress(UnicodeDecodeError):
            text = codecs.getincrementaldecoder(name)().decode(line, final=is_whole)
            found.append((f"if it reads {text!r}", {"encoding": name}))
    return found[:_SHOWN_ENCODINGS] or [("for Western text", {"encoding": "latin-1"})]


def lines(path: Path, text: str) -> Iterator[str]:
    """The lines of the text, with their endings."""
    for number, line in enumerate(re.finditer(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text), 1):
        if line.end() - line.start() > MAX_LINE:
            raise DataError(f"{path}: line {number} has over {MAX_LINE:,} characters, the limit")
        yield line[0]
