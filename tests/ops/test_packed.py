import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait import ops
from tests.ops.test_conv import problem
from tests.reference import windows
from tests.support import laid_out, layouts, normal, run, seeds

byte_types = st.sampled_from(["int8", "uint8"])


def random_bytes(seed, shape, dtype):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8).view(dtype)


def rounded(x, dtype):
    return np.clip(np.rint(x), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def packed(x, width):
    return np.ascontiguousarray(np.moveaxis(x.reshape(len(x), -1, width, *x.shape[2:]), 2, -1))


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@given(seed=seeds, dtype=byte_types, result=byte_types, layout=layouts)
def test_sums_are_exact_and_scaled_results_are_rounded_once(target, seed, dtype, result, layout):
    x, w, options = problem(seed)
    x, w = laid_out(random_bytes(seed, x, dtype), layout), random_bytes(seed + 1, w, "int8")
    scale, bias = normal(seed, len(w), len(w))
    scale, bias = scale / 2000, bias * 30

    def both(x, w, scale, bias):
        scaled = ops.conv(x, w, bias, scale=scale, dtype=result, activation="relu", **options)
        return ops.conv(x, w, **options), scaled

    sums, scaled = run(both, x, w, scale, bias)
    exact = windows.conv(x, w, **options)
    assert_same(sums, exact.astype(np.int32))
    expected = np.moveaxis(np.moveaxis(exact, 1, -1) * scale + bias, -1, 1)
    assert_same(scaled, rounded(np.maximum(expected, 0), result))


@pytest.mark.slow_in_triton
def test_a_sum_far_beyond_float32s_integers_is_exact():
    x, w = np.full((2, 7001, 3, 3), 255, np.uint8), np.full((20, 7001, 3, 3), -127, np.int8)
    assert (run(ops.conv, x, w) == -255 * 127 * 7001 * 9).all()


def test_ties_round_to_even_and_results_saturate():
    x = np.array([[[1, 3, 5, -1, -3, 127, -128]]], np.int8)
    w, scale = np.array([[[1]], [[4]]], np.int8), np.full(2, 0.5, np.float32)
    expected = [[0, 2, 2, 0, -2, 64, -64], [2, 6, 10, -2, -6, 127, -128]]
    assert ops.conv(x, w, scale=scale).tolist() == [expected]
    assert ops.cast(np.array([np.nan, -3, 2.5, 3.5, 1e9]), "uint8").tolist() == [0, 0, 2, 4, 255]


@given(seed=seeds, dtype=byte_types, width=st.sampled_from([4, 32]))
def test_packed_data_gives_the_packed_result(target, seed, dtype, width):
    r = random.Random(seed)
    x = random_bytes(seed, (2, width * r.randint(1, 3), r.randint(3, 9), r.randint(3, 9)), dtype)
    w, scale = (
        random_bytes(seed, (2 * width, x.shape[1], 3, 3), "int8"),
        np.full(2 * width, 1e-3, np.float32),
    )
    pool = {"window": (3, 2), "stride": (2, 1), "padding": ((1, 1), (0, 1)), "ceil_mode": False}

    def everything(plain, x):
        pooled = ops.max_pool(x, packed=True, **pool), ops.avg_pool(x, packed=True, **pool)
        return (
            ops.pack(plain, width),
            ops.conv(x, w, scale=scale, packed=True),
            *pooled,
            ops.unpack(x),
        )

    *results, unpacked = run(everything, x, packed(x, width))
    dy = np.zeros(windows.pooled_shape(x.shape, **pool))
    sums = windows.conv(x, w, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1))
    # The oracle's averages are sums of shares, which may miss an exact tie by rounding.
    pooled = (np.round(windows.pool(kind, x, dy, **pool)[0], 9) for kind in ("max", "avg"))
    for actual, exact in zip(results, (x, sums * float(scale[0]), *pooled), strict=True):
        assert_same(actual, packed(rounded(exact, dtype), width))
        assert actual.flags.c_contiguous
    assert_same(unpacked, x)


def test_bad_arguments_are_refused():
    x, w, one = (
        np.ones((1, 6, 4, 4), np.int8),
        np.ones((6, 6, 1, 1), np.int8),
        np.ones(6, np.float32),
    )
    for attempt, message in [
        (lambda: ops.conv(x, w.astype(np.uint8)), "takes int8 filters"),
        (lambda: ops.conv(x, w, one), "bias and activation need scale"),
        (lambda: ops.conv(x, w, scale=one, dtype="int16"), "must be int8 or uint8"),
        (lambda: ops.conv(x, w, blend=(2, 0)), "only float types"),
        (lambda: ops.conv(x.astype("f4"), w.astype("f4"), scale=one), "scale is for 8-bit data"),
        (lambda: ops.conv(*[np.ones((1, 70_000, 1), np.int8)] * 2), "length of an 8-bit sum"),
        (lambda: ops.conv_backward_data(w, x, x.shape), "must be a float type"),
        (lambda: ops.pack(x), "a multiple of 4"),
        (lambda: ops.pack(x, 3), "must be 4 or 32"),
        (lambda: ops.unpack(x[..., :3]), "V = 4 or 32"),
    ]:
        with pytest.raises(plait.InvalidArgument, match=message):
            attempt()
