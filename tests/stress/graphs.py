"""Random graphs of operators, each written twice: for Plait, and for PyTorch in float64.

A move takes a `Draft` and a value of rank 4. It returns the two functions and then their inputs,
or None if it does not suit that value.
"""

import math
import random
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from plait import ops

_CHANNELS = 1, 2, 3, 8, 12, 17
_LARGEST = 12_000


class Draft:
    """`values` holds the oracle's results so far, and `inputs` the positions that are given."""

    def __init__(self, seed, dtype, smooth):
        self.random, self._normal = random.Random(seed), np.random.default_rng(seed).standard_normal
        self.dtype, self.smooth = dtype, smooth
        self.values, self.inputs, self.steps = [], [], []

    def pick(self, *choices):
        return self.random.choice(choices)

    def given(self, *shape, scale=1.0):
        self.inputs.append(len(self.values))
        exact = np.asarray(scale * self._normal(shape)).astype(self.dtype).astype(np.float64)
        self.values.append(torch.tensor(exact, requires_grad=True))
        return self.values[-1]

    def made(self):
        """The first input and all results."""
        return [self.values[0], *(self.values[place] for _, _, place in self.steps)]

    def earlier(self, suits):
        return self.random.choice([x for x in self.made() if suits(x)])

    def position(self, value):
        return next(n for n, x in enumerate(self.values) if x is value)

    def add(self, ours, theirs, *inputs):
        self.values.append(theirs(*inputs).clone())
        self.steps.append((ours, [self.position(x) for x in inputs], len(self.values) - 1))

    def function(self, *inputs):
        values = dict(zip(self.inputs, inputs, strict=True))
        for ours, reads, place in self.steps:
            values[place] = ours(*(values[n] for n in reads))
        return tuple(values[self.position(y)] for y in self.results)

    def arrays(self):
        return [self.values[n].detach().numpy().astype(self.dtype) for n in self.inputs]


def _activation(d, x):
    smooth = [
        (ops.tanh, torch.tanh),
        (ops.sigmoid, torch.sigmoid),
        (ops.silu, functional.silu),
        (ops.gelu, functional.gelu),
        (ops.elu, functional.elu),
        (lambda x: 1 - x * 0.5,) * 2,
        (lambda x: ops.sqrt(x * x + 1), lambda x: (x * x + 1).sqrt()),
        (lambda x: ops.log(x**2 + 2), lambda x: (x**2 + 2).log()),
        (lambda x: x + ops.stop_gradient(x), lambda x: x + x.detach()),
        (ops.fast_gelu, lambda x: x * torch.sigmoid(1.702 * x)),
        (ops.erf, torch.erf),
        (lambda x: ops.sin(ops.tanh(x) * 4), lambda x: (x.tanh() * 4).sin()),
        (lambda x: ops.cos(ops.tanh(x) * 4), lambda x: (x.tanh() * 4).cos()),
        (lambda x: ops.exp(-x * x), lambda x: (-x * x).exp()),
        (lambda x: ops.rsqrt(x * x + 1), lambda x: (x * x + 1).rsqrt()),
        (lambda x: (x * x + 1) ** 0.3,) * 2,
    ]
    # Other moves make exact zeros, at which rounding would choose the side of a kink.
    kinked = [
        (lambda x: ops.relu(x - 0.0123), lambda x: torch.relu(x - 0.0123)),
        (lambda x: ops.leaky_relu(x + 0.0321), lambda x: functional.leaky_relu(x + 0.0321)),
        (lambda x: ops.absolute(x - 0.217), lambda x: (x - 0.217).abs()),
        (lambda x: ops.clipped_relu(x * 3 - 0.0213), lambda x: functional.relu6(x * 3 - 0.0213)),
    ]
    return *d.pick(*smooth, *kinked * 2 * (not d.smooth)), x


def _binary(d, x):
    def broadcasts(y):
        return all(n in (1, m) for n, m in zip(y.shape, x.shape, strict=True))

    shape = [d.pick(1, size) for size in x.shape][d.pick(0, 0, 1, 3, 4) :]
    other = d.earlier(broadcasts) if d.pick(0, 1, 1) else d.given(*shape)
    pairs = [(f, f) for f in (lambda a, b: a + b, lambda a, b: b - a * 0.7, lambda a, b: a * b)]
    pairs.append((lambda a, b: a / (b * b + 1),) * 2)
    pairs.append(tuple(partial(_bounded_power, library) for library in (ops, torch)))
    if not d.smooth:
        pairs.append((lambda a, b: ops.maximum(a, b - 0.313), lambda a, b: a.maximum(b - 0.313)))
        pairs.append((lambda a, b: ops.minimum(a, b + 0.131), lambda a, b: a.minimum(b + 0.131)))
    return *d.pick(*pairs), x, other


def _bounded_power(library, a, b):
    return (a * a + 1) ** (library.tanh(b) * 0.5)


def _choose(d, x):
    """What decides is a new input, so both sides decide on the very same numbers."""
    size = x.shape[axis := d.pick(0, 1, 2, 3)]
    key, k, largest = d.given(*x.shape), min(size, d.pick(1, 3, 20)), d.pick(False, True)
    extreme = "argmax" if largest else "argmin"

    def mask(key):
        return ((key > 0.25) & ~(key >= 1.5) | (key <= -0.5)) ^ (key < -1)

    def by_rank(x, key):
        values, places = ops.top_k(key, k, axis=axis, largest=largest)
        return ops.gather(x, places, axis=axis) + values

    def by_number(x, key):
        whole = ops.cast(ops.floor(key * 4), "int64")
        return ops.gather(x, (whole // 3 + (whole & 5)) % size, axis=axis)

    def numbers(key):
        whole = (key * 4).floor().long()
        return (whole // 3 + (whole & 5)) % size

    pairs = [
        (
            lambda x, key: ops.where(mask(key), x, key * x),
            lambda x, key: x.where(mask(key), key * x),
        ),
        (lambda x, key: x * ((key > 0) != mask(key)),) * 2,
        (
            lambda x, key: ops.gather(
                x, getattr(ops, extreme)(key, axis=axis, keepdims=True), axis=axis
            ),
            lambda x, key: x.gather(axis, getattr(key, extreme)(axis, True)),
        ),
        (by_rank, lambda x, key: x.gather(axis, (top := key.topk(k, axis, largest))[1]) + top[0]),
        (by_number, lambda x, key: x.gather(axis, numbers(key))),
    ]
    return *d.pick(*pairs), x, key


def _embed(d, x):
    """x's rows are the table."""
    rows = math.prod(x.shape[:3])
    places = np.array(d.random.choices(range(rows), k=24)).reshape(2, 3, 4)
    skipped = d.pick(None, int(places[0, 0, 0]))
    return (
        lambda x: ops.embedding(places, x.reshape(rows, -1), padding_index=skipped),
        lambda x: functional.embedding(torch.tensor(places), x.reshape(rows, -1), skipped),
        x,
    )


def _loss(d, x):
    labels = np.array(d.random.choices(range(-1, x.shape[1]), k=x[:, 0].numel()))
    labels[0], labels = 0, labels.reshape(x[:, 0].shape)
    options = {"ignore_index": -1, "label_smoothing": d.pick(0.0, 0.1)}
    ours, theirs = d.pick(
        (ops.mse, functional.mse_loss),
        (ops.huber, functional.huber_loss),
        (
            lambda x, y: ops.binary_cross_entropy(x, ops.sigmoid(y)),
            lambda x, y: functional.binary_cross_entropy_with_logits(x, y.sigmoid()),
        ),
        (
            lambda x, y: ops.cross_entropy(x + y, labels, **options),
            lambda x, y: functional.cross_entropy(x + y, torch.tensor(labels), **options),
        ),
    )
    return lambda x, y: y - ours(x, y), lambda x, y: y - theirs(x, y), x, d.given(*x.shape)


def _filters(d, x):
    """(groups, outputs, taps)."""
    channels = x.shape[1]
    groups = d.pick(1, 1, 1, channels, math.gcd(channels, 4))
    outputs = channels if groups == channels > 1 else groups * d.pick(*_CHANNELS)
    return groups, outputs, d.pick((1, 1), (3, 3), (3, 3), (2, 2), (1, 3), (5, 2))


def _conv(d, x):
    groups, outputs, taps = _filters(d, x)
    stride, dilation = d.pick(1, 1, 1, 2, (1, 3)), d.pick(1, 1, 1, 2)
    padding = tuple((size - 1) * dilation // 2 + d.pick(0, 0, 1) for size in taps)
    spans = zip(x.shape[2:], padding, taps, strict=True)
    if any(size + 2 * pad <= (tap - 1) * dilation for size, pad, tap in spans):
        return None
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    shape = (outputs, x.shape[1] // groups, *taps)
    reused = [d.values[n] for n in d.inputs[1:] if d.values[n].shape == shape]
    w = reused[0] if reused else d.given(*shape, scale=math.prod(shape[1:]) ** -0.5)
    return (
        lambda *inputs: ops.conv(*inputs, **options),
        lambda *inputs: functional.conv2d(*inputs, **options),
        *(x, w, *[d.given(outputs) for _ in range(d.pick(0, 1))]),
    )


def _conv_transpose(d, x):
    groups, outputs, taps = _filters(d, x)
    stride = d.pick(1, 2)
    options = {"stride": stride, "groups": groups, "output_padding": d.pick(0, stride - 1)}
    options["padding"] = tuple((size - 1) // 2 for size in taps)
    shape = (x.shape[1], outputs // groups, *taps)
    return (
        lambda x, w: ops.conv_transpose(x, w, **options),
        lambda x, w: functional.conv_transpose2d(x, w, **options),
        *(x, d.given(*shape, scale=(shape[0] // groups * math.prod(taps)) ** -0.5)),
    )


def _product(d, x):
    size, width = x.shape[-1], d.pick(1, 5, 8)
    if d.pick(0, 1):
        return ops.linear, functional.linear, x, d.given(width, size, scale=size**-0.5)
    if d.pick(0, 1):
        return ops.matmul, torch.matmul, x, d.given(x.shape[1], size, width, scale=size**-0.5)
    return lambda x: x @ ops.transpose(x, (0, 1, 3, 2)) / size, lambda x: x @ x.mT / size, x


def _pool(d, x):
    window = d.pick(2, 3)
    if min(x.shape[2:]) < window:
        return None
    options = {"stride": d.pick(1, 2), "padding": d.pick(0, 1), "ceil_mode": d.pick(False, True)}
    if d.smooth or d.pick(0, 1):
        return (
            lambda x: ops.avg_pool(x, window, **options),
            lambda x: functional.avg_pool2d(x, window, **options, count_include_pad=False),
            x,
        )
    # The noise breaks ties, which rounding would decide.
    return (
        lambda x, noise: ops.max_pool(x + noise, window, **options),
        lambda x, noise: functional.max_pool2d(x + noise, window, **options),
        *(x, d.given(*x.shape[2:])),
    )


def _resample(d, x):
    size, mode = (d.pick(1, 3, 8), d.pick(2, 7)), d.pick("nearest", "bilinear", "bicubic", "area")
    if mode == "area":
        return lambda x: ops.adaptive_avg_pool(x, size), torch.nn.AdaptiveAvgPool2d(size), x
    return lambda x: ops.resize(x, size, mode=mode), torch.nn.Upsample(size, mode=mode), x


def _batch_norm(x, scale, bias):
    """PyTorch's own has a wrong gradient for some strides of a batch of one."""
    variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
    return (x - mean) / (variance + 0.1).sqrt() * scale[:, None, None] + bias[:, None, None]


def _normalise(d, x):
    if (kind := d.pick("batch", "batch", "softmax", "log", "lrn")) == "softmax":
        return ops.softmax, lambda x: x.softmax(1), x
    if kind == "log":
        return lambda x: ops.softmax(x, algorithm="log"), lambda x: x.log_softmax(1), x
    if kind == "lrn":
        return (
            lambda x: ops.lrn(x, size=3, alpha=1.0),
            torch.nn.LocalResponseNorm(3, alpha=1.0, k=2.0),
            x,
        )
    if x.numel() == x.shape[1]:
        return None
    return (
        lambda x, scale, bias: ops.batch_norm(x, scale, bias, eps=0.1)[0],
        _batch_norm,
        *(x, d.given(x.shape[1]), d.given(x.shape[1])),
    )


def _by_map(x, eps):
    return functional.layer_norm(x, x.shape[2:], eps=eps)


def _sample_norm(d, x):
    axis, kind = d.pick(1, 3, 3, 2), d.pick("layer", "layer", "rms", "group", "softmax", "instance")
    if kind == "instance":
        if x.shape[2:] == (1, 1):
            return None
        return partial(ops.instance_norm, eps=0.1), partial(_by_map, eps=0.1), x
    if kind == "softmax":
        return lambda x: ops.softmax(x, axis=axis), lambda x: x.softmax(axis), x
    if kind == "group":
        groups = math.gcd(x.shape[1], d.pick(1, 4, 24))

        def by_group(x, scale, bias):
            rows = functional.layer_norm(y := x.reshape(len(x), groups, -1), y.shape[2:], eps=0.1)
            return rows.reshape(x.shape) * scale[:, None, None] + bias[:, None, None]

        inputs = x, d.given(x.shape[1]), d.given(x.shape[1])
        return partial(ops.group_norm, groups=groups, eps=0.1), by_group, *inputs
    parameters = [d.given(x.shape[axis]) for _ in range(2 if kind == "layer" else 1)]

    def by_row(x, *own):
        norm = getattr(functional, f"{kind}_norm")
        return norm(x.movedim(axis, -1), own[0].shape, *own, eps=0.1).movedim(-1, axis)

    return partial(getattr(ops, f"{kind}_norm"), axis=axis, eps=0.1), by_row, x, *parameters


def _attention(d, x):
    k = d.earlier(lambda y: y.shape[:2] == x.shape[:2] and y.shape[3] == x.shape[3])
    v = d.earlier(lambda y: y.shape[:3] == k.shape[:3])
    mask = [d.given(d.pick(1, x.shape[2]), k.shape[2]) for _ in range(d.pick(0, 1))]
    causal = not mask and d.pick(False, True)
    theirs = partial(functional.scaled_dot_product_attention, scale=0.1, is_causal=causal)
    return partial(ops.attention, scale=0.1, causal=causal), theirs, x, k, v, *mask


def _mlp(d, x):
    """Its activation is computed again in the backward pass."""
    name, size, width = d.pick("gelu", "silu"), x.shape[-1], d.pick(5, 16)

    def written_in(library):
        return lambda x, a, b: library.linear(getattr(library, name)(library.linear(x, a)), b)

    weights = d.given(width, size, scale=size**-0.5), d.given(size, width, scale=width**-0.5)
    return written_in(ops), written_in(functional), x, *weights


def _reorder(d, x):
    axis, kind = d.pick(0, 1, 2, 3), d.pick("take", "gather", "scatter", "cumsum", "roll", "where")
    places = np.array(d.random.choices(range(x.shape[axis]), k=x.numel())).reshape(x.shape)
    few, same = places.ravel()[:3], torch.tensor(places)
    return *{
        "take": (lambda x: x.take(few, axis), lambda x: x.index_select(axis, torch.tensor(few))),
        "gather": (lambda x: ops.gather(x, places, axis=axis), lambda x: x.gather(axis, same)),
        "scatter": (
            lambda x: ops.scatter_add(x, places, x * 0.5, axis=axis),
            lambda x: x.scatter_add(axis, same, x * 0.5),
        ),
        "cumsum": (lambda x: x.cumsum(axis) * 0.3,) * 2,
        "roll": (lambda x: ops.roll(x, 2, axis=axis), lambda x: x.roll(2, axis)),
        "where": (lambda x: ops.where(places > 0, x, -x), lambda x: x.where(same > 0, -x)),
    }[kind], x


def _reduce(d, x):
    axes = tuple(sorted(d.random.sample(range(4), d.pick(1, 2, 3, 4))))
    kind, keeps_x = d.pick("mean", "mean", "l2", 3), d.pick(0, 1)

    def ours(x):
        how = partial(ops.vector_norm, order=3) if kind == 3 else partial(ops.reduce, kind=kind)
        y = how(x + 0.17, axes=axes, keepdims=True)
        return x - y * 0.5 if keeps_x else y

    def theirs(x):
        order = 3 if kind == 3 else 2
        y = (x + 0.17).mean(axes, True) if kind == "mean" else (x + 0.17).norm(order, axes, True)
        return x - y * 0.5 if keeps_x else y

    return ours, theirs, x


def _view(d, x):
    order = d.random.sample(range(4), 4)
    kind = d.pick("transpose", "reshape", "layout", "slice", "flip", "broadcast")
    if kind == "broadcast":
        shape = [d.pick(1, 3) if size == 1 else size for size in x.shape]
        return lambda x: ops.broadcast_to(x, shape), lambda x: x.expand(shape), x
    if kind == "transpose":
        return lambda x: ops.transpose(x, order), lambda x: x.permute(order), x
    if kind == "reshape":
        a, b, c, e = (x.shape[n] for n in order)
        shape = d.pick((a, b, c, e), (1, a * b, c, e))
        return lambda x: ops.reshape(x, shape), lambda x: x.reshape(shape), x
    if kind == "layout":
        layout = d.pick("channels_last", "channels_first")
        return lambda x: ops.to_layout(x, layout), lambda x: x, x
    axis = order[0]
    part = slice(None, None, -1)
    if kind == "slice":
        part = slice(d.random.randrange(x.shape[axis]) // 2, None, d.pick(1, 2))
    index = (*[slice(None)] * axis, part)
    return lambda x: x[index], lambda x: x.flip(axis) if kind == "flip" else x[index], x


def _assemble(d, x):
    axis = d.pick(0, 1, 1, 1, 2, 3)

    def fits(y):
        return all(n == axis or y.shape[n] == x.shape[n] for n in range(4))

    if d.pick(0, 1, 1):
        pieces = [x, *(d.earlier(fits) for _ in range(d.pick(1, 2)))]
        d.random.shuffle(pieces)
        return lambda *xs: ops.concat(xs, axis=axis), lambda *xs: torch.cat(xs, axis), *pieces
    top, bottom, left, right = (d.pick(0, 1, 2) for _ in range(4))
    mode = d.pick("constant", "reflect", "replicate", "circular")
    border = {"mode": mode} if mode != "constant" and min(x.shape[2:]) > 2 else {"value": 0.5}
    return (
        lambda x: ops.pad(x, ((top, bottom), (left, right)), **border),
        lambda x: functional.pad(x, (left, right, top, bottom), **border),
        x,
    )


_MOVES = [
    *[_activation, _binary, _conv, _view, _assemble] * 2,
    *(_conv_transpose, _product, _pool, _resample, _normalise, _reduce),
    *(_sample_norm, _sample_norm, _attention, _mlp, _reorder, _choose, _choose, _embed, _loss),
]


def random_graph(seed, dtype="float64", *, smooth=False):
    """A `smooth` one has no kinks, so its gradients move little with rounding."""
    d = Draft(seed, dtype, smooth)
    d.given(d.pick(1, 2, 3), d.pick(*_CHANNELS), d.pick(1, 4, 7, 10), d.pick(3, 6, 9))
    length = d.random.randint(2, 8)
    while len(d.steps) < length:
        x = d.pick(*d.made()[-1:] * 5, *d.made())
        move = d.pick(*_MOVES) if x.numel() < _LARGEST else _resample
        if found := move(d, x):
            d.add(*found)
    read = {n for _, reads, _ in d.steps for n in reads}
    d.results = [y for y in d.made() if d.position(y) not in read or d.random.random() < 0.1]
    return d
