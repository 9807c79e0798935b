"""Attention. Caches and windows come down to joining keys, and to a mask."""

import functools
import math
from typing import Any

import numpy as np

from plait import ops
from plait.core.dtypes import BOOL, widened
from plait.core.errors import InvalidArgument
from plait.graph.nodes import Value
from plait.nn.attention import join_heads, split_heads
from plait.onnx.reading.shapes import padded_along
from plait.onnx.reading.table import NodeContext, Readers, traced
from plait.ops.checks import Tensor

reads = Readers()


def _full_mask(site: NodeContext, mask: Tensor, q: Value, keys: int) -> Tensor:
    """The keys beyond a mask's end are hidden."""
    mask = mask if mask.dtype in (BOOL, q.dtype) else traced(mask).astype(widened(q.dtype))
    length = mask.shape[-1] if mask.shape else keys
    if length >= keys or (length == 1 and site.opset < 24):
        return mask
    fill = 0 if mask.dtype == BOOL else -math.inf
    return padded_along(mask, len(mask.shape) - 1, (0, keys - length), fill)


def _within(mask: Tensor, is_seen: Value) -> Value:
    if mask is None:
        return is_seen
    found: Value = ops.where(is_seen, mask, False if mask.dtype == BOOL else -math.inf)
    return found


def _for_each_head(x: Value, heads: int) -> Tensor:
    count, own, *matrix = x.shape
    repeated = ops.broadcast_to(x[:, :, None], (count, own, heads // own, *matrix))
    return repeated.reshape(count, heads, *matrix)


def _stages(q: Value, k: Value, mask: Tensor, scale: float | None, softcap: float) -> list[Tensor]:
    """The scores; those after the cap; those after the mask; and the weights."""
    wide = widened(q.dtype)
    product = q.astype(wide) @ _for_each_head(k, q.shape[1]).astype(wide).swapaxes(-1, -2)
    scores = product * (q.shape[-1] ** -0.5 if scale is None else scale)
    masked = capped = ops.tanh(scores / softcap) * softcap if softcap > 0 else scores
    if mask is not None:
        is_bool = mask.dtype == BOOL
        masked = ops.where(mask, capped, -math.inf) if is_bool else capped + mask.astype(wide)
    is_blind = masked.max(-1, keepdims=True) == -math.inf
    weights = ops.where(is_blind, 0, ops.softmax(ops.where(is_blind, 0, masked), axis=-1))
    return [stage.astype(q.dtype) for stage in (scores, capped, masked, weights)]


@reads("Attention", qk_matmul_output_mode=range(4))
def attention(
    site: NodeContext,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor = None,
    past_key: Tensor = None,
    past_value: Tensor = None,
    lengths: Tensor = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> Any:
    """`lengths` has each sample's number of real keys, of which the queries are the last."""
    q, k, v = map(traced, (query, key, value))
    if (ranks := {q.ndim, k.ndim, v.ndim}) == {3}:
        counts = q_num_heads, kv_num_heads, kv_num_heads
        q, k, v = (split_heads(x, heads)[0] for x, heads in zip((q, k, v), counts, strict=True))
    elif ranks != {4}:
        raise InvalidArgument(
            f"Q has shape {q.shape}, K {k.shape} and V {v.shape}; all must have 3 axes, or all 4"
        )
    first: Any = 0  # The place of the first query among the keys.
    if past_key is not None or past_value is not None:
        k, v = ops.concat([past_key, k], axis=2), ops.concat([past_value, v], axis=2)
        first = past_key.shape[2]
    mask = None if mask is None else _full_mask(site, mask, q, k.shape[2])
    keys = np.arange(k.shape[2])
    if lengths is not None:
        ends = ops.reshape(lengths, (-1, 1, 1, 1))
        mask, first = _within(mask, ops.less(keys, ends)), ends - q.shape[2]
    ahead = ops.subtract(keys, np.arange(q.shape[2])[:, None] + first)
    for size, distance in (left_window_size, -ahead), (right_window_size, ahead):
        mask = mask if size < 0 else _within(mask, distance <= size)
    whole = _within(mask, ahead <= 0) if is_causal else mask
    stages = functools.cache(lambda: _stages(q, k, whole, scale, softcap))
    if softcap > 0:
        y = stages()[-1].astype(v.dtype) @ _for_each_head(v, q.shape[1])
    elif past_key is None and lengths is None:
        y = ops.attention(q, k, v, mask, scale, bool(is_causal))
    else:
        y = ops.attention(q, k, v, whole, scale)
    shown = stages()[qk_matmul_output_mode] if site.outputs > 3 else None
    return join_heads(y) if ranks == {3} else y, k, v, shown
