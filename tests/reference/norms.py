"""The norms that work on each sample by itself."""

import numpy as np


def _standardized(x, dy, axes, eps, is_centred):
    """(y, dx), without a scale or a bias."""
    mean = (lambda a: a.mean(axes, keepdims=True)) if x.size else np.zeros_like
    centred = x - mean(x) * is_centred
    inverse = 1 / np.sqrt(mean(centred**2) + eps)
    y = centred * inverse
    return y, (dy - mean(dy) * is_centred - y * mean(dy * y)) * inverse


def _affine(standardize, x, scale, bias, dy, axes):
    """(y, dx, dscale, dbias), for parameters that lie along `axes`."""
    others = tuple(axis for axis in range(x.ndim) if axis not in axes)
    x, dy = x.astype(np.float64), dy.astype(np.float64)
    scale, bias = (np.expand_dims(np.asarray(p, np.float64), others) for p in (scale, bias))
    y, dx = standardize(x, dy * scale)
    return y * scale + bias, dx, (dy * y).sum(others), dy.sum(others)


def layer_norm(x, scale, bias, dy, axes, eps):
    return _affine(lambda x, dy: _standardized(x, dy, axes, eps, True), x, scale, bias, dy, axes)


def rms_norm(x, scale, dy, axes, eps):
    standardize = lambda x, dy: _standardized(x, dy, axes, eps, False)  # noqa: E731
    return _affine(standardize, x, scale, np.zeros(scale.shape), dy, axes)[:3]


def group_norm(x, scale, bias, dy, groups, eps):
    def standardize(x, dy):
        rows = (a.reshape(len(x), groups, -1) for a in (x, dy))
        return [a.reshape(x.shape) for a in _standardized(*rows, 2, eps, True)]

    return _affine(standardize, x, scale, bias, dy, (1,))
