"""CSV files with a label and the pixels of an image in each row."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.data.options import NONE, Options, UnmatchedError, refusal
from plait.data.readers import columns, stored
from plait.data.readers.cells import Row
from plait.data.readers.finder import is_named
from plait.data.readers.reading import WHOLE, Part
from plait.data.readers.values import as_label, class_names, is_number

# The pixels of the smallest image, and how many other cells a row may have.
_FEWEST, _MOST_OTHERS = 4, 3


def _packed_column(sample: Sequence[Row]) -> int | None:
    """The column whose cells each hold all the pixels of an image, divided by spaces."""
    for n, cell in enumerate(sample[-1].cells):
        counts = {len(row.cells[n].split()) for row in sample[1:]}
        is_alike = len(counts) == 1 and min(counts) > _FEWEST and _is_square(min(counts))
        if is_alike and len(sample[0].cells) > 1 and all(map(is_number, cell.split())):
            return n
    return None


def _unpacked(rows: Iterable[Row], column: int, count: int) -> Iterator[Row]:
    for line, cells in rows:
        own = cells[column].split()
        own = own if len(own) > 1 else [f"pixel{n}" for n in range(count)]
        yield Row(line, [*cells[:column], *(own + [""] * count)[:count], *cells[column + 1 :]])


def are_pixels(sample: Sequence[Row]) -> bool:
    if _packed_column(sample) is not None and not any(map(is_named, sample[-1].cells)):
        return True
    last, numbers = sample[-1].cells, max(sum(map(is_number, row.cells)) for row in sample[-3:])
    if numbers < max(len(last) - _MOST_OTHERS, _FEWEST + 1) or any(map(is_named, last)):
        return False
    # Titles such as "cat, dog, fox" head a table of tags, or of measurements.
    titles = {re.sub(r"\d+", "", title) for title in sample[0].cells if not is_number(title)}
    return len(titles) <= _MOST_OTHERS + 4 and (len(last) > 16 or len(titles) <= _MOST_OTHERS)


def _asked(
    path: Path, header: Sequence[str], width: int, name: str, value: str | None
) -> int | None:
    if value in (None, NONE):
        return None
    if (column := columns.called(header, width, value)) is None:
        raise UnmatchedError(path, name, value, "column")
    return column


def read(path: Path, sample: list[Row], rest: Iterator[Row], options: Options) -> dict[str, Part]:
    if (packed := _packed_column(sample)) is not None:
        count = len(sample[-1].cells[packed].split())
        sample, rest = list(_unpacked(sample, packed, count)), _unpacked(rest, packed, count)
    first = sample[0].cells
    # A data frame without column names numbers them.
    numbers = [cell for cell in first if cell.isdigit()]
    is_numbered = len(numbers) > 8 and numbers in (
        [str(n + start) for n in range(len(numbers))] for start in (0, 1)
    )
    has_header = is_numbered or 2 * sum(map(is_number, first)) < len(first)
    header = sample.pop(0).cells if has_header else []
    if not sample:
        raise DataError(f"{path}: it has a header and no rows")
    label = _asked(path, header, len(first), "label_column", options.label_column)
    label = columns.titled(header, (*columns.LABELS, "y")) if label is None else label
    group = _asked(path, header, len(first), "group_column", options.group_column)
    split = columns.split_column(header, sample, [label])
    others = {split, group, columns.titled(header, columns.INDICES)}
    used = _pixel_columns(header, label, [n for n in range(len(first)) if n not in others])
    if label is None and _is_square(len(used)) and not _is_square(len(used) - 1):
        raise columns.UnlabelledError(f"{path}: it has {len(used)} pixels in a row, and no label")
    # Until the label's column is known, both ends are kept as text.
    ends = [used[0], used[-1]] if label is None else [label]
    middle = [n for n in used if n not in ends]
    kept, pixels = [], []
    for row in itertools.chain(sample, rest):
        kept.append(Row(row.line, [row.cells[n] for n in (*ends, group or 0, split or 0)]))
        pixels.append(_numbers(path, row, middle))
    values, end = np.stack(pixels), 0
    if label is None:
        end = _labelled_end(path, kept, ends)
        edge = np.stack([_numbers(path, row, [1 - end]) for row in kept])
        values = np.hstack([edge, values] if end else [values, edge])
    images = stored.unflattened(path, values, options.pixel_order)
    title = header[ends[end]] if header else str(ends[end] + 1)
    names = class_names(path, title, kept, end, options)
    given = [WHOLE] * len(kept)
    if split is not None and options.splits != NONE:
        given = columns.splits_of(path, header[split] if header else "", kept, -1)
    found = {}
    for which in dict.fromkeys(given):
        own = [n for n, name in enumerate(given) if name == which]
        found[which] = part = Part.named(path, images[own], [names[n] for n in own])
        part.groups = None if group is None else [as_label(kept[n].cells[-2]) for n in own]
    return found


def _pixel_columns(header: Sequence[str], label: int | None, among: list[int]) -> list[int]:
    """Titles such as pixel7 or 3x4 tell which columns are pixels, and their order."""
    forms = [re.sub(r"\d+", "0", title) for title in header]
    usual = Counter(forms or [""]).most_common(1)[0][0]
    if label is None or "0" not in usual or forms.count(usual) < len(among) - 4:
        return among
    numbered = [n for n in among if forms[n] == usual]
    return [label, *sorted(numbered, key=lambda n: list(map(int, re.findall(r"\d+", header[n]))))]


def _is_square(count: int) -> bool:
    return any(((count / channels) ** 0.5).is_integer() for channels in (1, 3))


def _numbers(path: Path, row: Row, places: Sequence[int]) -> Array:
    """The row's cells at these places: as uint8 if that loses nothing, and otherwise float32."""
    texts = [row.cells[n] for n in places]
    with suppress(ValueError):
        return np.frombuffer(bytes(map(int, texts)), np.uint8)
    for n, text in zip(places, texts, strict=True):
        if not is_number(text) or abs(float(text.replace(",", "."))) > 1e38:
            found = f"has {text!r}" if text else "is empty"
            raise DataError(
                f"{path}: line {row.line}, cell {n + 1} {found}; expected a pixel value"
            )
    values = np.array([text.replace(",", ".") for text in texts], np.float32)
    return values.astype(np.uint8) if (values == values.clip(0, 255).round()).all() else values


def _labelled_end(path: Path, rows: Sequence[Row], ends: Sequence[int]) -> int:
    """0 if the first column has the labels, and 1 if the last one has."""

    def classes(end: int) -> float:
        """How many classes this end would give. Infinite if it looks like a corner pixel."""
        counts = Counter(as_label(row.cells[end]) for row in rows)
        if not any(map(is_number, counts)):
            return 0
        is_whole = all(name.lstrip("-").isdigit() for name in counts)
        return len(counts) if is_whole and max(counts.values()) <= 0.9 * len(rows) else np.inf

    first, last = classes(0), classes(1)
    if not 2 * min(first, last) < max(first, last):
        raise refusal(
            path,
            "the labels could be in the first column or the last",
            ("for the first", {"label_column": ends[0] + 1}),
            ("for the last", {"label_column": ends[1] + 1}),
        )
    return int(last < first)
