"""The labels that one table gives its images: classes, masks in files, or run-length masks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from plait.core.errors import DataError
from plait.core.notices import listed
from plait.data.options import CLASSIFICATION, MULTILABEL, REGRESSION, SEGMENTATION, Choice, refusal
from plait.data.pixels import run_lengths
from plait.data.readers import values, words
from plait.data.readers.cells import Row
from plait.data.readers.finder import Finder
from plait.data.readers.inventory import File
from plait.data.readers.reading import Labelling
from plait.data.readers.roles import Roles
from plait.data.readers.tables import Table, found_once
from plait.data.readers.values import as_label


def column_of(own: Roles, likely: int | None = None) -> int | None:
    """The column of the classes. None for one-hot columns, or if it is unclear."""
    only = own.candidates[0] if len(own.candidates) == 1 else None
    return next((n for n in (own.asked, likely, own.titled, only) if n is not None), None)


def classes(own: Roles, likely: int | None = None) -> Labelling:
    table, column = own.table, column_of(own, likely)

    def read(_: Labelling) -> dict[File, str]:
        files = [file for file, _ in table.listed()]
        if own.has_boxes and len(set(files)) < len(files) and own.options.task != CLASSIFICATION:
            cause = "it has a row for each box, and Plait cannot train a detector"
            choice: Choice = "to label whole images", {"task": CLASSIFICATION}
            raise refusal(table.file.path, cause, choice)
        return _by_image(own, _from_flags(own) if column is None else _from_column(own, column))

    which = "the columns" if column is None else f"column {table.title(column)}"
    return labelling(table, f"the labels in {which} of {table.file}", CLASSIFICATION, read)


def labelling(
    table: Table, layout: str, task: str, read: Callable[[Labelling], dict[File, Any]]
) -> Labelling:
    """An error is kept as the labelling's problem, and raised only if the labelling is chosen."""
    family = " ".join(words.without_splits(table.file.stem))
    option = {"labels": family if family and words.split_in(table.file.stem) else table.file.name}
    found = Labelling(layout, option, task=task, tables=[table.file], problem=table.problem)
    for file, row in zip(table.images, table.rows, strict=True):
        if file is None:
            where = f"{table.file.path}: line {row.line}"
            found.skipped[where] = f"{where}: there is no file {row.cells[table.column]!r}"
    if found.skipped and not any(table.images):
        found.problem = DataError(f"{next(iter(found.skipped.values()))}, nor any other it lists")
    try:
        found.labels = {} if found.problem else read(found)
    except DataError as error:
        found.problem, found.labels = error, {file: "" for file, _ in table.listed()}
    return found


def _from_column(own: Roles, column: int) -> dict[int, str]:
    """Each line's class. A row of the test split may have none."""
    table, splits = own.table, own.table.splits()
    rows = [
        row
        for file, row in table.listed()
        if (splits.get(file) or file.folder.split) != words.TEST
        or not values.is_missing(row.cells[column])
    ]
    names = values.class_names(table.file.path, table.title(column), rows, column, own.options)
    return {row.line: name for row, name in zip(rows, names, strict=True)}


def _from_flags(own: Roles) -> dict[int, str]:
    table, path = own.table, own.table.file.path
    if own.is_one_hot:
        return {row.line: _ticked_class(own, row) for row in own.rows}
    titles = listed(map(table.title, own.candidates))
    others = [n for n in own.candidates if n not in own.flags]
    if len(own.flags) > len(others):
        if len(others) == 1 and values.task_of(own.cells(others[0]), "") == REGRESSION:
            what = f"column {table.title(others[0])} has measurements"
            raise values.other_task(path, REGRESSION, what, *own.choices(own.flags))
        row = next(row for row in own.rows if len(own.ticked(row)) != 1 or len(own.flags) < 3)
        tags = listed(map(table.title, own.flags))
        what = f"line {row.line} has {len(own.ticked(row))} of the tags {tags}"
        choices = own.choices([n for n in others if n in own.rivals] + own.flags)
        is_sure = not set(others) & set(own.rivals)
        raise values.other_task(path, MULTILABEL, what, *choices, is_sure=is_sure)
    tasks = {values.task_of(own.cells(n), table.title(n)) for n in own.candidates}
    if len(tasks) == 1 and (task := tasks.pop()) != CLASSIFICATION:
        raise values.other_task(
            path, task, f"its columns are {titles}", *own.choices(own.candidates)
        )
    cause = f"the labels could be in any of {titles}"
    raise refusal(path, cause, *own.choices(own.rivals or own.candidates))


def _ticked_class(own: Roles, row: Row) -> str:
    table, ticked = own.table, own.ticked(row)
    if odd := [n for n in own.flags if not values.is_yes_or_no(row.cells[n])]:
        cause = f"has {row.cells[odd[0]]!r} in column {table.title(odd[0])}; expected 0 or 1"
        raise DataError(f"{table.file.path}: line {row.line} {cause}")
    if not ticked and "" not in (own.options.ignore or ()):
        cause = f"line {row.line} has no label: no column is ticked"
        raise refusal(table.file.path, cause, ("to leave out such rows", {"ignore": ""}))
    return words.tidy(table.header[ticked[0]]) if ticked else ""


def _by_image(own: Roles, names: Mapping[int, str]) -> dict[File, str]:
    table, lines = own.table, defaultdict[File, dict[str, int]](dict)
    for file, row in table.listed():
        if row.line in names:
            lines[file].setdefault(names[row.line], row.line)
    twice = [file for file, labels in lines.items() if len(labels) > 1]
    if twice and own.options.task != CLASSIFICATION:
        first, second, *_ = lines[twice[0]].values()
        what = f"lines {first} and {second} give {twice[0].name} two labels"
        if 10 * len(twice) > len(lines) and len(twice) > 1:
            choice: Choice = "for a class of each combination", {"task": CLASSIFICATION}
            raise values.other_task(table.file.path, MULTILABEL, what, choice, is_sure=True)
        choice = "to leave it out", {"exclude": [f"./{file}" for file in twice[:4]]}
        raise refusal(table.file.path, what, choice)
    return {file: " ".join(sorted(labels)) for file, labels in lines.items()}


def masks(own: Roles, find: Finder) -> Labelling | None:
    """None unless a column names masks, or holds them as runs."""
    table, every = own.table, own.masks + own.runs
    if not (wanted := [n for n in every if n == own.asked] or every):
        return None
    column = wanted[0]

    def read(found: Labelling) -> dict[File, Any]:
        if len(wanted) > 1:
            raise refusal(table.file.path, "several of its columns have masks", *own.choices(every))
        if column in own.runs:
            return _runs(own, column)
        labels = dict[File, File]()
        for file, row in table.listed():
            mask = found_once(table, row, column, find, file.folder.split)
            if mask and mask != file:
                labels.setdefault(file, mask)
            else:
                found.skipped[file] = f"{file.path}: there is no mask {row.cells[column]!r}"
        return labels

    layout = f"the masks in column {table.title(column)} of {table.file}"
    return labelling(table, layout, SEGMENTATION, read)


def _runs(own: Roles, column: int) -> dict[File, run_lengths.Runs]:
    table, order = own.table, own.options.pixel_order
    if not run_lengths.are_rising(own.cells(column)):
        raise DataError(
            f"{table.file.path}: the runs in column {table.title(column)} do not follow one "
            "another; each must be its first pixel, counted from the image's first, and its length"
        )
    if order not in ("columns", "rows"):
        raise refusal(
            table.file.path,
            f"column {table.title(column)} has masks as run lengths, which do not tell how they "
            "number the pixels",
            ("if it is down each column, as is usual", {"pixel_order": "columns"}),
            ("if it is along each row", {"pixel_order": "rows"}),
        )
    pieces = defaultdict(list)
    for file, row in table.listed():
        name = "255" if own.titled is None else as_label(row.cells[own.titled])
        runs = run_lengths.parsed(f"{table.file.path}: line {row.line}", row.cells[column])
        pieces[file].append((name, runs))
    return {file: run_lengths.Runs(order, some) for file, some in pieces.items()}
