"""CSV files that hold a data set: file names with labels, or rows of pixels."""

import itertools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.core.notices import listed
from plait.data import cells, images, parts
from plait.data.cells import Row
from plait.data.listing import images_below
from plait.data.parts import WHOLE, Part

_LABELS = (
    "label", "labels", "class", "class name", "category", "target", "y", "class id", "classid",
)  # fmt: skip
_SPLITS = ("split", "set", "subset", "usage")
_INDICES = ("", "id", "index", "unnamed 0", "row", "no")
_NO_VALUE = re.compile(r"NaN|nan|NULL|#?N/A|n/a|#[A-Z/0]+[!?]")
_SAMPLED_ROWS = 40


class UnlabelledError(DataError):
    """The table has samples but no labels, like a competition's test file."""


def read(path: Path) -> dict[str, Part]:
    rows = cells.rows(path)
    sample = list(itertools.islice(rows, _SAMPLED_ROWS))
    last = sample[-1].cells
    widest = max(sum(map(_is_number, row.cells)) for row in sample[-3:])
    has_files = any(Path(cell).suffix.lower() in images.SUFFIXES for cell in last)
    is_pixels = widest >= max(len(last) - 3, 5 if len(last) < 16 else 0) and not has_files
    return (_pixel_rows if is_pixels else _file_rows)(path, sample, rows)


def _is_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", text) is not None


def _label(text: str) -> str:
    """A spreadsheet may write the class 3 as 3.0 or 3,00, and NumPy as 3.000e+00."""
    if (
        _is_number(text)
        and not text.isdigit()
        and (n := float(text.replace(",", "."))).is_integer()
    ):
        return str(int(n))
    return parts.tidy(text)


def _column(header: Sequence[str], names: Sequence[str], but: Collection[int] = ()) -> int | None:
    titles = [" ".join(parts.words(title)) for title in header]
    found = (n for name in names for n, title in enumerate(titles) if title == name)
    return next((n for n in found if n not in but), None)


def _class_names(path: Path, rows: Sequence[Row], column: int) -> list[str]:
    """Each row's. A gap or a slip of the pen must not become a class."""
    names, spelling = [_label(row.cells[column]) for row in rows], dict[str, str]()
    texts = [name for name in names if not _is_number(name)]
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


def _divided(
    path: Path,
    rows: Sequence[Row],
    label: int,
    split: int | None,
    take: Callable[[list[int]], Array | list[Path]],
) -> dict[str, Part]:
    """The parts of a table. `take` gives the images of some of its rows."""
    members, names = defaultdict(list), _class_names(path, rows, label)
    for n, (line, row) in enumerate(rows):
        if (which := WHOLE if split is None else parts.split_in(row[split])) is None:
            raise DataError(
                f"{path}: line {line} has the split {row[split or 0]!r}; use train, val or test"
            )
        members[which].append(n)
    return {
        which: Part.named(path, take(own), [names[n] for n in own])
        for which, own in members.items()
    }


def _pixel_rows(path: Path, sample: list[Row], rest: Iterator[Row]) -> dict[str, Part]:
    first = sample[0].cells
    # A data frame without column names numbers them.
    numbers = [cell for cell in first if cell.isdigit()]
    is_numbered = len(numbers) > 8 and numbers in (
        [str(n + start) for n in range(len(numbers))] for start in (0, 1)
    )
    header = (
        sample.pop(0).cells if is_numbered or 2 * sum(map(_is_number, first)) < len(first) else []
    )
    if not sample:
        raise DataError(f"{path}: it has a header and no rows")
    label, split = _column(header, _LABELS), _column(header, _SPLITS)
    others = {split, _column(header, _INDICES)}
    columns = _pixel_columns(header, label, [n for n in range(len(first)) if n not in others])
    if label is None and _is_square(len(columns)) and not _is_square(len(columns) - 1):
        raise UnlabelledError(f"{path}: it has {len(columns)} pixels in a row, and no label")
    # Until the label's column is known, both ends are kept as text.
    ends = [columns[0], columns[-1]] if label is None else [label]
    middle = [n for n in columns if n not in ends]
    kept, pixels = [], []
    for row in itertools.chain(sample, rest):
        kept.append(Row(row.line, [row.cells[n] for n in (*ends, split or 0)]))
        pixels.append(_numbers(path, row, middle))
    values, end = np.stack(pixels), 0
    if label is None:
        end = _labelled_end(path, kept)
        edge = np.stack([_numbers(path, row, [1 - end]) for row in kept])
        values = np.hstack([edge, values] if end else [values, edge])
    stored = parts.unflattened(path, values)
    return _divided(path, kept, end, None if split is None else -1, lambda own: stored[own])


def _pixel_columns(header: Sequence[str], label: int | None, columns: list[int]) -> list[int]:
    """Titles such as pixel7 or 3x4 tell which columns are pixels, and their order."""
    forms = [re.sub(r"\d+", "0", title) for title in header]
    usual = Counter(forms or [""]).most_common(1)[0][0]
    if label is None or "0" not in usual or forms.count(usual) < len(columns) - 4:
        return columns
    numbered = [n for n in columns if forms[n] == usual]
    return [label, *sorted(numbered, key=lambda n: list(map(int, re.findall(r"\d+", header[n]))))]


def _is_square(count: int) -> bool:
    return any(((count / channels) ** 0.5).is_integer() for channels in (1, 3))


def _numbers(path: Path, row: Row, columns: Sequence[int]) -> Array:
    """As bytes where that loses nothing."""
    texts = [row.cells[n] for n in columns]
    try:
        return np.frombuffer(bytes(map(int, texts)), np.uint8)
    except ValueError:
        pass
    for n, text in zip(columns, texts, strict=True):
        if not _is_number(text) or abs(float(text.replace(",", "."))) > 1e38:
            found = f"has {text!r}" if text else "is empty"
            raise DataError(
                f"{path}: line {row.line}, cell {n + 1} {found}; expected a pixel value"
            )
    values = np.array([text.replace(",", ".") for text in texts], np.float32)
    return values.astype(np.uint8) if (values == values.clip(0, 255).round()).all() else values


def _labelled_end(path: Path, rows: Sequence[Row]) -> int:
    """0 if the first column has the labels, and 1 if the last one has."""

    def classes(end: int) -> float:
        """A corner pixel is mostly one value, or takes many."""
        counts = Counter(_label(row.cells[end]) for row in rows)
        if not any(map(_is_number, counts)):
            return 0
        is_whole = all(name.lstrip("-").isdigit() for name in counts)
        return len(counts) if is_whole and max(counts.values()) <= 0.9 * len(rows) else np.inf

    first, last = classes(0), classes(1)
    if not 2 * min(first, last) < max(first, last):
        raise DataError(
            f"{path}: the labels could be in the first column or the last; add a header line that "
            "calls theirs 'label'"
        )
    return int(last < first)


class _Finder:
    """Finds a listed file by its path or, below the table's folder, by the end of its path.

    Case, the way accents are stored, and a missing extension do not matter.
    """

    def __init__(self, table: Path) -> None:
        self._table = table
        self._by_name: dict[str, list[Path]] | None = None

    def __call__(self, text: str) -> list[Path]:
        text = text.replace("\\", "/")
        if not text or "\0" in text:
            return []
        if os.path.isfile(exact := self._table.parent / text):  # noqa: PTH113
            return [exact]
        steps = _folded(text).split("/")
        found = self._index().get(steps[-1], [])
        for n, step in enumerate(reversed(steps[:-1])):
            found = [
                p for p in found if _folded(p.parent.parts[-1 - n : -n or None]) == step
            ] or found
        # train.csv means the files in train/.
        split = parts.split_in(self._table.stem)
        return [p for p in found if split and split in map(parts.split_in, p.parts[:-1])] or found

    def _index(self) -> dict[str, list[Path]]:
        if self._by_name is None:
            self._by_name = defaultdict(list)
            for path in images_below(self._table.parent):
                for name in {path.name, path.stem}:
                    self._by_name[_folded(name)].append(path)
        return self._by_name


def _folded(name: Sequence[str]) -> str:
    return parts.tidy("".join(name)).casefold()


def _file_rows(path: Path, sample: list[Row], rest: Iterator[Row]) -> dict[str, Part]:
    find, columns = _Finder(path), range(len(sample[0].cells))

    def is_named(cell: str) -> bool:
        return Path(cell).suffix.lower() in images.SUFFIXES

    # Numbers in a label column can be the stems of files too, but they repeat.
    hits = [
        sum(is_named(cell) or bool(find(cell)) / 2 for cell in {row.cells[n] for row in sample})
        for n in columns
    ]
    if not max(hits):
        raise DataError(
            f"{path}: no column names image files below {path.parent}, and the rows are not pixels"
        )
    file = hits.index(max(hits))
    header: list[str] = []
    while not (is_named(cell := sample[0].cells[file]) or find(cell) or cell.isdigit()):
        header = sample.pop(0).cells
    split = _column(header, _SPLITS)
    label = _label_column(path, header, [n for n in columns if n not in (file, split)])
    kept, paths, skipped, seen = [], [], [], dict[Path, Row]()
    for row in itertools.chain(sample, rest):
        found = find(name := row.cells[file])
        if len(found) > 1:
            raise DataError(f"{path}: line {row.line}: {name} could be {found[0]} or {found[1]}")
        if not found:
            skipped.append(f"{path}: line {row.line}: there is no file {name!r}")
        elif (earlier := seen.setdefault(found[0], row)) is row:
            kept.append(row)
            paths.append(found[0])
        elif _label(earlier.cells[label]) != _label(row.cells[label]):
            raise DataError(f"{path}: lines {earlier.line} and {row.line} give {name} two labels")
    if not kept:
        raise DataError(f"{skipped[0]}, nor any other that it lists")
    divided = _divided(path, kept, label, split, lambda own: [paths[n] for n in own])
    next(iter(divided.values())).skipped = skipped
    return divided


def _label_column(path: Path, header: Sequence[str], others: Sequence[int]) -> int:
    if (named := _column(header, _LABELS, set(range(len(header))) - set(others))) is not None:
        return named
    others = [n for n in others if not header or _column([header[n]], _INDICES) is None]
    if not others:
        raise UnlabelledError(f"{path}: it lists files, and no labels")
    if len(others) > 1:
        choices = listed(header[n] if header else f"column {n + 1}" for n in others)
        raise DataError(
            f"{path}: the labels could be in any of {choices}; call theirs 'label' in a header line"
        )
    return others[0]
