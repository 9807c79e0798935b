"""Timing each kernel of a plan."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from plait.core.arrays import Array, address, allocate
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
    results = plan._executable.results("profile")
    plan(*inputs, out=results, workspace=(room := allocate(plan.workspace_bytes, "profile")))
    program, tensors = plan._executable.program, plan._addresses(inputs, results)
    parts = [program.parts([step])[0] for step in program.steps]
    seconds: list[list[float]] = [[] for _ in parts]
    for _ in range(repeats):
        for part, taken in zip(parts, seconds, strict=True):
            start = time.perf_counter()
            part.run(address(room), tensors)
            taken.append(time.perf_counter() - start)
    return [
        Timing(step.name, step.call.items, statistics.median(taken), step.call.flops, step.nbytes)
        for step, taken in zip(program.steps, seconds, strict=True)
        if step.call
    ]
