"""Operators that depend on the order of elements: argmax, top_k and cumsum."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait import ops
from tests.reference import indexing
from tests.support import (
    TOLERANCE,
    assert_close,
    laid_out,
    layouts,
    normal,
    run,
    seeds,
    with_gradients,
)

TYPES = [*TOLERANCE, "bool", "int8", "uint8", "int32", "uint32", "int64", "uint64"]


def with_ties(seed, shape, dtype):
    """Few distinct values, the type's extremes among them."""
    if dtype in TOLERANCE:
        values = [-np.inf, -2.5, -0.0, 0.0, 1, 3, np.inf, np.nan]
    else:
        limits = np.iinfo("uint8" if dtype == "bool" else dtype)
        values = [limits.min, limits.min + 1, 0, 1, 2, limits.max - 1, limits.max]
    return np.random.default_rng(seed).choice(np.array(values, dtype), shape)


def check_top_k(x, k, axis, largest):
    values, indices = run(lambda x: ops.top_k(x, k, axis=axis, largest=largest), x)
    np.testing.assert_array_equal(indices, indexing.top_k(x, k, axis, largest))
    np.testing.assert_array_equal(
        values.astype(float), np.take_along_axis(x, indices, axis).astype(float)
    )


def check_cumsum(x, axis):
    if x.dtype.name not in TOLERANCE:
        exact = x.astype(np.int64).cumsum(axis)
        np.testing.assert_array_equal(
            run(lambda x: ops.cumsum(x, axis=axis), x), exact, strict=True
        )
        return
    x[...], dy = normal(0, x.shape, x.shape, dtype=x.dtype)
    y, dx = run(with_gradients(lambda x: ops.cumsum(x, axis=axis)), x, dy)
    assert_close(y, x.astype(float).cumsum(axis))
    assert_close(dx, np.flip(np.flip(dy.astype(float), axis).cumsum(axis), axis))


@pytest.mark.full
@given(seed=seeds, dtype=st.sampled_from(TYPES), layout=layouts)
def test_all_match_the_oracles(target, seed, dtype, layout):
    r = random.Random(seed)
    shape = r.choices([1, 3, 18, 70 if target == "cuda" else 333], k=r.randint(1, 2))
    x, axis = laid_out(with_ties(seed, shape, dtype), layout), r.randrange(len(shape))
    k = min(r.choice([0, 1, 3, 9, 20, 999]), shape[axis])
    check_top_k(x, k, axis, r.random() < 0.5)
    exact = x.astype(float) if dtype in TOLERANCE else x
    found = run(lambda x: (x.argmax(axis), x.argmin(), x.max(axis), x.min(axis)), x)
    for ours, name, own in zip(
        found, ("argmax", "argmin", "max", "min"), (axis, None, axis, axis), strict=True
    ):
        np.testing.assert_array_equal(
            ours.astype(exact.dtype) if name[0] == "m" else ours, getattr(exact, name)(own)
        )
    check_cumsum(x, axis)


@pytest.mark.parametrize(("dtype", "k"), [("float32", 2), ("float64", 11)])
def test_top_k_one_by_one_and_by_merging(dtype, k):
    check_top_k(with_ties(0, (3, 21), dtype), k, 1, dtype == "float32")


@pytest.mark.slow_in_triton
def test_top_k_and_its_gradient_are_pytorchs():
    x, dy = normal(0, (21, 3), (2, 3))
    leaf = torch.tensor(x, requires_grad=True)
    values, indices = leaf.topk(2, 0)
    y, pullback = plait.vjp(lambda x: ops.top_k(x, 2, axis=0)[0], x)
    assert indexing.top_k(x, 2, 0, True).tolist() == indices.tolist()
    assert_close(y, values.detach(), 0)
    assert_close(pullback(dy)[0], torch.autograd.grad(values, leaf, torch.tensor(dy))[0], 0)


def test_cumsum_along_and_across_vectors():
    check_cumsum(np.empty((3, 41), np.float32), 1)
    check_cumsum(with_ties(0, (35, 19), "bool"), 0)


@pytest.mark.large
def test_a_long_cumsum_does_not_drift():
    x = np.full(10**6, 0.1, np.float32)
    assert_close(ops.cumsum(x), x.astype(float).cumsum(), 1e-7)


def test_integers_are_reduced_exactly():
    x = np.array([[2**62, 2**62 + 1, 2**62 + 1], [-(2**63), 5, -3]])
    found = run(lambda x: (x.argmax(1), x.min(1), x.sum(0), (x > 0).all(1)), x)
    assert [y.tolist() for y in found] == [
        [1, 1],
        [2**62, -(2**63)],
        x.sum(0).tolist(),
        [True, False],
    ]


@pytest.mark.cpu_only
def test_bad_arguments_are_refused():
    x = normal(0, (2, 3))
    for message, call in [
        ("top_k: k is 4; it must be at most 3", lambda: ops.top_k(x, 4)),
        ("cumsum: axis is 2", lambda: ops.cumsum(x, axis=2)),
        ("needs at least one axis", lambda: ops.cumsum(x[0, 0])),
        ("argmax: .* hold no max", lambda: ops.argmax(x[:0])),
    ]:
        with pytest.raises(plait.InvalidArgument, match=message):
            call()


@pytest.mark.parametrize(
    "use",
    [
        lambda x, places: ops.gather(x, places, axis=1) - x,
        lambda x, places: ops.take(x, places[0, 0], axis=1)[:, :1] - x,
        lambda x, places: ops.scatter_add(x, places, -x, axis=1),
        lambda x, places: ops.gather(places, places, axis=2),
        lambda x, places: ops.take(places, places[0, 0], axis=0)[:2],
        lambda x, places: ops.scatter_add(places, places, places, axis=2),
        lambda x, places: places.cumsum(2),
        lambda x, places: ops.top_k(places, 3, axis=2)[0],
    ],
)
def test_the_places_of_a_single_element_serve_as_indices_and_as_data(use):
    """They are positions that no kernel has stored."""
    x = normal(0, (2, 1, 3), dtype="float64")
    y = run(lambda x: use(x, ops.top_k(x, 1, axis=1)[1]), x)
    assert y.tolist() == np.zeros(x.shape).tolist()
