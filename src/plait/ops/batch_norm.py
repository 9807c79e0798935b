"""Batch normalisation, alone or fused with an addition and an activation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from plait.core import options
from plait.core.dtypes import widened
from plait.core.errors import InvalidArgument
from plait.graph.blend import Into
from plait.graph.call import call_all, places
from plait.graph.kinds import cast, wide
from plait.graph.nodes import Recipe, Value
from plait.graph.trace import record, record_all
from plait.ops.activation import Backward, Fused, Unary, activated, fused
from plait.ops.checks import Blend, Tensor, expect_shape, float_type
from plait.ops.normalization import BatchNorm, BatchNormBackward, Normalization, Normalize

_MODES = ("spatial", "per_activation", "spatial_persistent")


class Statistics(NamedTuple):
    """A batch's mean and its biased variance: the divisor is the number of values."""

    mean: Tensor
    variance: Tensor


def checked_options(who: str, eps: Any, mode: Any) -> tuple[float, bool]:
    per_activation = options.choice(who, "mode", mode, _MODES) == "per_activation"
    return options.number(who, "eps", eps, least=0), per_activation


def checked_statistics(who: str, stats: Any) -> Statistics:
    if not isinstance(stats, tuple | list) or len(stats) != 2 or any(s is None for s in stats):
        raise InvalidArgument(f"{who}: stats must be a pair (mean, variance)")
    return Statistics(*stats)


def checked_inputs(who: str, op: Normalization, x: Value, **others: Value | None) -> None:
    """`dy` and `residual` must be like x. Any other tensor is a parameter or a statistic."""
    dtype = widened(float_type(who, x=x))
    if x.ndim < 2:
        raise InvalidArgument(f"{who}: x has shape {x.shape}; it must be (N, C, ...)")
    each = "element of a sample" if op.per_activation else "channel"
    for name, value in others.items():
        if value is None:
            continue
        if name in ("dy", "residual"):
            float_type(who, x=x, **{name: value})
            expect_shape(who, name, value, x.shape, "like x")
            continue
        if value.dtype != dtype:
            raise InvalidArgument(
                f"{who}: {name} is {value.dtype}; for {x.dtype} data it must be {dtype}"
            )
        expect_shape(who, name, value, op.kept_shape(x), f"one value per {each} of x {x.shape}")


def _forward(
    who: str,
    settings: tuple[float, bool],
    activation: Unary | None,
    x: Value,
    scale: Value,
    bias: Value,
    residual: Value | None = None,
    **given: Value,
) -> Sequence[Value]:
    op = Normalize(*settings) if given else BatchNorm(*settings)
    checked_inputs(who, op, x, scale=scale, bias=bias, residual=residual, **given)
    # A fused form rounds a 16-bit result once, at its end.
    source = x if residual is None and activation is None else wide(x)
    y, *statistics = record_all(op, source, scale, bias, *given.values())
    y = activated(y if residual is None else y + wide(residual), activation)
    return [cast(y, x.dtype), *(cast(value, scale.dtype) for value in statistics)]


def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    eps: float = 1e-5,
    mode: str = "spatial",
    stats: Statistics | None = None,
    residual: Tensor = None,
    activation: Fused = None,
    out: Tensor = None,
    blend: Blend = None,
) -> tuple[Tensor, Statistics]:
    """activation((x - mean) / sqrt(variance + eps) * scale + bias + residual), and the statistics.

    The mean and the variance are the batch's own, unless `stats` gives them.
    """
    who = "batch_norm"
    given = {} if stats is None else checked_statistics(who, stats)._asdict()
    recipe = Recipe(who, _forward, (checked_options(who, eps, mode), fused(who, activation)))
    optional = {"residual": residual, **given}
    y, *found = call_all(recipe, (x, scale, bias), [Into(out, blend)], optional)
    return y, Statistics(*(found or given.values()))


def _backward(
    who: str,
    op: BatchNormBackward,
    activation: Unary | None,
    x: Value,
    dy: Value,
    scale: Value,
    mean: Value,
    variance: Value,
    bias: Value | None = None,
    residual: Value | None = None,
) -> Sequence[Value]:
    checked_inputs(
        who, op, x, dy=dy, scale=scale, mean=mean, variance=variance, bias=bias, residual=residual
    )
    if activation is not None:
        if bias is None:
            raise InvalidArgument(f"{who}: with an activation, the forward pass's bias is needed")
        z = record(Normalize(op.eps, op.per_activation), wide(x), scale, bias, mean, variance)
        dy = record(Backward(activation), wide(dy), z if residual is None else z + wide(residual))
    gradients = record_all(op, x, dy, scale, mean, variance)
    return gradients if residual is None else [*gradients, cast(dy, x.dtype)]


def batch_norm_backward(
    x: Tensor,
    dy: Tensor,
    scale: Tensor,
    stats: Statistics,
    *,
    eps: float = 1e-5,
    mode: str = "spatial",
    frozen: bool = False,
    bias: Tensor = None,
    residual: Tensor = None,
    activation: Fused = None,
    out: Sequence[Tensor] | None = None,
    blend: Blend = None,
    parameter_blend: Blend = None,
) -> tuple[Tensor, ...]:
    """(dx, dscale, dbias), and then the residual's gradient if there is one.

    `frozen` says that `stats` did not come from this batch. An activation needs `bias`.
    """
    who = "batch_norm_backward"
    settings = checked_options(who, eps, mode)
    op = BatchNormBackward(*settings, through_statistics=not options.flag(who, "frozen", frozen))
    blends = [blend, parameter_blend, parameter_blend, *([] if residual is None else [blend])]
    recipe = Recipe(who, _backward, (op, fused(who, activation)))
    inputs = x, dy, scale, *checked_statistics(who, stats)
    optional = {"bias": bias, "residual": residual}
    return tuple(call_all(recipe, inputs, places(who, out, blends), optional))
