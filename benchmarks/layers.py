"""Times attention and the norms of single samples, forward and backward, beside PyTorch.

python -m benchmarks.layers [attention] [norms]
"""

from functools import partial

import torch

import plait
from benchmarks.operators import LAYOUTS, F, normal
from benchmarks.timing import print_tables, race
from plait import ops
from plait.backends.cpu import settings
from plait.bench.contestant import keep_freed_memory

GROUPS = 32


def attended(q, k, v, dy, *, causal: bool):
    y, pullback = plait.vjp(partial(ops.attention, causal=causal), q, k, v)
    return y, *pullback(dy)


def attention() -> None:
    """Float32 attention, forward and backward, beside `scaled_dot_product_attention`."""
    print("| q, k and v | causal | Plait, ms | PyTorch, ms | speed ratio | workspace, MB |")
    print("|---|---|---|---|---|---|")
    short, long = (8, 6, 197, 64), (1, 8, 4096, 64)
    for shape, causal in (short, False), (long, False), (long, True), ((1, 8, 8192, 64), False):
        arrays = [normal(*shape, seed=n) for n in range(4)]
        plan = plait.plan(partial(attended, causal=causal), *arrays)
        *leaves, dy = (torch.from_numpy(x).requires_grad_(n < 3) for n, x in enumerate(arrays))

        def theirs(leaves=leaves, dy=dy, causal=causal):
            y = F.scaled_dot_product_attention(*leaves, is_causal=causal)
            return torch.autograd.grad(y, leaves, dy)

        calls = {"ours": partial(plan, *arrays, out=plan(*arrays)), "theirs": theirs}
        t = race(calls, *((15, 5) if shape == short else (5, 1)))
        print(
            f"| {shape} | {'yes' if causal else 'no'} | {1e3 * t['ours']:.1f} "
            f"| {1e3 * t['theirs']:.1f} | {t['theirs'] / t['ours']:.2f} "
            f"| {plan.workspace_bytes / 2**20:.1f} |"
        )


def torch_layer_norm(x, scale, bias):
    return F.layer_norm(x, scale.shape, scale, bias)


def torch_group_norm(x, scale, bias):
    return F.group_norm(x, GROUPS, scale, bias)


def norm_cases():
    """The name, x's layout and shape, the scale's size, Plait's two passes, and PyTorch's norm."""
    for shape in (64, 197, 384), (32, 56, 56, 96):
        pair = ops.layer_norm, ops.layer_norm_backward
        yield "layer norm", "channels_first", shape, shape[-1], pair, torch_layer_norm
    for layout in LAYOUTS:
        pair = [partial(op, groups=GROUPS) for op in (ops.group_norm, ops.group_norm_backward)]
        yield f"group norm, {layout}", layout, (32, 128, 56, 56), 128, pair, torch_group_norm


def norms() -> None:
    """Float32 norms, as multiples of the faster of the two libraries' threaded copies."""
    print("| operator | x | pass | Plait / copy | PyTorch / copy |\n|---|---|---|---|---|")
    for name, layout, shape, size, (forward, backward), peer in norm_cases():
        x, dy, out = (normal(*shape, layout=layout, seed=n) for n in range(3))
        scale, bias, *gradients = (normal(size, seed=n) for n in range(4))
        tx, tdy, tout, tscale, tbias = map(torch.from_numpy, (x, dy, out, scale, bias))
        leaves = [t.detach().requires_grad_() for t in (tx, tscale, tbias)]
        copies = {
            "our copy": partial(ops.identity, x, out=out),
            "their copy": partial(tout.copy_, tx),
        }
        passes = {
            "forward": (
                partial(forward, x, scale, bias, out=out),
                partial(peer, tx, tscale, tbias),
            ),
            "backward": (
                partial(backward, x, dy, scale, out=(out, *gradients)),
                partial(torch.autograd.grad, peer(*leaves), leaves, tdy, retain_graph=True),
            ),
        }
        for which, (ours, theirs) in passes.items():
            t = race(copies | {"ours": ours, "theirs": theirs}, 15, 5)
            copy = min(t[key] for key in copies)
            print(
                f"| {name} | {'x'.join(map(str, shape))} | {which} | {t['ours'] / copy:.2f} "
                f"| {t['theirs'] / copy:.2f} |"
            )


if __name__ == "__main__":
    keep_freed_memory()
    torch.set_num_threads(settings.current().threads)
    print_tables([attention, norms], __doc__)
