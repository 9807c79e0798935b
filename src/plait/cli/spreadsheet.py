"""Predictions as a CSV table, in which a spreadsheet takes every name for text."""

import csv
import io
import re
from collections.abc import Mapping
from typing import Any

from plait.core.notices import printable

# A spreadsheet that expects semicolons starts a new cell after each.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[-+=@\uff0b\uff0d\uff1d\uff20])")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# What would become a number, a date, a time or a truth value, and so change. Small integers do not.
_CONVERTED = re.compile(
    rf"(?!(?:0|[1-9]\d{{0,10}})$)[\s($€£]*\.?\d[-+\d\s.,:/%)$€£]*(?:e[-+]?\d+|[ap]m?)?|true|false"
    rf"|{_MONTH}[-/ .]*\d+|\d+[-/ .]*{_MONTH}(?:[-/ .]*\d+)?|#[a-z/0]+[!?]?",
    re.IGNORECASE,
)


def as_text(name: str) -> str:
    """An apostrophe goes before anything that a spreadsheet would compute or convert."""
    shown = _FORMULA.sub(r"\1'", printable(name))
    return f"'{shown}" if _CONVERTED.fullmatch(shown) else shown


def lines_of(record: Mapping[str, Any], *, with_header: bool) -> str:
    """For a line of `predict --json`. Each probability or value gets a column."""
    cells = list[tuple[str, Any]]()
    for key, value in record.items():
        if isinstance(value, Mapping):
            is_taken = key == "probabilities" or "file" in value
            start = "probability of " if key == "probabilities" else "predicted " * is_taken
            cells += [(start + name, x) for name, x in value.items()]
        else:
            cells.append((key, "|".join(value) if key == "tags" else value))
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for row in list(zip(*cells, strict=True))[not with_header :]:
        writer.writerow(x if isinstance(x, float) else as_text(str(x)) for x in row)
    return text.getvalue()
