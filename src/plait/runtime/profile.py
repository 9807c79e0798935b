"""Timing each kernel of a plan."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from plait.backends.cpu.jit.multipliers import Multiplier
from plait.backends.cpu.kernels.calls import Call
from plait.backends.cpu.peaks import FMA
from plait.backends.steps import KernelCall, ProgramStep, timing
from plait.core.arrays import Array
from plait.graph import tree
from plait.runtime.plan import Plan


@dataclass(frozen=True)
class Timing:
    """One kernel call. A Winograd kernel counts the `flops` of the direct algorithm."""

    name: str
    items: int
    seconds: float
    flops: int
    nbytes: int
    kind: str
    layer: str | None
    # On the CPU: the instruction that it multiplies with, and the operations that it really does.
    unit: Multiplier | None
    flops_done: int


def profile(plan: Plan, inputs: Sequence[Array], repeats: int) -> list[Timing]:
    """Runs the plan call by call, `repeats` times and once more to warm up. State is updated."""
    out = tree.leaves(plan(*inputs))
    runs = []
    for _ in range(repeats):
        with timing() as times:
            plan(*inputs, out=out)
        runs.append(times)
    medians = (
        statistics.median(seconds for _, seconds in each) for each in zip(*runs, strict=True)
    )
    return [
        _timing(step, step.call, seconds)
        for (step, _), seconds in zip(runs[0], medians, strict=True)
        if step.call
    ]


def _timing(step: ProgramStep[Any], call: KernelCall, seconds: float) -> Timing:
    unit, saved = (call.unit or FMA, call.flops_saved) if isinstance(call, Call) else (None, 0)
    figures = call.items, seconds, call.flops, step.nbytes
    return Timing(step.name, *figures, step.kind, step.task.layer, unit, call.flops - saved)
