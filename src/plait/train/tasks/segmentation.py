"""A mask for each image: a label for each pixel."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from plait import ops
from plait.backends.cpu import settings
from plait.core.arrays import Array
from plait.core.dtypes import UINT8
from plait.data import Split
from plait.data.lazy import Samples, spread
from plait.data.options import SEGMENTATION
from plait.data.pixels import masks
from plait.data.workers import ahead
from plait.train.tasks.base import SHOWN_MAPS, Answer, Restore, Scores, Shown, side_by_side
from plait.train.tasks.classes import GOLDEN, ClassPictures, ClassTask
from plait.train.tasks.tally import ClassScores, Tally, mean

_BACKGROUNDS, _BLACK, _WHITE = ("background", "bg"), "0", "255"
# Masks drawn in black on white have at least this share of white.
_MOSTLY, _SAMPLED_MASKS = 0.75, 64
# Where only the log counts pixels, it takes every n-th each way, for about this many along a side.
_COUNTED_SIDE = 32
_HUES = (np.arange(256) * GOLDEN % 1 * 255).astype(UINT8)


class Segmentation(ClassTask):
    reads_as, targets, gives_maps = SEGMENTATION, "masks", True
    usual_model, largest_batch = "unet", 8

    @staticmethod
    def suits(targets: Samples) -> bool:
        return targets.ndim > 1

    def measure(self, train: Split) -> dict[str, Any]:
        """Finds the background by its name. It is 255, not 0, if the masks are mostly white."""
        places = {name.strip("_ ").lower(): n for n, name in enumerate(self.classes)}
        white = places.get(_WHITE)
        is_inverted = (
            white is not None
            and np.mean(train.labels[spread(len(train), _SAMPLED_MASKS)] == white) > _MOSTLY
        )
        names = *_BACKGROUNDS, _WHITE if is_inverted else _BLACK
        return {"background": next((places[name] for name in names if name in places), None)}

    def count(self, split: Split, samples: Array, target: Array, outputs: Array) -> Tally:
        """Each mask is compared at its own size."""
        tally, threads = Tally(outputs.shape[1]), settings.current().threads
        chances = ops.softmax(outputs)

        def compared(n: int) -> Tally:
            own, whole = Tally(), split.whole_mask(samples[n])
            if whole is None:
                own.add(target[n], outputs[n].argmax(0), self.ignore_index)
            else:
                own.add(whole, mask_of(chances[n], whole.shape), self.ignore_index)
            return own

        for own in ahead(compared, range(len(samples)), threads=threads, depth=threads):
            tally.update(own)
        return tally

    def judged(self, tally: Tally, totals: Array) -> Scores:
        return MaskScores(self.classes, tally, totals, self.measured["background"])

    def answers(self, outputs: Array) -> list[Answer]:
        """The label and the probabilities are those of the whole image, by the mean."""
        found = []
        for chances in ops.softmax(outputs):
            shares = chances.reshape(len(chances), -1).mean(1)
            png = functools.partial(self._png, chances)
            found.append(self.answer(shares.argmax(), shares)._replace(png=png))
        return found

    def _png(self, chances: Array, size: tuple[int, int]) -> bytes:
        """The predicted mask, in the values or colours that the training masks had."""
        codes = (masks.code_of(name) for name in self.classes)
        table = np.array([n if code is None else code for n, code in enumerate(codes)])
        if table.max() >= masks.COLOUR:
            table = masks.colours(table).astype(np.uint8)
        else:
            table = table.astype(np.uint8 if table.min() >= 0 and table.max() < 256 else np.uint16)
        Image.fromarray(table[mask_of(chances, size)]).save(content := io.BytesIO(), "PNG")
        return content.getvalue()

    def pictures(self, restore: Restore) -> ClassPictures:
        return _MaskPictures(self, restore)


def mask_of(chances: Array, size: tuple[int, ...]) -> Array:
    """The likeliest class of each pixel, once the (C, H, W) probabilities are resized to `size`."""
    best, top = np.zeros(size, np.int32), np.zeros(size, np.float32)
    # Probabilities add up to 1, so a class that is below the mean everywhere wins nowhere.
    for n in np.flatnonzero(chances.max((1, 2)) > 0.99 / len(chances)):
        image = Image.fromarray(np.ascontiguousarray(chances[n], np.float32))
        resized = np.asarray(image.resize((size[1], size[0]), Image.Resampling.BILINEAR))
        np.putmask(best, resized > top, n)
        np.maximum(top, resized, out=top)
    return best


class MaskScores(ClassScores):
    columns = *ClassScores.columns, "iou"

    def __init__(
        self, classes: Sequence[str], tally: Tally, totals: Array, background: int | None
    ) -> None:
        super().__init__(classes, tally, totals)
        others = np.where(np.arange(len(self.iou)) == background, np.nan, self.iou)
        is_alone = bool(np.isnan(others).all())
        self.background = None if is_alone or background is None else classes[background]
        self._judged = self.iou if is_alone else others
        self.merit = mean(self._judged)
        self.figures = {"mean IoU": self.merit}

    def verdict(self, split: str, where: str) -> list[str]:
        weakest, counted = int(np.nanargmin(self._judged)), self.support[~np.isnan(self._judged)]
        by_guessing = counted.max() / self.support.sum() / (np.count_nonzero(counted) or 1)
        left_out = "no class is taken for a background"
        if self.background is not None:
            left_out = f"the background, {self.background}, is not in the mean"
        return [
            f"{split} mean IoU {self.merit:.2%} {where}",
            f"weakest class: {self.classes[weakest]}, with an IoU of {self.iou[weakest]:.1%}; "
            + left_out,
            *self.caveats(self.merit, by_guessing),
        ]

    def report(self) -> dict[str, Any]:
        return {"background": self.background} | super().report()


class _MaskPictures(ClassPictures):
    """The first few images, each with its true and its predicted mask."""

    _shown: list[Shown] | None = None

    def add_logits(self, x: Callable[[], Array], labels: Array, logits: Array) -> None:
        sparse: Any = ..., *(slice(None, None, n // _COUNTED_SIDE + 1) for n in labels.shape[1:])
        self.tally.add(labels[sparse], logits[sparse].argmax(1), self.task.ignore_index)
        if logits.ndim == 4 and self._shown is None:
            both = {"true": labels[:SHOWN_MAPS], "predicted": logits[:SHOWN_MAPS].argmax(1)}
            maps = {title: np.stack(list(map(coloured, own))) for title, own in both.items()}
            self._shown = side_by_side(x(), self.restore, maps)

    def chosen(self) -> dict[str, list[Shown]]:
        return {"predictions": self._shown} if self._shown else {}


def coloured(mask: Array) -> Array:
    """Class numbers of (H, W) as colours of (3, H, W)."""
    bright = np.where(mask == 0, 32, 235).astype(UINT8)
    planes = [_HUES[mask.astype(UINT8)], np.full_like(bright, 170), bright]
    image = Image.merge("HSV", list(map(Image.fromarray, planes))).convert("RGB")
    return np.asarray(image).transpose(2, 0, 1)
