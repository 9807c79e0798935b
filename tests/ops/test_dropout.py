import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait import ops
from tests.reference import pointwise
from tests.support import assert_close, float_types, laid_out, layouts, normal, run, with_gradients

words = st.integers(0, 2**64 - 1)


def test_the_oracle_gives_the_published_answers():
    """From the known-answer file of Random123."""
    assert pointwise.threefry(0, 0) == (0x9D1C5EC6, 0x8BD50731)
    assert pointwise.threefry(0, 0, rounds=20) == (0x6B200159, 0x99BA4EFE)


@given(
    shape=st.lists(st.integers(1, 20), min_size=1, max_size=4).map(tuple),
    dtype=float_types,
    layout=layouts,
    keep=st.sampled_from([0.1, 0.5, 0.9, 1]),
    seed=words,
    offset=words,
)
def test_the_mask_depends_on_seed_offset_and_position_alone(
    target, shape, dtype, layout, keep, seed, offset
):
    x, dy = normal(0, shape, shape, dtype=dtype)
    options = {"keep": keep, "seed": seed, "offset": offset}
    y, dx = run(with_gradients(lambda x: ops.dropout(x, **options)), laid_out(x, layout), dy)
    factor = pointwise.dropout_mask(shape, keep, seed, offset) / keep
    assert_close(y, x * factor)
    assert_close(dx, dy * factor)
    np.testing.assert_array_equal(ops.dropout_backward(dy, **options), dx)


@pytest.mark.parametrize("mask_stride", [(1, 0, 0), (0, 1, 1), (0, 0, 0)])
def test_a_mask_stride_of_zero_shares_the_mask(mask_stride):
    x = laid_out(np.ones((9, 20, 5, 6), np.float32), "channels_last")
    y = ops.dropout(x, keep=0.5, seed=1, mask_stride=mask_stride)
    shape = np.where([1, *mask_stride], x.shape, 1)
    expected = np.broadcast_to(2 * pointwise.dropout_mask(shape, 0.5, 1, 0), x.shape)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.large
def test_masks_are_fair_and_unrelated():
    x = np.ones(1_000_000, np.float32)
    a, b, c = (ops.dropout(x, keep=0.3, seed=s, offset=o) > 0 for s, o in [(0, 0), (0, 1), (1, 0)])
    assert abs(a.mean() - 0.3) < 0.002
    for first, second in (a, b), (a, c), (b, c), (a[1:], a[:-1]):
        assert abs(np.corrcoef(first, second)[0, 1]) < 0.005


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 0}, "keep is 0; it must be above 0 and at most 1"),
        ({"keep": 1.5}, "keep is 1.5"),
        ({"seed": -1}, "seed is -1"),
        ({"mask_stride": (1, 1)}, "one entry for each axis after the first"),
        ({"mask_stride": (2,)}, "mask_stride is 2"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(plait.InvalidArgument, match=f"dropout: .*{message}"):
        ops.dropout(normal(0, (2, 3)), **{"keep": 0.5, "seed": 0} | options)
