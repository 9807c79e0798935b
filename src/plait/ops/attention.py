"""Scaled dot-product attention."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from plait.core import options
from plait.core.dtypes import BOOL, widened
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape
from plait.graph import views
from plait.graph.call import call, call_all, places
from plait.graph.kinds import broadcast_shape
from plait.graph.nodes import Recipe, Value
from plait.graph.trace import record
from plait.ops import bits
from plait.ops.attention_passes import Attention, Scoring
from plait.ops.checks import Blend, Tensor, float_type, pulled_back, type_of
from plait.ops.dropout import checked_options


class AttentionOptions(NamedTuple):
    scale: float | None
    causal: bool
    keep: float


def _check(who: str, q: Value, k: Value, v: Value) -> None:
    float_type(who, q=q, k=k, v=v)
    is_short = min(q.ndim, k.ndim, v.ndim) < 2
    if is_short or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2] or not q.shape[-1]:
        raise InvalidArgument(
            f"{who}: q has shape {q.shape}, k {k.shape} and v {v.shape}; they must be "
            "(..., queries, features), (..., keys, features) and (..., keys, outputs), with at "
            "least one feature"
        )


def _groups(who: str, q: Value, k: Value, v: Value) -> int:
    """The number of key heads if each serves several query heads, and else 1."""
    heads, *others = (x.shape[-3] if x.ndim > 2 else 1 for x in (q, k, v))
    if not (fewer := {count for count in others if 1 < count < heads}):
        return 1
    if set(others) - {1} != {max(fewer)} or heads % max(fewer):
        raise InvalidArgument(
            f"{who}: q has {heads} heads, k {others[0]} and v {others[1]}; k and v must have "
            "equally many, and that number must divide q's"
        )
    return max(fewer)


def _in_groups(x: Value, groups: int) -> Value:
    """Makes two axes of the heads: the groups, and the heads within one."""
    if groups == 1 or x.ndim < 3:
        return x
    outer = min(groups, heads := x.shape[-3])
    return views.reshape(x, (*x.shape[:-3], outer, heads // outer, *x.shape[-2:]))


def _checked_mask(who: str, mask: Value, q: Value, scores: Shape) -> Value:
    if mask.dtype not in (BOOL, q.dtype, widened(q.dtype)):
        raise InvalidArgument(
            f"{who}: the mask is {mask.dtype}; it must be bool, or {q.dtype} to be added to the "
            "scores"
        )
    shape = (1,) * (len(scores) - mask.ndim) + mask.shape
    if len(shape) > len(scores) or any(n not in (1, m) for n, m in zip(shape, scores, strict=True)):
        raise InvalidArgument(
            f"{who}: the mask has shape {mask.shape}; it must broadcast to the scores, {scores}"
        )
    return views.reshape(mask, shape)


def _forward(
    who: str,
    settings: AttentionOptions,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    **counters: Value,
) -> Value:
    _check(who, q, k, v)
    groups = _groups(who, q, k, v)
    shared = [(*x.shape[:-3], 1) if groups > 1 else x.shape[:-2] for x in (k, v)]
    batch = broadcast_shape(who, [q.shape[:-2], *shared])
    scores, shape = (*batch, q.shape[-2], k.shape[-2]), (*batch, q.shape[-2], v.shape[-1])
    masks = [] if mask is None else [_in_groups(_checked_mask(who, mask, q, scores), groups)]
    if 0 in scores + shape:
        return views.full(shape, 0, q.dtype)
    options.integer(who, "the number of scores", math.prod(scores))
    tensors = [_in_groups(x, groups) for x in (q, k, v)]
    leading = broadcast_shape(who, [x.shape[:-2] for x in tensors])
    tensors = [views.broadcast(x, (*leading, *x.shape[-2:])) for x in tensors]
    key = bits.stream_key(**counters) if counters else ()
    scale = 1 / math.sqrt(q.shape[-1]) if settings.scale is None else settings.scale
    op = Attention(Scoring(scale, settings.causal, bool(masks), settings.keep))
    return views.reshape(record(op, *tensors, *masks, *key), shape)


def _backward(
    who: str, settings: AttentionOptions, q: Value, k: Value, v: Value, dy: Value, **others: Value
) -> Sequence[Value]:
    is_added = "mask" in others and others["mask"].dtype != BOOL
    inputs = [q, k, v, *([others.pop("mask")] if is_added else [])]
    return pulled_back(who, lambda *given: _forward(who, settings, *given, **others), dy, *inputs)


def _options(
    who: str, mask: Tensor, scale: Any, causal: Any, keep: Any, seed: Any, offset: Any
) -> tuple[AttentionOptions, dict[str, Tensor]]:
    scale = None if scale is None else options.number(who, "scale", scale)
    keep, optional = checked_options(who, keep, None)[0], {"mask": mask}
    if keep < 1:
        if seed is None:
            raise InvalidArgument(f"{who}: keep is {keep}; dropout needs a seed")
        optional["seed"], optional["offset"] = bits.counters(who, seed, offset)
    return AttentionOptions(scale, options.flag(who, "causal", causal), keep), optional


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor = None,
    scale: float | None = None,
    causal: bool = False,
    *,
    keep: float = 1.0,
    seed: Any = None,
    offset: Any = 0,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """softmax(q @ k.T * scale + mask) @ v, on tensors of (..., length, features).

    A bool mask is true where a query may see a key, and `causal` lets query i see only keys 0 to
    i. A query that sees no key gives zeros. By default `scale` is 1 / sqrt(features). With `keep`
    below 1, the softmax's result goes through `dropout`. k and v may have fewer heads than q.
    """
    settings, optional = _options("attention", mask, scale, causal, keep, seed, offset)
    recipe = Recipe("attention", _forward, (settings,))
    return call(recipe, q, k, v, optional=optional, out=out, blend=blend)


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dy: Tensor,
    mask: Tensor = None,
    scale: float | None = None,
    causal: bool = False,
    *,
    keep: float = 1.0,
    seed: Any = None,
    offset: Any = 0,
    out: Sequence[Tensor] | None = None,
    blend: Blend = None,
) -> tuple[Tensor, ...]:
    """(dq, dk, dv), and then the gradient of an additive mask.

    It runs the forward pass again, which `plait.vjp` does not.
    """
    who = "attention_backward"
    settings, optional = _options(who, mask, scale, causal, keep, seed, offset)
    is_added = mask is not None and type_of(who, mask).dtype != BOOL
    into = places(who, out, [blend] * (3 + is_added))
    return tuple(call_all(Recipe(who, _backward, (settings,)), (q, k, v, dy), into, optional))
