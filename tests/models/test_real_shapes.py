"""Each distinct layer of the six benchmark networks, at its real shape, beside float64."""

import numpy as np
import pytest

import plait
from plait import ops
from plait.bench.workloads import WORKLOADS
from plait.graph.nodes import Type
from plait.graph.trace import tracing
from plait.nn.passes import passing
from tests.ops import test_batch_norm, test_conv
from tests.reference import operators, windows
from tests.support import WINOGRAD_TOLERANCE, assert_close, laid_out, normal, run, with_gradients

pytestmark = pytest.mark.full


def layers(name):
    workload = WORKLOADS[name]
    model = plait.models.create(workload.model)
    with tracing() as trace:
        with passing(model, training=True):
            model(trace.input(Type(workload.shape, np.dtype("f4"))))
    return dict.fromkeys(
        (node.op, *(value.shape for value in node.inputs[:2]), node.outputs[0].shape)
        for node in trace.nodes
    )


def check_conv(geometry, x, w):
    x, w = normal(0, x, w)
    x = np.maximum(x, 0)
    if x.ndim == 2:
        dy = normal(1, (len(x), len(w)))
        results = run(with_gradients(ops.linear), x, laid_out(w, "reversed_axes"), dy)
        x, w, dy = (array.astype(np.float64) for array in (x, w, dy))
        for actual, exact in zip(results, (x @ w.T, dy @ w, dy.T @ x), strict=True):
            assert_close(actual, exact)
        return
    options = {
        name: getattr(geometry, name) for name in ("stride", "padding", "dilation", "groups")
    }
    # A first layer keeps the usual accuracy, even where Winograd is used.
    may_transform = w.shape[1] >= 8 and max(w.shape[2:]) > 1
    tolerance = WINOGRAD_TOLERANCE if may_transform else None
    test_conv.check(x, w, options, math="default", tolerance=tolerance)


def check_max_pool(window, x, y):
    options = {"window": window.size, "stride": window.stride, "padding": window.padding}
    x, dy = (laid_out(array, "channels_last") for array in normal(0, x, y))
    results = run(with_gradients(lambda x: ops.max_pool(x, **options)), x, dy)
    for actual, exact in zip(
        results, windows.pool("max", x, dy, ceil_mode=False, **options), strict=True
    ):
        assert_close(actual, exact)


def check_lrn(op, x):
    options = {"size": op.size, "alpha": op.alpha, "beta": op.beta, "k": op.k}
    x, dy = (laid_out(30 * array, "channels_last") for array in normal(0, x, x))
    y, dx = run(with_gradients(lambda x: ops.lrn(x, **options)), x, dy)
    assert_close(y, operators.lrn(x, **options))
    assert_close(dx, operators.lrn(x, y, dy, **options))


@pytest.mark.parametrize("name", list(WORKLOADS)[:6])
def test_every_layer_keeps_its_accuracy(name):
    convolutions = 0
    for op, *shapes in layers(name):
        convolutions += op.name.startswith("conv")
        if op.name == "conv":
            check_conv(op.geometry, *shapes[:2])
        elif op.name == "conv_backward_data":
            check_conv(op.geometry, shapes[2], shapes[0])
        elif op.name == "batch_norm":
            test_batch_norm.check(normal(0, shapes[0]), layout="channels_last")
        elif op.name == "max_pool":
            check_max_pool(op.window, *shapes)
        elif op.name == "lrn":
            check_lrn(op, shapes[0])
    assert convolutions >= 4
