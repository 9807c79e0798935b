"""Rules for products, norms, dropout and attention."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from plait import ops
from plait.core.dtypes import widened
from plait.core.errors import Unsupported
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


@rule("_weight_norm")
def _weight_norm(v: Tensor, g: Tensor, dim: int) -> Tensor:
    """A `dim` of -1 means the norm of the whole."""
    rank, wide = len(v.shape), _wide(v)
    axes = tuple(axis for axis in range(rank) if dim == -1 or axis != dim % rank)
    return wide * (
        _wide(g) / (ops.reduce(wide, "l2", axes=axes, keepdims=True) if axes else abs(wide))
    )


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


@rule("_transformer_encoder_layer_fwd")
def _encoder_layer(
    src: Tensor, num_heads: int, use_gelu: bool, norm_first: bool, eps: float, **rest: Any
) -> Tensor:
    """What `nn.TransformerEncoderLayer` calls in inference."""
    if rest["mask"] is not None:
        raise Unsupported("with a mask")

    def layer(x: Tensor, name: str) -> Tensor:
        return ops.linear(x, rest[name.format("weight")], rest[name.format("bias")])

    def attended(x: Tensor) -> Tensor:
        heads = layer(x, "qkv_{}").reshape(*x.shape[:2], 3, num_heads, -1).transpose(2, 0, 3, 1, 4)
        y = ops.attention(heads[0], heads[1], heads[2])
        return layer(y.swapaxes(1, 2).reshape(x.shape), "proj_{}")

    def fed(x: Tensor) -> Tensor:
        return layer((ops.gelu if use_gelu else ops.relu)(layer(x, "ffn_{}_1")), "ffn_{}_2")

    x = src
    for n, block in (1, attended), (2, fed):
        norm = rest[f"norm_weight_{n}"], rest[f"norm_bias_{n}"], (-1,)
        x = x + block(ops.layer_norm(x, *norm, eps=eps) if norm_first else x)
        x = x if norm_first else ops.layer_norm(x, *norm, eps=eps)
    return x
