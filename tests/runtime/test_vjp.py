import numpy as np
import pytest

import plait
from plait import ops
from tests.support import assert_close, normal, run, with_gradients


def test_eager_and_traced_gradients_agree():
    def function(x, w):
        return ops.relu(ops.conv(x, w))

    x, w, dy = normal(0, (2, 3, 6, 6), (4, 3, 3, 3), (2, 4, 4, 4))
    y, pullback = plait.vjp(function, x, w)
    for eager, traced in zip(
        (y, *pullback(dy)), run(with_gradients(function), x, w, dy), strict=True
    ):
        np.testing.assert_array_equal(eager, traced)


def test_a_pullback_is_not_disturbed_by_later_changes_to_the_arrays():
    x, dy = normal(0, 9, 9)
    expected = 2 * np.maximum(x, 0) * dy
    y, pullback = plait.vjp(lambda x: ops.relu(x) * x, x)
    x[:], y[:] = np.nan, np.nan
    assert_close(pullback(dy)[0], expected)
    assert_close(pullback(2 * dy)[0], 2 * expected)


def test_several_results_unused_inputs_and_integers():
    a, b, da, db = normal(0, 4, 4, 4, 4)
    _, pullback = plait.vjp(lambda a, b, n: (a, a * a), a, b, np.arange(3))
    gradients = pullback((da, db))
    assert_close(gradients[0], da + 2 * a * db)
    assert gradients[1].tolist() == [0] * 4
    assert gradients[2] is None


def test_a_value_used_outside_the_function_is_a_constant_in_it():
    x, dy = normal(0, 5, 5)
    dx = run(lambda x, dy: plait.vjp(lambda a: a * x, x)[1](dy)[0], x, dy)
    np.testing.assert_array_equal(dx, x * dy)


def test_a_gradient_can_be_differentiated_again():
    x, ones = normal(0, 5), np.ones(5, np.float32)
    _, pullback = plait.vjp(lambda x: plait.vjp(lambda a: a * a * a, x)[1](ones)[0], x)
    assert_close(pullback(ones)[0], 6 * x)
    with pytest.raises(plait.Unsupported, match="relu_backward: this operator has no gradient"):
        plait.vjp(lambda x: ops.relu_backward(x, x), x)


def test_a_misshapen_gradient_is_refused():
    _, pullback = plait.vjp(ops.relu, normal(0, 4))
    with pytest.raises(plait.InvalidArgument, match=r"gradient 0 is float32 \(5,\)"):
        pullback(normal(0, 5))
    with pytest.raises(plait.InvalidArgument, match="got 2 gradients for 1 results"):
        pullback(normal(0, 4, 4))
