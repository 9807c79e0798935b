"""The rows of a CSV file, as spreadsheets and people write them."""

import codecs
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from plait.core.errors import DataError
from plait.data.readers.parts import check_fits

MAX_LINE = 1 << 24
_DELIMITERS = "\t;,|"
_SAMPLED_LINES = 60


class Row(NamedTuple):
    line: int
    cells: list[str]


def rows(path: Path) -> Iterator[Row]:
    """The table's rows, all of one length, with any header first.

    Titles above it, blank rows, comments, and empty columns at its sides are left out.
    """
    try:
        if not path.is_file():
            raise DataError(f"{path}: it is not a file")
        check_fits(path, "it is read whole", path.stat().st_size)
        with path.open(encoding=_encoding(path), newline="") as file:
            lines = _lines(path, file)
            start = list(itertools.islice(lines, _SAMPLED_LINES))
            delimiter = max(_DELIMITERS, key=lambda d: _score(start, d))
            yield from _table(path, _cells(itertools.chain(start, lines), delimiter))
    except OSError as error:
        raise DataError(f"{path}: {error.strerror or error}") from error
    except (csv.Error, UnicodeError) as error:
        raise DataError(f"{path}: it is not a readable CSV file ({error})") from error


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.peek(4)[:4]
        if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            return "utf-16"
        if start.startswith((b"PK\3\4", b"\x1f\x8b", b"\xd0\xcf")) or b"\0" in start:
            raise DataError(f"{path}: it is an archive or a workbook, not text; save it as CSV")
        try:
            for _ in codecs.iterdecode(iter(lambda: file.read(1 << 20), b""), "utf-8"):
                pass
        except UnicodeDecodeError:
            return "cp1252"
    return "utf-8-sig"


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise DataError(f"{path}: line {number} has over {MAX_LINE:,} characters, the limit")
        is_aside = re.match(r'#\s|"?sep=.?"?\s*$', line) is not None
        yield "" if is_aside else line.rstrip("\x1a")


def _cells(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        stripped = list(map(str.strip, cells))
        while stripped and not stripped[-1]:
            stripped.pop()
        if stripped:
            yield Row(reader.line_num, stripped)


def _usual_width(sample: Iterable[Row]) -> tuple[int, int]:
    """The commonest number of cells above 1, and how many rows have it."""
    counts = Counter(len(row.cells) for row in sample if len(row.cells) > 1)
    return max(counts.items(), key=lambda pair: pair[::-1], default=(1, 0))


def _score(lines: list[str], delimiter: str) -> int:
    try:
        return _usual_width(_cells(lines, delimiter))[1]
    except csv.Error:
        return -1


def _table(path: Path, found: Iterator[Row]) -> Iterator[Row]:
    sample = list(itertools.islice(found, _SAMPLED_LINES))
    if not sample:
        raise DataError(f"{path}: it is empty")
    usual = _usual_width(sample)[0]
    first = next((n for n, row in enumerate(sample) if not _is_title(row, usual)), 0)
    width = max(usual, len(sample[first].cells))
    margin = min(next(n for n, cell in enumerate(row.cells) if cell) for row in sample[first:])
    for line, cells in itertools.chain(sample[first:], found):
        if len(cells) > width or any(cells[:margin]):
            raise DataError(
                f"{path}: line {line} has {len(cells)} cells and the others {width}; a cell that "
                "holds the separator needs quotes"
            )
        if (
            cells != sample[first].cells
            or line == sample[first].line
            or any(map(str.isdigit, cells))
        ):
            yield Row(line, (cells + [""] * (width - len(cells)))[margin:])


def _is_title(row: Row, width: int) -> bool:
    filled = sum(map(bool, row.cells))
    return filled == 1 < width or (len(row.cells) < width and 2 * filled <= width)
