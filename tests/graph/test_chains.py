"""Norms read memory once, and transposes and activations around them cost no pass."""

from functools import partial

import numpy as np
import pytest

import plait
from plait import nn, ops, optim
from plait.graph import schedule
from plait.models.modern import ConvNeXtBlock, Mlp, TransformerBlock
from plait.runtime import compiling
from tests.support import kernels

ROWS, MAPS = plait.spec((8, 197, 384)), plait.spec((8, 64, 28, 28))
PIXELS = plait.spec((8, 64, 28, 28), strides=(64 * 28 * 28, 1, 64 * 28, 64))


def passes(plan, x):
    """The kernel calls that touch a tensor as large as x."""
    size = np.prod(x.shape) * x.dtype.itemsize
    return sum(step.nbytes >= size for step in plan.executable.program.steps)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (ops.layer_norm, ROWS),
        (ops.rms_norm, ROWS),
        (partial(ops.layer_norm, axis=1), MAPS),
        (partial(ops.softmax, axis=-1), ROWS),
        (ops.softmax, MAPS),
        (ops.instance_norm, MAPS),
        (partial(ops.group_norm, groups=8), MAPS),
        (partial(ops.group_norm, groups=8), PIXELS),
    ],
)
def test_a_norm_whose_rows_fit_in_cache_is_one_pass(function, x):
    assert passes(plait.plan(function, x), x) == 1


@pytest.mark.parametrize(
    ("function", "x", "size"),
    [
        (ops.layer_norm_backward, ROWS, 384),
        (partial(ops.group_norm_backward, groups=8), MAPS, 64),
        (ops.instance_norm_backward, PIXELS, 64),
    ],
)
def test_so_is_its_backward_pass_with_the_gradient_of_the_scale(function, x, size):
    assert passes(plait.plan(function, x, x, plait.spec((size,))), x) == 1


def test_a_row_that_fits_no_cache_takes_two_passes():
    x = plait.spec((2, 1 << 22))
    assert passes(plait.plan(ops.layer_norm, x), x) == 2


@pytest.mark.parametrize(
    ("block", "shape"),
    [(lambda: TransformerBlock(32, 2), (4, 19, 32)), (lambda: ConvNeXtBlock(32), (4, 32, 9, 9))],
)
def test_transposes_in_a_block_are_only_strides(block, shape):
    net = plait.Network(block(), loss="mse", optimizer=optim.SGD(0.1))
    x = np.zeros(shape, np.float32)
    x = ops.to_layout(x, "channels_last") if x.ndim == 4 else x
    assert [names for names in kernels(net.plan(x, x)) if names == ("copy",)] == []


def test_the_result_of_gelu_is_not_kept_for_the_backward_pass(monkeypatch):
    x, layers = plait.spec((512, 16)), 6
    model = nn.Sequential(*(Mlp(16) for _ in range(layers)))

    def arena():
        compiling._compiled.clear()
        net = plait.Network(model, loss="mse", optimizer=optim.SGD(0.1))
        return net.plan(*[np.zeros(x.shape, np.float32)] * 2).executable.program.arena_bytes

    with_repeats = arena()
    monkeypatch.setattr(schedule, "with_repeats", lambda graph: graph)
    assert arena() - with_repeats >= (layers - 2) * 512 * 64 * 4
    compiling._compiled.clear()
