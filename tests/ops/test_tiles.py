import itertools
import random

import numpy as np
import pytest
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
    with_gradients,
)


def corners(size, tile, stride):
    starts = [0]
    while starts[-1] + tile < size and starts[-1] + stride < size:
        starts.append(starts[-1] + stride)
    return starts


@given(seed=seeds, dtype=float_types, layout=layouts)
def test_tiles_are_cut_in_order_and_added_back(target, seed, dtype, layout):
    r = random.Random(seed)
    shape = (r.randint(1, 3), r.choice([1, 3, 20]), r.randint(1, 11), r.randint(1, 11))
    (h, w), stride = r.choices(range(1, 6), k=2), r.choices(range(1, 6), k=2)
    places = list(itertools.product(range(shape[0]), *map(corners, shape[2:], (h, w), stride)))
    x, dy = normal(seed, shape, (len(places), shape[1], h, w), dtype=dtype)
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (0, h), (0, w)])
    total = np.zeros_like(padded)
    for tile, (b, i, j) in zip(dy, places, strict=True):
        total[b, :, i : i + h, j : j + w] += tile.astype(np.float64)
    y, dx = run(
        with_gradients(lambda x: ops.space_to_batch(x, (h, w), stride=stride)),
        laid_out(x, layout),
        dy,
    )
    assert_close(y, [padded[b, :, i : i + h, j : j + w] for b, i, j in places], 0)
    assert_close(dx, total[:, :, : shape[2], : shape[3]])
    np.testing.assert_array_equal(ops.batch_to_space(dy, shape, stride=stride), dx)


def test_gradients_pass_finite_differences():
    x, tiles = normal(0, (2, 3, 5, 6), (12, 3, 3, 3), dtype="float64")
    check_gradients(lambda x: ops.space_to_batch(x, 3, stride=2), x)
    check_gradients(lambda t: ops.batch_to_space(t, x.shape, stride=2), tiles)


def test_the_wrong_number_of_tiles_is_refused():
    with pytest.raises(plait.InvalidArgument, match=r"batch_to_space: .* must be \(8, 3, 2, 2\)"):
        ops.batch_to_space(normal(0, (7, 3, 2, 2)), (2, 3, 4, 4))
