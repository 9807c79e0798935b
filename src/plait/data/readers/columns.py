"""The columns that both kinds of CSV file have: labels and splits."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from plait.core.errors import DataError
from plait.data.readers import parts
from plait.data.readers.cells import Row

LABELS = "label", "labels", "class", "class name", "category", "target", "class id", "classid"
SPLITS = ("split", "set", "subset", "usage")
INDICES = ("", "id", "index", "unnamed 0", "row", "no")
_NO_VALUE = re.compile(r"NaN|nan|NULL|#?N/A|n/a|#[A-Z/0]+[!?]")


class UnlabelledError(DataError):
    """The table has samples but no labels, like a competition's test file."""


def is_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", text) is not None


def as_label(text: str) -> str:
    """A spreadsheet may write the class 3 as 3.0 or 3,00, and NumPy as 3.000e+00."""
    if is_number(text) and not text.isdigit() and (n := float(text.replace(",", "."))).is_integer():
        return str(int(n))
    return parts.tidy(text)


def column(header: Sequence[str], names: Sequence[str], but: Collection[int] = ()) -> int | None:
    titles = [" ".join(parts.words(title)) for title in header]
    found = (n for name in names for n, title in enumerate(titles) if title == name)
    return next((n for n in found if n not in but), None)


def class_names(path: Path, rows: Sequence[Row], column: int) -> list[str]:
    """Each row's. A gap or a slip of the pen must not become a class."""
    names, spelling = [as_label(row.cells[column]) for row in rows], dict[str, str]()
    texts = [name for name in names if not is_number(name)]
    for (line, _), name in zip(rows, names, strict=True):
        if not name or _NO_VALUE.fullmatch(name):
            raise DataError(f"{path}: line {line} has no label" + f", only {name!r}" * bool(name))
        if len(names) > 9 and texts == [name]:
            raise DataError(f"{path}: line {line} has the label {name!r}, and all others numbers")
        # Single letters may well be classes in both cases.
        plain = unicodedata.normalize("NFKC", name).strip(". \0")
        first = spelling.setdefault(plain.casefold() if len(plain) > 1 else plain, name)
        if first != name:
            raise DataError(
                f"{path}: line {line} has the label {name!r} and an earlier one {first!r}; spell "
                "each class one way"
            )
    return names


def by_split(path: Path, rows: Sequence[Row], split: int | None) -> dict[str, list[int]]:
    """The numbers of each split's rows."""
    members = defaultdict(list)
    for n, (line, row) in enumerate(rows):
        if (which := parts.WHOLE if split is None else parts.split_in(row[split])) is None:
            raise DataError(
                f"{path}: line {line} has the split {row[split or 0]!r}; use train, val or test"
            )
        members[which].append(n)
    return members
