"""The expert-parallel matmuls in one process. Two leading axes stand for the rank (p, t)."""

import numpy as np

ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: y * (y.real > 0),
    "silu": lambda y: y / (1 + np.exp(-y)),
    "fast_gelu": lambda y: y / (1 + np.exp(-1.702 * y)),
    "gelu": lambda y: y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))),
}


def gathered(x, shard):
    ep, tp, experts, rows, width = x.shape
    apart = x.reshape(ep, tp, ep, experts // ep, rows, width)
    if shard == "hidden":
        own = np.einsum("quplch->plqcuh", apart).reshape(ep, experts // ep, ep * rows, tp * width)
    else:
        own = np.einsum("quplch->plquch", apart).reshape(ep, experts // ep, ep * tp * rows, width)
    return np.repeat(own[:, None], tp, 1)


def alltoall_allgather_bmm(x, weight, bias, shard, activation):
    y2 = gathered(x, shard)
    y3 = y2 @ weight + bias[:, :, :, None]
    return ACTIVATIONS[activation](y3), y2, y3


def bmm_reducescatter_alltoall(x, weight, bias, shard):
    (ep, tp, local, rows, _), z = x.shape, (x @ weight).sum(1)
    if shard == "hidden":
        out = np.einsum("qlpcth->ptqlch", z.reshape(ep, local, ep, rows // ep, tp, -1))
    else:
        out = np.einsum("qlptch->ptqlch", z.reshape(ep, local, ep, tp, rows // ep // tp, -1))
    out = out + np.einsum("qtlh->tqlh", bias)[None, :, :, :, None]
    return out.reshape(ep, tp, ep * local, *out.shape[-2:])
