"""Rules for products, norms, dropout and attention."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from plait import ops
from plait.core.dtypes import widened
from plait.ops.checks import Tensor
from plait.pytorch.making import Draw
from plait.pytorch.table import as_type, rule


def per_axis(given: Sequence[Any], rank: int) -> tuple[Any, ...]:
    return tuple(given) * (rank if len(given) == 1 else 1)


@rule()
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    rank = len(weight.shape) - 2
    given = {"stride": stride, "padding": padding, "dilation": dilation}
    given |= {"output_padding": output_padding} if transposed else {}
    settings: dict[str, Any] = {name: per_axis(own, rank) for name, own in given.items()}
    return (ops.conv_transpose if transposed else ops.conv)(
        x, weight, bias, groups=groups, **settings
    )


@rule()
def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if len(weight.shape) == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return ops.linear(x, weight, bias)
    y = ops.matmul(x, weight.T)
    return y if bias is None else y + bias


@rule("matmul", "mm", "bmm", "mv", "dot", "vdot")
def _matmul(x: Tensor, **other: Tensor) -> Tensor:
    return ops.matmul(x, *other.values())


@rule("addmm", "baddbmm")
def _addmm(x: Tensor, beta: Any, alpha: Any, **factors: Tensor) -> Tensor:
    y = ops.matmul(*factors.values())
    y = y if alpha == 1 else y * alpha
    # A beta of 0 hides even a NaN.
    return y + (x if beta == 1 else ops.where(np.array(beta != 0), x, 0) * beta)


def _wide(x: Tensor) -> Tensor:
    return None if x is None else as_type(x, widened(x.dtype))


@rule(kind="raw")
def _batch_norm(
    tracer: Any,
    x: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    data, scale, shift = map(tracer.read, (x, weight, bias))
    shape, dtype = data.shape[1:2], widened(data.dtype)
    scale = ops.broadcast_to(np.ones((), dtype), shape) if scale is None else scale
    shift = ops.broadcast_to(np.zeros((), dtype), shape) if shift is None else shift
    if training and (layer := tracer.batch_norms.get(id(running_mean))):
        return layer(data, scale, shift, eps=eps)
    kept = [] if running_mean is None else [running_mean, running_var]
    running = [ops.stop_gradient(_wide(tracer.read(own))) for own in kept]
    given = None if training else ops.Statistics(*running)
    y, batch = ops.batch_norm(data, _wide(scale), _wide(shift), eps=eps, stats=given)
    if training and kept:
        count = math.prod(data.shape) // shape[0]
        updated = ops.running_statistics(ops.Statistics(*running), batch, count, momentum=momentum)
        for own, value in zip(kept, updated, strict=True):
            tracer.replace(own, ops.stop_gradient(value))
    return y


@rule()
def _instance_norm(
    x: Tensor, weight: Tensor, bias: Tensor, use_input_stats: bool, momentum: float, eps: float
) -> Tensor:
    return ops.instance_norm(x, weight, bias, eps=eps)


@rule()
def _layer_norm(
    x: Tensor, normalized_shape: Sequence[Any], weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    return ops.layer_norm(x, weight, bias, tuple(range(-len(normalized_shape), 0)), eps=eps)


@rule()
def _rms_norm(x: Tensor, normalized_shape: Sequence[Any], weight: Tensor, eps: Any) -> Tensor:
    return ops.rms_norm(x, weight, tuple(range(-len(normalized_shape), 0)), eps=eps)


@rule()
def _group_norm(x: Tensor, num_groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return ops.group_norm(x, weight, bias, groups=num_groups, eps=eps)


def _dropped(x: Tensor, p: float, train: bool, draw: Draw, mask_stride: Any = None) -> Tensor:
    if not train or p == 0:
        return x
    return x * 0 if p == 1 else ops.dropout(x, keep=1 - p, mask_stride=mask_stride, **draw())


@rule()
def _dropout(x: Tensor, p: float, train: bool, draw: Draw) -> Tensor:
    return _dropped(x, p, train, draw)


@rule()
def _feature_dropout(x: Tensor, p: float, train: bool, draw: Draw) -> Tensor:
    return _dropped(x, p, train, draw, (1, *[0] * (len(x.shape) - 2)))


@rule()
def _scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor,
    dropout_p: float,
    is_causal: bool,
    scale: Any,
    enable_gqa: bool,
    draw: Draw,
) -> Tensor:
    drawn = {"keep": 1 - dropout_p, **draw()} if dropout_p else {}
    return ops.attention(query, key, value, attn_mask, scale, is_causal, **drawn)
