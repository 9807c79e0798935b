"""Labels that give each image several things: tags, or measurements."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from plait.core.errors import DataError
from plait.core.notices import listed
from plait.data.options import MULTILABEL, REGRESSION, UnmatchedError, refusal
from plait.data.readers import columns, listed_labels, measurements, values, words
from plait.data.readers.cells import Row
from plait.data.readers.classes import is_late
from plait.data.readers.folders import FOLDERS
from plait.data.readers.inventory import File
from plait.data.readers.names import NAMES
from plait.data.readers.reading import VALUE, Labelling, Part
from plait.data.readers.roles import Roles
from plait.data.readers.survey import Survey

# A test table with more rows than this, all alike, is a form that is yet to be filled in.
_FEW_ROWS = 8
# In a column for each tag. In a lone column, these letters may be the tags themselves.
_TICKS = dict.fromkeys("yxt✓✔", True) | dict.fromkeys("nf", False)


def read(survey: Survey, task: str, known: Collection[str]) -> Labelling | None:
    """None if no table has such labels. `known` has a trained model's tags or values."""
    if survey.options.labels in (FOLDERS, NAMES) or survey.options.class_level:
        return None
    roles = survey.asked_roles if survey.asks_for_classes else survey.roles
    for table in (own.table for own in roles):
        if table.problem and (survey.claims_labels(table.file) or len(roles) == 1):
            raise table.problem
    choose = _tag_columns if task == MULTILABEL else _value_columns
    able = {own: some for own in roles if (some := _asked(own) or choose(own, known))}
    if not able:
        return None
    lead, *others = _in_order(survey, able)
    tables = {lead: able[lead]} | {x: _like(x, lead, able[lead]) for x in others}
    titles = list(map(lead.table.title, able[lead]))
    layout = f"the {'tags' if task == MULTILABEL else 'values'} in "
    layout += f"column{'s' * (len(titles) > 1)} {listed(titles, 4)} of {lead.table.file}"
    found = Labelling(layout, {}, task=task)
    for own, chosen in tables.items():
        if chosen and (own is lead or any(f not in found.labels for f, _ in own.table.listed())):
            _add(found, own, chosen, _marks(tables, known))
    if found.problem:
        raise found.problem
    if task == MULTILABEL:
        _check_spelling(lead, {tag for tags in found.labels.values() for tag in tags})
    else:
        found.names, used = _unique(lead, able[lead]), [x for x in tables if tables[x]]
        for n in range(len(titles) if len(used) > 1 else 0):
            measurements.check_units([(x.table.file.path, x.cells(tables[x][n])) for x in used])
    return found


def _in_order(survey: Survey, able: Collection[Roles]) -> list[Roles]:
    """The main table first. It must be plain which that is."""

    def rank(own: Roles) -> tuple[bool, bool]:
        return not is_late(own), survey.claims_labels(own.table.file)

    lead, *others = sorted(able, key=lambda own: (rank(own), own.table.length), reverse=True)
    for own in (own for own in others if rank(own) == rank(lead)):
        if 2 * len(set(own.table.images) & set(lead.table.images)) > lead.table.length:
            files = [lead.table.file, own.table.file]
            choices = [(f"for {file}", {"labels": f"./{file}"}) for file in files]
            raise refusal(survey.root.path, f"the labels could be in {listed(files)}", *choices)
    return [lead, *others]


def _asked(own: Roles) -> list[int]:
    if own.asked is None:
        return []
    found = [own.asked]
    for name in own.options.more_columns:
        if (column := columns.called(own.table.header, len(own.rows[0].cells), name)) is None:
            raise UnmatchedError(own.table.file.path, "label_column", name, "column")
        found.append(column)
    return list(dict.fromkeys(found))


def _titled(own: Roles, titles: Collection[str]) -> list[int]:
    """Empty unless it has them all."""
    header = own.table.header
    found = [columns.called(header, 0, title) for title in titles] if header else [None]
    return [] if None in found else [n for n in found if n is not None]


def _like(own: Roles, lead: Roles, chosen: list[int]) -> list[int]:
    """A further table's columns for the same labels."""
    if own.table.header and lead.table.header:
        return _titled(own, list(map(lead.table.title, chosen)))
    return chosen if len(own.rows[0].cells) == len(lead.rows[0].cells) else []


def _value_columns(own: Roles, known: Collection[str]) -> list[int]:
    numeric = [n for n in own.others if measurements.are_measurements(own.cells(n))]
    if (found := _titled(own, known)) or own.titled in numeric:
        return found or [n for n in numeric if n == own.titled]
    # A width and a height in whole numbers are the image's own, unless they are a box's.
    places = [n for n in own.places if own.has_boxes or not all(map(str.isdigit, own.cells(n)))]
    likely = [n for n in numeric if n in own.candidates or n in places]
    return [n for n in likely if n not in own.flags] or likely


def _tag_columns(own: Roles, known: Collection[str]) -> list[int]:
    flags = [n for n in own.candidates if n in own.flags or _is_flag(own, n)]
    others = [n for n in own.candidates if n not in flags]
    if found := _titled(own, known):
        return found
    combined = [n for n in others if values.tags_in(set(own.cells(n)), own.table.title(n))]
    if own.titled in others and (own.titled in combined or len(flags) < 2):
        return [n for n in others if n == own.titled]
    if len(flags) > 1 or not others:
        return flags
    if len(found := combined or others) > 1:
        cause = f"the tags could be in any of {listed(map(own.table.title, found))}"
        raise refusal(own.table.file.path, cause, *own.choices(found))
    return found


def _is_flag(own: Roles, column: int) -> bool:
    """Without a header, a lone column of 0 and 1 has the numbers of two tags."""
    is_apt = bool(own.table.header) or len(own.candidates) > 1
    is_ticked = own.table.header and len(own.candidates) > 1
    return is_apt and all(
        values.is_yes_or_no(cell) or (is_ticked and cell.lower() in _TICKS)
        for cell in own.cells(column)
    )


def _marks(tables: dict[Roles, list[int]], known: Collection[str]) -> str:
    """What separates the tags in a cell. It is the same in all tables."""
    cells = {cell for own, chosen in tables.items() for n in chosen for cell in own.cells(n)}
    lead, chosen = next(iter(tables.items()))
    return values.marks_between(cells, lead.table.title(chosen[0]), known)


def _add(found: Labelling, own: Roles, chosen: list[int], marks: str) -> None:
    def labels(more: Labelling) -> dict[File, tuple[object, ...]]:
        rows = _labelled_rows(own, chosen)
        if found.task == MULTILABEL:
            return _tags(own, rows, chosen, marks)
        return _values(own, rows, chosen, more.unused)

    more = listed_labels.labelling(own.table, "", found.task, labels)
    is_blank = len(set(more.labels.values())) == 1 and len(more.labels) > _FEW_ROWS
    if found.tables and is_blank and not more.problem:
        found.unused[own.table.file] = "one label for all its images, as in a blank form"
    elif found.tables:
        found.joined(more).unused |= more.unused
    else:
        vars(found).update(vars(replace(more, layout=found.layout)))


def _labelled_rows(own: Roles, chosen: list[int]) -> list[tuple[File, Row]]:
    """Without the rows of the test split, if those are all blank."""
    splits, rows = own.table.splits(), list(own.table.listed())
    tests = {f: row for f, row in rows if (splits.get(f) or f.folder.split) == words.TEST}
    if all(values.is_missing(row.cells[n]) for row in tests.values() for n in chosen):
        return [(file, row) for file, row in rows if file not in tests]
    return rows


def _tags(
    own: Roles, rows: Sequence[tuple[File, Row]], chosen: list[int], marks: str
) -> dict[File, tuple[object, ...]]:
    found, table = {file: set[str]() for file, _ in rows}, own.table
    for n in chosen:
        if not (n in own.flags or _is_flag(own, n)):
            for file, row in rows:
                found[file].update(values.split_tags(row.cells[n], marks))
            continue
        _check_flags(own, [row for _, row in rows], n)
        meanings = values.YES_OR_NO | _TICKS
        for file, row in rows:
            if meanings.get(values.as_label(row.cells[n]).lower()):
                found[file].add(words.tidy(table.title(n)))
    return {
        f: tuple(sorted(tags.difference(own.options.ignore or ()))) for f, tags in found.items()
    }


def _check_flags(own: Roles, rows: Sequence[Row], column: int) -> None:
    lines = {values.as_label(row.cells[column]): row.line for row in reversed(rows)}
    path, title = own.table.file.path, own.table.title(column)
    odd = [cell for cell in lines if not (values.is_yes_or_no(cell) or cell.lower() in _TICKS)]
    # Beside 0 and 1, -1 usually means that nobody knows.
    odd += ["-1"] * ({"0", "-1"} <= lines.keys())
    if odd and title not in (own.options.ignore or ()):
        cause = f"line {lines[odd[0]]} has {odd[0]!r} in column {title}; expected 0 or 1"
        raise refusal(path, cause, ("to leave out that tag", {"ignore": title}))


def _check_spelling(own: Roles, tags: Collection[str]) -> None:
    spelling = dict[str, str]()
    for tag in sorted(tags):
        if len(parts := values.split_tags(tag, ",")) > 1 and set(parts) & set(tags):
            cause = f"it has the tag {tag!r}, which looks like several; use one mark between tags"
            raise DataError(f"{own.table.file.path}: {cause}")
        if (first := spelling.setdefault(values.bare_form(tag), tag)) != tag:
            cause = f"it has the tags {first!r} and {tag!r}; spell each tag one way"
            raise DataError(f"{own.table.file.path}: {cause}")


def _values(
    own: Roles, rows: Sequence[tuple[File, Row]], chosen: list[int], unused: dict[File, str]
) -> dict[File, tuple[object, ...]]:
    path, ignored, kept = own.table.file.path, own.options.ignore or (), []
    for file, row in rows:
        cells = [row.cells[n] for n in chosen]
        if any(cell in ignored or values.as_label(cell) in ignored for cell in cells):
            unused[file] = "with an ignored value"
        elif gaps := list(filter(values.is_missing, cells)):
            cause = f"line {row.line} has no value" + f", only {gaps[0]!r}" * bool(gaps[0])
            raise refusal(path, cause, ("to leave out such rows", {"ignore": gaps[0]}))
        else:
            kept.append((file, row))
    by_column = (
        measurements.parsed([(f"{path}: line {row.line}", row.cells[n]) for _, row in kept])
        for n in chosen
    )
    lines = defaultdict[File, dict[tuple[object, ...], int]](dict)
    for (file, row), *numbers in zip(kept, *by_column, strict=True):
        lines[file].setdefault(tuple(numbers), row.line)
        if len(lines[file]) > 1:
            first, second = lines[file].values()
            cause = f"lines {first} and {second} give {file.name} different values"
            raise refusal(path, cause, ("to leave it out", {"exclude": f"./{file}"}))
    return {file: next(iter(numbers)) for file, numbers in lines.items()}


def _unique(own: Roles, chosen: list[int]) -> tuple[str, ...]:
    """The values' names."""
    if not own.table.header:
        return (VALUE,) if len(chosen) == 1 else tuple(f"column {n + 1}" for n in chosen)
    titles = tuple(words.tidy(own.table.title(n)) for n in chosen)
    if len(set(titles)) < len(titles):
        raise DataError(f"{own.table.file.path}: two of its columns have the same title")
    return titles


def converted(part: Part, task: str, known: Collection[str], ignored: Collection[str]) -> Part:
    """A part that has a class for each image, with the classes' names as tags or as values."""
    labels = np.asarray(part.labels)
    used, places = np.unique(labels, return_inverse=True)
    names = [part.names[n] if part.names else str(n) for n in used]
    if task == REGRESSION:
        numbers = np.array(measurements.parsed([(f"{part.origin}: a label", x) for x in names]))
        return replace(part, labels=numbers[places, None], names=(VALUE,), task=task)
    marks = values.marks_between(names, "", known)
    tags = [set(values.split_tags(name, marks)).difference(ignored) for name in names]
    made = Part.tagged(part.origin, part.images, tags)
    return replace(made, labels=np.asarray(made.labels)[places], groups=part.groups)
