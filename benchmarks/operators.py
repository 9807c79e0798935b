"""Times single operators beside a threaded copy, beside PyTorch, and beside each other.

python -m benchmarks.operators [streaming] [types] [ranks] [overhead]
"""

import timeit
from functools import partial

import numpy as np
import torch

from benchmarks.timing import print_tables, race
from plait import ops
from plait.backends.cpu import settings
from plait.bench.contestant import keep_freed_memory

F, ATEN = torch.nn.functional, torch.ops.aten
LAYOUTS = "channels_first", "channels_last"


def normal(*shape: int, layout: str = "channels_first", seed: int = 0) -> np.ndarray:
    return ops.to_layout(ops.random_normal(shape, seed=seed), layout)


def streaming_cases(layout: str) -> dict:
    x, dy, out = (normal(32, 96, 55, 55, layout=layout, seed=n) for n in range(3))
    scale, bias, y = normal(96), normal(96), ops.lrn(x)
    stats, outs = ops.batch_norm(x, scale, bias)[1], (out, normal(96), normal(96))
    tx, tdy, tout, tscale, tbias = map(torch.from_numpy, (x, dy, out, scale, bias))
    saved = ATEN.native_batch_norm(tx, tscale, tbias, None, None, True, 0.1, 1e-5)[1:]
    leaf = tx.clone().requires_grad_()
    normalized = F.local_response_norm(leaf, 5, 1e-4, 0.75, 2.0)
    return {
        "copy": (lambda: ops.identity(x, out=out), lambda: tout.copy_(tx)),
        "leaky ReLU": (
            lambda: ops.leaky_relu(x, out=out),
            lambda: ATEN.leaky_relu.out(tx, 0.01, out=tout),
        ),
        "dropout": (lambda: ops.dropout(x, keep=0.9, seed=1, out=out), lambda: F.dropout(tx, 0.1)),
        "batch norm": (
            lambda: ops.batch_norm(x, scale, bias, out=out),
            lambda: F.batch_norm(tx, None, None, tscale, tbias, True),
        ),
        "batch norm backward": (
            lambda: ops.batch_norm_backward(x, dy, scale, stats, out=outs),
            lambda: ATEN.native_batch_norm_backward(
                tdy, tx, tscale, None, None, *saved, True, 1e-5, [True] * 3
            ),
        ),
        "LRN": (lambda: ops.lrn(x, out=out), lambda: F.local_response_norm(tx, 5, 1e-4, 0.75, 2.0)),
        "LRN backward": (
            lambda: ops.lrn_backward(y, dy, x, out=out),
            lambda: torch.autograd.grad(normalized, leaf, tdy, retain_graph=True),
        ),
    }


def streaming() -> None:
    """On 32x96x55x55 float32, as multiples of the faster of the two libraries' threaded copies."""
    print(
        "| operator | memory order | Plait / copy | PyTorch / copy | Plait / PyTorch |\n"
        "|---|---|---|---|---|"
    )
    for layout in LAYOUTS:
        cases = streaming_cases(layout)
        copies = dict(zip(("our copy", "their copy"), cases.pop("copy"), strict=True))
        for name, (ours, theirs) in cases.items():
            # The close contests need many samples to be told apart from noise.
            counts = (7, 3) if name.startswith(("LRN", "drop")) else (31, 10)
            t = race(copies | {"ours": ours, "theirs": theirs}, *counts)
            copy = min(t[key] for key in copies)
            print(
                f"| {name} | {layout} | {t['ours'] / copy:.2f} | {t['theirs'] / copy:.2f} "
                f"| {t['ours'] / t['theirs']:.2f} |"
            )


def convolution(x: np.ndarray, w: np.ndarray, **options):
    out = ops.conv(x, w, **options)
    return lambda: ops.conv(x, w, out=out, **options)


def types() -> None:
    """A ResNet 3x3 layer, 16x128x28x28, as a share of the speed of strict float32."""
    x, w = normal(16, 128, 28, 28, layout="channels_last"), normal(128, 128, 3, 3)
    strict = {"padding": 1, "math": "strict"}
    x8, w8, scale = ops.cast(x * 30, "int8"), ops.cast(w * 30, "int8"), np.full(128, 1e-3, "f4")
    calls = {"float32, strict": convolution(x, w, **strict)}
    for dtype in "float16", "bfloat16":
        calls[f"{dtype}, strict"] = convolution(ops.cast(x, dtype), ops.cast(w, dtype), **strict)
        calls[f"{dtype}, default"] = convolution(ops.cast(x, dtype), ops.cast(w, dtype), padding=1)
    calls["int8 to int32"] = convolution(x8, w8, padding=1)
    calls["int8 to int8"] = convolution(x8, w8, padding=1, scale=scale)
    for width in 4, 32:
        calls[f"int8x{width}"] = convolution(
            ops.pack(x8, width), w8, padding=1, scale=scale, packed=True
        )
    t = race(calls)
    print("| type | ms | speed / strict float32's |\n|---|---|---|")
    for name, seconds in t.items():
        print(f"| {name} | {1e3 * seconds:.1f} | {t['float32, strict'] / seconds:.2f} |")


def ranks() -> None:
    """1-D and 3-D convolution. PyTorch's figure is the better of the two memory orders'."""
    print("| input | filter | memory order | ms | speed / PyTorch's |\n|---|---|---|---|---|")
    for x_shape, w_shape in (
        ((32, 128, 1024), (128, 128, 3)),
        ((16, 64, 4096), (64, 64, 9)),
        ((4, 32, 16, 32, 32), (64, 32, 3, 3, 3)),
    ):
        calls, padding = {}, w_shape[2] // 2
        peer = F.conv1d if len(x_shape) == 3 else F.conv3d
        for layout in LAYOUTS:
            x, w = normal(*x_shape, layout=layout), normal(*w_shape, layout=layout)
            tensors = torch.from_numpy(x), torch.from_numpy(w)
            calls[layout] = convolution(x, w, padding=padding)
            calls[f"torch {layout}"] = lambda f=peer, t=tensors, p=padding: f(*t, padding=p)
        t = race(calls)
        best = min(t[f"torch {layout}"] for layout in LAYOUTS)
        for layout in LAYOUTS:
            print(
                f"| {x_shape} | {w_shape} | {layout} | {1e3 * t[layout]:.1f} "
                f"| {best / t[layout]:.2f} |"
            )


def overhead() -> None:
    """Warm eager calls on small arrays; and denormal weights beside ordinary ones."""
    x, w, c, out = normal(1, 4, 6, 6), normal(4, 4, 3, 3), normal(4), normal(1, 4, 6, 6)
    print("| call | microseconds |\n|---|---|")
    calls = {
        "relu(x)": lambda: ops.relu(x),
        "leaky_relu(x, out=y)": lambda: ops.leaky_relu(x, out=out),
        "add(x, x)": lambda: ops.add(x, x),
        "max_pool(x, 2)": lambda: ops.max_pool(x, 2),
        "batch_norm(x, c, c)": lambda: ops.batch_norm(x, c, c),
        "dropout(x, keep=0.5, seed=1)": lambda: ops.dropout(x, keep=0.5, seed=1),
        "conv(x, w, padding=1)": lambda: ops.conv(x, w, padding=1),
    }
    thousands = {name: partial(timeit.timeit, call, number=1000) for name, call in calls.items()}
    for name, seconds in race(thousands, rounds=15, repeats=1).items():
        print(f"| `{name}` | {1e3 * seconds:.1f} |")
    x = normal(8, 64, 28, 28, layout="channels_last")
    t = race({str(v): convolution(x, np.full((64, 64, 3, 3), v, "f4")) for v in (0.01, 1e-40)})
    print(f"\nWeights of 1e-40 take {t['1e-40'] / t['0.01']:.2f} times as long as weights of 0.01.")


if __name__ == "__main__":
    keep_freed_memory()
    torch.set_num_threads(settings.current().threads)
    print_tables([streaming, types, ranks, overhead], __doc__)
