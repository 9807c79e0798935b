"""What traced values share with NumPy's arrays."""

import numpy as np
import pytest

import plait
from plait import nn
from tests.support import normal

X = normal(0, (3, 1, 4), dtype="float64")
EXPRESSIONS = {
    "reductions": lambda x: (
        x.sum(), x.mean(axis=-1, keepdims=True), x.max(0), x.min((0, 2)), x.prod(2), np.mean(x, 0),
        x.var(2, ddof=1), x.std(), x.argmax(), x.argmin(0), (x > 0).any(2), (x > -1).all(),
        (x > 0).sum(0), x.cumsum(),
    ),
    "shapes": lambda x: (
        x.reshape(4, -1), x.reshape((12,)), x.T, x.transpose(1, 0, 2), x.transpose((2, 0, 1)),
        x.swapaxes(0, -1), x.flatten(), x.squeeze(), x.squeeze(1), x * len(x),
    ),
    "operators": lambda x: (
        x == x[0], x != X[1], x > 0, X[0] >= x, (x > 0) & (x < 1), ~(x > 0) | (x > 1), abs(x),
        x * (x > 0), 2**x, abs(x) ** 0.5, x.clip(-0.5, 1), (x * 9).astype(np.int8) // 2 % 3,
    ),
    "subscripts": lambda x: (
        x[[2, -3]], x[:, 0][:, np.array([[3], [0]])], x[None, ..., x[0, 0].argmax()[None]],
        x.take([1, 1], axis=2),
    ),
}  # fmt: skip


@pytest.mark.parametrize("kind", EXPRESSIONS)
def test_a_value_gives_what_an_array_does(kind):
    expressions = EXPRESSIONS[kind]
    for ours, exact in zip(plait.plan(expressions, X)(X), expressions(X), strict=True):
        np.testing.assert_allclose(ours, exact, 1e-12, strict=True)


def test_a_spread_is_rounded_only_once():
    halves, integers = (X[:, 0] * [[1e-4], [1], [1e3]]).astype("float16"), np.arange(5) + 10**9
    spreads = plait.plan(lambda a, b: (a.std(1), b.var()), halves, integers)(halves, integers)
    np.testing.assert_allclose(spreads[0], halves.astype(float).std(1), 2e-3)
    assert spreads[1] == 2


def test_a_spread_of_zero_has_a_gradient_of_zero():
    _, pullback = plait.vjp(lambda x: x.std(1), np.ones((2, 4)))
    assert not pullback(np.ones(2))[0].any()


def test_parameters_have_the_methods_and_still_compare_by_identity():
    a, b = nn.Parameter(X), nn.Parameter(X)
    np.testing.assert_array_equal(a.T, X.T)
    assert [a, b].index(b) == 1
    assert plait.plan(lambda x: x == a, X)(X).all()


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (lambda x: x[[0], 0], "index in two steps"),
        (lambda x: x[x > 0], "indices are bool"),
        (lambda x: x.transpose(1, 2), r"use swapaxes\(1, 2\)"),
        (lambda x: x * (x == [1, 2, 3, 4]), "equal: got list"),
        (lambda x: x.squeeze(0), "must have length 1"),
        (lambda x: x if x.sum() > 0 else -x, "has no data"),
    ],
)
def test_what_cannot_be_traced_is_refused(expression, message):
    with pytest.raises(plait.InvalidArgument, match=message):
        plait.plan(expression, X)
