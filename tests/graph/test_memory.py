import itertools
import random
from dataclasses import dataclass

import numpy as np
import pytest

import plait
from plait import ops
from plait.graph import trace
from plait.graph.arena import place
from plait.graph.kinds import Host
from plait.graph.state import State
from plait.graph.tensors import Storage
from tests.support import assert_close, configured, kernels, normal, run


@pytest.mark.parametrize("seed", range(20))
def test_storages_that_live_together_never_overlap(seed):
    r = random.Random(seed)
    lives = {Storage(r.randint(1, 5000)): sorted(r.choices(range(30), k=2)) for _ in range(60)}
    offsets, total = place([s for s, life in lives.items() if n in life] for n in range(30))
    assert all(offsets[s] % 64 == 0 and offsets[s] + s.nbytes <= total for s in lives)
    for a, b in itertools.combinations(lives, 2):
        if lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1]:
            assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]


@pytest.mark.parametrize("steps", [1, 2, 7, 32, 33])
def test_each_storage_takes_the_lowest_gap_that_the_larger_ones_leave(steps):
    r = random.Random(steps)
    sizes = sorted(r.sample(range(80), 60), reverse=True)
    lives = {Storage(64 * n): sorted(r.choices(range(steps), k=2)) for n in sizes}
    offsets, total = place([s for s, life in lives.items() if n in life] for n in range(steps))
    taken = np.zeros((steps, total // 64), bool)
    for storage, (born, dies) in lives.items():
        during, lines = taken[born : dies + 1], storage.nbytes // 64
        lowest = next(n for n in itertools.count() if not during[:, n : n + lines].any())
        assert offsets[storage] == 64 * lowest
        during[:, lowest : lowest + lines] = True


def test_a_chain_needs_two_buffers_however_long_it_is():
    def chain(x):
        for _ in range(12):
            x = ops.max_pool(x, 3, stride=1, padding=1)
        return x

    spec = plait.spec((4, 16, 32, 32))
    assert 2 * spec.nbytes <= plait.plan(chain, spec).workspace_bytes < 2.01 * spec.nbytes


def test_sizes_are_right_beyond_two_to_the_31():
    spec = plait.spec((1, 1, 46341, 46341))
    with configured(threads=1):
        plan = plait.plan(lambda x: ops.max_pool(ops.max_pool(x, 1), 1), spec)
    assert plan.outputs[0].shape == spec.shape
    assert 46341**2 * 4 <= plan.workspace_bytes < 46341**2 * 4 + 1024


def test_two_states_can_trade_places():
    a, b = map(State, normal(0, (40, 3), (40, 3)))
    first, second = a.value.copy(), b.value.copy()

    def trade():
        now = trace.current()
        old = [now.value_of(state, "trade") for state in (a, b)]
        now.assign(a, old[1])
        now.assign(b, old[0])

    plait.plan(trade)()
    np.testing.assert_array_equal([a.value, b.value], [second, first])


def test_a_state_that_is_still_needed_is_replaced_last():
    state = State(normal(0, (40, 40)))
    before = state.value.astype(np.float64)

    def function():
        old = trace.current().value_of(state, "test")
        trace.current().assign(state, old @ old + ops.transpose(old))
        return old @ state

    assert_close(plait.plan(function)(), before @ (before @ before + before.T))
    assert_close(state.value, before @ before + before.T)


@dataclass(frozen=True)
class Sort(Host):
    def infer(self, x):
        return [x.type]

    def run(self, inputs, outputs):
        if np.isnan(inputs[0]).any():
            raise ArithmeticError("cannot sort NaN")
        outputs[0][...] = np.sort(inputs[0])


def test_a_host_node_runs_between_native_segments():
    def function(x):
        y = ops.relu(x)
        return trace.record(Sort(), ops.transpose(y * 2)) + ops.transpose(y)

    x = normal(0, (5, 9))
    y = np.maximum(x, 0).T
    assert_close(run(function, x), np.sort(2 * y) + y)
    assert kernels(function, x) == [("relu", "multiply"), ("sort",), ("relu", "add")]


def test_a_host_node_that_fails_leaves_state_alone():
    state = State(np.zeros(4, np.float32))

    def function(x):
        trace.current().assign(state, state + 1)
        return trace.record(Sort(), x)

    plan = plait.plan(function, plait.spec((4,)))
    with pytest.raises(ArithmeticError):
        plan(np.full(4, np.nan, np.float32))
    assert not state.value.any()
    plan(normal(0, 4))
    assert (state.value == 1).all()
