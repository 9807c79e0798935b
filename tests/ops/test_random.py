import math

import numpy as np
import pytest

import plait
from plait import ops
from tests.reference import pointwise
from tests.support import TOLERANCE, assert_close, configured, laid_out, run


def fractions(count, seed, offset):
    low, high = pointwise.random_words((count,), seed, offset)
    return ((high >> 5) * 2.0**26 + (low >> 6)) * 2.0**-53


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_values_follow_from_seed_offset_and_position(target, dtype):
    shape, options = (3, 5, 7), {"seed": 2**63 + 5, "offset": 9, "dtype": dtype}
    uniform, normal = run(
        lambda: (
            ops.random_uniform(shape, low=-2, high=3, **options),
            ops.random_normal(shape, mean=1, std=2, **options),
        )
    )
    assert_close(uniform, -2 + 5 * fractions(105, 2**63 + 5, 9).reshape(shape))
    u, v = fractions(210, 2**63 + 5, 9).reshape(-1, 2).T
    assert_close(
        normal, (1 + 2 * np.sqrt(-2 * np.log(1 - u)) * np.sin(np.pi * (v - 0.5))).reshape(shape)
    )


@pytest.mark.large
def test_memory_order_and_threads_change_nothing():
    shape = (8, 20, 30, 30)
    with configured(threads=1):
        expected = ops.random_normal(shape, seed=1)
    out = laid_out(np.empty(shape, np.float32), "channels_last")
    np.testing.assert_array_equal(ops.random_normal(shape, seed=1, out=out), expected)


@pytest.mark.large
def test_the_distributions_are_right():
    count = 400_000
    ranks = (np.arange(count) + 0.5) / count
    normal = np.sort(ops.random_normal((count,), seed=3, dtype="float64"))
    cdf = np.array([math.erfc(-x / math.sqrt(2)) / 2 for x in normal])
    # Kolmogorov and Smirnov's bound at a level of 0.001.
    for found in cdf, np.sort(ops.random_uniform((count,), seed=3)):
        assert np.abs(found - ranks).max() < 1.95 / math.sqrt(count)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_never_leaves_the_interval(dtype):
    x = ops.random_uniform((100_000,), seed=0, low=0.1, high=1, dtype=dtype).astype(np.float64)
    assert 0.1 <= x.min() < 0.101
    assert 0.99 < x.max() < 1


def test_bad_arguments_are_refused():
    with pytest.raises(plait.InvalidArgument, match=r"no float32 is at least low=1\.0 and below"):
        ops.random_uniform((2,), seed=0, low=1, high=1)
    with pytest.raises(plait.InvalidArgument, match="std is -1"):
        ops.random_normal((2,), seed=0, std=-1)
