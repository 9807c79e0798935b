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


def _unit(match: re.Match[str]) -> str:
    return (match["before"] + (match["after"] or "")).casefold()


def check_units(columns: Sequence[tuple[object, Sequence[str]]]) -> None:
    """For one value's cells in several tables, each after its file."""
    first = dict[str, object]()
    for file, cells in columns:
        for unit in {_unit(x) for x in map(_MEASUREMENT.fullmatch, cells) if x} - {""}:
            first.setdefault(unit, file)
    if len(first) > 1:
        (one, here), (other, there), *_ = first.items()
        raise DataError(
            f"{there}: its values are in {other}, and those of {here} in {one}; use one unit"
        )


def parsed(cells: Sequence[tuple[str, str]]) -> list[float]:
    """The numbers of one column. Each cell comes after a text that says where it is."""
    found = list[re.Match[str]]()
    for place, cell in cells:
        if not (match := _MEASUREMENT.fullmatch(cell)):
            raise DataError(f"{place} has {cell!r}; expected a number")
        found.append(match)
    units = list(map(_unit, found))
    usual = next(filter(None, units), "")
    if usual and 2 * units.count("") >= len(units):  # It may be a slip, as in 1O5; or a scale.
        place, cell = cells[units.index(usual)]
        raise DataError(f"{place} has {cell!r}, and most others are bare numbers; expected one too")
    for (place, cell), unit in zip(cells, units, strict=True):
        if unit not in ("", usual):
            raise DataError(f"{place} has {cell!r}, and others are in {usual}; use one unit")
    readings = [{point: _plain(match["digits"], point) for point in ".,"} for match in found]
    points = {point for own in readings for point in own if None in own.values() and own[point]}
    every = zip(cells, found, readings, strict=True)
    return [_number(place, cell, match, own, points) for (place, cell), match, own in every]


def _plain(digits: str, point: str) -> str | None:
    """The number as Python writes it, if it is well formed with this decimal mark."""
    between = rf"[{'.' if point == ',' else ','}'\u2019\s]"
    form = rf"(\d*|[1-9]\d{{0,2}}(?:{between}\d{{2,3}})*{between}\d{{3}})(?:[{point}](\d*))?"
    match = re.fullmatch(form, digits)
    return match and f"{re.sub(between, '', match[1])}.{match[2] or ''}"


def _number(
    place: str, cell: str, match: re.Match[str], readings: dict[str, str | None], points: set[str]
) -> float:
    """`points` has the decimal marks that other cells prove. Without any, 1.234 is as in Python."""
    able = {point: plain for point, plain in readings.items() if plain}
    if len(set(able.values())) > 1:
        point = "".join(points) or "." * ("," not in cell)
        able = {point: able[point]} if point in able else able
    if not able:
        raise DataError(f"{place} has {cell!r}; expected a number")
    if len(set(able.values())) > 1:
        raise DataError(
            f"{place} has {cell!r}, whose mark could be for decimals or for thousands; save the "
            "numbers with a decimal point, and no mark between thousands"
        )
    if not (number := float(able.popitem()[1] + (match["power"] or ""))) < _LARGEST:
        raise DataError(f"{place} has {cell!r}, which is over {_LARGEST:g}, the limit")
    return number if match["sign"] in "+" else -number
