"""Normalisation, losses and random bits."""

import numpy as np


def batch_norm(x, scale, bias, dy, *, eps=1e-5, per_activation=False, stats=None):
    """(y, mean, variance, dx, dscale, dbias)."""
    x, scale, bias, dy = (a.astype(np.float64) for a in (x, scale, bias, dy))
    axes = (0,) if per_activation else (0, *range(2, x.ndim))
    mean, variance = (x.mean(axes), x.var(axes)) if stats is None else np.array(stats, np.float64)

    def spread(a):
        return np.expand_dims(a, axes)

    deviation = spread(np.sqrt(variance + eps))
    xhat = (x - spread(mean)) / deviation
    dscale, dbias, m = (dy * xhat).sum(axes), dy.sum(axes), x.size / scale.size
    through = 0 if stats is not None else (spread(dbias) + xhat * spread(dscale)) / m
    dx = spread(scale) / deviation * (dy - through)
    return xhat * spread(scale) + spread(bias), mean, variance, dx, dscale, dbias


def cross_entropy(logits, labels):
    """(loss, dlogits)."""
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    chosen = np.moveaxis(np.eye(logits.shape[1])[labels], -1, 1)
    return -(log_p * chosen).sum() / labels.size, (np.exp(log_p) - chosen) / labels.size


def threefry(key, counter, rounds=13):
    """Threefry-2x32 on arrays of Python-sized integers; the key and counter are 64-bit."""
    mask = 2**32 - 1
    keys = [key & mask, key >> 32, (key & mask) ^ (key >> 32) ^ 0x1BD11BDA]
    a, b = ((counter & mask) + keys[0]) & mask, ((counter >> 32) + keys[1]) & mask
    for n in range(rounds):
        turn = (13, 15, 26, 6, 17, 29, 16, 24)[n % 8]
        a = (a + b) & mask
        b = (((b << turn) | (b >> (32 - turn))) & mask) ^ a
        if n % 4 == 3:
            j = (n + 1) // 4
            a, b = (a + keys[j % 3]) & mask, (b + keys[(j + 1) % 3] + j) & mask
    return a, b


def random_words(shape, seed, offset):
    low, high = threefry(seed, offset)
    return threefry(
        low | high << 32, np.arange(np.prod(shape, dtype=int), dtype=np.uint64).reshape(shape)
    )


def dropout_mask(shape, keep, seed, offset):
    return random_words(shape, seed, offset)[1] < int(keep * 2**32)
