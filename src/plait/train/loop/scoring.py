"""Scoring a network on a whole split: during a run, on all ranks together, or afterwards."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError, NonFiniteError
from plait.core.layout import channels_last
from plait.data import Dataset, Preprocessing, Split
from plait.data.split import batches, own_parts
from plait.data.workers import ahead
from plait.nn.passes import is_channels_last
from plait.ops.ranks.transfer import ALONE
from plait.runtime.devices import to_device
from plait.runtime.inputs import to_array
from plait.train.log.predictions import Predictions
from plait.train.step.metrics import Metrics, pooled
from plait.train.step.network import Network
from plait.train.tasks.base import Scores, Task

_PIXELS_AT_ONCE = 800_000
_AHEAD = 2  # Batches that are uploaded before they are needed.


def scoring_batch(shape: Sequence[int]) -> int:
    """A batch size for images of (C, spatial...) that keeps inference's memory modest."""
    return min(max(_PIXELS_AT_ONCE // math.prod(shape[1:]), 1), 250)


def as_taken(net: Network, batches: Iterable[tuple[Array, Array]]) -> Iterator[tuple[Any, Array]]:
    """The batches in the model's axis order. On a GPU, they are uploaded while a step runs."""
    if is_channels_last(net.model):
        batches = ((x.transpose(channels_last(x.ndim)), target) for x, target in batches)
    if net.device == "cpu":
        yield from batches
        return
    uploads = ((to_device(x, net.device), target) for x, target in batches)
    taken = ahead(lambda _: next(uploads, None), range(sys.maxsize), threads=1, depth=_AHEAD)
    with closing(taken):
        while (batch := next(taken)) is not None:
            yield batch


class ScoredBatch(NamedTuple):
    x: Any
    target: Array
    outputs: Any
    metrics: Metrics


class Evaluation(NamedTuple):
    """There are no `scores` if the network's loss is not one that the task knows."""

    metrics: Metrics
    scores: Scores | None

    @property
    def merit(self) -> list[float]:
        """Higher is better. The loss breaks ties."""
        return [self.scores.merit if self.scores else 0.0, -self.metrics.loss]


def _with_scores(metrics: Metrics, scores: Scores) -> Metrics:
    accuracy = scores.accuracy and round(scores.accuracy, 12)
    return replace(metrics, accuracy=accuracy, scores=scores.figures)


def validated(
    net: Network,
    data: Dataset,
    task: Task,
    batch_size: int,
    watch: Callable[[ScoredBatch], object] = lambda _: None,
) -> Evaluation:
    """Scores the network that is in training, whose outputs lack the task's shift."""
    split, world, parts = data.validation, net.train_state.world, list[Metrics]()
    assert split is not None
    order, is_scored = np.arange(len(split)), task.can_score(net.train_state.losses.each[0])

    def counts() -> Iterator[Any]:
        own = as_taken(net, batches(split, batch_size, data.preprocessing, order, group=world))
        for samples, (x, target) in zip(own_parts(order, batch_size, world), own, strict=True):
            metrics, outputs = net.evaluate_in_full(x, target)
            parts.append(metrics)
            watch(ScoredBatch(x, target, outputs, metrics))
            if is_scored:
                # A rank without samples has run a stand-in, which must not count.
                real = to_array(outputs, "fit")[: len(samples)]
                yield task.count(split, samples, target, task.shifted(real))

    if not is_scored:
        list(counts())  # It yields nothing, but runs every batch.
    elif scores := task.scores(counts(), world):
        return Evaluation(_with_scores(pooled(parts), scores), scores)
    return Evaluation(pooled(parts), None)


def evaluated(
    net: Network,
    split: Split,
    preprocessing: Preprocessing,
    task: Task,
    found: Predictions | None = None,
) -> tuple[Metrics, Scores]:
    """Scores a saved model, whose outputs include the task's shift."""
    size, losses = scoring_batch(split.images.shape[1:]), list[tuple[float, int]]()

    def counts() -> Iterator[Any]:
        parts = own_parts(np.arange(len(split)), size)
        for samples, (x, target) in zip(parts, split.batches(size, preprocessing), strict=True):
            unshifted = task.unshifted(outputs := net.predict(x))
            if found:
                found.add(partial(np.asarray, x), target, unshifted)
            losses.append(task.mean_loss(unshifted, target))
            if not math.isfinite(losses[-1][0]):
                raise NonFiniteError("evaluate: the model gives NaN or inf on these images")
            yield task.count(split, samples, target, outputs)

    if (scores := task.scores(counts(), ALONE)) is None:
        raise DataError("evaluate: every label of these images is ignored, so there is no score")
    loss = sum(mean * count for mean, count in losses) / (sum(count for _, count in losses) or 1)
    return _with_scores(Metrics(loss, None, len(split)), scores), scores
