import numpy as np
import pytest

import plait
from plait import ops
from tests.support import LAYOUTS, check_gradients, laid_out, normal, run


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reshape_and_transpose_follow_the_logical_order(layout):
    x = laid_out(normal(0, (2, 20, 3, 7)), layout)
    np.testing.assert_array_equal(run(lambda x: ops.reshape(x, (2, -1)), x), x.reshape(2, -1))
    np.testing.assert_array_equal(ops.transpose(x, (0, -1, 1, 2)), x.transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(ops.transpose(x), x.T)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "uint64", "float64"])
def test_cast_to_float(dtype):
    x = np.arange(-20, 300).astype(dtype)
    np.testing.assert_array_equal(run(lambda x: ops.cast(x, "float32"), x), x.astype(np.float32))


def test_gradients_pass_finite_differences():
    x = normal(0, (2, 3, 4), dtype="float64")
    check_gradients(lambda x: ops.reshape(ops.transpose(x, (1, 2, 0)), (6, 4)), x)


def test_bad_arguments_are_refused():
    x = normal(0, (2, 3))
    with pytest.raises(plait.InvalidArgument, match=r"6 elements and cannot become \(4,\)"):
        ops.reshape(x, (4,))
    with pytest.raises(plait.InvalidArgument, match="no size for -1"):
        ops.reshape(x, (4, -1))
    with pytest.raises(plait.InvalidArgument, match="must name each axis"):
        ops.transpose(x, (0, 0))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_conversions_are_exact_for_every_value_and_every_tie(target, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        wide = every.astype(np.float32)
        np.testing.assert_array_equal(run(lambda x: ops.cast(x, "float32"), every), wide)
        steps = np.unique(wide[np.isfinite(wide)]).astype(np.float64)
        ties = ((steps[1:] + steps[:-1]) / 2).astype(np.float32)
        x = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        x = np.append(x, np.array([65519.9, 65520, 3.4e38], np.float32))
        narrow = run(lambda x: ops.cast(x, dtype), x)
        np.testing.assert_array_equal(narrow.astype(np.float32), x.astype(dtype).astype(np.float32))
    # Just above a tie: rounding to float32 on the way would land on the tie, and then go down.
    spacing = 2.0 ** (-10 if dtype == "float16" else -7)
    assert float(ops.cast(np.array(1 + spacing / 2 + 1e-12), dtype)) == 1 + spacing


def test_a_change_of_layout_keeps_the_values():
    x = normal(0, (2, 20, 3, 7))
    last = ops.to_layout(x, "channels_last")
    assert last.transpose(0, 2, 3, 1).flags.c_contiguous
    first = plait.plan(lambda x: ops.to_layout(ops.relu(x), "channels_first"), last)(last)
    assert first.flags.c_contiguous
    np.testing.assert_array_equal([last, first], [x, np.maximum(x, 0)])
