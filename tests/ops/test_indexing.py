import random

import numpy as np
import pytest
import torch
from hypothesis import given

import plait
from plait import nn, ops, optim
from tests.reference import indexing
from tests.support import (
    assert_close,
    configured,
    float_types,
    laid_out,
    layouts,
    normal,
    run,
    seeds,
    with_gradients,
)


def integers(seed, low, high, shape, dtype=np.int64):
    return np.asarray(np.random.default_rng(seed).integers(low, high, shape), dtype)


def check_take(x, indices, axis):
    exact = x.take(indices, axis)
    dy = normal(1, np.shape(exact), dtype=x.dtype)
    y, dx, _ = run(with_gradients(lambda x, i: ops.take(x, i, axis=axis)), x, indices, dy)
    np.testing.assert_array_equal(y, exact)
    assert_close(dx, indexing.take_backward(dy, x.shape, indices, axis))


def check_gather_and_scatter(x, indices, axis):
    dy = normal(1, indices.shape, dtype=x.dtype)
    y, dx, _ = run(with_gradients(lambda x, i: ops.gather(x, i, axis=axis)), x, indices, dy)
    np.testing.assert_array_equal(y, indexing.gather(x, indices, axis))
    assert_close(dx, indexing.scatter_add(np.zeros_like(x), indices, dy, axis))
    both = with_gradients(lambda *inputs: ops.scatter_add(*inputs, axis=axis))
    total, same, _, picked = run(both, x, indices, dy, x)
    assert_close(total, indexing.scatter_add(x, indices, dy, axis))
    np.testing.assert_array_equal(same, x)
    np.testing.assert_array_equal(picked, y)


@pytest.mark.full
@given(seed=seeds, dtype=float_types, layout=layouts)
def test_all_match_the_oracles(target, seed, dtype, layout):
    r = random.Random(seed)
    shape = r.choices([1, 2, 7, 19, 40 if target == "cuda" else 300], k=r.randint(1, 2))
    shape += [3] * r.randint(0, 1)
    x, axis = laid_out(normal(seed, shape, dtype=dtype), layout), r.randrange(len(shape))
    size, kind = shape[axis], r.choice([np.int16, np.int32, np.int64])
    check_take(x, integers(seed, -size, size, r.choice([(), (1,), (37,), (2, 5)]), kind), axis)
    sizes = [
        r.choice([1, 6, 45]) if a == axis else r.choice([n, n, 1]) for a, n in enumerate(shape)
    ]
    check_gather_and_scatter(x, laid_out(integers(seed, 0, size, sizes, kind), layout), axis)


def test_rows_and_elements():
    check_take(normal(0, (9, 21), dtype="float16"), integers(0, -9, 9, (2, 7), np.int32), 0)
    check_gather_and_scatter(normal(0, (4, 19)), integers(0, 0, 19, (3, 21)), 1)


@pytest.mark.cpu_only
def test_the_oracles_are_pytorchs():
    x, updates = normal(0, (4, 6), (5, 9), dtype="float64")
    indices = integers(0, 0, 6, (3, 8))
    tx, ti, tu = map(torch.tensor, (x, indices, updates))
    assert_close(indexing.gather(x, indices, 1), tx.gather(1, ti), 0)
    assert_close(indexing.scatter_add(x, indices, updates, 1), tx.scatter_add(1, ti, tu))
    assert_close(ops.take(x, -indices), tx.take(-ti), 0)


@pytest.mark.slow_in_triton
def test_other_types_are_moved_and_added_exactly():
    x, indices = integers(0, -(2**60), 2**60, 9), integers(1, 0, 9, 20)
    updates = integers(2, -(2**58), 2**58, 20)
    np.testing.assert_array_equal(run(ops.gather, x > 0, indices), (x > 0)[indices])
    exact = indexing.scatter_add(x, indices, updates, 0)
    np.testing.assert_array_equal(run(ops.scatter_add, x, indices, updates), exact)
    assert ops.scatter_add(x, indices[:0], updates).tolist() == x.tolist()


@pytest.mark.large
def test_long_sums_are_accurate_and_have_the_same_bits_at_any_thread_count():
    indices, updates = integers(0, 0, 40_000, 10**6), normal(0, 10**6) + 1
    indices[::2], x, found = 7, np.zeros(40_000, np.float32), set()
    for threads in 1, 3:
        with configured(threads=threads):
            found.add((total := ops.scatter_add(x, indices, updates)).tobytes())
    assert len(found) == 1
    assert_close(total, indexing.scatter_add(x, indices, updates, 0), 1e-7)


@pytest.mark.slow_in_triton
def test_an_embeddings_padding_row_gets_no_gradient():
    weight, dy = normal(0, (5, 3), (2, 4, 3))
    indices, leaf = integers(0, 0, 5, (2, 4)), torch.tensor(weight, requires_grad=True)
    theirs = torch.nn.functional.embedding(torch.tensor(indices), leaf, padding_idx=-2)
    y, pullback = plait.vjp(lambda w: ops.embedding(indices, w, padding_index=-2), weight)
    assert 3 in indices
    assert_close(y, theirs.detach(), 0)
    assert_close(pullback(dy)[0], torch.autograd.grad(theirs, leaf, torch.tensor(dy))[0])


@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (lambda x, i, out: ops.take(x, i, axis=1, out=out), -4, "axis 1 of x has length 3"),
        (lambda x, i, out: ops.gather(x, i[None], out=out[:1]), -1, "from 0 to 1"),
        (lambda x, i, out: ops.scatter_add(x, i[None], x, out=out), 2**62, "from 0 to 1"),
        (lambda x, i, out: ops.embedding(i, x.T, out=out.T), 3, "the table has 3 rows"),
    ],
)
def test_a_bad_index_is_named_and_nothing_is_written(function, bad, message):
    x, out = normal(0, (2, 3)), np.zeros((2, 3), np.float32)
    with pytest.raises(plait.InvalidArgument, match=rf"indices\[(0, )?2\] is {bad}; .*{message}"):
        function(x, np.array([0, 1, bad]), out)
    assert not out.any()


@pytest.mark.slow_in_triton
def test_a_bad_index_that_a_step_computes_changes_no_state():
    class Model(nn.Module):
        def __init__(self):
            self.norm, self.table = nn.BatchNorm(2), nn.Embedding(4, 2)

        def forward(self, x):
            return self.norm(x) + self.table(x[:, 0].astype("int64"))

    model, x = Model(), np.array([[0, 1], [3, 2], [1, 5]], np.float32)
    net = plait.Network(model, loss="mse", optimizer=optim.Adam())
    net.step(x, x)
    before = model.state_dict()
    with pytest.raises(plait.InvalidArgument, match=r"embedding: indices\[1\] is 6"):
        net.step(2 * x, x)
    for name, array in model.state_dict().items():
        assert array.tobytes() == before[name].tobytes(), name


@pytest.mark.cpu_only
def test_bad_arguments_are_refused():
    x, indices = normal(0, (2, 3)), np.zeros((2, 4), int)
    for message, call in [
        ("indices are float32", lambda: ops.take(x, x)),
        ("indices are bool", lambda: ops.take(x, x > 0)),
        ("none longer, except along axis 0", lambda: ops.gather(x, indices)),
        (r"updates \(2, 3\)", lambda: ops.scatter_add(x, indices, x, axis=1)),
        ("no index fits", lambda: ops.take(x[:0], [0], axis=0)),
        (f"is {2**64 - 1}", lambda: ops.take(x, np.array([2**64 - 1], np.uint64))),
    ]:
        with pytest.raises(plait.InvalidArgument, match=message):
            call()
