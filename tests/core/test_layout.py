import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.core import layout
from plait.core.arrays import strides_of
from tests.support import laid_out, layouts

shapes = st.lists(st.integers(1, 4), max_size=4).map(tuple)


@settings(max_examples=300)
@given(shape=shapes, kind=layouts, data=st.data())
def test_reshaping_needs_a_copy_exactly_when_numpy_does(shape, kind, data):
    x = laid_out(np.arange(np.prod(shape, dtype=int)).reshape(shape), kind)
    sizes, left = [], x.size
    while left > 1:
        sizes.append(data.draw(st.sampled_from([n for n in range(2, left + 1) if left % n == 0])))
        left //= sizes[-1]
    new_shape = (1, *sizes)
    reshaped = x.reshape(new_shape)
    expected = strides_of(reshaped) if np.shares_memory(x, reshaped) else None
    assert layout.reshaped_strides(shape, strides_of(x), new_shape) == expected


@settings(max_examples=300)
@given(shape=shapes, data=st.data())
def test_no_overlap_goes_unnoticed(shape, data):
    strides = tuple(data.draw(st.integers(-6, 6)) for _ in shape)
    offsets = [np.dot(index, strides) for index in np.ndindex(*shape)]
    overlaps = layout.overlaps_itself(shape, layout.normalized(shape, strides))
    assert overlaps or len(set(offsets)) == len(offsets)


def test_axes_of_length_one_keep_their_place_in_the_order():
    assert layout.order_of(layout.dense_strides((1, 3, 4, 5), (0, 2, 3, 1))) == (0, 2, 3, 1)
    assert layout.order_of(layout.dense_strides((2, 1, 4, 5), (0, 2, 3, 1))) == (0, 1, 2, 3)
