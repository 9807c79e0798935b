"""Scoring a network on a whole split."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from plait import ops
from plait.core.arrays import Array
from plait.core.errors import DataError, NonFiniteError
from plait.core.layout import channels_last
from plait.data import Preprocessing, Split
from plait.data.workers import ahead
from plait.nn.passes import is_channels_last
from plait.runtime.devices import to_device
from plait.train.log.predictions import Predictions
from plait.train.network import Network

_PIXELS_AT_ONCE = 800_000
_UPLOADS_AHEAD = 2


def scoring_batch(shape: Sequence[int]) -> int:
    """A batch size for images of (C, spatial...) that keeps inference's memory modest."""
    return min(max(_PIXELS_AT_ONCE // math.prod(shape[1:]), 1), 250)


def as_taken(net: Network, batches: Iterable[tuple[Array, Array]]) -> Iterator[tuple[Any, Array]]:
    """In the axis order that the model takes. Images go up to a GPU while the step before runs."""
    is_last, supply = is_channels_last(net.model), iter(batches)

    def take(_: int = 0) -> tuple[Any, Array] | None:
        for x, labels in supply:
            x = x.transpose(channels_last(x.ndim)) if is_last else x
            return x if net.device == "cpu" else to_device(x, net.device), labels
        return None

    if net.device == "cpu":
        yield from iter(take, None)
        return
    with closing(ahead(take, range(sys.maxsize), threads=1, depth=_UPLOADS_AHEAD)) as taken:
        while (batch := next(taken)) is not None:
            yield batch


def class_report(
    net: Network,
    split: Split,
    preprocessing: Preprocessing,
    classes: Sequence[str],
    ignored: int | None = None,
    found: Predictions | None = None,
) -> dict[str, Any]:
    """The metrics, each class's scores, and the confusion matrix: a row for each true class."""
    confusion, loss = np.zeros((len(classes), len(classes)), np.int64), 0.0
    for x, labels in split.batches(scoring_batch(split.images.shape[1:]), preprocessing):
        logits = net.predict(x)
        if found:
            found.add(partial(np.asarray, x), labels, logits, ignored)
        counts = labels != ignored
        loss += float(ops.cross_entropy(logits, labels, ignore_index=ignored)) * int(counts.sum())
        np.add.at(confusion, (labels[counts], logits.argmax(1)[counts]), 1)
    if not math.isfinite(loss):
        raise NonFiniteError("evaluate: the model gives NaN or inf on these images")
    if not confusion.any():
        raise DataError("evaluate: every label of these images is ignored, so there is no score")
    hits, true, guessed = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    shares = {
        "precision": (hits, guessed),
        "recall": (hits, true),
        "f1": (2 * hits, true + guessed),
        **({"iou": (hits, true + guessed - hits)} if split.labels.ndim > 1 else {}),
    }
    per_class = {
        name: {key: float(a[n] / b[n]) if b[n] else None for key, (a, b) in shares.items()}
        | {"support": int(true[n])}
        for n, name in enumerate(classes)
    }
    return {
        "accuracy": float(hits.sum() / true.sum()),
        "loss": loss / int(true.sum()),
        "samples": len(split),
        "classes": list(classes),
        "per_class": per_class,
        "confusion": confusion.tolist(),
    }
