import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait import ops
from tests.ops.test_packed import random_bytes, rounded
from tests.reference import windows
from tests.support import assert_close, laid_out, layouts, normal, run, seeds


@given(seed=seeds, dtype=st.sampled_from(["int8", "uint8", "int16"]), layout=layouts)
def test_both_directions_match_their_formulas(seed, dtype, layout):
    x, scale = (
        laid_out(normal(seed, (3, 19, 5)) * 99, layout),
        np.float32(2 ** -(np.arange(19) % 3.0)),
    )
    point = np.arange(19).astype(dtype)

    def both(x, scale, point):
        integers = ops.quantize(x, scale, point, dtype=dtype)
        return integers, ops.dequantize(integers, scale, point), ops.quantize(x, 0.5, dtype=dtype)

    integers, floats, plain = run(both, x, scale, point)
    exact = rounded(np.rint(x / scale[:, None]) + point[:, None], dtype)
    np.testing.assert_array_equal(integers, exact, strict=True)
    assert_close(floats, (exact.astype(float) - point[:, None]) * scale[:, None], 0)
    np.testing.assert_array_equal(plain, rounded(2 * x, dtype), strict=True)


def test_ties_round_to_even_and_the_rest_saturates():
    x = np.float32([0.5, 1.5, -2.5, 1e30, -np.inf, np.nan])
    assert ops.quantize(x, 1).tolist() == [0, 2, -2, 127, -128, -128]


@pytest.mark.parametrize(
    ("activation", "dtype"), [(None, "int8"), ("relu", "int8"), ("clipped_relu", "uint8")]
)
def test_a_layer_between_them_runs_on_integers(activation, dtype):
    x, w = random_bytes(0, (2, 8, 6, 6), "uint8"), random_bytes(1, (20, 8, 3, 3), "int8")
    skip, scales, bias = (
        random_bytes(2, (2, 20, 4, 4), "int8"),
        np.linspace(1, 2, 20, dtype="f4") / 999,
        normal(0, 20),
    )

    def layer(x, w, skip, scales, bias):
        y = ops.conv(ops.dequantize(x, 0.02), ops.dequantize(w, scales, axis=0), bias)
        y += ops.dequantize(skip, 0.03)
        y = ops.quantize(getattr(ops, activation or "identity")(y), 0.04, dtype=dtype)
        return ops.quantize(ops.max_pool(ops.dequantize(y, 0.04), 2), 0.04, dtype=dtype)

    sums = windows.conv(x, w, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1))
    y = sums * 0.02 * scales[:, None, None] + bias[:, None, None] + skip * 0.03
    y = y.clip(0 if activation else None, 6 if activation == "clipped_relu" else np.inf)
    exact = rounded(y / 0.04, dtype).reshape(2, 20, 2, 2, 2, 2).max((3, 5))
    np.testing.assert_array_equal(run(layer, x, w, skip, scales, bias), exact, strict=True)
    steps = plait.plan(layer, x, w, skip, scales, bias).executable.program.steps
    assert {step.task.operands[0].dtype.kind for step in steps if step.task.op} <= {"u", "i"}


@pytest.mark.parametrize("axis", [0, 1])
def test_a_product_is_right_whichever_axis_has_the_scales(axis):
    a, b, scales = (
        random_bytes(0, (2, 5, 9), "int8"),
        random_bytes(1, (9, 9), "int8"),
        normal(0, 9) ** 2,
    )
    found = run(
        lambda a, b, s: ops.dequantize(a, 0.5) @ ops.dequantize(b, s, axis=axis), a, b, scales
    )
    assert_close(found, (a * 0.5) @ (b * np.expand_dims(scales, 1 - axis).astype(float)))


def test_bad_arguments_are_refused():
    x, q = np.ones((2, 3), np.float32), np.ones((2, 3), np.int8)
    for attempt, message in [
        (lambda: ops.quantize(q, 1), "must be a float"),
        (lambda: ops.dequantize(q, -x[0]), "must be positive"),
        (lambda: ops.quantize(x, 0), "scale is 0"),
        (lambda: ops.quantize(x, x[:, 0]), "along axis 1"),
        (lambda: ops.quantize(x, x[0].astype(float)), "must be float32"),
        (lambda: ops.quantize(x, 1, dtype="int32"), "8 or 16 bits"),
        (lambda: ops.quantize(x, x[0], axis=2), "axis is 2"),
        (lambda: ops.dequantize(x, 1), "x is float32"),
        (lambda: ops.dequantize(q, 1, np.zeros((), np.uint8)), "must be int8"),
    ]:
        with pytest.raises(plait.InvalidArgument, match=message):
            attempt()
