"""Sorting the columns of a table of files by what they may be."""

import functools
from collections.abc import Collection, Mapping

from plait.data.options import Choice, Options
from plait.data.pixels import run_lengths
from plait.data.readers import columns, values, words
from plait.data.readers.cells import Row
from plait.data.readers.finder import is_named
from plait.data.readers.inventory import File
from plait.data.readers.tables import SAMPLED_ROWS, Table
from plait.data.readers.values import YES_OR_NO, as_label, is_yes_or_no

_NEARLY_ALL, _FEW_ROWS = 0.9, 8
# Titles made of these words describe a file, and not what it shows.
_ASIDES = words.set_of(
    "bytes format url date time timestamp license author photographer md sha hash note notes "
    "comment comments fold kfold file path"
)
# So do these, if the table has several of them.
_PLACES = words.set_of(
    "bbox box xmin xmax ymin ymax x y w h min max roi width height left top right bottom"
)
# These may be the labels, but class folders go before them.
_CIRCUMSTANCES = words.set_of("camera source device origin caption description width height")


class Roles:
    """`asked` and `group` are the columns that options name, and `titled` is one called "label".

    `telling` has the columns that may be labels, and `flags` the columns of yes and no.
    """

    def __init__(self, table: Table, options: Options) -> None:
        self.table, self.options = table, options
        # Rows that name no file, such as one of totals, say nothing of the columns.
        self.rows = rows = [row for _, row in table.listed()] or table.rows
        header, width = table.header, len(rows[0].cells) if rows else 0
        self.asked = columns.called(header, width, options.label_column)
        self.group = columns.called(header, width, options.group_column)
        self.likely_group = columns.group_column(header, rows, but=self.asked)
        taken = table.column, table.split_column, self.group, self.likely_group
        others = [n for n in range(width) if n not in taken and not self._is_index(n)]
        files = [n for n in others if any(is_named(row.cells[n]) for row in rows[:SAMPLED_ROWS])]
        self.runs = [n for n in others if run_lengths.are_runs(self.cells(n), table.title(n))]
        self.masks = [n for n in files if not header or words.letters(header[n]) & words.MASKS]
        self.masks = self.masks or (files if files == others else [])
        others = [n for n in others if n not in files + self.runs and any(self.cells(n))]
        self.flags = [n for n in others if header and self._is_flag(n)]
        places = [n for n in others if n not in self.flags and self._is_made_of(n, _PLACES)]
        corners = [n for n in places if not self._is_made_of(n, ("width", "height"))]
        self.has_boxes = len(corners) > 1 or any("box" in table.title(n).lower() for n in corners)
        asides = [n for n in others if self._is_made_of(n, _ASIDES)] + places * (len(places) > 1)
        self.flags = self.flags if self.is_one_hot else [n for n in self.flags if n not in asides]
        self.telling = [n for n in others if n not in asides or n in self.flags]
        self.candidates = self.telling or places
        self.others, self.places = others, places
        self.titled = self._titled([n for n in others if not (self.is_one_hot and n in self.flags)])

    def cells(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.rows]

    def _is_made_of(self, column: int, vocabulary: Collection[str]) -> bool:
        return words.is_made_of(self.table.title(column), vocabulary)

    def _titled(self, among: Collection[int]) -> int | None:
        header = self.table.header
        ends = {n: words.words(header[n])[-1:] for n in among if header}
        named = [n for n, end in ends.items() if end in [("label",), ("labels",)]]
        found = columns.titled(header, columns.LABELS, set(range(len(header))) - set(among))
        return named[0] if found is None and len(named) == 1 else found

    def _is_index(self, column: int) -> bool:
        table = self.table
        if table.header and columns.plain(table.header[column]) not in columns.INDICES:
            return False
        cells = [row.cells[column] for row in table.rows]
        is_counting = cells in ([str(n + first) for n in range(len(cells))] for first in (0, 1))
        if table.header:
            return is_counting or len(set(cells)) >= len(set(self.cells(table.column)))
        return is_counting and (column < table.column or len(cells) > _FEW_ROWS)

    def _is_flag(self, column: int) -> bool:
        return sum(map(is_yes_or_no, self.cells(column))) >= _NEARLY_ALL * len(self.rows)

    def ticked(self, row: Row) -> list[int]:
        return [n for n in self.flags if YES_OR_NO.get(as_label(row.cells[n]).lower())]

    @functools.cached_property
    def is_one_hot(self) -> bool:
        """A few rows may lack their tick. Two flags, one of them titled "label", do not count."""
        titles = [columns.plain(self.table.title(n)) for n in self.flags]
        if len(self.flags) < 2 + bool(set(titles) & set(columns.LABELS)):
            return False
        ticks = [len(self.ticked(row)) for row in self.rows]
        return max(ticks) == 1 and sum(ticks) >= _NEARLY_ALL * len(ticks)

    @property
    def is_stated(self) -> bool:
        """Whether its header says that it has classes."""
        return self.titled is not None or self.is_one_hot

    @property
    def is_sure(self) -> bool:
        """Whether it is plain which column has the classes, if the table has any."""
        return self.is_stated or len(self.telling) == 1

    @property
    def is_circumstantial(self) -> bool:
        return all(self._is_made_of(n, _CIRCUMSTANCES) for n in self.telling)

    @functools.cached_property
    def rivals(self) -> list[int]:
        """The columns that could well be classes."""
        table = self.table
        return [
            n
            for n in self.telling
            if values.are_classes(cells := self.cells(n), table.title(n))
            and (table.header or len(self.telling) == 1 or not values.is_number(cells[0]))
        ]

    @property
    def could_label(self) -> bool:
        """Whether it seems to have labels of any kind but measurements."""
        tags = (values.tags_in(set(self.cells(n)), self.table.title(n)) for n in self.telling)
        is_titled = self.titled is not None and len(set(self.cells(self.titled))) > 1
        return is_titled or self.is_one_hot or bool(self.rivals) or any(tags)

    def agreeing(self, labels: Mapping[File, str]) -> dict[int, dict[str, str]]:
        """The columns that sort images as `labels` does, with the label of each of their values."""
        found = {}
        for column in self.candidates:
            pairs = {(x, labels[f]) for f, x in self.table.values(column).items() if f in labels}
            own, names = ({pair[n] for pair in pairs} for n in (0, 1))
            is_same = all(x == name or name in x.split() for x, name in pairs)
            if pairs and (is_same or len(pairs) == len(own) == len(names) > 1):
                found[column] = dict(pairs)
        return found

    def among(self, classes: Collection[str]) -> int | None:
        """The only column whose values are all among `classes`. Numbers may match by chance."""
        found = [n for n in self.candidates if set(map(as_label, self.cells(n))) <= set(classes)]
        if len(found) != 1 or self.is_stated:
            return None
        is_chance = self.table.header and all(map(values.is_number, self.cells(found[0])))
        return None if is_chance else found[0]

    def choices(self, among: Collection[int]) -> list[Choice]:
        return [(f"for column {x}", {"label_column": x}) for x in map(self.table.title, among)]
