"""Sheets of images with captions."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from plait.core.arrays import Array
from plait.core.layout import ceil_div
from plait.core.notices import printable
from plait.core.outputs import OutputFile, png
from plait.data import Dataset, Split, lazy
from plait.train.tasks.segmentation import coloured

_GAP, _LINE = 12, 15
_RIGHT, _WRONG, _PLAIN, _QUIET = "#1a7f37", "#cf222e", "#1f2328", "#57606a"
_SAMPLES, _SAMPLE_SIDE, _SAMPLE_COLUMNS = 48, 128, 8


class _Cell(NamedTuple):
    """`pixels` is uint8 (1 or 3, H, W). Each line of the caption has its colour."""

    pixels: Array
    lines: Sequence[tuple[str, str]]
    is_framed: bool = False


def _write(file: OutputFile, cells: Sequence[_Cell], side: int, columns: int) -> None:
    shape = cells[0].pixels.shape[1:]
    height, width = (max(round(side * own / max(shape)), 1) for own in shape)
    step = side + _GAP, height + max(2, *(len(cell.lines) for cell in cells)) * _LINE + _GAP
    size = min(columns, len(cells)) * step[0] + _GAP, ceil_div(len(cells), columns) * step[1] + _GAP
    sheet = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    method = Image.Resampling.NEAREST if side >= max(shape) else Image.Resampling.BOX
    for n, (pixels, lines, is_framed) in enumerate(cells):
        x, y = _GAP + n % columns * step[0], _GAP + n // columns * step[1]
        image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
        sheet.paste(image.resize((width, height), method), (x, y))
        if is_framed:
            draw.rectangle((x - 3, y - 3, x + width + 2, y + height + 2), outline=_WRONG, width=3)
        for row, (text, colour) in enumerate(lines):
            shown = printable(text[:side])
            while draw.textlength(shown, font) > side + _GAP / 2:
                shown = shown[:-1]
            draw.text((x, y + height + 3 + row * _LINE), shown, colour, font)
    sheet.save(content := io.BytesIO(), "PNG")
    file.write(content.getvalue(), png)


def write_predictions(
    file: OutputFile, split: Split, guesses: Array, classes: Sequence[str]
) -> None:
    """A wrong guess is framed in red, with the true class under it."""
    cells = [
        _Cell(image, [(classes[guess], _RIGHT)])
        if guess == label
        else _Cell(image, [(classes[guess], _WRONG), (f"is {classes[label]}", _QUIET)], True)
        for image, label, guess in zip(split.images[:], split.labels[:], guesses, strict=True)
    ]
    _write(file, cells, side=84, columns=10)


def write_samples(file: OutputFile, data: Dataset) -> None:
    """Training images of each class in turn; or with their masks, white where ignored."""
    train = data.train
    if has_masks := train.labels.ndim > 1:
        chosen = lazy.spread(len(train), _SAMPLES // 2)
    else:
        chosen = _of_each_class(np.asarray(train.labels))
    cells = []
    images = _visible(train.images[chosen], data)
    for image, label in zip(images, train.labels[chosen], strict=True):
        if not has_masks:
            # The font has Latin letters only, so the number tells other names apart.
            name = data.classes[label]
            caption = name if name.isascii() else f"{label + 1}. {name}"
            cells.append(_Cell(image, [(caption, _PLAIN)]))
            continue
        present = [n for n in np.unique(label).tolist() if n != data.ignore_index]
        mask = np.where(label == data.ignore_index, np.uint8(255), coloured(label))
        key = [
            (data.classes[n], "#" + bytes(coloured(np.array([[n]])).ravel()).hex()) for n in present
        ]
        cells += [_Cell(image, []), _Cell(mask, key[:3] + [("...", _QUIET)] * (len(key) > 3))]
    _write(file, cells, _SAMPLE_SIDE, _SAMPLE_COLUMNS)


def _of_each_class(labels: Array) -> Array:
    """Spread over each class, and sorted by class."""
    classes = np.unique(labels)
    classes = classes[lazy.spread(len(classes), _SAMPLES)]
    members = [np.flatnonzero(labels == label) for label in classes]
    return np.concatenate([own[lazy.spread(len(own), _SAMPLES // len(classes))] for own in members])


def _visible(images: Array, data: Dataset) -> Array:
    """As bytes, all on one scale. Of many bands the first three are shown, and of two the first."""
    shown = images[:, : 3 if images.shape[1] > 2 else 1].astype(np.float32)
    if images.dtype != np.uint8 or data.preprocessing.white != 255:
        # Deep images are often too dim to see, which is no trouble to a model.
        low, high = np.quantile(shown, [0.001, 0.99])
        shown = (shown - low) * (255 / (high - low or 1))
    visible: Array = shown.clip(0, 255).round().astype(np.uint8)
    return visible
