import numpy as np
import pytest
import torch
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

F = torch.nn.functional
LOSSES = [
    ("mse", {}, F.mse_loss),
    ("huber", {"delta": 0.7}, lambda y, t: F.huber_loss(y, t, delta=0.7)),
    ("binary_cross_entropy", {}, F.binary_cross_entropy_with_logits),
    ("gan_loss", {}, lambda y, t: (t * F.softplus(-y) + (1 - t) * F.softplus(y)).mean()),
    ("gan_loss", {"kind": "least_squares"}, F.mse_loss),
    ("gan_loss", {"kind": "hinge"}, lambda y, t: torch.where(t > 0, 1 - y, 1 + y).relu().mean()),
    (
        "gan_loss",
        {"kind": "hinge", "generator": True},
        lambda y, t: torch.where(t > 0, -y, y).mean(),
    ),
]


@pytest.mark.parametrize(("name", "options", "peer"), LOSSES)
@given(seed=seeds, dtype=float_types, layout=layouts)
@pytest.mark.slow_in_triton
def test_losses_and_their_gradients_match_pytorch(name, options, peer, seed, dtype, layout):
    shape = tuple(np.random.default_rng(seed).integers(2, 20, 1 + seed % 3))
    y, t = normal(seed, shape, shape, dtype=dtype)
    t = t if name in ("mse", "huber") else (y + t / 2 > 0).astype(dtype)

    def both(y, t):
        return [getattr(ops, f)(y, t, **options) for f in (name, f"{name}_backward")]

    loss, grad = run(both, laid_out(y, layout), t)
    leaf = torch.tensor(y.astype(float), requires_grad=True)
    exact = peer(leaf, torch.tensor(t.astype(float)))
    assert_close(loss, exact.detach())
    assert_close(grad, torch.autograd.grad(exact, leaf)[0])


@pytest.mark.parametrize(("name", "options"), [row[:2] for row in LOSSES])
def test_gradients_of_output_and_target_pass_finite_differences(name, options):
    arrays = normal(0, (5, 7), (5, 7), dtype="float64")
    check_gradients(lambda y, t: getattr(ops, name)(y, t, **options), *arrays)


def test_confident_logits_keep_their_digits_and_wrong_ones_stay_finite():
    y, right = np.array([30, -30], np.float32), np.array([1, 0])
    assert ops.binary_cross_entropy(y, right) == pytest.approx(np.exp(-30), rel=1e-5, abs=0)
    assert_close(ops.binary_cross_entropy_backward(y, right), np.exp(-30) * np.array([-0.5, 0.5]))
    assert ops.binary_cross_entropy(y * 1e6, 1 - right) == 3e7


@pytest.mark.parametrize(("name", "options"), [row[:2] for row in LOSSES])
def test_a_nan_output_gives_a_nan_loss(name, options):
    assert np.isnan(getattr(ops, name)(np.array([np.nan, 1]), np.ones(2), **options))


def test_bad_arguments_are_refused():
    y = normal(0, (4, 1))
    for attempt, message in [
        (lambda: ops.mse(y, y[:, 0]), r"the target has shape \(4,\); it must be \(4, 1\)"),
        (lambda: ops.mse(y, y.astype(float)), "target is float64 but output is float32"),
        (lambda: ops.mse(y[:0], y[:0]), "an empty batch"),
        (lambda: ops.huber(y, y, delta=0), "delta is 0; it must be above 0"),
        (lambda: ops.gan_loss(y, y, kind="wasserstein"), "kind is 'wasserstein'"),
    ]:
        with pytest.raises(plait.InvalidArgument, match=message):
            attempt()
