import random

import numpy as np
import pytest
from hypothesis import given

import plait
from plait import ops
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
)

SIZES = (1, 2, 5, 6, 7, 15, 16, 17, 64, 65, 130, 300)


@given(seed=seeds, dtype=float_types, left=layouts, right=layouts)
def test_products_match_numpy(target, seed, dtype, left, right):
    r = random.Random(seed)
    m, k, n = r.choices(SIZES, k=3)
    batches = r.choice([((), ()), ((3,), (3,)), ((2, 1), (3,)), ((), (2,))])
    a, b = normal(seed, (*batches[0], m, k), (*batches[1], k, n), dtype=dtype)
    exact = a.astype(np.float64) @ b.astype(np.float64)
    assert_close(run(ops.matmul, laid_out(a, left), laid_out(b, right)), exact)


@pytest.mark.large
@pytest.mark.parametrize(("m", "k", "n"), [(700, 900, 500), (3, 200_000, 5), (4000, 3, 1)])
def test_large_products_are_exact_on_integers(m, k, n):
    a, b = small_integers(0, (m, k), (k, n))
    np.testing.assert_array_equal(run(ops.matmul, a, b), a.astype(np.float64) @ b)


@pytest.mark.large
def test_a_long_sum_of_equal_terms_stays_accurate():
    a = np.full((2, 3_000_000), 0.1, np.float32)
    assert_close(ops.matmul(a, a.T), a.astype(np.float64) @ a.T)


@pytest.mark.parametrize(
    ("a", "b"),
    [((4,), (4,)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,)), ((3, 0), (0, 2)), ((0, 3), (3, 2))],
)
def test_vectors_and_empty_matrices(a, b):
    a, b = normal(0, a, b)
    assert_close(run(ops.matmul, a, b), a.astype(np.float64) @ b)


def test_gradients_pass_finite_differences():
    check_gradients(lambda a, b: a @ b, *normal(0, (2, 1, 5, 7), (3, 7, 4), dtype="float64"))


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [((2, 3), (4, 2), "the same K"), ((), (2,), "the same K"), ((2, 3, 3), (4, 3, 3), "broadcast")],
)
def test_bad_shapes_are_refused(a, b, message):
    with pytest.raises(plait.InvalidArgument, match=f"matmul: .*{message}"):
        ops.matmul(*normal(0, a, b))
