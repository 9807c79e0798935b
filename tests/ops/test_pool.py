import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait import ops
from tests.reference import windows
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


def problem(seed):
    r = random.Random(seed)
    rank = r.choice([1, 2, 2, 3])
    window = [r.randint(1, 6 - rank) for _ in range(rank)]
    options = {
        "window": window,
        "stride": [r.randint(1, 4) for _ in range(rank)],
        "padding": [(r.randrange(k), r.randrange(k)) for k in window],
        "ceil_mode": r.random() < 0.5,
    }
    sizes = [k + r.randint(0, 16 // rank) for k in window]
    x = (r.randint(1, 3), r.choice([1, 3, 8, 16, 21, 40]), *sizes)
    return x, windows.pooled_shape(x, **options), options


@given(seed=seeds, dtype=float_types, layout=layouts)
def test_max_pool_matches_the_oracle_with_ties(target, seed, dtype, layout):
    x, y, options = problem(seed)
    x, dy = small_integers(seed, x, y, dtype=dtype)
    function = with_gradients(lambda x: ops.max_pool(x, **options))
    results = run(function, laid_out(x, layout), laid_out(dy, layout))
    for actual, exact in zip(results, windows.pool("max", x, dy, **options), strict=True):
        assert_close(actual, exact, 0)


@given(seed=seeds, dtype=float_types, layout=layouts, count_padding=st.booleans())
def test_avg_pool_matches_the_oracle(target, seed, dtype, layout, count_padding):
    x, y, options = problem(seed + 1)
    options["count_padding"] = count_padding
    x, dy = normal(seed, x, y, dtype=dtype)
    function = with_gradients(lambda x: ops.avg_pool(x, **options))
    results = run(function, laid_out(x, layout), laid_out(dy, layout))
    for actual, exact in zip(results, windows.pool("avg", x, dy, **options), strict=True):
        assert_close(actual, exact)


@pytest.mark.slow_in_triton
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(("window", "stride", "padding"), [(2, 2, 0), (3, 2, 1), (17, 5, 8)])
def test_public_passes_match_pytorch(window, stride, padding, ceil_mode):
    x, functional = normal(0, (2, 5, 20, 23)), torch.nn.functional
    options = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    tensor = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    y = functional.max_pool2d(tensor, window, **options)
    dy = normal(1, y.shape)
    assert_close(ops.max_pool(x, window, **options), y.detach(), 0)
    dx = torch.autograd.grad(y, tensor, torch.tensor(dy))[0]
    assert_close(ops.max_pool_backward(dy, x, window, **options), dx)
    for counted in False, True:
        y = functional.avg_pool2d(tensor, window, count_include_pad=counted, **options)
        assert_close(ops.avg_pool(x, window, count_padding=counted, **options), y.detach())
        dx = torch.autograd.grad(y, tensor, torch.tensor(dy))[0]
        assert_close(
            ops.avg_pool_backward(dy, x.shape, window, count_padding=counted, **options), dx
        )


@given(seed=seeds, dtype=float_types, layout=layouts)
def test_global_avg_pool(target, seed, dtype, layout):
    shape = problem(seed)[0]
    x, dy = normal(seed, shape, shape[:2] + (1,) * (len(shape) - 2), dtype=dtype)
    y, dx = run(with_gradients(ops.global_avg_pool), laid_out(x, layout), dy)
    assert_close(y, x.astype(np.float64).mean(tuple(range(2, x.ndim)), keepdims=True))
    assert_close(dx, np.broadcast_to(dy.astype(np.float64) * dy.size / x.size, shape))


def test_gradients_pass_finite_differences():
    x = normal(0, (2, 3, 7, 8), dtype="float64")
    check_gradients(lambda x: ops.max_pool(x, 3, stride=2, padding=1), x)
    check_gradients(lambda x: ops.avg_pool(x, 3, stride=2, padding=1, ceil_mode=True), x)
    check_gradients(ops.global_avg_pool, x)


def test_no_window_lies_wholly_in_padding():
    x = -np.arange(1, 6, dtype=np.float32).reshape(1, 1, 5)
    assert ops.max_pool(x, 2, stride=2, padding=1, ceil_mode=True).tolist() == [[[-1, -2, -4]]]


@pytest.mark.parametrize("place", range(4))
def test_nan_wins_or_is_skipped(place):
    x = np.insert(np.array([1, 2, 3], np.float32), place, np.nan).reshape(1, 1, 2, 2)
    assert np.isnan(ops.max_pool(x, 2)).all()
    assert ops.max_pool(x, 2, propagate_nan=False).item() == 3


@pytest.mark.parametrize("propagate_nan", [False, True])
def test_padding_does_not_beat_minus_infinity(propagate_nan):
    x, options = (
        np.full((1, 1, 2), -np.inf, np.float32),
        {"padding": 1, "propagate_nan": propagate_nan},
    )
    assert ops.max_pool(x, 2, **options).tolist() == [[[-np.inf, -np.inf]]]
    dy = np.array([[[1, 2]]], np.float32)
    assert ops.max_pool_backward(dy, x, 2, **options).tolist() == [[[1, 2]]]


def test_a_window_of_skipped_nans_gives_the_lowest_finite_value():
    x = np.full((1, 1, 2), np.nan, np.float32)
    assert ops.max_pool(x, 2, propagate_nan=False).item() == np.finfo(np.float32).min


@pytest.mark.parametrize(
    ("window", "options", "message"),
    [
        (5, {}, r"window \(5, 5\) does not fit the input \(1, 2, 4, 4\)"),
        (2, {"padding": 2}, "padding is 2; it must be less than the window"),
        (0, {}, "window is 0"),
        ((2, 2, 2), {}, "one per axis"),
        (2, {"ceil_mode": "yes"}, "True or False"),
    ],
)
def test_bad_windows_are_refused(window, options, message):
    for pool in ops.max_pool, ops.avg_pool:
        with pytest.raises(plait.InvalidArgument, match=f"{pool.__name__}: .*{message}"):
            pool(normal(0, (1, 2, 4, 4)), window, **options)
