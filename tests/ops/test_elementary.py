import math

import numpy as np
import pytest
import torch

import plait
from plait import ops
from tests.support import TOLERANCE, assert_close, check_gradients, normal, run, with_gradients

ORACLES = {
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "absolute": np.abs,
    "rsqrt": lambda x: x**-0.5,
    "sin": np.sin,
    "cos": np.cos,
    "floor": np.floor,
    "erf": np.vectorize(math.erf),
}


@pytest.mark.parametrize("name", ORACLES)
@pytest.mark.parametrize(
    "dtype", [pytest.param(t, marks=[pytest.mark.full] * (t != "float32")) for t in TOLERANCE]
)
def test_functions_of_one_input(name, dtype):
    x = np.linspace(0.1 if name in ("sqrt", "log", "rsqrt") else -3.1, 5.1, 100).astype(dtype)
    y, dx = run(with_gradients(getattr(ops, name)), x, x)
    leaf = torch.tensor(x.astype(float), requires_grad=True)
    assert_close(y, ORACLES[name](x.astype(float)))
    assert_close(dx, torch.autograd.grad(getattr(torch, name)(leaf), leaf, leaf.detach())[0])


@pytest.mark.slow_in_triton
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sine_and_cosine_are_accurate_at_every_size(dtype):
    info = np.finfo(dtype)
    sizes = np.exp2(np.linspace(info.minexp, info.maxexp - 0.01, 20_000))
    x = np.concatenate([sizes, -sizes, np.arange(2000) * (math.pi / 2)]).astype(dtype)
    for name in "sin", "cos":
        exact = np.vectorize(getattr(math, name))(x.astype(float))
        np.testing.assert_allclose(getattr(ops, name)(x), exact, 2 * info.eps)
    assert np.isnan(ops.sin(np.array([np.inf, -np.inf, np.nan], dtype))).all()
    assert np.signbit(ops.sin(np.array([-0.0, 0.0], dtype))).tolist() == [True, False]


@pytest.mark.slow_in_triton
def test_power_has_pytorchs_special_cases():
    values = [-np.inf, -2, -1, -0.5, -0.0, 0, 0.5, 1, 3, np.inf, np.nan]
    a, b = np.array(values)[:, None], np.array(values)
    np.testing.assert_allclose(ops.power(a, b), torch.tensor(a) ** torch.tensor(b), 1e-14)
    a, b = normal(0, (4, 5), 5, dtype="float64")
    check_gradients(ops.power, np.abs(a), b)
    assert plait.vjp(lambda x: x**0.0, np.zeros(1))[1](np.ones(1))[0] == 0


@pytest.mark.parametrize(
    "order",
    [
        2,
        np.float32("inf"),
        *(pytest.param(p, marks=pytest.mark.full) for p in (0, 0.5, 1, 3, -1, -math.inf)),
    ],
)
def test_vector_norms_are_pytorchs(order):
    x, dy = normal(0, (4, 5, 6), (1, 5, 1), dtype="float64")
    x[0, 0, :2], x[:, 1], x[0, 2, 0] = (9, -9), 0, 0
    leaf = torch.tensor(x, requires_grad=True)
    theirs = torch.linalg.vector_norm(leaf, float(order), (0, 2), keepdim=True)
    (exact,) = torch.autograd.grad(theirs, leaf, torch.tensor(dy), materialize_grads=True)
    norm = with_gradients(lambda x: ops.vector_norm(x, order=order, axes=(0, -1), keepdims=True))
    y, dx = run(norm, x, dy)
    assert_close(y, theirs.detach())
    assert_close(dx, exact)
