"""Numbers as people write them: with a unit, a decimal comma or marks between thousands."""

import re
from collections.abc import Sequence

from plait.core.errors import DataError
from plait.data.readers.values import is_missing

_MEASUREMENT = re.compile(
    r"(?P<sign>[-+\u2212]?)(?P<before>[$€£¥₹]?) ?(?P<digits>[.,]?\d(?:[\d.,'\u2019\s]*\d)?\.?)"
    r"(?P<power>[eE][-+]?\d{1,4})?\s?(?P<after>[%$€£¥₹]|°\w?|[^\W\d][\w/²³]{0,7})?"
)
_LARGEST = 1e30  # Models compute in float32.


def are_measurements(cells: Sequence[str]) -> bool:
    """Most are, so that a slip in one row is reported rather than hiding the column."""
    filled = [cell for cell in cells if not is_missing(cell)]
    return 2 * sum(_MEASUREMENT.fullmatch(cell) is not None for cell in filled) > len(filled)


def parsed(cells: Sequence[tuple[str, str]]) -> list[float]:
    """The numbers of one column. Each cell comes after a text that says where it is."""
    found = list[re.Match[str]]()
    for place, cell in cells:
        if not (match := _MEASUREMENT.fullmatch(cell)):
            raise DataError(f"{place} has {cell!r}; expected a number")
        found.append(match)
    units = [(x["before"] + (x["after"] or "")).casefold() for x in found]
    usual = next(filter(None, units), "")
    for (place, cell), unit in zip(cells, units, strict=True):
        if unit not in ("", usual):
            raise DataError(f"{place} has {cell!r}, and others are in {usual}; use one unit")
    point = _decimal_mark(cells, [match["digits"] for match in found])
    return [_number(*cell, match, point) for cell, match in zip(cells, found, strict=True)]


def _plain(digits: str, point: str) -> str | None:
    """The number as Python writes it, if it is well formed with this decimal mark."""
    between = rf"[{'.' if point == ',' else ','}'\u2019\s]"
    form = rf"(\d*|[1-9]\d{{0,2}}(?:{between}\d{{2,3}})*{between}\d{{3}})(?:[{point}](\d*))?"
    match = re.fullmatch(form, digits)
    return match and f"{re.sub(between, '', match[1])}.{match[2] or ''}"


def _decimal_mark(cells: Sequence[tuple[str, str]], numbers: Sequence[str]) -> str:
    """1.234 is taken as Python takes it, unless another cell shows decimal commas."""
    fits = {point: [_plain(x, point) is not None for x in numbers] for point in ".,"}
    if all(fits["."]) and all(fits[","]):
        for (place, cell), digits in zip(cells, numbers, strict=True):
            if "," in digits:
                raise DataError(
                    f"{place} has {cell!r}, whose comma could mark decimals or thousands; save the "
                    "numbers with a decimal point, and no mark between thousands"
                )
    return "," if sum(fits[","]) > sum(fits["."]) else "."


def _number(place: str, cell: str, match: re.Match[str], point: str) -> float:
    if (plain := _plain(match["digits"], point)) is None:
        raise DataError(f"{place} has {cell!r}, and the others have {point!r} before the decimals")
    if not (number := float(plain + (match["power"] or ""))) < _LARGEST:
        raise DataError(f"{place} has {cell!r}, which is over {_LARGEST:g}, the limit")
    return number if match["sign"] in "+" else -number
