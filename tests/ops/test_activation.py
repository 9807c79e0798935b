import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait import ops
from tests.support import (
    assert_close,
    float_types,
    laid_out,
    layouts,
    normal,
    run,
    seeds,
    with_gradients,
)

shapes = st.lists(st.integers(1, 19), max_size=4).map(tuple)


@given(
    seed=seeds,
    shape=shapes,
    dtype=float_types,
    layout=layouts,
    slope=st.sampled_from([0, 0.01, -0.5, 3]),
)
def test_leaky_relu_with_any_slope(target, seed, shape, dtype, layout, slope):
    x, dy = normal(seed, shape, shape, dtype=dtype)
    x[np.abs(x) < 0.2] = 0
    y, dx = run(with_gradients(lambda x: ops.leaky_relu(x, slope=slope)), laid_out(x, layout), dy)
    factor = np.where(x > 0, 1.0, slope)
    assert_close(y, x * factor)
    assert_close(dx, dy * factor)
    assert_close(ops.leaky_relu_backward(dy, x, slope=slope), dy * factor)


@given(seed=seeds, shape=shapes, dtype=float_types, layout=layouts)
def test_relu(target, seed, shape, dtype, layout):
    x, dy = normal(seed, shape, shape, dtype=dtype)
    x[np.abs(x) < 0.2] = 0
    y, dx = run(with_gradients(ops.relu), x, laid_out(dy, layout))
    assert_close(y, np.maximum(x, 0), 0)
    assert_close(dx, dy * (x > 0), 0)
    assert_close(ops.relu_backward(dy, x), dy * (x > 0), 0)


@pytest.mark.parametrize("before", [0, 16, 31])
def test_relu_of_special_values_alone_fused_and_in_a_tail(target, before):
    x = np.array([1.0] * before + [np.nan, np.inf, -np.inf], np.float32)
    one = np.ones((1, 1), np.float32)
    fused = run(lambda x: ops.relu(ops.matmul(one, ops.reshape(x, (1, -1)))), x)[0]
    for y in ops.relu(x), fused:
        np.testing.assert_array_equal(y[before:], [np.nan, np.inf, 0])
    np.testing.assert_array_equal(ops.relu(x, propagate_nan=False)[before:], [0, np.inf, 0])


def test_bad_arguments_are_refused():
    with pytest.raises(plait.InvalidArgument, match="relu: x is int64; it must be float32"):
        ops.relu(np.arange(3))
    with pytest.raises(plait.InvalidArgument, match="slope is nan; it must be finite"):
        ops.leaky_relu(normal(0, 3), slope=np.nan)
    with pytest.raises(plait.InvalidArgument, match=r"dy has shape \(1,\); it must be \(3,\)"):
        ops.relu_backward(*normal(0, 1, 3))
