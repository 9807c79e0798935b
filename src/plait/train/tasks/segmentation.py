"""A mask for each image: a label for each pixel."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from plait import ops
from plait.backends.cpu import settings
from plait.core.arrays import Array
from plait.data.feeding.supply import Portion
from plait.data.lazy import spread
from plait.data.options import SEGMENTATION
from plait.data.sheets import coloured
from plait.data.workers import ahead
from plait.train.tasks.base import (
    SHOWN_MAPS,
    Confusion,
    Counted,
    Pictures,
    Restore,
    Scores,
    Shown,
    side_by_side,
)
from plait.train.tasks.classes import ClassTask
from plait.train.tasks.prediction import Prediction
from plait.train.tasks.tally import ClassScores, Tally, mean, shares

MEAN_IOU = "mean IoU"
_BACKGROUNDS, _BLACK, _WHITE = ("background", "bg"), "0", "255"
# Masks drawn in black on white have at least this share of white.
_MOSTLY, _SAMPLED_MASKS = 0.75, 64
# Where only the log counts pixels, it takes every n-th each way, for about this many along a side.
_COUNTED_SIDE = 32


class Segmentation(ClassTask):
    reads_as, titles, gives_maps = SEGMENTATION, (MEAN_IOU,), True
    loss, largest_batch = "dice_cross_entropy", 8

    @staticmethod
    def suits(targets: Any, kind: str | None) -> bool:
        return kind == SEGMENTATION

    def measure(self, targets: Any, are_all: bool) -> dict[str, Any]:
        """Finds the background by its name. It is 255, not 0, if the masks are mostly white."""
        places = {name.strip("_ ").lower(): n for n, name in enumerate(self.classes)}
        white = places.get(_WHITE)
        is_inverted = (
            white is not None
            and np.mean(targets[spread(len(targets), _SAMPLED_MASKS)] == white) > _MOSTLY
        )
        names = *_BACKGROUNDS, _WHITE if is_inverted else _BLACK
        return {"background": next((places[name] for name in names if name in places), None)}

    def count(self, portion: Portion, outputs: Array) -> Counted:
        """Each mask is compared at its own size. The facts are the rows of a tally's totals."""
        guesses, width = ops.argmax(outputs, axis=1), outputs.shape[1]
        chances = ops.softmax(outputs)

        def compared(n: int) -> Tally:
            own, (region, mask) = Tally(width), portion.truth(n) if portion.truth else (None, None)
            if mask is None:
                own.add(portion.target[n], guesses[n], self.ignore_index)
            else:
                guess = guesses[n][region] if region else mask_of(chances[n], mask.shape)
                own.add(mask, guess, self.ignore_index)
            return own

        facts, pairs = np.zeros((len(outputs), 3 * width)), Counter[tuple[int, int]]()
        threads = settings.current().threads
        for n, own in enumerate(ahead(compared, range(len(facts)), threads=threads, depth=threads)):
            facts[n] = own.totals().ravel()
            pairs.update(own.pairs)
        return Counted(facts, pairs)

    def scores(self, counted: Counted) -> Scores | None:
        if not counted.facts.any():
            return None
        totals = counted.facts.reshape(len(counted.facts), 3, -1)
        names, background = self.names(totals.shape[2]), self.measured["background"]
        return MaskScores(names, counted.confusion or {}, totals, background)

    def answers(self, outputs: Array, sizes: Sequence[tuple[int, ...]] = ()) -> list[Prediction]:
        """With `sizes`, each also has its mask at that size."""
        found = []
        for n, chances in enumerate(ops.softmax(outputs)):
            mask = narrow(mask_of(chances, sizes[n]), len(chances)) if sizes else None
            found.append(self.answer_for(chances.reshape(len(chances), -1).mean(1), mask))
        return found

    def answer_for(self, means: Array, mask: Array | None) -> Prediction:
        """The label and the probabilities are those of the whole image, by their `means`."""
        return replace(self.answer(int(means.argmax()), means), mask=mask)

    def pictures(self, restore: Restore) -> Pictures:
        return _MaskPictures(self, restore)


def narrow(mask: Array, classes: int) -> Array:
    return mask.astype(np.min_scalar_type(classes - 1))


def mask_of(chances: Array, size: tuple[int, ...]) -> Array:
    """The likeliest class of each pixel, once the (C, H, W) probabilities are resized to `size`."""
    if chances.shape[1:] == tuple(size):
        found: Array = ops.argmax(chances, axis=0)
        return found
    best, top = np.zeros(size, np.int32), np.zeros(size, np.float32)
    # Probabilities add up to 1, so a class that is below the mean everywhere wins nowhere.
    for n in np.flatnonzero(chances.max((1, 2)) > 0.99 / len(chances)):
        image = Image.fromarray(np.ascontiguousarray(chances[n], np.float32))
        resized = np.asarray(image.resize((size[1], size[0]), Image.Resampling.BILINEAR))
        np.putmask(best, resized > top, n)
        np.maximum(top, resized, out=top)
    return best


class MaskScores(ClassScores):
    """`totals` has those of each image."""

    columns = *ClassScores.columns, "iou"

    def __init__(
        self, classes: Sequence[str], confusion: Confusion, totals: Array, background: int | None
    ) -> None:
        super().__init__(classes, confusion, totals.sum(0))
        self.totals = totals
        others = np.where(np.arange(len(self.iou)) == background, np.nan, self.iou)
        is_alone = bool(np.isnan(others).all())
        self.background = None if is_alone or background is None else classes[background]
        self._judged = self.iou if is_alone else others
        self.merit = mean(self._judged)
        self.figures = {MEAN_IOU: self.merit}

    def ious(self, totals: Array) -> Array:
        """For some images' totals. It is NaN for the background, and for absent classes."""
        hits, support, guessed = totals
        return np.where(np.isnan(self._judged), np.nan, shares(hits, support + guessed - hits))

    def weighted(self, weights: Array) -> Mapping[str, float]:
        found = self.ious(np.einsum("n,nkc->kc", weights, self.totals))
        return {} if np.isnan(found).all() else {MEAN_IOU: mean(found)}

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

    def report(self, more: Mapping[str, Array]) -> dict[str, Any]:
        return {"background": self.background} | super().report(more)


class _MaskPictures(Pictures):
    """The first few images, each with its true and its predicted mask."""

    def __init__(self, task: Segmentation, restore: Restore) -> None:
        self._task, self._restore, self._tally = task, restore, Tally()
        self.confusion, self._shown = self._tally.pairs, list[Shown]()

    def add(self, x: Callable[[], Array], target: Array, outputs: Array) -> None:
        if not self._task.are_logits(target, outputs):
            self.confusion = None
            return
        sparse: Any = ..., *(slice(None, None, n // _COUNTED_SIDE + 1) for n in target.shape[1:])
        self._tally.add(target[sparse], outputs[sparse].argmax(1), self._task.ignore_index)
        if outputs.ndim == 4 and not self._shown:
            both = {"true": target[:SHOWN_MAPS], "predicted": outputs[:SHOWN_MAPS].argmax(1)}
            maps = {title: np.stack(list(map(coloured, own))) for title, own in both.items()}
            self._shown = side_by_side(x(), self._restore, maps)

    def galleries(self) -> dict[str, list[Shown]]:
        return {"predictions": self._shown} if self._shown and self.confusion is not None else {}
