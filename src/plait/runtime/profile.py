"""Timing each kernel of a plan."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from plait.core.arrays import Array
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
    executable = plan._executable
    results, room = (
        executable.results("profile", inputs),
        executable.allocate(plan.workspace_bytes, "profile"),
    )
    plan(*inputs, out=results, workspace=room)
    states = executable.located(plan._states)
    steps = executable.stepwise(inputs, states, plan._with_derived(results), room)
    seconds: list[list[float]] = [[] for _ in steps]
    for _ in range(repeats):
        for (_step, run), taken in zip(steps, seconds, strict=True):
            start = time.perf_counter()
            run()
            taken.append(time.perf_counter() - start)
    return [
        Timing(step.name, step.call.items, statistics.median(taken), step.call.flops, step.nbytes)
        for (step, _), taken in zip(steps, seconds, strict=True)
        if step.call
    ]
