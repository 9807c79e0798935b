"""Scoring a network on a whole split."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from plait import ops
from plait.backends.cpu import settings
from plait.core.arrays import Array
from plait.core.errors import DataError, NonFiniteError
from plait.core.layout import channels_last
from plait.data import Preprocessing, Split
from plait.data.batches import own_parts
from plait.data.workers import ahead
from plait.nn.passes import is_channels_last
from plait.runtime.devices import to_device
from plait.train.decision import mask_of
from plait.train.log.predictions import Predictions
from plait.train.network import Network
from plait.train.tally import Scores, Tally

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


def count(
    tally: Tally, split: Split, samples: Array, labels: Array, logits: Array, ignored: int | None
) -> None:
    """Adds these samples of the split. Each mask is compared at its own size."""
    if labels.ndim == 1:
        tally.add(labels, logits.argmax(1), ignored)
        return
    chances, threads = ops.softmax(logits), settings.current().threads

    def compared(n: int) -> Tally:
        own, whole = Tally(), split._unframed(samples[n])
        if whole is None:
            own.add(labels[n], logits[n].argmax(0), ignored)
        else:
            own.add(whole, mask_of(chances[n], whole.shape), ignored)
        return own

    for own in ahead(compared, range(len(samples)), threads=threads, depth=threads):
        tally.pairs.update(own.pairs)


class Evaluation(NamedTuple):
    scores: Scores
    tally: Tally
    loss: float
    samples: int


def evaluated(
    net: Network,
    split: Split,
    preprocessing: Preprocessing,
    classes: Sequence[str],
    ignored: int | None = None,
    shift: Array | None = None,
    background: int | None = None,
    found: Predictions | None = None,
) -> Evaluation:
    """For a network whose logits have the `shift` in them. The loss is taken without it."""
    tally, loss, counted = found.tally if found else Tally(), 0.0, 0
    size = scoring_batch(split.images.shape[1:])
    parts = own_parts(np.arange(len(split)), size)
    for samples, (x, labels) in zip(parts, split.batches(size, preprocessing), strict=True):
        logits = net.predict(x)
        unshifted = logits if shift is None else ops.subtract(logits, shift)
        if found:
            found.add(partial(np.asarray, x), labels, unshifted, ignored)
        own = int(np.count_nonzero(labels != ignored))
        loss += float(ops.cross_entropy(unshifted, labels, ignore_index=ignored)) * own
        if not math.isfinite(loss):
            raise NonFiniteError("evaluate: the model gives NaN or inf on these images")
        count(tally, split, samples, labels, logits, ignored)
        counted += own
    if not tally.pairs:
        raise DataError("evaluate: every label of these images is ignored, so there is no score")
    scores = Scores(
        tally.totals(len(classes)), classes, of_masks=split.labels.ndim > 1, background=background
    )
    return Evaluation(scores, tally, loss / (counted or 1), len(split))
