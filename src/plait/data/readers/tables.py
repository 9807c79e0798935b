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
from plait.data.readers.spaced import spacing_of
from plait.data.readers.values import as_label

SAMPLED_ROWS = 40
_GLANCE = 1 << 16
_FILE_WORDS = words.set_of("file filename fname image img path filepath photo name picture pic")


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
        """The column's title or number, as `label_column` would name it."""
        return self.header[column] if self.header and self.header[column] else str(column + 1)

    def listed(self) -> Iterator[tuple[File, Row]]:
        return ((file, row) for file, row in zip(self.images, self.rows, strict=True) if file)

    def values(self, column: int) -> dict[File, str]:
        return {file: as_label(row.cells[column]) for file, row in self.listed()}

    def splits(self) -> dict[File, str]:
        if self.split_column is None:
            split = words.split_in(self.file.stem)
            return {file: split for file, _ in self.listed() if split}
        files, rows = [file for file, _ in self.listed()], [row for _, row in self.listed()]
        title = self.title(self.split_column)
        own = columns.splits_of(self.file.path, title, rows, self.split_column)
        return dict(zip(files, own, strict=True))


def read(
    file: File, sample: list[Row], rest: Iterator[Row], find: Finder, options: Options
) -> Table:
    if not sample[0].cells:
        raise UnrelatedError(f"{file.path}: it has no columns")
    if len(sample[0].cells) == 1 and (spacing := spacing_of(sample, find)) is not None:
        sample, rest = spacing.first_rows(sample), iter(spacing.rows(list(rest)))
    if (column := _file_column(file, sample, find, options)) is None:
        return _of_folders(file, sample, rest, find, options)
    start = _header_place(sample, column, find)
    header, rows = sample[start].cells if start >= 0 else [], [*sample[start + 1 :], *rest]
    table = _with_splits(Table(file, len(rows), header, rows, column), options)
    split = words.split_in(file.stem) or file.folder.split or _assumed_split(table, find)
    for row in rows:
        own = None if table.split_column is None else words.split_in(row.cells[table.split_column])
        table.images.append(found_once(table, row, column, find, own or split))
    return table


def _with_splits(table: Table, options: Options) -> Table:
    if options.splits != NONE and table.rows:
        asked = columns.called(table.header, len(table.rows[0].cells), options.label_column)
        table.split_column = columns.split_column(table.header, table.rows, (table.column, asked))
    return table


def _of_folders(
    file: File, sample: list[Row], rest: Iterator[Row], find: Finder, options: Options
) -> Table:
    """Expands a table with a row per folder, such as one per patient, to a row per image.

    A table that merely gives each folder a name of its own is unrelated.
    """
    every = list(zip(*(row.cells for row in sample), strict=True))
    hits = [sum(map(find.is_folder, set(own))) for own in every]
    if 2 * max(hits) > len(sample) and (len(every) > 1 or words.split_in(file.stem)):
        column, rows = hits.index(max(hits)), [*sample, *rest]
        header = [] if find.is_folder(rows[0].cells[column]) else rows.pop(0).cells
        others = [{row.cells[n] for row in rows} for n in range(len(every)) if n != column]
        label = columns.titled(header, columns.LABELS)
        is_said = label is not None or not header or options.label_column or options.group_column
        if not others or (is_said and any(1 < len(own) < len(rows) for own in others)):
            pairs = [(image, row) for row in rows for image in find.in_folder(row.cells[column])]
            table = Table(file, len(pairs), header, [row for _, row in pairs], column)
            table.images = [image for image, _ in pairs]
            return _with_splits(table, options)
    raise UnrelatedError(f"{file.path}: no column names image files, and no row is pixels")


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
    """The header's row, or -1. Other rows before the first file may name files that are missing."""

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
    """TRAIN if training and test images share their names, since labels are then for training."""
    for row in table.rows[:SAMPLED_ROWS]:
        splits = {file.folder.split for file in find.namesakes(row.cells[table.column])[:9]}
        if words.TRAIN in splits and len(splits - {None}) > 1:
            return words.TRAIN
    return None


class UnrelatedError(DataError):
    """The table lists no images."""


def _file_column(file: File, sample: Sequence[Row], find: Finder, options: Options) -> int | None:
    # Numbers in other columns can be the stems of files too. Labels repeat, so they count less.
    every, first = list(zip(*(row.cells for row in sample), strict=True)), sample[0].cells
    hits = [sum(is_named(x) or bool(find.namesakes(x)) / 2 for x in set(own)) for own in every]
    if (asked := columns.called(first, len(first), options.file_column)) is not None:
        return asked
    by_folders = max(sum(map(find.is_folder, set(own))) for own in every)
    if 4 * max(hits) <= by_folders:
        return None
    likely = [n for n, count in enumerate(hits) if count > 0.6 * max(hits)]
    titles = {n: words.letters(first[n]) for n in likely}
    likely = [n for n in likely if not titles[n] & {*words.MASKS, "class"}] or likely
    likely = [n for n in likely if titles[n] & _FILE_WORDS] or likely
    # A column that counts the rows may be the files' numbers, or only seem so.
    is_plain = [n for n in likely if "id" not in titles[n] and words.words(first[n])]
    if all(len(set(every[n])) < len(sample) for n in is_plain):
        likely = [n for n in likely if "id" in titles[n]] or likely
    if len(likely) > 1 and not is_named(sample[-1].cells[likely[0]]):
        cause = f"the files could be in column {likely[0] + 1} or {likely[1] + 1}"
        choices = [(f"for column {n + 1}", {"file_column": n + 1}) for n in likely]
        raise refusal(file.path, cause, *choices)
    return likely[0]


def start_of(file: File, encoding: str | None) -> tuple[list[Row], Iterator[Row]]:
    rows = cells.rows(file.path, encoding)
    return list(itertools.islice(rows, SAMPLED_ROWS)), rows


def broken(file: File, problem: DataError, find: Finder) -> Table | None:
    """A stand-in for an unreadable table, if its raw bytes seem to name the images."""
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
