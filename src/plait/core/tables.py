"""Plain text tables."""

import io
import sys
from collections.abc import Sequence

from plait.core.notices import printable


def table(rows: Sequence[Sequence[str]], left: int) -> str:
    """The first `left` columns are aligned to the left, and the others to the right."""
    # Not at the top, so that a program that only runs operators starts sooner.
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(justify="left" if n < left else "right") for n in range(len(rows[0])))
    grid, text = Table.grid(*columns, padding=(0, 2)), io.StringIO()
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    Console(file=text, width=sys.maxsize, force_terminal=False, force_jupyter=False).print(grid)
    return "\n".join(map(str.rstrip, text.getvalue().splitlines()))


def amount(number: float) -> str:
    """A measurement with four digits, or with all those before its point."""
    return f"{number:,.0f}" if 1e3 <= abs(number) < 1e15 else f"{number:.4g}"
