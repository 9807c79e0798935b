"""The rows of a table, as spreadsheets, programs and people write them."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from plait.core.errors import DataError
from plait.data.readers import text

JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
SUFFIXES = ".csv", ".tsv", ".tab", ".txt", ".lst", *JSON_SUFFIXES
_DELIMITERS = "\t;,|"
_SAMPLED_LINES = 60
_ASIDE = re.compile(r'#\s|```|"?sep=.?"?\s*$')
# Parsed JSON takes about this many times the memory of its text.
_JSON_GROWTH = 8


class Row(NamedTuple):
    line: int
    cells: list[str]


def rows(path: Path, encoding: str | None) -> Iterator[Row]:
    """The table's rows, all of one length, with any header first.

    Titles above it, blank rows, comments, and empty columns at its sides are left out.
    """
    content = text.read(path, encoding)
    if path.suffix.lower() in JSON_SUFFIXES:
        yield from _records(path, content)
        return
    lines = ("" if _ASIDE.match(x) else x.rstrip("\x1a") for x in text.lines(path, content))
    start = list(itertools.islice(lines, _SAMPLED_LINES))
    delimiter = max(_DELIMITERS, key=lambda d: _score(start, d))
    try:
        yield from _table(path, _cells(itertools.chain(start, lines), delimiter))
    except csv.Error as error:
        raise DataError(f"{path}: it is not a readable CSV file ({error})") from error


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
        is_repeated_header = cells == sample[first].cells and line != sample[first].line
        if not is_repeated_header or any(map(str.isdigit, cells)):
            yield Row(line, (cells + [""] * (width - len(cells)))[margin:])


def _is_title(row: Row, width: int) -> bool:
    filled = sum(map(bool, row.cells))
    return filled == 1 < width or (len(row.cells) < width and 2 * filled <= width)


def _records(path: Path, content: str) -> Iterator[Row]:
    """JSON objects, as a header of their keys and a row for each."""
    text.check_fits(path, "it is parsed whole", _JSON_GROWTH * len(content))
    if path.suffix.lower() == ".json" or content.lstrip().startswith("["):
        records = list(enumerate(_objects(path, _parsed(path, content, 1)), 1))
    else:
        lines = enumerate(text.lines(path, content), 1)
        records = [(n, _parsed(path, line, n)) for n, line in lines if line.strip()]
    if not records:
        raise DataError(f"{path}: it is empty")
    for line, record in records:
        if not isinstance(record, dict):
            raise DataError(f"{path}: entry {line} is not an object with a file and its label")
    keys = list(dict.fromkeys(key for _, record in records[:_SAMPLED_LINES] for key in record))
    yield Row(0, keys)
    for line, record in records:
        yield Row(line, [_cell(record.get(key)) for key in keys])


def _parsed(path: Path, content: str, line: int) -> Any:
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        place = line + error.lineno - 1
        raise DataError(f"{path}: line {place} is not JSON ({error.msg})") from error
    except (RecursionError, ValueError) as error:
        raise DataError(f"{path}: it is nested too deeply, or has too long a number") from error


def _objects(path: Path, whole: Any) -> list[Any]:
    """From a list of objects or of files, or from an object whose keys are files or classes."""
    if not isinstance(whole, dict):
        entries = whole if isinstance(whole, list) else [whole]
        return [{"file": entry} if isinstance(entry, str) else entry for entry in entries]
    if {"images", "annotations"} <= whole.keys():
        raise DataError(f"{path}: it has COCO's boxes or outlines, which Plait cannot read")
    values = list(whole.values())
    if all(isinstance(x, list) for x in values):
        if len(values) == 1 and all(isinstance(x, dict) for x in values[0]):
            return list(values[0])
        if sum(map(len, values)) == len({_cell(x) for own in values for x in own}):
            return [{"file": file, "label": key} for key, own in whole.items() for file in own]
    fields = {key: x if isinstance(x, dict) else {"label": x} for key, x in whole.items()}
    return [{"file": key} | own for key, own in fields.items()]


def _cell(value: Any) -> str:
    if isinstance(value, list) and not any(isinstance(x, list | dict) for x in value):
        return "|".join(map(str, value))
    if isinstance(value, list | dict):
        return "{...}"
    return "" if value is None else str(value).strip()
