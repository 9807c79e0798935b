"""Calls that may run at once give the same bits in the other order."""

import pytest

import plait
from plait import ops
from plait.backends.cpu.program import Program
from tests.support import configured
from tests.train.test_memory import Tangle, batch, least_for, network


def as_early_as_allowed(program, workspace, tensors, *, refresh=False):
    """Always runs the last call that may start."""
    turns = program.turns
    waits = [n - lead for n, lead in enumerate(program.leads(turns))]
    left, order = list(range(len(turns))), []
    while left:
        left.remove(n := max(n for n in left if waits[n] <= left[0]))
        program._parts_of([turns[n]])[0].run(workspace, tensors)
        order.append(n)
    assert order != sorted(order)


@pytest.mark.parametrize("is_lean", [False, True])
def test_a_step_in_the_most_eager_order(monkeypatch, is_lean):
    model = Tangle(1)
    usual, eager = network(model), network(model, memory=least_for(model) if is_lean else None)
    losses = [usual.step(*batch(n)) for n in range(2)]
    monkeypatch.setattr(Program, "run", as_early_as_allowed)
    assert [eager.step(*batch(n)) for n in range(2)] == losses
    for name, array in eager.state_dict().items():
        assert array.tobytes() == usual.state_dict()[name].tobytes(), name


@pytest.mark.parametrize(("channels", "lead"), [(8, 0), (9, 1)])
def test_a_result_that_may_replace_an_input_waits_for_its_readers(channels, lead):
    x, y = (plait.spec((4, n, 99, 99)) for n in (8, channels))
    plan = plait.plan(lambda x, y: (ops.cumsum(x, axis=1), ops.relu(y)), x, y)
    program = plan.executable.program
    assert program.leads(program.turns) == [0, lead]


def test_many_threads_on_few_processors():
    model, results = Tangle(1), []
    for threads in 1, 11:
        with configured(threads=threads):
            net = network(model)
            results.append([net.step(*batch(n)) for n in range(100)])
    assert results[0] == results[1]
