import random

import numpy as np
import pytest
import torch
from hypothesis import given

import plait
from plait import ops
from tests.reference import operators
from tests.support import (
    assert_close,
    check_gradients,
    float_types,
    laid_out,
    layouts,
    normal,
    run,
    seeds,
    small_integers,
    with_gradients,
)

F = torch.nn.functional
KINDS = {
    "nearest": ("resize", {}, F.interpolate),
    "bilinear": ("resize", {"mode": "bilinear"}, F.interpolate),
    "corners": ("resize", {"mode": "bilinear", "align_corners": True}, F.interpolate),
    "bicubic": ("resize", {"mode": "bicubic"}, F.interpolate),
    "bicubic corners": ("resize", {"mode": "bicubic", "align_corners": True}, F.interpolate),
    "area": ("adaptive_avg_pool", {}, F.adaptive_avg_pool2d),
    "max": ("adaptive_max_pool", {}, F.adaptive_max_pool2d),
}


@given(seed=seeds, dtype=float_types, layout=layouts)
def test_both_passes_match_the_oracle(target, seed, dtype, layout):
    r = random.Random(seed)
    kind, rank, leading = (
        r.choice(list(KINDS)),
        r.randint(1, 3),
        (r.randint(1, 3), r.choice([1, 3, 16, 21])),
    )
    old, new = (tuple(r.randint(1, 24 // rank) for _ in range(rank)) for _ in range(2))
    x, dy = (small_integers if kind == "max" else normal)(
        seed, leading + old, leading + new, dtype=dtype
    )
    name, options, _ = KINDS[kind]
    results = run(
        with_gradients(lambda x: getattr(ops, name)(x, new, **options)), laid_out(x, layout), dy
    )
    expected = (
        operators.adaptive_max_pool(x, dy) if kind == "max" else operators.resample(kind, x, dy)
    )
    for actual, exact in zip(results, expected, strict=True):
        assert_close(actual, exact)


@pytest.mark.parametrize("kind", KINDS)
def test_pytorch_and_finite_differences_agree(kind):
    name, options, peer = KINDS[kind]
    x, dy = normal(0, (2, 3, 7, 16), (2, 3, 12, 5), dtype="float64")
    tensor = torch.tensor(x, requires_grad=True)
    y = peer(tensor, (12, 5), **options)
    assert_close(getattr(ops, name)(x, (12, 5), **options), y.detach())
    dx = getattr(ops, f"{name}_backward")(dy, x if kind == "max" else x.shape, **options)
    assert_close(dx, torch.autograd.grad(y, tensor, torch.tensor(dy))[0])
    check_gradients(lambda x: getattr(ops, name)(x, (12, 5), **options), x)


@pytest.mark.large
def test_global_max_pool_and_a_long_average():
    x = normal(0, (2, 5, 300, 301)) + np.float32(3)
    np.testing.assert_array_equal(ops.global_max_pool(x), x.max((2, 3), keepdims=True))
    assert_close(ops.adaptive_avg_pool(x, 1), x.mean((2, 3), np.float64, keepdims=True))


def test_bad_arguments_are_refused():
    x = normal(0, (2, 3, 4, 4))
    for attempt, message in [
        (lambda: ops.resize(x, 0), "size is 0"),
        (lambda: ops.resize(x, 10**7), "each side must be from 1 to"),
        (lambda: ops.resize(x, 2, mode="cubic"), "mode is 'cubic'"),
        (lambda: ops.resize(x, 2, align_corners=True), "goes with mode 'bilinear'"),
        (lambda: ops.resize_backward(x, (2, 4, 8, 8)), "does not go with"),
        (lambda: ops.adaptive_max_pool_backward(x[:1], x), "dy has shape"),
    ]:
        with pytest.raises(plait.InvalidArgument, match=message):
            attempt()
