import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import plait
from plait import nn, ops, optim
from tests.support import (
    assert_close,
    kernels,
    laid_out,
    layouts,
    normal,
    run,
    seeds,
    with_gradients,
)

X = plait.spec((4, 16, 8, 8), strides=(1024, 1, 128, 16))
W, C = plait.spec((16, 16, 3, 3)), plait.spec((16,))


def test_a_chain_of_elementwise_work_is_one_kernel_with_no_workspace():
    plan = plait.plan(lambda x, y: ops.relu(x * y + x) - ops.leaky_relu(y), X, X)
    assert len(kernels(plan)) == 1
    assert plan.workspace_bytes == 0


def test_bias_residual_and_activation_are_the_epilogue_of_a_convolution():
    found = kernels(lambda x, w, b: ops.relu(ops.conv(x, w, b, padding=1) + x), X, W, C)
    assert found == [("conv", "add", "relu")]


def test_statistics_follow_a_convolution_and_normalising_precedes_a_pool():
    def block(x, w, c):
        return ops.max_pool(ops.relu(ops.batch_norm(ops.conv(x, w, padding=1), c, c)[0]), 2)

    assert kernels(block, X, W, C)[-2:] == [
        ("conv", "batch_norm"),
        ("batch_norm", "relu", "max_pool"),
    ]


def test_inference_batch_norm_is_the_epilogue_of_a_convolution():
    model = nn.Sequential(nn.Conv(16, 16, 3), nn.BatchNorm(16), nn.ReLU())
    assert kernels(model, X)[-1] == ("conv", "add", "batch_norm", "relu")


def test_updates_are_fused_into_the_kernels_of_their_gradients():
    net = plait.Network(plait.models.create("small"), optimizer=optim.Adam())
    found = kernels(net.plan(normal(0, (8, 1, 28, 28)), np.zeros(8, int)))
    assert sum("conv_backward_filter" in names and "adam" in names for names in found) == 4
    assert not any(names == ("adam",) for names in found)


def test_work_that_nobody_uses_is_dropped_and_repeated_work_is_done_once():
    def function(x, w):
        ops.max_pool(x, 2)
        return ops.conv(x, w) + ops.conv(x, w)

    assert kernels(function, X, W) == [("conv", "add")]


def test_a_very_long_chain():
    def chain(x):
        for n in range(400):
            x = ops.leaky_relu(x, slope=0.99) + (x if n % 50 == 0 else 0.0)
        return x

    x = normal(0, (5, 7), dtype="float64")
    exact = x
    for n in range(400):
        exact = np.where(exact > 0, exact, 0.99 * exact) + (exact if n % 50 == 0 else 0)
    assert_close(run(chain, x), exact)


F = torch.nn.functional
# Each takes two maps, a filter and a vector, and gives a map of the same shape.
MOVES = [
    (lambda a, b, w, c: a + b, lambda a, b, w, c: a + b),
    (lambda a, b, w, c: a * b * 0.5, lambda a, b, w, c: a * b * 0.5),
    (lambda a, b, w, c: ops.relu(a), lambda a, b, w, c: a.relu()),
    (
        lambda a, b, w, c: ops.leaky_relu(a, slope=-0.3),
        lambda a, b, w, c: F.leaky_relu(a, -0.3),
    ),
    (
        lambda a, b, w, c: ops.conv(a, w, c, padding=1),
        lambda a, b, w, c: F.conv2d(a, w, c, padding=1),
    ),
    (
        lambda a, b, w, c: ops.conv_backward_data(w, ops.conv(a, w, stride=2), a.shape, stride=2),
        lambda a, b, w, c: F.conv_transpose2d(F.conv2d(a, w, stride=2), w, stride=2),
    ),
    (
        lambda a, b, w, c: ops.batch_norm(a, c, c, eps=0.1)[0],
        lambda a, b, w, c: F.batch_norm(a, None, None, c, c, True, eps=0.1),
    ),
    (
        lambda a, b, w, c: ops.max_pool(a, 3, stride=1, padding=1),
        lambda a, b, w, c: F.max_pool2d(a, 3, 1, 1),
    ),
    (
        lambda a, b, w, c: a - ops.global_avg_pool(b),
        lambda a, b, w, c: a - b.mean((2, 3), keepdim=True),
    ),
    (lambda a, b, w, c: ops.transpose(a, (0, 1, 3, 2)) + b, lambda a, b, w, c: a.mT + b),
    (
        lambda a, b, w, c: ops.reshape(ops.relu(ops.reshape(a, (3, -1))), a.shape),
        lambda a, b, w, c: a.relu(),
    ),
    (lambda a, b, w, c: (a @ b) * 0.3, lambda a, b, w, c: (a @ b) * 0.3),
]


def random_graph(seed, side):
    def function(x, w, c):
        r, values = random.Random(seed), [x]
        for _ in range(r.randint(2, 9)):
            a, b = r.choice(values[-2:]), r.choice(values)
            values.append(r.choice(MOVES)[side](a, b, w, c))
        return values[-1] + r.choice(values)

    return function


def check_random_graph(seed, layout):
    channels = random.Random(seed).choice([3, 9, 16])
    shape = (3, channels, 5, 5)
    x, w, c, dy = normal(seed, shape, (channels, channels, 3, 3), channels, shape, dtype="float64")
    w *= 0.1
    results = run(with_gradients(random_graph(seed, 0)), laid_out(x, layout), w, c, dy)
    tensors = [torch.tensor(a, requires_grad=True) for a in (x, w, c)]
    y = random_graph(seed, 1)(*tensors)
    gradients = torch.autograd.grad(y, tensors, torch.tensor(dy), materialize_grads=True)
    for actual, exact in zip(results, (y.detach(), *gradients), strict=True):
        assert_close(actual, exact, 1e-10)


@settings(max_examples=16)
@given(seed=seeds, layout=layouts)
def test_random_graphs_and_their_gradients_match_pytorch(seed, layout):
    check_random_graph(seed, layout)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(100))
def test_many_random_graphs(seed):
    check_random_graph(seed, ("channels_last", "row_major")[seed % 2])
