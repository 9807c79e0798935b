"""Scoring a model on a whole split: during a run, on all ranks together, or afterwards."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from plait import dist
from plait.core.arrays import Array
from plait.core.errors import DataError, InvalidArgument, NonFiniteError
from plait.data import Preprocessing, Split
from plait.data.feeding.splits import portions_of
from plait.data.feeding.supply import Portion
from plait.dist.group import gathered
from plait.graph import tree
from plait.ops.ranks.transfer import ALONE, Group
from plait.train.loop.options import Metric
from plait.train.step.metrics import Metrics
from plait.train.tasks.base import Counted, Scores, Task
from plait.train.use.predictor import Predictor

_TABLE = 4096


class ScoredBatch(NamedTuple):
    x: Any
    target: Any
    outputs: Any
    metrics: Metrics
    samples: Array


class Evaluation(NamedTuple):
    """There are no `scores` if the network's loss is not one that the task knows."""

    metrics: Metrics
    scores: Scores | None


def _is_small(batch: Array) -> bool:
    """Rows are, and so are tables such as of keypoints."""
    return 0 < batch.ndim < 3 or (batch.ndim == 3 and math.prod(batch.shape[1:]) <= _TABLE)


class Judge:
    """Takes this rank's batches of a split. Without a `task`, only the user's `metrics` score.

    A metric gets the whole split at once. Maps would not fit in memory, so for those it gets each
    batch, and the results are averaged.
    """

    def __init__(
        self, task: Task | None, metrics: Mapping[str, Metric], ranks: Group = ALONE
    ) -> None:
        self._task, self._metrics, self._ranks = task, metrics, ranks
        self._samples, self._facts, self._rows = list[Array](), list[Array](), list[Any]()
        self._pairs, self._sums = Counter[tuple[int, int]](), np.zeros(len(metrics) + 1)

    def add(self, portion: Portion, outputs: Any) -> None:
        """The outputs include the task's shift."""
        self._samples.append(portion.samples)
        if self._task:
            facts, pairs = self._task.count(portion, outputs)
            self._facts.append(facts)
            self._pairs.update(pairs or {})
        both, count = (outputs, portion.target), len(portion.samples)
        if self._metrics and all(map(_is_small, tree.leaves(both))):
            self._rows.append(both)
        elif self._metrics:
            self._average(both, count)

    def _average(self, both: Any, count: int) -> None:
        if count:
            self._sums += count * np.array([*self._measured(*both), 1])

    def result(self, plain: Metrics) -> Evaluation:
        """All ranks call it. `plain` has the loss."""
        samples = np.concatenate(self._samples)
        count = max(gathered("validating", self._ranks, int(samples.max(initial=-1)))) + 1
        scores, own = None, list[float]()

        def whole(*parts: Array) -> Array:
            rows = np.concatenate(parts)
            table = np.zeros(
                (count, *rows.shape[1:]), np.float64 if self._ranks.size > 1 else rows.dtype
            )
            np.add.at(table, samples, rows)
            return self._summed(table).astype(rows.dtype, copy=False)

        if self._task:
            scores = self._task.scores(Counted(whole(*self._facts), self._pairs))
        forms = {tuple(own.shape[1:] for own in tree.leaves(both)) for both in self._rows}
        while self._rows and (len(forms) > 1 or self._sums[-1]):  # Sequences of several lengths.
            self._average(both := self._rows.pop(), len(tree.leaves(both)[0]))
        if self._rows:
            own = self._measured(
                *tree.rebuilt(self._rows[0], map(whole, *map(tree.leaves, self._rows)))
            )
        elif self._metrics:
            *totals, weight = self._summed(self._sums).tolist()
            own = [total / weight for total in totals]
        figures = {
            **(scores.figures if scores else {}),
            **dict(zip(self._metrics, own, strict=True)),
        }
        if not scores and figures and plain.accuracy is not None:
            figures = {"accuracy": plain.accuracy} | figures
        amounts = frozenset([*self._metrics, *(scores.amounts if scores else ())])
        accuracy = (
            plain.accuracy if scores is None else scores.accuracy and round(scores.accuracy, 12)
        )
        return Evaluation(
            replace(plain, accuracy=accuracy, samples=count, scores=figures, amounts=amounts),
            scores,
        )

    def _summed(self, array: Array) -> Array:
        return dist.all_reduce(array, group=self._ranks) if self._ranks.size > 1 else array

    def _measured(self, outputs: Any, target: Any) -> list[float]:
        found = []
        for name, metric in self._metrics.items():
            # A lone value's outputs get its target's shape, so that their difference is no matrix.
            own = tree.mapped(np.array, (outputs, target))
            if all(isinstance(x, np.ndarray) for x in own) and own[0].shape == (*own[1].shape, 1):
                own = own[0][..., 0], own[1]
            figure = metric(*own)
            if not hasattr(figure, "__float__") or math.prod(getattr(figure, "shape", ())) != 1:
                raise InvalidArgument(
                    f"fit: the metric {name} returned {figure!r}; expected a number"
                )
            found.append(float(figure.item() if hasattr(figure, "item") else figure))
        return found


def evaluated(
    model: Predictor,
    split: Split,
    how: Preprocessing,
    watch: Callable[[Portion, Array], object] | None = None,
) -> tuple[Metrics, Scores]:
    """Scores a saved model. `watch` gets each batch, with outputs that include the task's shift."""
    task, losses = model.task, list[tuple[float, int]]()
    judge = Judge(task, {})
    for portion in portions_of(split, how, model.tiler):
        unshifted = task.unshifted(outputs := model.outputs(portion.x))
        losses.append(task.mean_loss(unshifted, task.taught(portion.target, outputs.shape[1:])))
        if not math.isfinite(losses[-1][0]):
            raise NonFiniteError("evaluate: the model gives NaN or inf on these images")
        if watch:
            watch(portion, outputs)
        judge.add(portion, outputs)
    loss = sum(mean * count for mean, count in losses) / (sum(count for _, count in losses) or 1)
    metrics, scores = judge.result(Metrics(loss, None, len(split)))
    if scores is None:
        raise DataError(
            "evaluate: every label of these images is ignored, or they have no tag, so there is "
            "no score"
        )
    return metrics, scores
