import numpy as np

import plait
from plait import nn, ops, optim
from tests.support import (
    assert_close,
    kernels,
    normal,
    run,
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
