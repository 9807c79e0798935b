"""Batch norm's statistics on their own, and its gradient over a batch that comes in parts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from plait.core import options
from plait.core.dtypes import FLOAT64, widened
from plait.core.errors import InvalidArgument
from plait.graph.call import call, call_all, places
from plait.graph.formula import Term, where
from plait.graph.kinds import cast, mapped
from plait.graph.nodes import Recipe, Value
from plait.graph.trace import record_all
from plait.ops.batch_norm import Statistics, checked_inputs, checked_options, checked_statistics
from plait.ops.checks import Blend, Tensor, expect_shape, float_type, type_of
from plait.ops.normalization import BatchStatistics, DataGradient, StatisticsGradient


class GradientSums(NamedTuple):
    """The gradients of scale and bias, summed over the `samples` of a batch's parts so far."""

    dscale: Tensor
    dbias: Tensor
    samples: int


def _statistics(who: str, per_activation: bool, x: Value) -> Sequence[Value]:
    op = BatchStatistics(0.0, per_activation)
    checked_inputs(who, op, x=x)
    return [cast(value, widened(x.dtype)) for value in record_all(op, x)]


def batch_norm_statistics(
    x: Tensor, *, mode: str = "spatial", out: Sequence[Tensor] | None = None, blend: Blend = None
) -> Statistics:
    """The mean and the biased variance that `batch_norm` would find."""
    who = "batch_norm_statistics"
    recipe = Recipe(who, _statistics, checked_options(who, 0, mode)[1:])
    return Statistics(*call_all(recipe, [x], places(who, out, [blend] * 2)))


def _alike(who: str, values: Sequence[Value]) -> list[Value]:
    """Checks that the statistics have one shape and type, and casts them to float64."""
    for value in values:
        float_type(who, mean=values[0], statistic=value)
        expect_shape(who, "a statistic", value, values[0].shape, "like the first")
    return [cast(value, FLOAT64) for value in values]


def _merge(who: str, shares: Sequence[float], *flat: Value) -> Sequence[Value]:
    values = _alike(who, flat)
    parts = list(zip(shares, values[::2], values[1::2], strict=True))
    return [cast(value, flat[0].dtype) for value in merged(parts)]


def merged(parts: Sequence[tuple[float | Value, Value, Value]]) -> tuple[Value, Value]:
    """A batch's mean and variance, from each part's (share of the values, mean, variance)."""

    def weighted(terms: Sequence[Value]) -> Value:
        first, *rest = (x * share for x, (share, _, _) in zip(terms, parts, strict=True))
        total: Value = sum(rest, first)
        return total

    # Measured from the first mean, so that equal means merge exactly.
    mean = parts[0][1] + weighted([m - parts[0][1] for _, m, _ in parts])
    return mean, weighted([v + (m - mean) * (m - mean) for _, m, v in parts])


def merge_statistics(
    parts: Sequence[Statistics],
    samples: Sequence[int],
    *,
    out: Sequence[Tensor] | None = None,
    blend: Blend = None,
) -> Statistics:
    """The statistics of a whole batch, from those of its parts and the samples in each."""
    who = "merge_statistics"
    if not isinstance(parts, tuple | list) or not parts:
        raise InvalidArgument(f"{who}: parts must be a list of at least one Statistics")
    counts = options.integers(who, "samples", samples, len(parts))
    flat = [tensor for part in parts for tensor in checked_statistics(who, part)]
    recipe = Recipe(who, _merge, (tuple(count / sum(counts) for count in counts),))
    return Statistics(*call_all(recipe, flat, places(who, out, [blend] * 2)))


def _mixed(running: Term, batch: Term, factor: Term, correction: float) -> Term:
    return running * (1 - factor) + batch * (factor * correction)


def _mixed_by_count(running: Term, batch: Term, factor: Term, count: Term) -> Term:
    return where(
        count > 1, running * (1 - factor) + batch * (factor * (count / (count - 1))), running
    )


def _update(who: str, count: int | Value, *flat: Value) -> Statistics:
    mean, variance, batch_mean, batch_variance = _alike(who, flat[:4])
    factor = cast(flat[4], FLOAT64)
    mean = mapped(_mixed, mean, batch_mean, factor, constants=(1.0,))
    if isinstance(count, Value):
        variance = mapped(_mixed_by_count, variance, batch_variance, factor, count)
    elif count > 1:  # One value says nothing about the variance.
        correction = count / (count - 1)
        variance = mapped(_mixed, variance, batch_variance, factor, constants=(correction,))
    return Statistics(cast(mean, flat[0].dtype), cast(variance, flat[0].dtype))


def updated_by_count(
    running: Statistics, batch: Statistics, count: Value, factor: Value
) -> Statistics:
    """`running_statistics` on values, for a count that is known only when the plan runs."""
    return _update("batch_norm", count, *running, *batch, factor)


def running_statistics(
    running: Statistics,
    batch: Statistics,
    count: int,
    *,
    momentum: Any = 0.1,
    out: Sequence[Tensor] | None = None,
) -> Statistics:
    """(1 - momentum) * running + momentum * batch.

    `count` is the number of values behind each of the batch's statistics. The batch's variance is
    first multiplied by count / (count - 1). A momentum of 1 / n for the n-th batch gives the
    cumulative average. `out=running` updates in place.
    """
    who = "running_statistics"
    if not isinstance(momentum, Value):
        momentum = np.array(options.number(who, "momentum", momentum, 0, 1))
    elif momentum.shape:
        raise InvalidArgument(f"{who}: momentum is {momentum!r}; expected a number or the shape ()")
    inputs = *checked_statistics(who, running), *checked_statistics(who, batch), momentum
    recipe = Recipe(who, _update, (options.integer(who, "count", count),), in_place=True)
    return Statistics(*call_all(recipe, inputs, places(who, out, [None] * 2)))


def _first_stage(who: str, op: StatisticsGradient, *inputs: Value, **earlier: Value) -> list[Value]:
    x, dy, mean, variance = inputs
    checked_inputs(who, op, x=x, dy=dy, mean=mean, variance=variance, **earlier)
    totals = list(record_all(op, *inputs))
    for n, value in enumerate(earlier.values()):
        totals[n] += cast(value, FLOAT64)
    return [cast(total, mean.dtype) for total in totals]


def _checked_sums(who: str, sums: Any) -> GradientSums:
    if not isinstance(sums, tuple) or len(sums) != 3:
        raise InvalidArgument(f"{who}: the sums must be GradientSums(dscale, dbias, samples)")
    return GradientSums(sums[0], sums[1], options.integer(who, "the sums' samples", sums[2], 0))


def batch_norm_backward_statistics(
    x: Tensor,
    dy: Tensor,
    stats: Statistics,
    *,
    earlier: GradientSums | None = None,
    eps: float = 1e-5,
    mode: str = "spatial",
    out: Sequence[Tensor] | None = None,
    blend: Blend = None,
) -> GradientSums:
    """Adds one part of a batch to the `earlier` gradient sums. `stats` are the whole batch's."""
    who = "batch_norm_backward_statistics"
    before = GradientSums(None, None, 0) if earlier is None else _checked_sums(who, earlier)
    recipe = Recipe(who, _first_stage, (StatisticsGradient(*checked_options(who, eps, mode)),))
    optional = {"dscale": before.dscale, "dbias": before.dbias}
    inputs = x, dy, *checked_statistics(who, stats)
    dscale, dbias = call_all(recipe, inputs, places(who, out, [blend] * 2), optional)
    return GradientSums(dscale, dbias, before.samples + type_of(who, x).shape[0])


def _second_stage(who: str, op: DataGradient, *inputs: Value) -> Sequence[Value]:
    names = "x", "dy", "scale", "mean", "variance", "dscale", "dbias"
    checked_inputs(who, op, **dict(zip(names, inputs, strict=True)))
    if inputs[0].shape[0] > op.samples:
        raise InvalidArgument(
            f"{who}: x has {inputs[0].shape[0]} samples, more than the whole batch's {op.samples}"
        )
    return record_all(op, *inputs)


def batch_norm_backward_data(
    x: Tensor,
    dy: Tensor,
    scale: Tensor,
    stats: Statistics,
    sums: GradientSums,
    *,
    samples: int,
    eps: float = 1e-5,
    mode: str = "spatial",
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """dx for one part of a batch. `sums` must already cover all `samples` of the whole batch."""
    who = "batch_norm_backward_data"
    sums, samples = _checked_sums(who, sums), options.integer(who, "samples", samples)
    if sums.samples != samples:
        raise InvalidArgument(
            f"{who}: the sums cover {sums.samples} samples and the batch has {samples}; every part "
            "must go through batch_norm_backward_statistics once before this stage"
        )
    recipe = Recipe(who, _second_stage, (DataGradient(*checked_options(who, eps, mode), samples),))
    inputs = x, dy, scale, *checked_statistics(who, stats), sums.dscale, sums.dbias
    return call(recipe, *inputs, out=out, blend=blend)
