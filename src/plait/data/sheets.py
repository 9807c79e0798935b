"""Sheets of images with captions, as PNG."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from plait.core.arrays import Array
from plait.core.dtypes import UINT8
from plait.core.layout import ceil_div
from plait.core.notices import printable
from plait.core.tables import amount
from plait.data import lazy
from plait.data.options import CLASSIFICATION, MULTILABEL, REGRESSION, SEGMENTATION
from plait.data.preprocessing import Preprocessing
from plait.data.split import Split

# n * GOLDEN % 1 spreads evenly from 0 to 1, however far n counts.
GOLDEN = (5**0.5 - 1) / 2
RIGHT, WRONG, PLAIN, QUIET = "#1a7f37", "#cf222e", "#1f2328", "#57606a"
_HUES = (np.arange(256) * GOLDEN % 1 * 255).astype(UINT8)
_GAP, _LINE, _MOST_LINES = 12, 15, 3
_SAMPLES, _SIDE, _COLUMNS = 48, 128, 8


class Cell(NamedTuple):
    """`pixels` is uint8 (1 or 3, H, W). Each line of the caption has its colour."""

    pixels: Array
    lines: Sequence[tuple[str, str]]
    is_framed: bool = False


def as_png(image: Image.Image) -> bytes:
    image.save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def as_picture(pixels: Array) -> Image.Image:
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def drawn(cells: Sequence[Cell], side: int = _SIDE, columns: int = _COLUMNS) -> bytes:
    shape = cells[0].pixels.shape[1:]
    height, width = (max(round(side * own / max(shape)), 1) for own in shape)
    step = side + _GAP, height + max(2, *(len(cell.lines) for cell in cells)) * _LINE + _GAP
    size = min(columns, len(cells)) * step[0] + _GAP, ceil_div(len(cells), columns) * step[1] + _GAP
    sheet = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    method = Image.Resampling.NEAREST if side >= max(shape) else Image.Resampling.BOX
    for n, (pixels, lines, is_framed) in enumerate(cells):
        x, y = _GAP + n % columns * step[0], _GAP + n // columns * step[1]
        sheet.paste(as_picture(pixels).resize((width, height), method), (x, y))
        if is_framed:
            draw.rectangle((x - 3, y - 3, x + width + 2, y + height + 2), outline=WRONG, width=3)
        for row, (text, colour) in enumerate(lines):
            shown = printable(text[:side])
            while draw.textlength(shown, font) > side + _GAP / 2:
                shown = shown[:-1]
            draw.text((x, y + height + 3 + row * _LINE), shown, colour, font)
    return as_png(sheet)


def of_guesses(split: Split, guesses: Array, classes: Sequence[str]) -> bytes:
    """A wrong guess is framed in red, with the true class under it."""
    cells = [
        Cell(image, [(classes[guess], RIGHT)])
        if guess == label
        else Cell(image, [(classes[guess], WRONG), (f"is {classes[label]}", QUIET)], True)
        for image, label, guess in zip(split.images[:], split.labels[:], guesses, strict=True)
    ]
    return drawn(cells, side=84, columns=10)


def of_samples(
    split: Split, classes: Sequence[str], task: str | None, how: Preprocessing, ignored: int | None
) -> bytes:
    """Images of each class in turn, or by rising values; or with masks, white where ignored."""
    chosen = lazy.spread(len(split), _SAMPLES // (1 + (task == SEGMENTATION)))
    if task == CLASSIFICATION:
        chosen = _of_each_class(np.asarray(split.labels), ignored)
    elif task == REGRESSION:
        chosen = (
            np.asarray(split.labels).reshape(len(split), -1)[:, 0].argsort(kind="stable")[chosen]
        )
    cells = []
    for n, image in zip(chosen, visible(split.images[chosen], how), strict=True):
        label: Any = split.labels[n] if task else None
        if task != SEGMENTATION:
            cells.append(
                Cell(image, _cut([(text, PLAIN) for text in _caption(label, classes, task)]))
            )
            continue
        present = [n for n in np.unique(label).tolist() if n != ignored]
        mask = coloured(label, ignored)
        key = [(classes[n], "#" + bytes(coloured(np.array([[n]])).ravel()).hex()) for n in present]
        cells += [Cell(image, []), Cell(mask, _cut(key))]
    return drawn(cells)


def _cut(lines: list[tuple[str, str]]) -> list[tuple[str, str]]:
    return lines[:_MOST_LINES] + [("...", QUIET)] * (len(lines) > _MOST_LINES)


def _caption(label: Any, classes: Sequence[str], task: str | None) -> list[str]:
    if task == REGRESSION:
        return [f"{name} {amount(x)}" for name, x in zip(classes, np.ravel(label), strict=True)]
    numbers = np.flatnonzero(label).tolist() if task == MULTILABEL else [label] * bool(task)
    # The font has Latin letters only, so the number tells other names apart.
    return [classes[n] if classes[n].isascii() else f"{n + 1}. {classes[n]}" for n in numbers]


def _of_each_class(labels: Array, ignored: int | None) -> Array:
    """Spread over each class, and sorted by class."""
    classes = np.unique(labels[labels != ignored])
    classes = classes[lazy.spread(len(classes), _SAMPLES)]
    members = [np.flatnonzero(labels == label) for label in classes]
    return np.concatenate([own[lazy.spread(len(own), _SAMPLES // len(classes))] for own in members])


def visible(images: Array, how: Preprocessing) -> Array:
    """As bytes, all on one scale. Of many bands the first three are shown, and of two the first."""
    shown = images[:, : 3 if images.shape[1] > 2 else 1].astype(np.float32)
    if how.white != 255 or shown.min() < 0 or shown.max() > 255:
        # Deep images are often too dim to see, which is no trouble to a model.
        low, high = np.quantile(shown, [0.001, 0.99])
        shown = (shown - low) * (255 / (high - low or 1))
    found: Array = shown.clip(0, 255).round().astype(np.uint8)
    return found


def coloured(mask: Array, ignored: int | None = None) -> Array:
    """Class numbers of (H, W) as colours of (3, H, W), and white where `ignored`."""
    bright = np.where(mask == 0, 32, 235).astype(UINT8)
    planes = [_HUES[mask.astype(UINT8)], np.full_like(bright, 170), bright]
    image = Image.merge("HSV", list(map(Image.fromarray, planes))).convert("RGB")
    return np.where(mask == ignored, np.uint8(255), np.asarray(image).transpose(2, 0, 1))
