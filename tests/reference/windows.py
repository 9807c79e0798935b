"""Convolution and pooling, tap by tap."""

import numpy as np


def _taps(size, positions, stride, dilation):
    """Each tap of a window, with the slices of the padded input that it meets."""
    for tap in np.ndindex(*size):
        spans = zip(tap, positions, stride, dilation, strict=True)
        yield tap, (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in spans))


def _inside(shape, padding):
    pairs = zip(shape[2:], padding, strict=True)
    return (..., *(slice(before, before + size) for size, (before, _) in pairs))


def conv(x, w, dy=None, *, stride, padding, dilation, groups=1, flip=False):
    """y; or with dy, (y, dx, dw)."""
    x, w = x.astype(np.float64), w.astype(np.float64)
    spatial = tuple(range(2, w.ndim))
    w = np.flip(w, spatial) if flip else w
    padded = np.pad(x, [(0, 0), (0, 0), *padding])
    sizes = zip(padded.shape[2:], w.shape[2:], stride, dilation, strict=True)
    positions = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in sizes]
    y = np.zeros((len(x), len(w), *positions))
    dpadded, dw = np.zeros_like(padded), np.zeros_like(w)
    each_in, each_out = w.shape[1], len(w) // groups
    for g in range(groups):
        i, o = slice(g * each_in, (g + 1) * each_in), slice(g * each_out, (g + 1) * each_out)
        for tap, met in _taps(w.shape[2:], positions, stride, dilation):
            seen, weights = padded[:, i][met], w[(o, slice(None), *tap)]
            y[:, o] += np.moveaxis(np.tensordot(seen, weights, (1, 1)), -1, 1)
            if dy is not None:
                part = dy[:, o].astype(np.float64)
                dpadded[:, i][met] += np.moveaxis(np.tensordot(part, weights, (1, 0)), -1, 1)
                dw[(o, slice(None), *tap)] = np.tensordot(part, seen, [(0, *spatial)] * 2)
    if dy is None:
        return y
    return y, dpadded[_inside(x.shape, padding)], np.flip(dw, spatial) if flip else dw


def pooled_shape(shape, window, stride, padding, ceil_mode):
    counts = []
    for n, k, s, (before, after) in zip(shape[2:], window, stride, padding, strict=True):
        fits = n + before + after - k + (s - 1 if ceil_mode else 0)
        counts.append(sum(start <= fits and start < before + n for start in range(0, n + k, s)))
    return (*shape[:2], *counts)


def pool(kind, x, dy, *, window, stride, padding, ceil_mode, count_padding=False):
    """(y, dx), one window at a time."""
    y, dx = np.zeros(dy.shape), np.zeros(x.shape)
    for position in np.ndindex(*dy.shape[2:]):
        real, counted = [], 1
        for p, n, k, s, (before, after) in zip(
            position, x.shape[2:], window, stride, padding, strict=True
        ):
            start = p * s - before
            real.append(slice(max(start, 0), min(start + k, n)))
            counted *= min(start + k, n + after) - start
        block = x[(..., *real)].astype(np.float64)
        flat = block.reshape(*x.shape[:2], -1)
        if kind == "max":
            y[(..., *position)] = flat.max(-1)
            shares = np.arange(flat.shape[-1]) == flat.argmax(-1)[..., None]
        else:
            shares = np.full(flat.shape, 1 / (counted if count_padding else flat.shape[-1]))
            y[(..., *position)] = (flat * shares).sum(-1)
        dx[(..., *real)] += (shares * dy[(..., *position, None)]).reshape(block.shape)
    return y, dx
