"""Finding a table's columns by their titles, and those that give splits and groups."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from plait.core.errors import DataError
from plait.data.options import NONE, refusal
from plait.data.readers import words
from plait.data.readers.cells import Row
from plait.data.readers.values import YES_OR_NO, as_label
from plait.data.readers.words import TEST, TRAIN, VALIDATION

LABELS = (
    "label", "labels", "class", "class name", "classname", "category", "target", "class id",
    "classid",
)  # fmt: skip
INDICES = "", "id", "index", "unnamed 0", "row", "no"
_SPLITS = "split", "set", "subset", "usage"
_NUMBERED_SPLITS = {"0": TRAIN, "1": VALIDATION, "2": TEST}
_GROUPS = {"patient", "lesion", "participant", "subject"}


class UnlabelledError(DataError):
    """The table has samples but no labels, like a competition's test file."""


def plain(title: str) -> str:
    return " ".join(words.words(title))


def titled(header: Sequence[str], names: Sequence[str], but: Collection[int] = ()) -> int | None:
    titles = list(map(plain, header))
    found = (n for name in names for n, title in enumerate(titles) if title == name)
    return next((n for n in found if n not in but), None)


def called(header: Sequence[str], width: int, name: str | None) -> int | None:
    """The column that an option names: by its title, or by its number, from 1."""
    if name is None:
        return None
    if name in header:
        return header.index(name)
    if plain(name) and (column := titled(header, [plain(name)])) is not None:
        return column
    return int(name) - 1 if re.fullmatch("[0-9]{1,9}", name) and 0 < int(name) <= width else None


def split_column(
    header: Sequence[str], rows: Sequence[Row], but: Collection[int | None] = ()
) -> int | None:
    if (column := titled(header, _SPLITS)) not in (None, *but):
        return column
    for column in (n for n in range(len(rows[0].cells) if rows else 0) if n not in but):
        title, first = header[column] if header else "", rows[0].cells[column]
        if _is_flag_of_a_split(header, title) and as_label(first).lower() in YES_OR_NO:
            return column
        if plain(title) == "partition" and _are_numbered([row.cells[column] for row in rows]):
            return column
        is_splits = all(words.is_bare(row.cells[column]) for row in rows)
        if is_splits and len({words.split_in(row.cells[column]) for row in rows}) > 1:
            return column
    return None


def _is_flag_of_a_split(header: Sequence[str], title: str) -> bool:
    """Such as is_valid. "train" alone may be a class among one-hot columns."""
    start, _, rest = plain(title).partition(" ")
    if start == "is":
        return words.is_bare(rest)
    return plain(title) in ("train", "training", "test") and titled(header, LABELS) is not None


def _are_numbered(cells: Sequence[str]) -> bool:
    counts = Counter(map(as_label, cells))
    return counts.keys() == _NUMBERED_SPLITS.keys() and counts["0"] == max(counts.values())


def splits_of(path: Path, title: str, rows: Sequence[Row], column: int) -> list[str]:
    cells = [row.cells[column] for row in rows]
    if _are_numbered(cells):
        return [_NUMBERED_SPLITS[as_label(cell)] for cell in cells]
    meanings = {cell: words.split_in(cell) for cell in set(cells)}
    if own := words.split_in(title):
        for cell in meanings:
            if (is_set := YES_OR_NO.get(as_label(cell).lower())) is not None:
                meanings[cell] = own if is_set else TEST if own == TRAIN else TRAIN
    for row, cell in zip(rows, cells, strict=True):
        if not meanings[cell]:
            cause = f"line {row.line} has the split {cell!r}; use train, val or test"
            raise refusal(path, cause, ("to go without the given splits", {"splits": NONE}))
    return [meanings[cell] or TRAIN for cell in cells]


def group_column(header: Sequence[str], rows: Sequence[Row], but: int | None) -> int | None:
    """The column of patient numbers or the like. Of several, the one with the largest groups."""
    found = {}
    for n, title in enumerate(header):
        own = words.letters(title)
        if n != but and own & _GROUPS and own <= {*_GROUPS, "id", "no", "number"}:
            cells = {row.cells[n] for row in rows} - {""}
            if len(cells) > 2 and ("id" in own or all(re.search(r"\d", x) for x in cells)):
                found[n] = len(cells)
    return min(found, key=found.__getitem__, default=None)
