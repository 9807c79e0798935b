"""Timing each kernel of a plan."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from plait.backends.steps import timing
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
        Timing(step.name, step.call.items, seconds, step.call.flops, step.nbytes)
        for (step, _), seconds in zip(runs[0], medians, strict=True)
        if step.call
    ]
