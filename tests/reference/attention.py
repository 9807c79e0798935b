"""Attention with its whole matrix of scores."""

import numpy as np


def _summed_to(x, shape):
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])
    return x.sum(axes, keepdims=True).reshape(shape)


def attention(q, k, v, dy, mask=None, scale=None, causal=False, factors=1.0):
    """(y, dq, dk, dv), and an additive mask's gradient. `factors` are dropout's."""
    shapes, (q, k, v, dy) = (q.shape, k.shape, v.shape), (a.astype(float) for a in (q, k, v, dy))
    repeats = q.shape[-3] // k.shape[-3] if min(q.ndim, k.ndim) > 2 and k.shape[-3] > 1 else 1
    if repeats > 1:
        k, v = (np.repeat(a, repeats, -3) for a in (k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores, is_added = q @ k.mT * scale, mask is not None and mask.dtype != bool
    if mask is not None:
        scores = scores + (mask.astype(float) if is_added else np.where(mask, 0, -np.inf))
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - np.where(top == -np.inf, 0, top))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)
    slopes = dy @ v.mT * factors
    slopes = weights * (slopes - (weights * slopes).sum(-1, keepdims=True))
    dq, dk, dv = slopes @ k * scale, slopes.mT @ q * scale, (weights * factors).mT @ dy
    if repeats > 1:
        dk, dv = (a.reshape(*a.shape[:-3], -1, repeats, *a.shape[-2:]).sum(-3) for a in (dk, dv))
    gradients = list(map(_summed_to, (dq, dk, dv), shapes))
    return (
        weights * factors @ v,
        *gradients,
        *([_summed_to(slopes, mask.shape)] if is_added else []),
    )
