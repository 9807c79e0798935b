import random

import numpy as np
import pytest
import torch
from hypothesis import given

import plait
from plait import ops
from tests.reference import operators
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

ALGORITHMS = "accurate", "fast", "log"


@given(seed=seeds, dtype=float_types, layout=layouts)
def test_both_passes_match_the_oracle(target, seed, dtype, layout):
    r = random.Random(seed)
    shape = (r.randint(1, 5), r.choice([2, 10, 33, 600]), *r.choices([1, 3, 18], k=r.randint(0, 2)))
    options = {"mode": r.choice(["channel", "instance"]), "algorithm": r.choice(ALGORITHMS)}
    settings = (
        (1,) if options["mode"] == "channel" else tuple(range(1, len(shape))),
        options["algorithm"] == "log",
    )
    x, dy = normal(seed, shape, shape, dtype=dtype)
    y = run(lambda x: ops.softmax(x, **options), laid_out(x, layout))
    assert_close(y, operators.softmax(x, *settings))
    dx = run(lambda y, dy: ops.softmax_backward(y, dy, **options), y, laid_out(dy, layout))
    assert_close(dx, operators.softmax_backward(y, dy, *settings))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("mode", ["channel", "instance"])
def test_pytorch_and_finite_differences_agree(mode, algorithm):
    x = normal(0, (3, 5, 4), dtype="float64")
    peer = torch.log_softmax if algorithm == "log" else torch.softmax
    exact = peer(torch.tensor(x if mode == "channel" else x.reshape(3, -1)), 1).reshape(x.shape)
    assert_close(ops.softmax(x, mode=mode, algorithm=algorithm), exact)
    check_gradients(lambda x: ops.softmax(x, mode=mode, algorithm=algorithm), x)


@pytest.mark.parametrize("axis", [0, -1, (0, 2)])
def test_any_axis(axis):
    x, dy = normal(0, (3, 5, 37), (3, 5, 37))
    axes = tuple(np.atleast_1d(axis) % 3)
    y, dx = run(with_gradients(lambda x: ops.softmax(x, axis=axis)), x, dy)
    assert_close(y, operators.softmax(x, axes, False))
    assert_close(dx, operators.softmax_backward(y, dy, axes, False))


def test_only_the_fast_algorithm_overflows():
    x = np.array([[1000, 1000, -np.inf]], np.float32)
    assert ops.softmax(x).tolist() == [[0.5, 0.5, 0]]
    assert np.isnan(ops.softmax(x, algorithm="fast")[0, 0])


def test_bad_arguments_are_refused():
    with pytest.raises(plait.InvalidArgument, match=r"softmax: .* must be \(N, C, ...\)"):
        ops.softmax(normal(0, 3))
    with pytest.raises(plait.InvalidArgument, match="mode is 'row'"):
        ops.softmax(normal(0, (2, 3)), mode="row")
    with pytest.raises(plait.InvalidArgument, match="either an axis or mode"):
        ops.softmax(normal(0, (2, 3)), axis=1, mode="instance")
