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
