import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait import ops
from tests.reference import operators
from tests.support import (
    TOLERANCE,
    assert_close,
    check_gradients,
    float_types,
    laid_out,
    layouts,
    normal,
    parameter_type,
    run,
    seeds,
    with_gradients,
)

F = torch.nn.functional
shapes = st.lists(st.integers(1, 19), max_size=4).map(tuple)
CASES = [
    ("identity", {}, lambda x: x * 1),
    ("relu", {}, F.relu),
    ("leaky_relu", {}, F.leaky_relu),
    ("leaky_relu", {"slope": -0.5}, lambda x: F.leaky_relu(x, -0.5)),
    ("leaky_relu", {"slope": 3}, lambda x: F.leaky_relu(x, 3)),
    ("clipped_relu", {}, F.relu6),
    ("clipped_relu", {"ceiling": 45 / 64}, lambda x: F.hardtanh(x, 0, 45 / 64)),
    ("elu", {"coefficient": 1.5}, lambda x: F.elu(x, 1.5)),
    ("sigmoid", {}, torch.sigmoid),
    ("tanh", {}, torch.tanh),
    ("silu", {}, F.silu),
    ("gelu", {}, F.gelu),
    ("gelu", {"approximate": "tanh"}, lambda x: F.gelu(x, approximate="tanh")),
    ("fast_gelu", {}, lambda x: x * torch.sigmoid(1.702 * x)),
]


def check(name, options, x, dy):
    y, dx = run(with_gradients(lambda x: getattr(ops, name)(x, **options)), x, dy)
    exact, slope = operators.activation(name, x, **options)
    assert_close(y, exact)
    assert_close(dx, slope * dy.astype(np.float64))


@given(seed=seeds, shape=shapes, dtype=float_types, layout=layouts)
def test_any_shape_and_strides_match_the_oracle(target, seed, shape, dtype, layout):
    name, options, _ = random.Random(seed).choice(CASES)
    x, dy = normal(seed, shape, shape, dtype=dtype)
    x[np.abs(x) < 0.2] = 0
    check(name, options, laid_out(x, layout), dy)


@pytest.mark.parametrize(("name", "options", "peer"), CASES)
def test_each_activation_in_each_type_and_beside_pytorch(name, options, peer):
    x, dy = np.linspace(-9, 9, 721), normal(0, 721, dtype="float64")
    for dtype in TOLERANCE:
        check(name, options, x.astype(dtype), dy.astype(dtype))
    # Where the result is tiny, it must still be right relative to its own size.
    for small in x * 1e-9, x / 100 - 6:
        for dtype in "float32", "float64":
            check(name, options, small.astype(dtype), dy.astype(dtype))
    tensor = torch.tensor(x, requires_grad=True)
    y = peer(tensor)
    in_place = x.copy()
    getattr(ops, name)(in_place, out=in_place, **options)
    assert_close(in_place, y.detach())
    if name != "identity":
        arrays = (in_place, dy) if name in ("sigmoid", "tanh") else (dy, x)
        dx = getattr(ops, f"{name}_backward")(*arrays, **options)
        assert_close(dx, torch.autograd.grad(y, tensor, torch.tensor(dy))[0])
    check_gradients(lambda x: getattr(ops, name)(x, **options), dy * 3)


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "silu", "gelu", "fast_gelu", "elu"])
def test_huge_inputs_overflow_nothing(name):
    x = np.array([-1e30, -200, 200, 1e30], np.float32)
    y, dx = run(with_gradients(getattr(ops, name)), x, np.ones_like(x))
    low = {"tanh": -1, "elu": -1}.get(name, 0)
    saturates = name in ("sigmoid", "tanh")
    np.testing.assert_array_equal(y, [low, low, *([1, 1] if saturates else x[2:])])
    np.testing.assert_array_equal(dx, [0, 0, not saturates, not saturates])


@pytest.mark.parametrize("before", [0, 16, 31])
def test_relu_of_special_values_alone_fused_and_in_a_tail(target, before):
    x = np.array([1.0] * before + [np.nan, np.inf, -np.inf], np.float32)
    one = np.ones((1, 1), np.float32)
    fused = run(lambda x: ops.relu(ops.matmul(one, ops.reshape(x, (1, -1)))), x)[0]
    for y in ops.relu(x), fused:
        np.testing.assert_array_equal(y[before:], [np.nan, np.inf, 0])
    np.testing.assert_array_equal(ops.relu(x, propagate_nan=False)[before:], [0, np.inf, 0])


@pytest.mark.parametrize("width", [5, 9, 17, 33])
def test_a_tail_of_one_lane_through_a_selection(target, width):
    x, w = normal(0, (1, 3), (3, width))
    y = x.astype(np.float64) @ w
    assert_close(run(lambda x, w: ops.leaky_relu(x @ w) + x @ w, x, w), np.maximum(y, y / 100) + y)


@given(seed=seeds, dtype=float_types, layout=layouts, rank=st.integers(0, 3))
def test_prelu_and_threshold_match_the_oracle(target, seed, dtype, layout, rank):
    shape = (5, random.Random(seed).choice([2, 16, 21]), 3, 7)
    x, dy = normal(seed, shape, shape, dtype=dtype)
    own = (shape[1:], shape[1:2], shape[1:2], ())[rank]
    p, q, t = normal(seed + 1, own, own, own, dtype=parameter_type(x) if seed % 2 else dtype)
    wide, grad = x.astype(np.float64), dy.astype(np.float64)
    big_p, big_q, big_t = (
        a.astype(np.float64).reshape(own + (1,) * (3 - len(own))) for a in (p, q, t)
    )

    def summed(terms):
        return terms.sum((0, *range(1 + len(own), 4)))

    results = run(with_gradients(ops.prelu), laid_out(x, layout), p, dy)
    slope = np.where(wide > 0, 1, big_p)
    for actual, exact in zip(
        results, (wide * slope, grad * slope, summed(grad * wide * (wide <= 0))), strict=True
    ):
        assert_close(actual, exact)
    np.testing.assert_array_equal(ops.prelu_backward(dy, x, p)[0], results[1])
    over = wide > big_t
    slope = np.where(over, big_p, big_q)
    assert_close(run(ops.threshold, laid_out(x, layout), p, q, t), wide * slope)
    expected = grad * slope, summed(grad * wide * over), summed(grad * wide * ~over), summed(grad)
    for actual, exact in zip(run(ops.threshold_backward, dy, x, p, q, t), expected, strict=True):
        assert_close(actual, exact)


def test_learned_activations_pass_finite_differences_and_blend_their_parameters():
    x, dy, p, q, t = normal(0, (3, 4, 5), (3, 4, 5), 4, 4, 4, dtype="float64")
    check_gradients(ops.prelu, x, p)
    check_gradients(lambda x, p, q: ops.threshold(x, p, q, t), x, p, q)
    assert_close(ops.prelu(x, p), F.prelu(torch.tensor(x), torch.tensor(p)))
    dx, dp = ops.prelu_backward(dy, x, p)
    total = q.copy()
    scaled, _ = ops.prelu_backward(
        dy, x, p, out=(None, total), blend=(2, 0), parameter_blend=(1, 1)
    )
    assert_close(scaled, 2 * dx)
    assert_close(total, q + dp)


def test_bad_arguments_are_refused():
    x = normal(0, (2, 3))
    for attempt, message in [
        (lambda: ops.relu(np.arange(3)), "relu: x is int64; it must be a float type"),
        (lambda: ops.leaky_relu(x, slope=np.nan), "slope is nan; it must be finite"),
        (lambda: ops.relu_backward(x[0], x), r"dy has shape \(3,\); it must be \(2, 3\)"),
        (lambda: ops.gelu(x, approximate="sigmoid"), "approximate is 'sigmoid'"),
        (lambda: ops.clipped_relu(x, ceiling=-1), "ceiling is -1"),
        (lambda: ops.prelu(x, x[0, :2]), r"slope has shape \(2,\)"),
        (lambda: ops.prelu(x, np.ones(3)), "slope is float64 but x is float32"),
    ]:
        with pytest.raises(plait.InvalidArgument, match=message):
            attempt()
