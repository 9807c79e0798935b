import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait import ops
from tests.reference import operators, pointwise
from tests.support import (
    assert_close,
    check_gradients,
    float_types,
    laid_out,
    layouts,
    normal,
    parameter_type,
    run,
    seeds,
)


def check(x, *, layout="row_major", mode="spatial", stats=None):
    kept = x.shape[1:] if mode == "per_activation" else x.shape[1:2]
    scale, bias = normal(1, kept, kept, dtype=parameter_type(x))
    dy = normal(2, x.shape, dtype=x.dtype)

    def both(x, scale, bias, dy):
        (y, used), pullback = plait.vjp(
            lambda *a: ops.batch_norm(*a, mode=mode, stats=stats), x, scale, bias
        )
        zeros = np.zeros(kept, scale.dtype)
        return y, *used, *pullback((dy, (zeros, zeros)))

    results = run(both, laid_out(x, layout), scale, bias, laid_out(dy, layout))
    per_activation = mode == "per_activation"
    exact = pointwise.batch_norm(x, scale, bias, dy, per_activation=per_activation, stats=stats)
    for actual, expected in zip(results, exact, strict=True):
        assert_close(actual, expected)


@given(
    seed=seeds,
    dtype=float_types,
    layout=layouts,
    mode=st.sampled_from(["spatial", "per_activation", "spatial_persistent"]),
)
def test_both_passes_match_the_oracle(target, seed, dtype, layout, mode):
    r = random.Random(seed)
    maps = [r.randint(1, 12) for _ in range(r.randint(0, 3))]
    x = normal(seed, (r.randint(5, 9), r.choice([1, 3, 16, 19, 70]), *maps), dtype=dtype)
    check(x + x.dtype.type(1), layout=layout, mode=mode)


@pytest.mark.large
@pytest.mark.parametrize("layout", ["row_major", "channels_last"])
def test_a_real_layer_with_a_mean_far_above_its_spread(layout):
    check(normal(0, (128, 32, 28, 28)) + np.float32(1e4), layout=layout)


@pytest.mark.large
@pytest.mark.parametrize("layout", ["row_major", "channels_last"])
def test_an_outlier_in_the_first_place(layout):
    x = np.full((16, 16, 50, 50), 0.1, np.float32)
    x[0, :, 0, 0] = 1234.567
    check(x, layout=layout)


@pytest.mark.cpu_only
def test_a_large_channels_first_gradient_goes_group_by_group():
    x, dy, scale = normal(0, (8, 70, 45, 45), (8, 70, 45, 45), 70)

    def backward(x, dy, scale, mean, variance):
        return ops.batch_norm_backward(x, dy, scale, (mean, variance))

    arrays = x, dy, scale, *ops.batch_norm_statistics(x)
    assert plait.plan(backward, *arrays).explain().count("merge of") == 2
    for actual, exact in zip(
        run(backward, *arrays), pointwise.batch_norm(x, scale, scale, dy)[3:], strict=True
    ):
        assert_close(actual, exact)


def test_given_statistics_are_used():
    mean, deviation = normal(2, (7,), (7,))
    check(normal(0, (3, 7, 5, 4)), stats=(mean, deviation**2))


def test_an_alternating_and_a_constant_channel():
    x = np.stack([np.tile([9999, 10001], 32), np.full(64, 3.3)], 1).astype(np.float32)
    y, stats = ops.batch_norm(x, np.ones(2, np.float32), np.zeros(2, np.float32))
    assert stats.variance.tolist() == [1, 0]
    assert not y[:, 1].any()


@pytest.mark.parametrize("frozen", [False, True])
def test_public_passes_match_pytorch(frozen):
    x, scale, bias, dy = normal(0, (4, 6, 5, 5), (6,), (6,), (4, 6, 5, 5), dtype="float64")
    stored = (bias * 0.5, scale**2) if frozen else None
    y, stats = ops.batch_norm(x, scale, bias, eps=1e-3, stats=stored)
    tensors = [torch.tensor(a, requires_grad=True) for a in (x, scale, bias)]
    running = map(torch.tensor, stored) if frozen else (None, None)
    exact = torch.nn.functional.batch_norm(tensors[0], *running, *tensors[1:], not frozen, eps=1e-3)
    assert_close(y, exact.detach())
    gradients = ops.batch_norm_backward(x, dy, scale, stats, eps=1e-3, frozen=frozen)
    for actual, expected in zip(
        gradients, torch.autograd.grad(exact, tensors, torch.tensor(dy)), strict=True
    ):
        assert_close(actual, expected)


def test_gradients_pass_finite_differences_through_the_statistics_too():
    x, scale, bias = normal(0, (4, 3, 5), (3,), (3,), dtype="float64")
    check_gradients(lambda *a: ops.batch_norm(*a)[0], x, scale, bias)
    check_gradients(lambda x: ops.multiply(*ops.batch_norm(x, scale, bias)[1]), x)
    check_gradients(lambda m, v: ops.batch_norm(x, scale, bias, stats=(m, v))[0], bias, scale**2)


@pytest.mark.parametrize(
    ("x", "scale", "options", "message"),
    [
        ((2, 3, 4), (4,), {}, r"scale has shape \(4,\); it must be \(3,\)"),
        ((3,), (3,), {}, r"must be \(N, C, ...\)"),
        ((0, 3), (3,), {}, "an empty batch has no statistics"),
        ((2, 3), (3,), {"eps": -1}, "eps is -1"),
        ((2, 3), (3,), {"mode": "layer"}, "mode is 'layer'"),
        ((2, 3), (3,), {"stats": 1.0}, "stats must be a pair"),
    ],
)
def test_bad_arguments_are_refused(x, scale, options, message):
    with pytest.raises(plait.InvalidArgument, match=f"batch_norm: .*{message}"):
        ops.batch_norm(*normal(0, x, scale, scale), **options)


@given(
    seed=seeds,
    dtype=float_types,
    layout=layouts,
    activation=st.sampled_from(["relu", "silu", "tanh"]),
)
def test_the_fused_forms_match_the_oracle(target, seed, dtype, layout, activation):
    shape = (5, 21, 4, 3)
    x, z, dy = (laid_out(a, layout) for a in normal(seed, shape, shape, shape, dtype=dtype))
    scale, bias = normal(seed + 1, 21, 21, dtype=parameter_type(x))

    def both(x, z, dy):
        options = {"residual": z if seed % 2 else None, "activation": activation}
        y, stats = ops.batch_norm(x, scale, bias, **options)
        return y, *ops.batch_norm_backward(x, dy, scale, stats, bias=bias, **options)

    inner = pointwise.batch_norm(x, scale, bias, dy)[0] + seed % 2 * z.astype(np.float64)
    y, slope = operators.activation(activation, inner)
    dz = slope * dy.astype(np.float64)
    expected = y, *pointwise.batch_norm(x, scale, bias, dz)[3:], *[dz] * (seed % 2)
    for actual, exact in zip(run(both, x, z, dy), expected, strict=True):
        assert_close(actual, exact)


def test_parameters_of_16_bit_data_are_float32():
    x, scale = normal(0, (2, 3), 3, dtype="float16")
    with pytest.raises(
        plait.InvalidArgument, match="scale is float16; for float16 data it must be float32"
    ):
        ops.batch_norm(x, scale, scale)
