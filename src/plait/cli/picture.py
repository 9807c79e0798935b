"""A sheet of grey images, each with its predicted class."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.core.layout import ceil_div
from plait.data import Split

_COLUMNS, _SIDE, _GAP, _LINE = 10, 84, 12, 15
_RIGHT, _WRONG, _QUIET = "#1a7f37", "#cf222e", "#57606a"


def write_predictions(path: Path, split: Split, guesses: Array, classes: Sequence[str]) -> None:
    """A wrong guess is framed in red, with the true class under it."""
    cell = _SIDE + _GAP, _SIDE + 2 * _LINE + _GAP
    size = _COLUMNS * cell[0] + _GAP, ceil_div(len(split), _COLUMNS) * cell[1] + _GAP
    sheet = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    for n, (image, label, guess) in enumerate(
        zip(split.images[:], split.labels[:], guesses, strict=True)
    ):
        x, y = _GAP + n % _COLUMNS * cell[0], _GAP + n // _COLUMNS * cell[1]
        sheet.paste(
            Image.fromarray(image[0]).resize((_SIDE, _SIDE), Image.Resampling.NEAREST), (x, y)
        )
        draw.text((x, y + _SIDE + 3), classes[guess], _RIGHT if guess == label else _WRONG, font)
        if guess != label:
            draw.rectangle((x - 3, y - 3, x + _SIDE + 2, y + _SIDE + 2), outline=_WRONG, width=3)
            draw.text((x, y + _SIDE + 3 + _LINE), f"is {classes[label]}", _QUIET, font)
    try:
        sheet.save(path)
    except OSError as error:
        raise DataError(f"{path}: cannot write it: {error.strerror or error}") from error
