"""What a model makes of each sample of a split, for the monitor's lists and its curves by task."""

import heapq
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait import ops
from plait.core.arrays import Array
from plait.data.lazy import spread
from plait.data.sheets import coloured
from plait.train.log.pictures import SIDE, as_bytes
from plait.train.tasks.base import Restore, Scores, Task, are_images
from plait.train.tasks.ranking import Ranking
from plait.train.tasks.regression import Regression
from plait.train.tasks.rows import RowTask, as_rows
from plait.train.tasks.segmentation import MaskScores, Segmentation
from plait.train.tasks.tally import Tally, mean

_KEPT_PICTURES, _MOST_VALUES = 64, 5_000_000
_MOST_CURVES, _MOST_PLOTS, _MOST_DOTS = 10, 4, 1000


class Remark(NamedTuple):
    """The worst sample has the highest `rank`. `cells` are those of the confusion matrix."""

    sample: int
    rank: float
    told: str
    said: str
    wrong: bool = True
    cells: Sequence[tuple[int, int]] = ()


class SampleSurvey(ABC):
    """Takes a split's batches, with outputs that lack the task's shift."""

    def __init__(self, restore: Restore | None) -> None:
        self._restore, self._worst = restore, dict[int, tuple[float, Array]]()

    @abstractmethod
    def add(
        self, x: Callable[[], Array], samples: Array, target: Array, outputs: Array
    ) -> None: ...

    @abstractmethod
    def remarks(self, scores: Scores) -> list[Remark]: ...

    def plots(self) -> list[dict[str, Any]]:
        return []

    def pictures(self) -> dict[int, Array]:
        """Of the worst samples, if it was given a way to restore them."""
        return {sample: picture for sample, (_, picture) in self._worst.items()}

    def _keep(
        self,
        x: Callable[[], Array],
        samples: Array,
        ranks: Array,
        beside: Callable[[int], Sequence[Array]] = lambda _: (),
    ) -> None:
        known = sorted(rank for rank, _ in self._worst.values())
        wanted = np.argsort(-ranks, kind="stable")[:_KEPT_PICTURES]
        wanted = wanted[ranks[wanted] > (known[0] if len(known) == _KEPT_PICTURES else -np.inf)]
        if not (self._restore and len(wanted) and are_images(images := x())):
            return
        step = max(max(images.shape[2:]) // (2 * SIDE), 1)
        for n in wanted.tolist():
            if ranks[n] > self._worst.get(sample := int(samples[n]), (-np.inf,))[0]:
                parts = [self._restore(images[n : n + 1])[0], *beside(n)]
                self._worst[sample] = ranks[n], _in_a_row([own[:, ::step, ::step] for own in parts])
        self._worst = dict(heapq.nlargest(_KEPT_PICTURES, self._worst.items(), lambda x: x[1][0]))


def _in_a_row(parts: list[Array]) -> Array:
    if len(parts) > 1:
        parts = [np.broadcast_to(as_bytes(own), parts[-1].shape) for own in parts]
    return np.concatenate(parts, 2)


def survey_for(task: Task, restore: Restore, has_pictures: bool) -> SampleSurvey | None:
    """If the split `has_pictures` to fetch later, only those with masks are kept meanwhile."""
    if isinstance(task, RowTask):
        return _RowSurvey(task, None if has_pictures else restore)
    return MaskSurvey(task, restore) if isinstance(task, Segmentation) else None


class _RowSurvey(SampleSurvey):
    def __init__(self, task: RowTask, restore: Restore | None) -> None:
        super().__init__(restore)
        self._task, self._remarks, self._values = task, list[Remark](), 0
        self._batches: list[tuple[Array, Array]] = []

    def add(self, x: Callable[[], Array], samples: Array, target: Array, outputs: Array) -> None:
        task, outputs = self._task, self._task.in_units(outputs)
        counts, ranks = task.truths(target, outputs.shape[1])[1], np.full(len(samples), -np.inf)
        target, outputs = target[counts], outputs[counts]
        ranks[counts] = task.mistakes(target, outputs)
        self._keep(x, samples, ranks)
        each = samples[counts].tolist(), ranks[counts].tolist(), target, outputs
        for n, rank, wanted, made, cells in zip(*each, task.cells(target, outputs), strict=True):
            texts = f"is {task.told(wanted)}", f"said {task.said(made)}"
            self._remarks.append(Remark(n, rank, *texts, rank > -np.inf, cells))
        self._values += outputs.size
        self._batches = [*self._batches, (target, outputs)] if self._values <= _MOST_VALUES else []

    def remarks(self, scores: Scores) -> list[Remark]:
        return self._remarks

    def plots(self) -> list[dict[str, Any]]:
        if not self._batches:
            return []
        task, (target, outputs) = self._task, map(np.concatenate, zip(*self._batches, strict=True))
        if isinstance(task, Regression):
            return list(_scatters(task, as_rows(target), outputs))
        if (chances := task.chances(outputs)) is None:
            return []
        truths = task.truths(target, chances.shape[1])[0]
        present = np.flatnonzero(truths.any(0) & ~truths.all(0)).tolist()
        return _curves({task.name_of(n): Ranking(truths[:, n], chances[:, n]) for n in present})


def _scatters(task: Task, truths: Array, guesses: Array) -> Iterator[dict[str, Any]]:
    some = spread(len(truths), _MOST_DOTS)
    for n in range(min(truths.shape[1], _MOST_PLOTS)):
        dots = {"name": "", "x": truths[some, n].tolist(), "y": guesses[some, n].tolist()}
        title = f"{task.name_of(n)}: predicted against true"
        yield {"title": title, "across": "true", "up": "predicted", "diagonal": True} | {
            "curves": [dots]
        }


def _curves(rankings: dict[str, Ranking]) -> list[dict[str, Any]]:
    weakest = sorted(rankings, key=lambda name: rankings[name].average_precision())[:_MOST_CURVES]
    roc, precision = [], []
    for name in weakest:
        own, points = rankings[name], rankings[name].points()
        recall, precisions = [0, *points["recall"]], points["precision"]
        label = f"{name} · {own.roc_auc():.1%}"
        roc.append({"name": label, "x": [0, *points["false_alarms"]], "y": recall})
        label = f"{name} · {own.average_precision():.1%}"
        precision.append({"name": label, "x": recall, "y": [precisions[0], *precisions]})
    some = f", for the weakest {len(weakest)}" * (len(rankings) > len(weakest))
    plots: list[dict[str, Any]] = [
        {"title": f"ROC curves and their areas{some}", "curves": roc, "diagonal": True}
        | {"across": "false alarms", "up": "recall"},
        {"title": f"precision and its average{some}", "curves": precision}
        | {"across": "recall", "up": "precision"},
    ]
    return [plot | {"of_shares": True} for plot in plots if weakest]


class MaskSurvey(SampleSurvey):
    """An image's picture is that of its worst tile, with the true mask and the predicted one."""

    def __init__(self, task: Segmentation, restore: Restore) -> None:
        super().__init__(restore)
        self._task, self._cells = task, defaultdict[int, set[tuple[int, int]]](set)

    def add(self, x: Callable[[], Array], samples: Array, target: Array, outputs: Array) -> None:
        guesses, ranks, ignored = ops.argmax(outputs, axis=1), [], self._task.ignore_index
        for sample, true, guess in zip(samples.tolist(), target, guesses, strict=True):
            (tally := Tally()).add(true, guess, ignored)
            self._cells[sample].update(tally.pairs)
            counted = {
                k: n for k, n in tally.pairs.items() if {*k} != {self._task.measured["background"]}
            }
            ranks.append(
                sum(n for (a, b), n in counted.items() if a != b) / (sum(counted.values()) or 1)
            )

        def masks(n: int) -> list[Array]:
            return [coloured(target[n], ignored), coloured(guesses[n])]

        self._keep(x, samples, np.array(ranks), masks)

    def remarks(self, scores: Scores) -> list[Remark]:
        assert isinstance(scores, MaskScores)
        found = []
        for sample, cells in self._cells.items():
            ious, told, said, rank = scores.ious(scores.totals[sample]), "", "all background", 0.0
            if not np.isnan(ious).all():
                said, rank = f"IoU {mean(ious):.1%}", 1 - mean(ious)
                told = f"weakest: {scores.classes[int(np.nanargmin(ious))]}"
            found.append(Remark(sample, rank, told, said, rank > 0, sorted(cells)))
        return found
