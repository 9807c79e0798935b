"""Every interleaving of small teams, on the code that is generated for ARM."""

import itertools

import pytest

from plait.backends.cpu.jit import scheduler, team
from plait.backends.cpu.jit.pointers import Ptr
from plait.backends.cpu.jit.scheduler import Guest, Leader, Shared, Worker, _TeamState
from tests.backends.cpu.protocol import Fault, Run, Team
from tests.backends.cpu.stepping import Program, optimised
from tests.backends.cpu.test_compiler import own_machine
from tests.support import full

# With the real window, calls would share their counters only from the ninth on.
WINDOW = 2


@pytest.fixture(autouse=True)
def small_window(monkeypatch):
    for module in scheduler, team:
        monkeypatch.setattr(module, "WINDOW", WINDOW)


def states(*runs, is_openmp=False, **options):
    kernels = (Guest(), Guest()) if is_openmp else (Leader(), Worker())
    programs = (Program(optimised(kernel, own_machine("neon_dot"))) for kernel in kernels)
    return Team(*programs, runs, window=WINDOW, is_openmp=is_openmp, **options).check()


@pytest.mark.parametrize(
    ("runs", "options"),
    [
        ([Run(2, [(2, 0), (1, 1), (2, 1)])], {}),
        ([Run(2, [(2, 0)])] * 2, {}),
        ([Run(2, [(2, 0), (2, 1), (3, 0)])], {"is_openmp": True, "homes": [1, 1]}),
        full([Run(2, [(3, 0), (2, 1)]), Run(2, [(1, 0), (2, 0)]), Run(2, [(2, 0)])], {}),
        full([Run(2, [(2, 0), *[(2, 1)] * 4])], {}),
        full([Run(3, [(3, 0)])], {"homes": [2, 1]}),
        full([Run(3, [(2, 0)]), Run(2, [(2, 0)])], {}),
        full([Run(3, [(3, 0), (2, 0)])], {"is_openmp": True}),
    ],
)
def test_no_interleaving_has_a_fault(runs, options):
    assert states(*runs, **options) > 1000


@pytest.mark.full
@pytest.mark.parametrize("leads", list(itertools.product(range(WINDOW), repeat=2)))
@pytest.mark.parametrize("items", list(itertools.product((1, 3), repeat=3)))
def test_nor_has_any_list_of_three_calls(items, leads):
    assert states(Run(2, list(zip(items, (0, *leads), strict=True)))) > 100


def uncounted(word):
    add = _TeamState.add
    return lambda self, own, amount: self.read(own) if own == word else add(self, own, amount)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "fault"),
    [
        (_TeamState, "add", uncounted(Shared.SLEEPERS), "a deadlock"),
        (_TeamState, "add", uncounted(Shared.INSIDE), "a data race|a finished run's frame"),
        (_TeamState, "wait_for_calls", lambda *_: None, "an item starts"),
        (Ptr, "compare_exchange", lambda self, old, new: (self.atomic_add(1), old)[1], "twice"),
        (Ptr, "atomic_load", lambda self: self[0], "a data race"),
    ],
)
def test_the_checker_finds_a_planted_fault(monkeypatch, owner, name, broken, fault):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(Fault, match=fault):
        states(*[Run(2, [(2, 0), (2, 0)])] * 2)


def test_it_refuses_an_atomic_that_is_not_sequentially_consistent():
    text = optimised(Worker(), own_machine("neon")).replace("seq_cst", "acquire", 1)
    with pytest.raises(AssertionError, match="does not cover: load atomic"):
        Program(text)
