"""Plain text tables."""

from collections.abc import Sequence

from plait.core.notices import printable


def table(rows: Sequence[Sequence[str]], left: int) -> str:
    """The first `left` columns are aligned to the left, and the others to the right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if n < left else cell.rjust(width)
            for n, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )
