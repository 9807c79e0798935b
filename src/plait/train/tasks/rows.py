"""What the tasks share that give a row of outputs for each image."""

import heapq
from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from plait.core.arrays import Array
from plait.core.layout import Shape
from plait.data.sheets import GOLDEN
from plait.train.tasks.base import Pictures, Restore, Shown, Task, are_images

_SHOWN = 16


class RowTask(Task):
    """All outputs here include the shift."""

    @abstractmethod
    def mistakes(self, target: Array, outputs: Array) -> Array:
        """How badly wrong each sample is, in any unit. A sample that is right gets -inf."""

    @abstractmethod
    def told(self, target: Array) -> str:
        """One sample's target, in words."""

    @abstractmethod
    def said(self, outputs: Array) -> str:
        """One sample's answer, in words."""

    def cells(self, target: Array, outputs: Array) -> list[list[tuple[int, int]]]:
        """Each sample's pairs of a true and a predicted class. -1 stands for none."""
        return [[] for _ in target]

    def in_units(self, outputs: Array) -> Array:
        """A network's own outputs as rows of float64, with the scale and the shift."""
        rows = as_rows(outputs).astype(np.float64) * (1 if self.scale is None else self.scale)
        return rows + (0 if self.shift is None else self.shift)

    def suggested(self, target: Array, outputs: Array) -> str:
        """What a sample's target may be instead, even if the model has learned it by heart."""
        return self.said(outputs)

    @abstractmethod
    def support(self, outputs: Array, column: int) -> Array:
        """For each sample, how strongly the model holds to one class, tag or value."""

    def chances(self, outputs: Array) -> Array | None:
        """The probabilities in float64, if the task has any."""
        return None

    def truths(self, target: Array, width: int) -> tuple[Array, Array]:
        """Beside `chances`: which classes each sample has, and whether the sample counts."""
        return target.reshape(len(target), width) > 0, np.ones(len(target), bool)

    def pictures(self, restore: Restore) -> Pictures:
        return RowPictures(self, restore)


def as_rows(array: Array) -> Array:
    return array[:, None] if array.ndim == 1 else array


def like_outputs(target: Array, output: Shape | None) -> Array:
    """A lone value or tag may have an axis of its own, or not, as the model's output has."""
    is_lone = output in ((), (1,)) and target.size == len(target)
    return target.reshape(len(target), *output) if is_lone and output is not None else target


class _Sample(NamedTuple):
    rank: float
    place: int
    image: Array
    caption: str
    is_wrong: bool


class RowPictures(Pictures):
    """Some predictions from all over the split, and the worst mistakes."""

    # Every value is a little off, so a mistake in one is not marked.
    marks_mistakes = True

    def __init__(self, task: RowTask, restore: Restore) -> None:
        self.task, self._restore, self._seen = task, restore, 0
        self._heaps: dict[str, list[_Sample]] = {"predictions": [], "worst mistakes": []}

    def add(self, x: Callable[[], Array], target: Array, outputs: Array) -> None:
        if outputs.ndim < 3 and outputs.size == target.size:
            self.add_rows(x, np.arange(len(target)), target, outputs)

    def add_rows(self, x: Callable[[], Array], rows: Array, target: Array, outputs: Array) -> None:
        """Only these `rows` of the batch count."""
        task, size = self.task, len(target)
        places, self._seen = self._seen + rows, self._seen + size
        target, outputs = target[rows], task.in_units(outputs[rows])
        with np.errstate(all="ignore"):
            mistakes = np.nan_to_num(task.mistakes(target, outputs), neginf=-np.inf)
        # Sets are often sorted by class. These ranks pick the same samples each time, well spread.
        wanted = [
            (heap, own[n], n)
            for heap, own in zip(self._heaps.values(), (places * GOLDEN % 1, mistakes), strict=True)
            for n in np.argsort(-own, kind="stable")[:_SHOWN]
            if own[n] > (heap[0].rank if len(heap) == _SHOWN else -np.inf)
        ]
        if not wanted or not are_images(images := x()) or len(images) != size:
            return
        for heap, rank, n in wanted:
            is_wrong = bool(mistakes[n] > -np.inf)
            caption = task.said(outputs[n]) + f"\nis {task.told(target[n])}" * is_wrong
            sample = _Sample(rank, places[n], images[rows[n]].copy(), caption, is_wrong)
            (heapq.heappushpop if len(heap) == _SHOWN else heapq.heappush)(heap, sample)

    def galleries(self) -> dict[str, list[Shown]]:
        def shown(own: _Sample) -> Shown:
            marks = {"wrong": own.is_wrong and self.marks_mistakes}
            return Shown(self._restore(own.image[None])[0], own.caption, marks)

        heaps = self._heaps if self._heaps["predictions"] else {}
        return {name: list(map(shown, sorted(own, reverse=True))) for name, own in heaps.items()}
