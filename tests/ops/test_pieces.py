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
    kernels,
    laid_out,
    layouts,
    normal,
    run,
    seeds,
    with_gradients,
)


@given(seed=seeds, dtype=float_types, layout=layouts)
def test_slices_and_their_gradients_match_numpy(target, seed, dtype, layout):
    r = random.Random(seed)
    shape = r.choices([1, 4, 9, 35], k=r.randint(1, 3))
    ends = [None, None, -3, 1, 7]
    index = [
        r.choice([slice(r.choice(ends), r.choice(ends), r.choice([1, 1, 2, -1, -3, 8])), -1])
        for _ in shape
    ]
    index.insert(r.randint(0, len(index)), r.choice([None, ...]))
    x, index = normal(seed, shape, dtype=dtype), tuple(index)
    dy, expected = normal(seed + 1, np.shape(x[index]), dtype=dtype), np.zeros_like(x)
    expected[index] = dy
    y, dx = run(with_gradients(lambda x: x[index]), laid_out(x, layout), dy)
    assert_close(y, x[index], 0)
    assert_close(dx, expected, 0)
    assert_close(ops.slice_backward(dy, shape, index), expected, 0)


@given(seed=seeds, dtype=float_types, layout=layouts)
def test_concat_split_and_pad_match_numpy(target, seed, dtype, layout):
    r = random.Random(seed)
    widths = r.choices([0, 1, 3, 16, 19], k=r.randint(2, 4))
    parts = normal(seed, *[(2, width, 3, 5) for width in widths], dtype=dtype)
    whole = run(lambda *parts: ops.concat(parts), laid_out(parts[0], layout), *parts[1:])
    assert_close(whole, np.concatenate(parts, 1), 0)
    for actual, exact in zip(run(lambda x: ops.split(x, widths), whole), parts, strict=True):
        assert_close(actual, exact, 0)
    padding = [(r.randint(0, 2), r.randint(0, 20)) for _ in range(2)]
    padded = run(lambda x: ops.pad(x, padding, value=-1.5), laid_out(whole, layout))
    assert_close(
        padded, np.pad(whole.astype(float), [(0, 0), (0, 0), *padding], constant_values=-1.5), 0
    )


def test_the_last_part_of_a_split_takes_the_remainder():
    assert [part.shape[1] for part in ops.split(normal(0, (2, 11)), 3)] == [3, 3, 5]


def test_branches_are_written_straight_into_their_concat():
    def branches(x, w):
        return ops.concat(
            [ops.relu(ops.conv(x, w, padding=d, dilation=d)) for d in (1, 2)] + [x * 2]
        )

    x, w = normal(0, (2, 16, 6, 6), (8, 16, 3, 3), dtype="float64")
    x = laid_out(x, "channels_last")
    assert sorted(kernels(branches, x, w)) == [("conv", "relu"), ("conv", "relu"), ("multiply",)]
    assert_close(run(branches, x, w), branches(x, w), 0)


def test_nested_repeated_and_reused_pieces():
    def function(x, concat):
        a = x * 2
        inner = concat([a, x, a])
        return concat([inner[:, ::-1] + 1, inner, a[:, 1:] * inner[:, :2]]) * 3, a

    x = normal(0, (4, 3))
    for actual, exact in zip(
        run(lambda x: function(x, ops.concat), x), function(x, np.hstack), strict=True
    ):
        np.testing.assert_array_equal(actual, exact)


@pytest.mark.parametrize(
    ("options", "from_a", "from_b"),
    [
        ({"every": 2}, [0, 2, 4, 6], [0, 2, 4, 6]),
        ({"every": 3, "start": 2}, [2, 5], [2, 5]),
        ({"every": 1, "start": 9}, [], []),
        ({"halves": ("first", "second")}, [0, 1, 2], [4, 5, 6]),
        ({"halves": ("second", "second")}, [4, 5, 6], [4, 5, 6]),
    ],
)
def test_swap(options, from_a, from_b):
    a, b = normal(0, (7, 3, 2), (7, 3, 2))
    new_a, new_b = a.copy(), b.copy()
    new_a[from_a], new_b[from_b] = b[from_b], a[from_a]
    np.testing.assert_array_equal(run(lambda a, b: ops.swap(a, b, **options), a, b), [new_a, new_b])


def test_gradients_pass_finite_differences():
    a, b = normal(0, (4, 5, 3), (4, 5, 3), dtype="float64")
    check_gradients(lambda a, b: ops.concat([a, ops.pad(b[:, :, 1:], [(0, 1)], value=2), a]), a, b)
    check_gradients(lambda a: ops.split(a, 2)[1], a)
    check_gradients(
        lambda a, b: ops.multiply(*ops.swap(a, b * b, halves=("first", "second"))), a, b
    )


def test_integers_are_moved_too():
    x = np.arange(24, dtype=np.int8).reshape(2, 3, 4)
    np.testing.assert_array_equal(
        ops.pad(ops.concat([x, x]), 1, value=-7),
        np.pad(np.hstack([x, x]), [(0, 0), (0, 0), (1, 1)], constant_values=-7),
    )


def test_bad_arguments_are_refused():
    x = normal(0, (2, 3, 4))
    for attempt, message in [
        (lambda: ops.slice(x, 2), "2 does not index axis 0"),
        (lambda: ops.slice(x, [0, 1]), "does not index axis 0"),
        (lambda: ops.slice(x, (0, 0, 0, 0)), "too many entries"),
        (lambda: ops.concat([x, x[:1]]), r"tensor 1 is float32 \(1, 3, 4\)"),
        (lambda: ops.concat([]), "at least one tensor"),
        (lambda: ops.split(x, 4), "parts is 4; it must be at most 3"),
        (lambda: ops.split(x, [1, 1]), "must add up"),
        (lambda: ops.pad(x.astype(np.uint8), 1, value=-1), "uint8 cannot hold"),
        (lambda: ops.swap(x, x), "either every or halves"),
        (lambda: ops.swap(x, x[:1], every=2), "must be alike"),
    ]:
        with pytest.raises(plait.InvalidArgument, match=message):
            attempt()


def test_a_sequence_gathered_by_hundreds_of_concats():
    def gather(x):
        whole = x[:, :1]
        for n in range(1, 400):
            whole = ops.concat([whole, x[:, n : n + 1]])
        return whole

    x = normal(0, (2, 400))
    np.testing.assert_array_equal(run(gather, x), x)


def test_a_fill_keeps_its_sign_and_every_digit():
    x = np.ones((1, 1, 1), np.float32)
    signs = [np.signbit(ops.pad(x, 1, value=v)[0, 0, 0]) for v in (-0.0, 0.0, np.float32(-np.inf))]
    assert signs == [True, False, True]
    with pytest.raises(plait.InvalidArgument, match="must be at most"):
        ops.pad(x.astype(np.int64), 1, value=2**53 + 1)
