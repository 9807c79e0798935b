"""Operators with indices."""

import numpy as np


def _places(indices, axis):
    return tuple(indices if a == axis else own for a, own in enumerate(np.indices(indices.shape)))


def gather(x, indices, axis):
    return x[_places(indices, axis)]


def scatter_add(x, indices, updates, axis):
    total = x.astype(np.float64 if x.dtype.kind in "fV" else x.dtype)
    terms = updates[tuple(map(slice, indices.shape))].astype(total.dtype)
    np.add.at(total, _places(indices, axis), terms)
    return total


def take_backward(dy, shape, indices, axis):
    dx = np.zeros(shape)
    np.add.at(dx, (slice(None),) * axis + (indices,), dy.astype(np.float64))
    return dx


def top_k(x, k, axis, largest):
    """The indices. NaN is the largest, and equal elements keep their order."""
    exact = x.astype(np.float64) if x.dtype.kind in "fV" else x
    ranks = np.unique(exact, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(k), axis)
