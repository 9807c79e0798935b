"""The labels that one table gives its images: classes, masks in files, or run-length masks."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping

from plait.core.errors import DataError
from plait.core.notices import listed
from plait.data.options import CLASSIFICATION, MULTILABEL, SEGMENTATION, Choice, Options, refusal
from plait.data.pixels import run_lengths
from plait.data.readers import columns, words
from plait.data.readers.cells import Row
from plait.data.readers.columns import YES_OR_NO, as_label
from plait.data.readers.finder import Finder, is_named
from plait.data.readers.inventory import File
from plait.data.readers.reading import Labelling
from plait.data.readers.tables import SAMPLED_ROWS, Table, found_once

_NEARLY_ALL = 0.9
_BOXES = {"bbox", "box", "xmin", "xmax", "ymin", "ymax", "x", "y", "w", "h", "min", "max", "roi"}
# Titles made of these words tell about a file, and are not its label.
_ASIDES = {
    *_BOXES,
    *("width", "height", "size", "bytes", "format", "url", "date", "time", "timestamp", "license"),
    *("author", "photographer", "md", "sha", "hash", "note", "notes", "comment", "comments"),
    *("fold", "kfold", "caption", "text", "description", "image", "file", "path"),
}


def _is_yes_or_no(cell: str) -> bool:
    return not cell or as_label(cell).lower() in YES_OR_NO


class Columns:
    """Sorts a table's columns by what they may be. `used` is the one that `classes` has read."""

    def __init__(self, table: Table, options: Options) -> None:
        self.table, self._options = table, options
        self.used: int | None = None
        # Rows that name no file, such as one of totals, say nothing of the columns.
        header, rows = table.header, [row for _, row in table.listed()] or table.rows
        self._rows = rows
        width = len(rows[0].cells) if rows else 0

        def called(name: str | None) -> int | None:
            return None if name is None else columns.called(header, width, name)

        self.asked, self.group = called(options.label_column), called(options.group_column)
        self.likely_group = columns.group_column(header, rows)
        taken = table.column, table.split_column, self.group, self.likely_group
        others = [n for n in range(width) if n not in taken and not self._is_index(n)]
        files = [n for n in others if any(is_named(row.cells[n]) for row in rows[:SAMPLED_ROWS])]
        self.runs = [n for n in others if run_lengths.are_runs(self._cells(n), table.title(n))]
        self.masks = [n for n in files if not header or words.letters(header[n]) & words.MASKS]
        self.masks = self.masks or (files if files == others else [])
        others = [n for n in others if n not in files + self.runs and any(self._cells(n))]
        self.telling = [n for n in others if not words.is_made_of(table.title(n), _ASIDES)]
        self.candidates = self.telling or others
        named = [n for n in others if words.letters(table.title(n)) & {"label", "labels"}]
        self.titled = columns.titled(header, columns.LABELS, set(range(width)) - set(others))
        if self.titled is None and len(named) == 1:
            self.titled = named[0]
        self.flags = [n for n in self.candidates if header and self._is_flag(n)]

    def _cells(self, column: int) -> list[str]:
        return [row.cells[column] for row in self._rows]

    def _is_index(self, column: int) -> bool:
        if self.table.header and columns.plain(self.table.header[column]) not in columns.INDICES:
            return False
        cells = [row.cells[column] for row in self.table.rows]
        is_counting = cells in ([str(n + first) for n in range(len(cells))] for first in (0, 1))
        if self.table.header:
            return is_counting or len(set(cells)) >= len(set(self._cells(self.table.column)))
        return is_counting and column < self.table.column

    def _is_flag(self, column: int) -> bool:
        cells = self._cells(column)
        return sum(map(_is_yes_or_no, cells)) >= _NEARLY_ALL * len(cells)

    def _ticked(self, row: Row) -> list[int]:
        return [n for n in self.flags if YES_OR_NO.get(as_label(row.cells[n]).lower())]

    @functools.cached_property
    def is_one_hot(self) -> bool:
        """A few rows may lack their tick."""
        ticks = [len(self._ticked(row)) for row in self._rows if len(self.flags) > 1]
        return max(ticks, default=0) == 1 and sum(ticks) >= _NEARLY_ALL * len(ticks)

    @property
    def is_sure(self) -> bool:
        """Whether it is plain which column has the classes, if the table has any."""
        return self.titled is not None or self.is_one_hot or len(self.telling) == 1

    def rivals(self) -> list[int]:
        """The columns that could well be classes."""
        table = self.table
        return [
            n
            for n in self.telling
            if columns.are_classes(cells := self._cells(n), table.title(n))
            and (table.header or len(self.telling) == 1 or not columns.is_number(cells[0]))
        ]

    @property
    def could_label(self) -> bool:
        """Whether it seems to have labels of any kind but measurements."""
        tags = (columns.tags_in(set(self._cells(n))) for n in self.telling)
        is_titled = self.titled is not None and len(set(self._cells(self.titled))) > 1
        return is_titled or self.is_one_hot or bool(self.rivals()) or any(tags)

    def agreeing(self, labels: Mapping[File, str]) -> dict[int, dict[str, str]]:
        """The columns that sort images as `labels` does, with the label of each of their values."""
        found = {}
        for column in self.candidates:
            pairs = {(x, labels[f]) for f, x in self.table.values(column).items() if f in labels}
            values, names = ({pair[n] for pair in pairs} for n in (0, 1))
            is_same = all(x == name or name in x.split() for x, name in pairs)
            if pairs and (is_same or len(pairs) == len(values) == len(names) > 1):
                found[column] = dict(pairs)
        return found

    def among(self, classes: Collection[str]) -> int | None:
        """The only column whose values are all classes."""
        found = [n for n in self.candidates if set(map(as_label, self._cells(n))) <= set(classes)]
        return found[0] if len(found) == 1 else None

    def choices(self, among: Collection[int]) -> list[Choice]:
        return [(f"for column {x}", {"label_column": x}) for x in map(self.table.title, among)]

    def classes(self, column: int | None = None) -> Labelling:
        """From that column or, without one, from the one that the options or the table name."""
        table = self.table
        column = next((n for n in (self.asked, column, self.titled) if n is not None), None)
        if column is None and len(self.candidates) == 1:
            column = self.candidates[0]
        self.used = column
        which = "the columns" if column is None else f"column {table.title(column)}"
        found = self._labelling(f"the labels in {which} of {table.file}")
        if found.problem:
            return found
        try:
            self._check_boxes()
            names = self._from_flags() if column is None else self._from_column(column)
            found.labels = self._by_image(names)
        except DataError as error:
            found.problem, found.labels = error, {file: "" for file, _ in table.listed()}
        return found

    def _labelling(self, layout: str, task: str = CLASSIFICATION) -> Labelling:
        table = self.table
        option = {"labels": " ".join(words.without_splits(table.file.stem))}
        if not words.split_in(table.file.stem) or not option["labels"]:
            option = {"labels": table.file.name}
        found = Labelling(layout, option, task=task, tables=[table.file], problem=table.problem)
        for file, row in zip(table.images, table.rows, strict=True):
            if file is None:
                where, name = f"{table.file.path}: line {row.line}", row.cells[table.column]
                found.skipped[where] = f"{where}: there is no file {name!r}"
        if found.skipped and not any(table.images):
            found.problem = DataError(
                f"{next(iter(found.skipped.values()))}, nor any other it lists"
            )
        return found

    def _check_boxes(self) -> None:
        table, files = self.table, list(filter(None, self.table.images))
        has_boxes = any(words.is_made_of(title, _BOXES) for title in table.header)
        if has_boxes and len(set(files)) < len(files) and self._options.task != CLASSIFICATION:
            cause = "it has a row for each box, and Plait cannot train a detector"
            raise refusal(
                table.file.path, cause, ("to label whole images", {"task": CLASSIFICATION})
            )

    def _from_column(self, column: int) -> dict[int, str]:
        """By line. A row for testing may have no label."""
        table, splits = self.table, self.table.splits()
        rows = [
            row
            for file, row in table.listed()
            if (splits.get(file) or file.folder.split) != words.TEST
            or not columns.is_missing(row.cells[column])
        ]
        names = columns.class_names(
            table.file.path, table.title(column), rows, column, self._options
        )
        return {row.line: name for row, name in zip(rows, names, strict=True)}

    def _from_flags(self) -> dict[int, str]:
        table = self.table
        if self.is_one_hot:
            return dict(map(self._one_hot, self._rows))
        titles = list(map(table.title, self.candidates))
        if 2 * len(self.flags) > len(self.candidates):
            row = next(row for row in self._rows if len(self._ticked(row)) != 1)
            what = (
                f"line {row.line} has {len(self._ticked(row))} of the tags "
                f"{listed(map(table.title, self.flags))}"
            )
            raise columns.untrainable(table.file.path, MULTILABEL, what, *self.choices(self.flags))
        tasks = {columns.task_of(self._cells(n), table.title(n)) for n in self.candidates}
        if len(tasks) == 1 and (task := tasks.pop()) != CLASSIFICATION:
            raise columns.untrainable(table.file.path, task, f"its columns are {listed(titles)}")
        cause = f"the labels could be in any of {listed(titles)}"
        raise refusal(table.file.path, cause, *self.choices(self.rivals() or self.candidates))

    def _one_hot(self, row: Row) -> tuple[int, str]:
        table, ticked = self.table, self._ticked(row)
        if odd := [n for n in self.flags if not _is_yes_or_no(row.cells[n])]:
            cause = f"has {row.cells[odd[0]]!r} in column {table.title(odd[0])}; expected 0 or 1"
            raise DataError(f"{table.file.path}: line {row.line} {cause}")
        if not ticked and "" not in (self._options.ignore or ()):
            cause = f"line {row.line} has no label: no column is ticked"
            raise refusal(table.file.path, cause, ("to leave out such rows", {"ignore": ""}))
        return row.line, words.tidy(table.header[ticked[0]]) if ticked else ""

    def _by_image(self, names: Mapping[int, str]) -> dict[File, str]:
        table, lines = self.table, defaultdict[File, dict[str, int]](dict)
        for file, row in table.listed():
            if row.line in names:
                lines[file].setdefault(names[row.line], row.line)
        twice = [file for file, own in lines.items() if len(own) > 1]
        if twice and self._options.task != CLASSIFICATION:
            first, second, *_ = lines[twice[0]].values()
            what = f"lines {first} and {second} give {twice[0].name} two labels"
            if 10 * len(twice) > len(lines) and len(twice) > 1:
                choice: Choice = "for a class of each combination", {"task": CLASSIFICATION}
                raise columns.untrainable(table.file.path, MULTILABEL, what, choice)
            choice = "to leave it out", {"exclude": [f"./{file}" for file in twice[:4]]}
            raise refusal(table.file.path, what, choice)
        return {file: " ".join(sorted(own)) for file, own in lines.items()}

    def with_masks(self, find: Finder) -> Labelling | None:
        """None unless a column names masks, or holds them as runs."""
        table, wanted = self.table, self.masks + self.runs
        if not (wanted := [self.asked] if self.asked in wanted else wanted):
            return None
        column = wanted[0]
        assert column is not None
        layout = f"the masks in column {table.title(column)} of {table.file}"
        found = self._labelling(layout, SEGMENTATION)
        try:
            if len(wanted) > 1:
                cause = "several of its columns have masks"
                raise refusal(table.file.path, cause, *self.choices(self.masks + self.runs))
            if column in self.runs:
                found.labels = self._runs(column)
            for file, row in table.listed() if column in self.masks else ():
                if (
                    mask := found_once(table, row, column, find, file.folder.split)
                ) and mask != file:
                    found.labels.setdefault(file, mask)
                else:
                    found.skipped[file] = f"{file.path}: there is no mask {row.cells[column]!r}"
        except DataError as error:
            found.problem, found.labels = error, {file: "" for file, _ in table.listed()}
        return found

    def _runs(self, column: int) -> dict[File, run_lengths.Runs]:
        table, order = self.table, self._options.pixel_order
        if order not in ("columns", "rows"):
            raise refusal(
                table.file.path,
                f"column {table.title(column)} has masks as run lengths, which do not tell how "
                "they number the pixels",
                ("if it is down each column, as is usual", {"pixel_order": "columns"}),
                ("if it is along each row", {"pixel_order": "rows"}),
            )
        pieces = defaultdict(list)
        for file, row in table.listed():
            name = "255" if self.titled is None else as_label(row.cells[self.titled])
            runs = run_lengths.parsed(f"{table.file.path}: line {row.line}", row.cells[column])
            pieces[file].append((name, runs))
        return {file: run_lengths.Runs(order, own) for file, own in pieces.items()}
