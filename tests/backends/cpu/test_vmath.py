import math

import numpy as np
import pytest

from plait.graph.kinds import mapped
from tests.support import run


def exp(x):
    return x.exp()


def log(x):
    return x.log()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp_and_log_are_within_two_units_in_the_last_place(target, dtype):
    reach = 0.99 * np.log(np.finfo(dtype).max) - 1
    x = np.concatenate([np.linspace(-reach, reach, 50_001), np.linspace(-1, 1, 50_000)])
    for formula, exact, argument in (exp, np.exp, x), (log, np.log, np.exp(x)):
        given = argument.astype(dtype)
        expected = exact(given.astype(np.longdouble))
        error = np.abs(run(lambda x: mapped(formula, x), given) - expected)  # noqa: B023
        assert (error <= 2 * np.abs(np.spacing(expected.astype(dtype)))).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_values(target, dtype):
    x = np.array([np.nan, np.inf, -np.inf, 0, 1e4, -1e4], dtype)
    np.testing.assert_array_equal(
        run(lambda x: mapped(exp, x), x), [np.nan, np.inf, 0, 1, np.inf, 0]
    )
    x = np.array([np.nan, np.inf, -np.inf, 0, -1, 1], dtype)
    expected = [np.nan, np.inf, np.nan, -np.inf, np.nan, 0]
    np.testing.assert_array_equal(run(lambda x: mapped(log, x), x), expected)


def tail(z):
    return z.erfcx() * (-z * z).decay()


@pytest.mark.parametrize(("dtype", "reach"), [(np.float32, 9), (np.float64, 26)])
def test_the_tail_of_erfc_keeps_its_relative_accuracy(dtype, reach):
    """The square of a multiple of 1/256 is exact."""
    z = np.arange(256 * reach) / 256
    exact = np.array([math.erfc(one) for one in z])
    error = np.abs(run(lambda z: mapped(tail, z), z.astype(dtype)) / exact - 1)
    assert error.max() <= 6 * np.finfo(dtype).eps
