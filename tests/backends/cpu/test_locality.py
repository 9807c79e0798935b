"""Stores past the caches, and calls that take turns, change no bit."""

import re

import numpy as np
import pytest

import plait
from plait import nn, ops
from plait.backends.cpu import turns
from plait.backends.cpu.jit import compiler
from plait.backends.cpu.kernels import costs
from plait.backends.cpu.program import Program
from tests.backends.cpu.test_overlap import as_early_as_allowed
from tests.support import configured, full, laid_out, normal, run
from tests.train.test_memory import batch, network


class Branches(nn.Module):
    def __init__(self, width):
        b = nn.Builder(seed=0)
        self.first, self.norm = b.Conv(8, width, 1), b.BatchNorm(width)
        self.depthwise = b.Conv(width, width, 3, padding=1, groups=width)
        self.branches = [b.Conv(width, own, 1) for own in (16, width, 16)]
        self.last, self.head = b.Conv(width + 32, 64, 3, padding=1), b.Linear(64, 3)

    def forward(self, x):
        x = self.depthwise(ops.relu(self.norm(self.first(x))))
        x = ops.concat([ops.relu(branch(x)) for branch in self.branches], axis=1)
        return self.head(self.last(ops.max_pool(x, 2)).mean((2, 3)))


def trained(width, **settings):
    """The bits after two steps, and the step's program."""
    with configured(**settings):
        net, shape = network(Branches(width)), (12, 8, 36, 36)
        for n in range(2):
            net.step(*batch(n, shape))
        program = net.plan(*batch(0, shape)).executable.program
    return [array.tobytes() for array in net.state_dict().values()], program


def uncached(program):
    """The kinds of kernel that store past the caches."""
    kernels = {step.call.kernel for step in program.steps if step.call}
    likely = (own for own in kernels if "is_uncached=True" in repr(own))
    machine = program.settings.machine
    code = {type(own).__name__: compiler.assembly(own, machine) for own in likely}
    return {
        name
        for name, text in code.items()
        if re.search("(?s)stnp|movnt.*sfence|sfence.*movnt", text)
    }


@pytest.mark.parametrize(("name", "width"), [(None, 48), full("avx2", 48), full("avx512", 40)])
def test_stores_past_the_caches(monkeypatch, name, width):
    usual, program = trained(width, target=name)
    assert "ProductKernel" not in uncached(program)
    monkeypatch.setattr(costs, "CACHED_PER_THREAD", 0)
    bits, program = trained(width, target=name)
    assert {"ProductKernel", "StreamKernel"} <= uncached(program)
    assert bits == usual


@pytest.mark.parametrize("widths", [(16, 32), (8, 32, 8), (3, 16, 13), (17, 32)])
def test_only_aligned_results_are_stored_past_the_caches(monkeypatch, widths):
    def joined(x, *filters):
        return ops.max_pool(ops.concat([ops.conv(x, w) for w in filters], axis=1), 2)

    x, *filters = normal(0, (2, 8, 6, 6), *((width, 8, 1, 1) for width in widths))
    x = laid_out(x, "channels_last")
    usual = run(joined, x, *filters)
    monkeypatch.setattr(costs, "CACHED_PER_THREAD", 0)
    with configured():
        np.testing.assert_array_equal(run(joined, x, *filters), usual)
        program = plait.plan(joined, x, *filters).executable.program
    assert bool(uncached(program)) == (widths == (16, 32))


@pytest.mark.parametrize("threads", [1, 2, full(5)])
def test_turns(monkeypatch, threads):
    usual, program = trained(48)
    whole = len(program.turns)
    monkeypatch.setattr(turns, "_TURN_BYTES", 1)
    bits, program = trained(48, threads=threads)
    assert len(program.turns) > whole + 10
    assert bits == usual
    if threads > 1:
        monkeypatch.setattr(Program, "run", as_early_as_allowed)
        assert trained(48, threads=threads)[0] == usual


def test_a_call_takes_no_turns_with_one_whose_result_it_reads(monkeypatch):
    def twice(x, w):
        x = ops.conv(x, w)
        return ops.conv(x + ops.conv(x, w)[::-1], w)

    x, w = normal(0, (16, 16, 40, 40), (16, 16, 1, 1))
    usual = run(twice, x, w)
    monkeypatch.setattr(turns, "_TURN_BYTES", 1)
    with configured():
        np.testing.assert_array_equal(run(twice, x, w), usual)
