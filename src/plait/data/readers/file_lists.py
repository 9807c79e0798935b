"""CSV files that list image files, each with a label or a mask."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from plait.core.errors import DataError
from plait.core.notices import listed
from plait.data import images
from plait.data.readers import columns, parts
from plait.data.readers.cells import Row
from plait.data.readers.columns import UnlabelledError, column
from plait.data.readers.listing import images_below
from plait.data.readers.parts import Part

_FILE_WORDS = {"file", "filename", "fname", "image", "img", "path", "filepath", "photo", "name"}


class UnrelatedError(DataError):
    """The table holds no data set."""


def is_named(cell: str) -> bool:
    return Path(cell).suffix.lower() in images.SUFFIXES


def _folded(name: str) -> str:
    return parts.tidy(name).casefold()


class _Finder:
    """Finds a listed file by its path or, below the table's folder, by the end of its path.

    Case, the way accents are stored, and a missing extension do not matter.
    """

    def __init__(self, table: Path) -> None:
        self._root, self._split = table.parent, parts.split_in(table.stem)
        self._by_name: dict[str, list[tuple[list[str], Path]]] | None = None
        self._folders: set[str] = set()
        self._splits: set[str | None] = set()

    def __call__(self, text: str, split: str | None = None) -> list[Path]:
        text = text.replace("\\", "/")
        if not text or "\0" in text:
            return []
        if os.path.isfile(exact := self._root / text):
            return [exact]
        *steps, name = _folded(text).split("/")
        found = self._index().get(name, [])
        # Folders that are not here at all are where the set lay when the list was made.
        if kept := list(itertools.takewhile(self._folders.__contains__, reversed(steps))):
            found = [(above, path) for above, path in found if above[::-1][: len(kept)] == kept]
        elif (split := split or self._split) and split in self._splits:
            found = [(above, p) for above, p in found if split in map(parts.split_in, above)]
        return [path for _, path in found]

    def _index(self) -> dict[str, list[tuple[list[str], Path]]]:
        if self._by_name is None:
            self._by_name = defaultdict(list)
            for path in images_below(self._root):
                above = list(map(_folded, path.relative_to(self._root).parts[:-1]))
                self._folders.update(above)
                for name in {path.name, path.stem}:
                    self._by_name[_folded(name)].append((above, path))
            self._splits = set(map(parts.split_in, self._folders))
        return self._by_name


def read(path: Path, sample: list[Row], rest: Iterator[Row]) -> dict[str, Part]:
    find, header = _Finder(path), list[str]()
    file = _file_column(path, sample, find)
    while not (is_named(cell := sample[0].cells[file]) or find(cell) or cell.isdigit()):
        header = sample.pop(0).cells
    split = column(header, columns.SPLITS)
    others = [n for n in range(len(sample[0].cells)) if n not in (file, split)]
    label = _label_column(path, header, others)
    wanted = [file, label] if is_named(sample[0].cells[label]) else [file]
    kept, found, skipped, seen = [], [], [], dict[Path, Row]()
    for row in itertools.chain(sample, rest):
        where, own = f"{path}: line {row.line}", []
        for name in (row.cells[n] for n in wanted):
            matches = find(name, None if split is None else parts.split_in(row.cells[split]))
            if len(matches) > 1:
                raise DataError(f"{where}: {name} could be {matches[0]} or {matches[1]}")
            own += matches
            skipped += [] if matches else [f"{where}: there is no file {name!r}"]
        if len(own) < len(wanted):
            continue
        if (earlier := seen.setdefault(own[0], row)) is row:
            kept.append(row)
            found.append(own)
        elif columns.as_label(earlier.cells[label]) != columns.as_label(row.cells[label]):
            lines = f"lines {earlier.line} and {row.line}"
            raise DataError(f"{path}: {lines} give {row.cells[file]} two labels")
    if not kept:
        raise DataError(f"{skipped[0]}, nor any other that it lists")
    names = columns.class_names(path, kept, label) if len(wanted) == 1 else None
    divided = {}
    for which, rows in columns.by_split(path, kept, split).items():
        files, last = ([found[n][end] for n in rows] for end in (0, -1))
        part = (
            Part.named(path, files, [names[n] for n in rows]) if names else Part(path, files, last)
        )
        divided[which], part.skipped, skipped = part, skipped, []
    return divided


def _file_column(path: Path, sample: Sequence[Row], find: _Finder) -> int:
    # Numbers in other columns can be the stems of files too. Labels repeat, so they count less.
    hits = [
        sum(is_named(cell) or bool(find(cell)) / 2 for cell in set(cells))
        for cells in zip(*(row.cells for row in sample), strict=True)
    ]
    if not max(hits):
        raise UnrelatedError(
            f"{path}: no column names image files below {path.parent}, and the rows are not pixels"
        )
    likely = [n for n, count in enumerate(hits) if count > 0.6 * max(hits)]
    titles = {n: set(parts.words(sample[0].cells[n])) for n in likely}
    likely = [n for n in likely if not titles[n] & {*parts.MASK_WORDS, "class"}] or likely
    for words in _FILE_WORDS, {"id"}:
        likely = [n for n in likely if titles[n] & words] or likely
    if len(likely) > 1 and not is_named(sample[-1].cells[likely[0]]):
        raise DataError(
            f"{path}: the files could be in column {likely[0] + 1} or {likely[1] + 1}; call theirs "
            "'file' in a header line"
        )
    return likely[0]


def _label_column(path: Path, header: Sequence[str], others: Sequence[int]) -> int:
    named = column(header, (*columns.LABELS, "mask"), set(range(len(header))) - set(others))
    if named is not None:
        return named
    others = [n for n in others if not header or column([header[n]], columns.INDICES) is None]
    if not others:
        raise UnlabelledError(f"{path}: it lists files, and no labels")
    if len(others) > 1:
        choices = listed(header[n] if header else f"column {n + 1}" for n in others)
        raise DataError(
            f"{path}: the labels could be in any of {choices}; call theirs 'label' in a header line"
        )
    return others[0]
