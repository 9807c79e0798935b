"""Activations, softmax, LRN, reductions and resampling. Each gives a result and its gradient."""

import math

import numpy as np

_erfc = np.vectorize(math.erfc, otypes=[float])


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def _gated(x, gate, steepness):
    return x * _sigmoid(gate), _sigmoid(gate) * (1 + x * steepness * _sigmoid(-gate))


def activation(name, x, *, slope=0.01, ceiling=6, coefficient=1, approximate="none"):
    """(y, dy/dx)."""
    x = x.astype(np.float64)
    if name == "gelu" and approximate == "tanh":
        c = math.sqrt(8 / math.pi)
        return _gated(x, c * (x + 0.044715 * x**3), c * (1 + 3 * 0.044715 * x**2))
    cdf = _erfc(-x / math.sqrt(2)) / 2
    return {
        "identity": lambda: (x, np.ones_like(x)),
        "relu": lambda: (np.maximum(x, 0), x > 0),
        "leaky_relu": lambda: (
            np.maximum(x, 0) + slope * np.minimum(x, 0),
            np.where(x > 0, 1, slope),
        ),
        "clipped_relu": lambda: (np.clip(x, 0, ceiling), (x > 0) & (x < ceiling)),
        "elu": lambda: (
            np.where(x > 0, x, coefficient * np.expm1(x)),
            np.where(x > 0, 1, coefficient * np.exp(x)),
        ),
        "sigmoid": lambda: (_sigmoid(x), _sigmoid(x) * _sigmoid(-x)),
        "tanh": lambda: (np.tanh(x), np.cosh(x) ** -2),
        "silu": lambda: _gated(x, x, 1),
        "fast_gelu": lambda: _gated(x, 1.702 * x, 1.702),
        "gelu": lambda: (x * cdf, cdf + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)),
    }[name]()


def softmax(x, axes, is_log):
    shifted = x.astype(np.float64) - x.astype(np.float64).max(axes, keepdims=True)
    log_y = shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))
    return log_y if is_log else np.exp(log_y)


def softmax_backward(y, dy, axes, is_log):
    y, dy = y.astype(np.float64), dy.astype(np.float64)
    if is_log:
        return dy - np.exp(y) * dy.sum(axes, keepdims=True)
    return y * (dy - (y * dy).sum(axes, keepdims=True))


def _channel_sums(x, below, above):
    return np.stack([x[:, max(c - below, 0) : c + above + 1].sum(1) for c in range(x.shape[1])], 1)


def lrn(x, y=None, dy=None, *, size, alpha, beta, k):
    """y; or given y and dy, dx."""
    x, below, above = x.astype(np.float64), (size - 1) // 2, size // 2
    s = k + alpha / size * _channel_sums(x * x, below, above)
    if dy is None:
        return x * s**-beta
    y, dy = y.astype(np.float64), dy.astype(np.float64)
    return dy * s**-beta - 2 * alpha * beta / size * x * _channel_sums(dy * y / s, above, below)


def reduce(kind, x, dy, axes):
    """(y, dx, first position of an extreme)."""
    moved = np.moveaxis(x.astype(np.float64), axes, range(-len(axes), 0))
    rows = moved.reshape(*dy.shape, -1)
    position = None
    if kind in ("min", "max", "abs_max"):
        keys = {"min": -rows, "max": rows, "abs_max": np.abs(rows)}[kind]
        position = keys.argmax(-1)
        y = keys.max(-1) * (-1 if kind == "min" else 1)
        slopes = (np.arange(rows.shape[-1]) == position[..., None]) * (
            np.sign(rows) if kind == "abs_max" else 1
        )
    elif kind in ("product", "nonzero_product"):
        factors = np.where(rows == 0, 1, rows) if kind == "nonzero_product" else rows
        y = factors.prod(-1)
        slopes = np.stack([np.delete(factors, n, -1).prod(-1) for n in range(rows.shape[-1])], -1)
        slopes = slopes * (factors == rows)
    elif kind == "l2":
        y = np.sqrt(np.square(rows).sum(-1))
        slopes = rows / np.maximum(y, 1e-300)[..., None]
    else:
        slopes = {"sum": 1, "mean": 1 / rows.shape[-1], "l1": np.sign(rows)}[kind] * np.ones_like(
            rows
        )
        y = (rows * slopes).sum(-1)
    dx = (slopes * dy.astype(np.float64)[..., None]).reshape(moved.shape)
    return y, np.moveaxis(dx, range(-len(axes), 0), axes), position


def _resampling_matrix(kind, old, new):
    p, n = np.arange(new)[:, None], np.arange(old)
    if kind == "nearest":
        return 1.0 * (n == p * old // new)
    if kind == "area":
        inside = (n >= p * old // new) & (n * new < (p + 1) * old)
        return inside / inside.sum(1, keepdims=True)
    source = p * (old - 1) / max(new - 1, 1) if "corners" in kind else (p + 0.5) * old / new - 0.5
    if "bicubic" in kind:
        beyond = np.arange(-2, old + 2)
        d = np.abs(source - beyond)
        near, far = np.polyval([1.25, -2.25, 0, 1], d), np.polyval([-0.75, 3.75, -6, 3], d)
        return np.select([d <= 1, d < 2], [near, far]) @ (np.clip(beyond, 0, old - 1)[:, None] == n)
    return np.maximum(1 - np.abs(np.clip(source, 0, old - 1) - n), 0)


def resample(kind, x, dy):
    """(y, dx)."""
    y, dx = x.astype(np.float64), dy.astype(np.float64)
    for axis in range(2, x.ndim):
        matrix = _resampling_matrix(kind, x.shape[axis], dy.shape[axis])
        y = np.moveaxis(np.tensordot(matrix, y, (1, axis)), 0, axis)
        dx = np.moveaxis(np.tensordot(matrix, dx, (0, axis)), 0, axis)
    return y, dx


def adaptive_max_pool(x, dy):
    """(y, dx)."""
    y, dx = np.zeros(dy.shape), np.zeros(x.shape)
    for position in np.ndindex(*dy.shape[2:]):
        sizes = zip(position, x.shape[2:], dy.shape[2:], strict=True)
        window = (..., *(slice(p * n // m, math.ceil((p + 1) * n / m)) for p, n, m in sizes))
        flat = x[window].astype(np.float64).reshape(*x.shape[:2], -1)
        y[(..., *position)] = flat.max(-1)
        won = np.arange(flat.shape[-1]) == flat.argmax(-1)[..., None]
        dx[window] += (won * dy[(..., *position, None)].astype(np.float64)).reshape(x[window].shape)
    return y, dx
