"""ROC and precision-recall curves, as numbers and as a picture."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from plait.core.notices import printable
from plait.data import sheets
from plait.train.tasks.ranking import Ranking

_MOST_DRAWN = 10
_COLOURS = "#0969da #cf222e #1a7f37 #bf8700 #8250df #1b7c83 #bf3989 #57606a #bc4c00 #1f2328"
# In pixels of a picture that is then halved, which smooths its lines.
_SIDE, _MARGIN, _KEY, _LINE = 640, 110, 520, 34


def drawn(rankings: Mapping[str, Ranking]) -> bytes:
    """As PNG. Of many classes it has the weakest."""
    names = sorted(rankings, key=lambda name: rankings[name].average_precision())[:_MOST_DRAWN]
    step = _SIDE + _MARGIN
    sheet = Image.new("RGB", (2 * step + _KEY, step + _MARGIN // 2), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(24)
    for n, (across, up) in enumerate([("false_alarms", "recall"), ("recall", "precision")]):
        left, top = _MARGIN + n * step, _MARGIN // 2
        for mark in np.linspace(0, 1, 6):
            x, y = left + mark * _SIDE, top + (1 - mark) * _SIDE
            draw.line((x, top, x, top + _SIDE), "#d0d7de", 2)
            draw.line((left, y, left + _SIDE, y), "#d0d7de", 2)
            draw.text((x, top + _SIDE + 12), f"{mark:.0%}", sheets.QUIET, font, "ma")
            draw.text((left - 12, y), f"{mark:.0%}", sheets.QUIET, font, "rm")
        draw.text((left, top - 14), up, sheets.PLAIN, font, "ld")
        draw.text(
            (left + _SIDE / 2, top + _SIDE + 52), across.replace("_", " "), sheets.PLAIN, font, "ma"
        )
        for name, colour in zip(names, _COLOURS.split(), strict=False):
            own = rankings[name].points()
            xs, ys = [0, *own[across]], [own[up][0] * n, *own[up]]
            line = [(left + x * _SIDE, top + (1 - y) * _SIDE) for x, y in zip(xs, ys, strict=True)]
            draw.line(line, colour, 4, "curve")
    key = [(f"{printable(name)[:24]}: {rankings[name].average_precision():.1%}") for name in names]
    title = "average precision" + f", weakest of {len(rankings):,}" * (len(rankings) > len(names))
    for n, (text, colour) in enumerate(
        zip([title, *key], [sheets.PLAIN, *_COLOURS.split()], strict=False)
    ):
        draw.text((2 * step + 50, _MARGIN // 2 + n * _LINE), text, colour, font)
    return sheets.as_png(sheet.reduce(2))
