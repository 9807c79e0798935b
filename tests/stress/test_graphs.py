"""Fusion, layouts and memory placement must not change what a graph computes."""

import numpy as np
import pytest
import torch

import plait
from plait import nn, ops, optim
from tests.stress.graphs import random_graph
from tests.support import (
    FAMILIES,
    LAYOUTS,
    WINOGRAD_TOLERANCE,
    configured,
    full,
    laid_out,
    normal,
    run,
)

QUICK, BATCH, ALL = 25, 25, 20_000
TOLERANCE = {"float64": 1e-10, "float32": WINOGRAD_TOLERANCE}


def compare(actual, exact, dtype):
    """Inputs are of order 1, so a result that cancels to nearly 0 is judged on that scale."""
    for n, (ours, theirs) in enumerate(zip(actual, exact, strict=True)):
        theirs = theirs.detach().numpy()
        assert ours.shape == theirs.shape
        error, scale = np.abs(ours - theirs).max(), max(np.abs(theirs).max(), 1)
        assert error <= TOLERANCE[dtype] * scale, f"result {n}: {error:.3g} in {scale:.3g}"


def exact_gradients(graph, results, grads):
    inputs = [graph.values[n] for n in graph.inputs]
    return torch.autograd.grad(results, inputs, grads, materialize_grads=True)


def gradients(seed, dtype):
    graph = random_graph(seed, dtype, smooth=dtype == "float32")
    dys = [normal(seed + n, y.shape, dtype=dtype) for n, y in enumerate(graph.results)]

    def both(*arrays):
        ys, pullback = plait.vjp(graph.function, *arrays[: -len(dys)])
        return *ys, *pullback(tuple(arrays[-len(dys) :]))

    arrays = [laid_out(x, graph.pick(*LAYOUTS)) for x in graph.arrays() + dys]
    exact = exact_gradients(graph, graph.results, [torch.tensor(dy).double() for dy in dys])
    compare(run(both, *arrays), [*graph.results, *exact], dtype)


class Model(nn.Module):
    """All inputs but the first are parameters."""

    def __init__(self, graph, last=lambda ys: ys):
        self.parts = [nn.Parameter(x) for x in graph.arrays()[1:]]
        self.function, self.last = graph.function, last

    def forward(self, x):
        return self.last(self.function(x, *self.parts))


def inference(seed, dtype):
    """What depends on parameters alone is worked out by the first run, and kept for the second."""
    graph = random_graph(seed, dtype)
    model, x = Model(graph), laid_out(graph.arrays()[0], graph.pick(*LAYOUTS))
    for _ in range(2):
        compare(model(x), graph.results, dtype)


def training(seed, dtype):
    """Updates are written over parameters while the backward pass still runs."""
    graph = random_graph(seed, dtype)
    model = Model(graph)
    model.parts.insert(0, nn.Parameter(graph.arrays()[0]))
    model.function = lambda _, *parts: graph.function(*parts)
    model.last = lambda ys: sum(ops.reduce(y * y, "mean") for y in ys)
    net = plait.Network(model, loss=lambda y, _: y, optimizer=optim.SGD(1.0))
    loss = net.step(*np.zeros((2, 1, 1), dtype))
    exact = sum((y * y).mean() for y in graph.results)
    pairs = zip(graph.inputs, exact_gradients(graph, exact, None), strict=True)
    updated = [graph.values[n] - gradient for n, gradient in pairs]
    compare([np.array(loss), *(p.value for p in model.parts)], [exact, *updated], dtype)


USES = [
    (gradients, "float64"),
    (gradients, "float32"),
    (inference, "float32"),
    (training, "float64"),
    (inference, "float64"),
]


@pytest.mark.parametrize(
    ("first", "count"),
    [*((n, 1) for n in range(QUICK)), *(full(n, BATCH) for n in range(QUICK, ALL, BATCH))],
)
def test_random_graphs_match_the_float64_oracle(first, count, subtests):
    for seed in range(first, first + count):
        use, dtype = USES[seed % len(USES)]
        target = FAMILIES[seed % len(FAMILIES)]
        with subtests.test(seed=seed), configured(target=target, threads=1 + seed % 3):
            use(seed, dtype)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.full] * (n >= 3)) for n in range(60)]
)
def test_so_does_one_on_a_gpu(seed, cuda):
    use, dtype = USES[seed % len(USES)]
    use(ALL + seed, dtype)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.full] * (n >= 2)) for n in range(30)]
)
def test_a_gpu_may_run_kernels_out_of_order_only_where_that_changes_nothing(seed, cuda):
    """The first run is in order, and the second is a graph."""
    graph = random_graph(2 * ALL + seed, "float32")

    def both(*arrays):
        ys, pullback = plait.vjp(graph.function, *arrays)
        return *ys, *pullback(ys)

    plan = plait.plan(both, *graph.arrays())
    room = plait.to_device(np.empty(plan.workspace_bytes, np.uint8))
    runs = []
    for _ in range(2):
        room.region.bytes().fill_(0xFF)
        runs.append([y.tobytes() for y in plan(*graph.arrays(), workspace=room)])
    assert runs[0] == runs[1]
