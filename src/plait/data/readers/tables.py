"""Tables that list image files."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from plait.core.errors import DataError
from plait.data.options import NONE, Options, refusal
from plait.data.readers import cells, columns, words
from plait.data.readers.cells import Row
from plait.data.readers.finder import Finder, is_named
from plait.data.readers.inventory import File, pattern_for

SAMPLED_ROWS = 40
_GLANCE = 1 << 16
_FILE_WORDS = {"file", "filename", "fname", "image", "img", "path", "filepath", "photo", "name"}


@dataclass(eq=False)
class Table:
    """`images` has the file that each row names in `column`, or None if there is no such file.

    A table that seems to list images, but cannot be read, has only its `problem` and `length`.
    """

    file: File
    length: int
    header: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    column: int = 0
    images: list[File | None] = field(default_factory=list)
    split_column: int | None = None
    problem: DataError | None = None

    @property
    def has_split_column(self) -> bool:
        return self.split_column is not None

    def title(self, column: int) -> str:
        """What `label_column` calls it."""
        return self.header[column] if self.header and self.header[column] else str(column + 1)

    def listed(self) -> Iterator[tuple[File, Row]]:
        return ((file, row) for file, row in zip(self.images, self.rows, strict=True) if file)

    def values(self, column: int) -> dict[File, str]:
        return {file: columns.as_label(row.cells[column]) for file, row in self.listed()}

    def splits(self) -> dict[File, str]:
        if self.split_column is None:
            split = words.split_in(self.file.stem)
            return {file: split for file, _ in self.listed() if split}
        title = self.title(self.split_column)
        return {
            file: columns.split_of(self.file.path, title, row, self.split_column)
            for file, row in self.listed()
        }


def read(
    file: File, sample: list[Row], rest: Iterator[Row], find: Finder, options: Options
) -> Table:
    if len(sample[0].cells) == 1 and (spaced := _spaced(sample, find)) is not None:
        sample, rest = spaced.rows(sample), iter(spaced.rows(list(rest)))
    column = _file_column(file, sample, find)
    start = _header_place(sample, column, find)
    header, rows = sample[start].cells if start >= 0 else [], [*sample[start + 1 :], *rest]
    table = Table(file, len(rows), header, rows, column)
    if options.splits != NONE:
        table.split_column = columns.split_column(header, rows, column)
    split = words.split_in(file.stem) or file.folder.split or _assumed_split(table, find)
    for row in rows:
        own = split if table.split_column is None else words.split_in(row.cells[table.split_column])
        table.images.append(found_once(table, row, column, find, own))
    return table


def found_once(
    table: Table, row: Row, column: int, find: Finder, split: str | None = None
) -> File | None:
    found = find.find(name := row.cells[column], table.file.folder, split, row.cells)
    if len(found) > 1:
        a, b = found[:2]
        choices = [(f"for {x}", {"images": pattern_for([x], [y])}) for x, y in ((a, b), (b, a))]
        raise refusal(table.file.path, f"line {row.line}: {name} could be {a} or {b}", *choices)
    return found[0] if found else None


def _header_place(sample: Sequence[Row], column: int, find: Finder) -> int:
    """-1 without one. Other rows that come before the first file may name files that are missing."""

    def names_no_file(n: int) -> bool:
        cell = sample[n].cells[column]
        return not (is_named(cell) or cell.isdigit() or find.namesakes(cell))

    def is_unique(n: int) -> bool:
        pairs = (zip(sample[n].cells, row.cells, strict=True) for row in sample[n + 1 :])
        return not any(title == cell != "" for own in pairs for title, cell in own)

    leading = list(itertools.takewhile(names_no_file, range(len(sample))))
    titles = {n: set(words.words(sample[n].cells[column])) for n in leading}
    titled = [n for n in leading if titles[n] and titles[n] <= {*_FILE_WORDS, "id"}]
    return titled[0] if titled else next(filter(is_unique, leading), -1)


def _assumed_split(table: Table, find: Finder) -> str | None:
    """Where training and test images have the same names, labels are for the first."""
    for row in table.rows[:SAMPLED_ROWS]:
        splits = {file.folder.split for file in find.namesakes(row.cells[table.column])[:9]}
        if words.TRAIN in splits and len(splits - {None}) > 1:
            return words.TRAIN
    return None


class UnrelatedError(DataError):
    """The table lists no images."""


def _file_column(file: File, sample: Sequence[Row], find: Finder) -> int:
    # Numbers in other columns can be the stems of files too. Labels repeat, so they count less.
    hits = [
        sum(is_named(cell) or bool(find.namesakes(cell)) / 2 for cell in set(column))
        for column in zip(*(row.cells for row in sample), strict=True)
    ]
    if not max(hits):
        raise UnrelatedError(f"{file.path}: no column names image files, and no row is pixels")
    likely = [n for n, count in enumerate(hits) if count > 0.6 * max(hits)]
    titles = {n: words.letters(sample[0].cells[n]) for n in likely}
    likely = [n for n in likely if not titles[n] & {*words.MASKS, "class"}] or likely
    for wanted in _FILE_WORDS, {"id"}:
        likely = [n for n in likely if titles[n] & wanted] or likely
    if len(likely) > 1 and not is_named(sample[-1].cells[likely[0]]):
        raise DataError(
            f"{file.path}: the files could be in column {likely[0] + 1} or {likely[1] + 1}; call "
            "theirs 'file' in a header line"
        )
    return likely[0]


@dataclass
class _Spaced:
    """Divides lines at spaces. The last of `width` cells takes what is left."""

    has_spaces_in_names: bool
    width: int = -1

    def cells(self, line: str) -> list[str]:
        pieces = line.split()
        ends = (n + 1 for n, piece in enumerate(pieces) if is_named(piece))
        first = next(ends, 1) if self.has_spaces_in_names else 1
        pieces[:first] = [" ".join(pieces[:first])]
        if self.width > 0:
            pieces += [""] * (self.width - len(pieces))
            pieces[self.width - 1 :] = [" ".join(pieces[self.width - 1 :]).strip()]
        return pieces

    def rows(self, rows: Sequence[Row]) -> list[Row]:
        return [Row(line, self.cells(text)) for line, (text,) in rows if text[0] != "#"]


def _spaced(sample: Sequence[Row], find: Finder) -> _Spaced | None:
    """How to divide lines such as "cat/1.jpg 0", unless each is the name of a file as it is."""
    lines = [row.cells[0] for row in sample if row.cells[0][0] != "#"]

    def naming(how: _Spaced) -> list[list[str]]:
        return [own for own in map(how.cells, lines) if any(map(find.namesakes, own[:2]))]

    how = max(_Spaced(False), _Spaced(True), key=lambda how: len(naming(how)))
    widths = set(map(len, naming(how)))
    whole = sum(bool(find.namesakes(line)) for line in lines)
    is_numbered = all(re.fullmatch(r"\d+ \S+/\S+", line) for line in lines)
    if not widths or (whole >= len(naming(how)) and not is_numbered):
        return None
    # Words after a name are one label, which may well have spaces. Numbers are columns.
    is_numbers = all(map(columns.is_number, naming(how)[-1][2:]))
    how.width = max(widths) if len(widths) == 1 and is_numbers else min(max(widths), 2)
    return how


def start_of(file: File, encoding: str | None) -> tuple[list[Row], Iterator[Row]]:
    rows = cells.rows(file.path, encoding)
    return list(itertools.islice(rows, SAMPLED_ROWS)), rows


def broken(file: File, problem: DataError, find: Finder) -> Table | None:
    """None unless its bytes, however they are encoded and divided, seem to name the images."""
    with suppress(OSError):
        if file.path.is_file():
            with file.path.open("rb") as source:
                start = source.read(_GLANCE)
            lines = start.replace(b"\0", b"").decode("ascii", "ignore").splitlines()
            fields = [re.split(r"[\s,;|\":]+", line) for line in lines if line.strip()]
            hits = sum(any(is_named(x) or find.namesakes(x) for x in own) for own in fields)
            if 2 * hits >= len(fields) > 0:
                length = len(fields) * file.path.stat().st_size // len(start)
                return Table(file, length, problem=problem)
    return None
