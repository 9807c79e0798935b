import numpy as np
import pytest

from plait.core.arrays import address
from plait.core.dtypes import bfloat16


@pytest.mark.parametrize("dtype", ["uint8", "float64", bfloat16()])
def test_the_address_of_any_array_is_that_of_its_first_element(dtype):
    x = np.zeros((4, 6), dtype)
    for view in x, x.T, x[::-1, 2::2], x[1, 1, ...], x[:0], np.broadcast_to(x[2], (3, 6)):
        assert address(view) == view.ctypes.data
