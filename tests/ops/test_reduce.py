import random

import numpy as np
import pytest
import torch
from hypothesis import given

import plait
from plait import ops
from plait.backends.cpu.kernels import merging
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

PEERS = {
    "sum": lambda x: x.sum(1),
    "mean": lambda x: x.mean(1),
    "product": lambda x: x.prod(1),
    "nonzero_product": lambda x: x.where(x != 0, 1).prod(1),
    "l1": lambda x: x.norm(1, 1),
    "l2": lambda x: x.norm(2, 1),
    "min": lambda x: x.min(1).values,
    "max": lambda x: x.max(1).values,
    "abs_max": lambda x: x.abs().max(1).values,
}


@given(seed=seeds, dtype=float_types, layout=layouts)
def test_any_axes_match_the_oracle(target, seed, dtype, layout):
    r = random.Random(seed)
    kind = r.choice(list(PEERS))
    is_product = "product" in kind
    shape = r.choices([1, 2, 3] if is_product else [1, 3, 17, 40], k=r.randint(1, 3))
    axes = sorted(r.sample(range(len(shape)), r.randint(1, min(2, len(shape)))))
    (x,) = (
        small_integers(seed, shape, dtype=dtype)
        if r.random() < 0.5
        else [normal(seed, shape, dtype=dtype)]
    )
    dy = normal(seed + 1, np.delete(shape, axes), dtype=dtype)
    y, dx = run(with_gradients(lambda x: ops.reduce(x, kind, axes=axes)), laid_out(x, layout), dy)
    exact, gradient, position = operators.reduce(kind, x, dy, axes)
    assert_close(y, exact)
    assert_close(dx, gradient)
    if position is not None:
        found = run(lambda x: ops.reduce_positions(x, kind, axes=axes), laid_out(x, layout))
        np.testing.assert_array_equal(found, position)


@pytest.mark.cpu_only
@pytest.mark.parametrize("channels", [1, 19])
def test_many_parts_are_merged_in_groups(monkeypatch, channels):
    def statistics(x):
        return x.sum(0), x.max(0), ops.batch_norm(x, *np.ones((2, channels), np.float32))[0]

    monkeypatch.setattr(merging, "_FEW_PARTS", 4)
    (x,) = small_integers(0, (740_000 // channels, channels))
    x[-1] = 3
    total, largest, normalised = run(statistics, x)
    assert "in groups" in plait.plan(statistics, x).explain()
    np.testing.assert_array_equal([total, largest], [x.sum(0), x.max(0)])
    exact = x.astype(np.float64)
    assert_close(normalised, (exact - exact.mean(0)) / np.sqrt(exact.var(0) + 1e-5) + 1)


@pytest.mark.parametrize("kind", PEERS)
def test_each_kind_matches_pytorch_with_zeros_and_passes_finite_differences(kind):
    x, dy = normal(0, (4, 6, 3), (4, 3), dtype="float64")
    check_gradients(lambda x: ops.reduce(x, kind, axes=(0, -1), keepdims=True), x)
    x[0, :2], x[1, 3] = 0, 0
    tensor = torch.tensor(x, requires_grad=True)
    y = PEERS[kind](tensor)
    assert_close(ops.reduce(x, kind, axes=1), y.detach())
    assert_close(
        ops.reduce_backward(dy, x, kind, axes=1),
        torch.autograd.grad(y, tensor, torch.tensor(dy))[0],
    )


@pytest.mark.slow_in_triton
def test_long_sums_and_large_values_stay_accurate():
    x = np.full(5_000_000, 0.1, np.float32)
    assert_close(ops.reduce(x, "sum"), x.sum(dtype=np.float64))
    assert_close(ops.reduce(np.full(4, 1e30, np.float32), "l2"), 2e30)


def test_nan_wins_or_is_skipped():
    nan, inf, most = np.nan, np.inf, np.finfo(np.float32).max
    x = np.array([[1, nan, 3], [nan, nan, nan], [nan, -inf, nan]], np.float32)
    assert np.isnan(ops.reduce(x, "max", axes=1)).all()
    assert ops.reduce_positions(x, "min", axes=1).tolist() == [1, 0, 0]
    skip = {"axes": 1, "propagate_nan": False}
    assert ops.reduce(x, "max", **skip).tolist() == [3, -most, -inf]
    assert ops.reduce(x, "min", **skip).tolist() == [1, most, -inf]
    assert ops.reduce_positions(x, "max", **skip).tolist() == [2, 0, 1]


def test_empty_inputs_no_axes_and_rank_zero():
    empty, x = np.zeros((0, 3), np.float32), normal(0, (2, 3))
    assert ops.reduce(empty, "sum", axes=0).tolist() == [0, 0, 0]
    assert ops.reduce(empty, "product", axes=0).tolist() == [1, 1, 1]
    assert ops.reduce(empty, "max", axes=1).shape == (0,)
    np.testing.assert_array_equal(ops.reduce(x, "l1", axes=()), np.abs(x))
    assert ops.reduce(x[0, 0], "max") == x[0, 0]


def test_bad_arguments_are_refused():
    x = normal(0, (2, 0))
    for options, message in [
        ({"kind": "median"}, "kind is 'median'"),
        ({"kind": "sum", "axes": 2}, "an axis is 2; it must be at most 1"),
        ({"kind": "sum", "axes": (0, -2)}, "name an axis twice"),
        ({"kind": "max"}, "hold no max"),
    ]:
        with pytest.raises(plait.InvalidArgument, match=f"reduce: .*{message}"):
            ops.reduce(x, **options)
