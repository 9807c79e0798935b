"""Tables whose cells are divided by spaces, such as "cat/1.jpg 0"."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from plait.data.readers.cells import Row
from plait.data.readers.finder import Finder, is_named
from plait.data.readers.values import is_number


@dataclass
class Spaced:
    """The last of `width` cells takes what is left of a line."""

    has_spaces_in_names: bool
    width: int = -1

    def cells(self, line: str) -> list[str]:
        pieces = line.split()
        ends = (n + 1 for n, piece in enumerate(pieces) if is_named(piece))
        first = next(ends, 1) if self.has_spaces_in_names else 1
        pieces[:first] = [" ".join(pieces[:first])]
        if self.width > 0:
            pieces += [""] * (self.width - len(pieces))
            pieces[self.width - 1 :] = [" ".join(pieces[self.width - 1 :]).strip()]
        return pieces

    def rows(self, rows: Sequence[Row]) -> list[Row]:
        return [Row(line, self.cells(text)) for line, (text,) in rows if text[:1] not in ("", "#")]

    def first_rows(self, rows: Sequence[Row]) -> list[Row]:
        """A count of the rows may come first, and a header may have no title for the files."""
        if self.width > 2 and len(rows) > 2 and rows[0].cells[0].isdigit():
            rows = rows[1:]
        line, (text,) = rows[0]
        if len(text.split()) == self.width - 1 > 1 and not any(map(is_number, text.split())):
            rows = [Row(line, [f"file {text}"]), *rows[1:]]
        return self.rows(rows)


def spacing_of(sample: Sequence[Row], find: Finder) -> Spaced | None:
    """None unless the lines name files when they are divided, and not as they are."""
    lines = [row.cells[0] for row in sample if row.cells[0][:1] not in ("", "#")]

    def naming(how: Spaced) -> list[list[str]]:
        every = map(how.cells, lines)
        return [own for own in every if any(map(find.namesakes, [*own[:2], own[-1]]))]

    how = max(Spaced(False), Spaced(True), key=lambda how: len(naming(how)))
    widths = set(map(len, naming(how)))
    names = [line for line in lines if not any(map(is_named, line.split()[:-1]))]
    whole = sum(bool(find.namesakes(line)) for line in names)
    is_numbered = all(re.fullmatch(r"(\d+ )+\S+/\S+", line) for line in lines[1:] or lines)
    if not widths or (whole >= len(naming(how)) and not is_numbered):
        return None
    # Words after a name are one label, which may well have spaces. Numbers are columns.
    is_columns = all(is_number(cell) or is_named(cell) for cell in naming(how)[-1][2:])
    how.width = max(widths) if len(widths) == 1 and is_columns else min(max(widths), 2)
    return how
