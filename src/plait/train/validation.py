"""Scoring the validation split during a run, on all ranks together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from plait import dist, ops
from plait.core.arrays import Array
from plait.data import Dataset
from plait.data.batches import batches, own_parts
from plait.runtime.inputs import to_array
from plait.train.metrics import Metrics, ignored_by, is_cross_entropy, pooled
from plait.train.network import Network
from plait.train.scoring import as_taken, count
from plait.train.tally import Scores, Tally, background_of


def validated(
    net: Network,
    data: Dataset,
    batch_size: int,
    shift: Array | None,
    watch: Callable[[Metrics, object, Array, object], object] | None = None,
    tally: Tally | None = None,
) -> Metrics:
    """`watch` gets each batch's metrics, input, labels and outputs. Labels follow the `shift`."""
    split = data.validation
    assert split is not None
    loss, world, order = net._objective.losses[0], net._world, np.arange(len(split))
    parts, tally, width = [], tally or Tally(), 0
    own = as_taken(net, batches(split, batch_size, data.preprocessing, order, group=world))
    for samples, (x, labels) in zip(own_parts(order, batch_size, world), own, strict=True):
        metrics, outputs = net._evaluate(x, labels, with_outputs=True)
        parts.append(metrics)
        if watch:
            watch(metrics, x, labels, outputs)
        width = outputs.shape[1] if is_cross_entropy(loss) else 0
        if width and len(samples):
            logits = to_array(outputs, "fit")
            logits = logits if shift is None else ops.add(logits, shift)
            count(tally, split, samples, labels, logits, ignored_by(loss))
    metrics, totals = pooled(parts), tally.totals(width)
    if width and world.size > 1:
        totals = dist.all_reduce(totals, group=world)
    if not totals.any():
        return metrics
    return with_scores(
        metrics,
        Scores(
            totals,
            data.classes[:width],
            of_masks=split.labels.ndim > 1,
            background=background_of(data.train, data.classes[:width]),
        ),
    )


def with_scores(metrics: Metrics, scores: Scores) -> Metrics:
    return replace(
        metrics,
        accuracy=round(scores.accuracy, 12),
        balanced_accuracy=scores.balanced_accuracy,
        mean_iou=scores.figure if scores.of_masks else None,
    )


def merit(validation: Metrics | None, data: Dataset) -> list[float]:
    """Higher is better: by the mean IoU or the balanced accuracy, and then by the loss."""
    if validation is None or data.validation is None:
        return []
    labels, figure = data.validation.labels, validation.mean_iou
    # On one class alone, a model that names no other would win.
    if (
        figure is None
        and labels.ndim == 1
        and len(set(labels[:].tolist()) - {data.ignore_index}) > 1
    ):
        figure = validation.balanced_accuracy
    return [figure or 0.0, -validation.loss]
