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
    full,
    laid_out,
    layouts,
    normal,
    run,
    seeds,
)


@given(seed=seeds, dtype=float_types, layout=layouts)
def test_both_passes_match_the_oracle(target, seed, dtype, layout):
    r = random.Random(seed)
    shape = (
        r.randint(1, 3),
        r.choice([1, 3, 16, 17, 50]),
        *r.choices([1, 4, 19], k=r.randint(0, 2)),
    )
    options = {
        "size": r.choice([1, 2, 4, 5, 20, 200]),
        "alpha": 0.8,
        "beta": r.choice([0.5, 0.75, 1, 0.3]),
        "k": 1.5,
    }
    x, dy = normal(seed, shape, shape, dtype=dtype)
    x = laid_out(x, layout)
    y = run(lambda x: ops.lrn(x, **options), x)
    assert_close(y, operators.lrn(x, **options))
    dx = run(lambda *a: ops.lrn_backward(*a, **options), y, dy, x)
    assert_close(dx, operators.lrn(x, y, dy, **options))


@pytest.mark.parametrize("layout", ["row_major", "channels_last"])
@pytest.mark.parametrize(("shape", "size"), [((1, 270, 9, 14), 4), full((70, 290), 700)])
def test_a_gradient_of_several_blocks_and_its_sum(shape, size, layout):
    def summed(*arrays):
        dx = ops.lrn_backward(*arrays, **options)
        return dx, (dx * dx).sum(0)

    options = {"size": size, "alpha": 0.8, "beta": 0.75, "k": 1.5}
    x, y, dy = (laid_out(array, layout) for array in normal(0, shape, shape, shape))
    dx, total = run(summed, y, dy, x)
    assert_close(dx, exact := operators.lrn(x, y, dy, **options))
    assert_close(total, np.sum(exact**2, 0))


def test_an_odd_window_matches_pytorch():
    x = normal(0, (2, 9, 4, 4), dtype="float64")
    exact = torch.nn.functional.local_response_norm(torch.tensor(x), 5, 0.3, 0.75, 2.0)
    assert_close(ops.lrn(x, size=5, alpha=0.3, beta=0.75, k=2.0), exact)


def test_an_even_window_reaches_further_up():
    x = np.array([1, 2, 3], np.float32).reshape(1, 3, 1, 1)
    assert_close(ops.lrn(x, size=2, alpha=2, beta=1, k=1).ravel(), [1 / 6, 1 / 7, 0.3])


@pytest.mark.parametrize("size", [4, 5])
def test_the_gradient_passes_finite_differences(size):
    check_gradients(
        lambda x: ops.lrn(x, size=size, alpha=2, beta=0.6), normal(0, (2, 7, 3), dtype="float64")
    )


def test_nan_stays_within_its_window_and_its_pixel():
    x = laid_out(np.ones((1, 20, 2, 2), np.float32), "channels_last")
    x[0, 19, 0, 0] = np.nan
    assert np.argwhere(np.isnan(ops.lrn(x))).tolist() == [[0, c, 0, 0] for c in (17, 18, 19)]


@pytest.mark.parametrize("options", [{"size": 0}, {"k": 1e-6}, {"beta": 0.001}])
def test_the_limits_are_enforced(options):
    with pytest.raises(plait.InvalidArgument, match=f"lrn: {next(iter(options))} is .* at least"):
        ops.lrn(normal(0, (1, 3, 2)), **options)
