import operator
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
)

PAIRS = [
    (ops.add, operator.add),
    (ops.subtract, operator.sub),
    (ops.multiply, operator.mul),
    (ops.divide, operator.truediv),
]


@given(seed=seeds, dtype=float_types, left=layouts, right=layouts)
def test_broadcasting_matches_numpy(target, seed, dtype, left, right):
    r = random.Random(seed)
    shape = [r.choice([1, 2, 3, 17, 40]) for _ in range(r.randint(0, 4))]
    shapes = [[r.choice([1, n, n]) for n in shape[r.randint(0, 1) :]] for _ in range(2)]
    (a, b), (ours, theirs) = normal(seed, *shapes, dtype=dtype), r.choice(PAIRS)
    exact = theirs(a.astype(np.float64), b.astype(np.float64))
    assert_close(run(ours, laid_out(a, left), laid_out(b, right)), exact)


@pytest.mark.parametrize("function", [theirs for _, theirs in PAIRS])
def test_gradients_pass_finite_differences(function):
    a, b = normal(0, (2, 1, 5), (3, 1), dtype="float64")
    check_gradients(function, a, b + 4)


def test_numbers_and_arrays_mix_with_values():
    x, other = normal(0, (3, 4), (4,))
    y = run(lambda x: other * (2 - x) / 4 + -x + 1 / (x * x + np.float64(1)), x)
    assert_close(y, other * (2 - x.astype(np.float64)) / 4 - x + 1 / (x * x + 1))


def test_eight_axes_and_none():
    for shape in (2,) * 8, (), (3, 0, 2):
        a, b = normal(0, shape, shape)
        np.testing.assert_array_equal(run(ops.add, laid_out(a, "reversed_axes"), b), a + b)


def test_bad_partners_are_refused():
    with pytest.raises(plait.InvalidArgument, match=r"add: shapes \(2, 3\) and \(2,\) do not"):
        ops.add(*normal(0, (2, 3), (2,)))
    with pytest.raises(plait.InvalidArgument, match="b is float64 but a is float32"):
        ops.add(normal(0, 3), np.ones(3))
    with pytest.raises(plait.InvalidArgument, match="got list; expected a NumPy array"):
        ops.add(normal(0, 3), [1, 2, 3])


@pytest.mark.parametrize("name", ["minimum", "maximum"])
def test_extremes_with_nan_and_ties(name):
    a, b = np.array([1, np.nan, 2, 5, 4]), np.array([3, 0, np.nan, 5, -1])
    ours = getattr(ops, name)
    np.testing.assert_array_equal(ours(a, b), getattr(np, name)(a, b))
    np.testing.assert_array_equal(
        ours(a, b, propagate_nan=False), getattr(np, f"f{name[:3]}")(a, b)
    )
    assert [grad[3] for grad in plait.vjp(ours, a, b)[1](np.ones(5))] == [0.5, 0.5]
    check_gradients(ours, *normal(0, (4, 5), 5, dtype="float64"))


def test_a_number_is_not_rounded_to_16_bits_first():
    x = np.array([1e-3, 0.5], np.float16)
    assert_close(ops.multiply(1e5, x), (x.astype(np.float64) * 1e5).astype(np.float16), 0)
    assert_close(run(lambda x: (x + 1) ** 5, x.astype(np.float32)), (x.astype(np.float64) + 1) ** 5)
