"""The batch size is an argument of the kernels."""

import numpy as np
import pytest

import plait
from plait import ops, optim
from tests.reference import windows
from tests.support import (
    WINOGRAD_TOLERANCE,
    assert_close,
    full,
    laid_out,
    normal,
    run,
    with_gradients,
)


def kernels(plan):
    return {repr(step.call.kernel) for step in plan.executable.program.steps if step.call}


@pytest.mark.parametrize(
    ("name", "sample"),
    [("small", (1, 28, 28)), full("resnet18", (3, 64, 64)), full("mobilenet_v2", (3, 64, 64))],
)
def test_an_epochs_last_batch_needs_few_new_kernels(name, sample):
    net = plait.Network(plait.models.create(name), optimizer=optim.SGD(0.1, momentum=0.9))
    usual, last = (
        kernels(net.plan(np.zeros((n, *sample), np.float32), np.zeros(n, int))) for n in (16, 13)
    )
    assert len(last - usual) <= len(usual) // 8


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("sample", "filters", "groups"),
    [
        ((24, 9, 9), (40, 24, 1, 1), 1),
        ((64, 8, 8), (64, 64, 3, 3), 1),
        ((20, 7, 7), (20, 1, 3, 3), 20),
    ],
)
def test_shared_kernels_are_right_for_each_batch(sample, filters, groups, dtype):
    options = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1), "groups": groups}
    function, seen, shared = with_gradients(lambda x, w: ops.conv(x, w, **options)), set(), 0
    for batch in 16, 15, 9, 2, 17, 37:
        x, w = normal(batch, (batch, *sample), filters, dtype=dtype)
        dy = normal(0, windows.conv(x, w, **options).shape, dtype=dtype)
        arrays = [laid_out(array, "channels_last") for array in (x, w, dy)]
        exact = windows.conv(x, w, dy, **options)
        for actual, expected in zip(run(function, *arrays), exact, strict=True):
            assert_close(actual, expected, WINOGRAD_TOLERANCE if dtype == "float32" else None)
        own = kernels(plait.plan(function, *arrays))
        shared, seen = shared + (own <= seen), seen | own
    assert shared >= 2
