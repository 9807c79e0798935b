"""The arrays of one call, and finding the plan for them. With a mesh, all ranks do so together."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from plait.core.dtypes import FLOATS
from plait.core.errors import InvalidArgument
from plait.dist.group import gathered
from plait.graph import trace, tree
from plait.nn import passes, states
from plait.ops.ranks.batch import Spread
from plait.runtime.inputs import to_any_array
from plait.runtime.plan_cache import Bound, PlanCache
from plait.train.step.logits import unfit_target
from plait.train.step.objective import Objective
from plait.train.step.ranks import with_stand_in
from plait.train.step.state import TrainState

F = TypeVar("F")


class Batch(NamedTuple):
    """`samples` counts those of all ranks. If it `is_a_guess`, so is the `spread`."""

    x: Any
    target: Any
    samples: int
    spread: Spread | None
    is_a_guess: bool = False

    def bind(
        self,
        plans: PlanCache,
        who: str,
        record: Callable[..., tuple[Any, F]],
        key: Hashable,
        *others: Any,
    ) -> Bound[F]:
        def spread_out(*inputs: Any) -> tuple[Any, F]:
            trace.current().spread = self.spread
            return record(*inputs)

        inputs, version = (self.x, self.target, *others), (key, self.spread)
        return plans.bind(who, spread_out, inputs, version, may_trace=not self.is_a_guess)


def planned(
    objective: Objective,
    who: str,
    x: Any,
    target: Any,
    bind: Callable[[Batch], Bound[F]],
    *,
    settings: Callable[[], object] = tuple,
    is_alone: bool = False,
) -> tuple[Batch, Bound[F]]:
    """The batch, and the plan that `bind` finds for it. That fails on all ranks if it does on one.

    Every rank must call it, with the same `settings`, unless it `is_alone` and the model itself
    spans no ranks. Each first guesses that the batch is spread as before, and readies that plan.
    If all are right, the one handshake that says so is enough.
    """
    state, (arrays, _) = objective.state, tree.flattened(x)
    if is_alone and not state.is_sharded:
        return (batch := Batch(x, target, 0, None)), bind(batch)
    shape = to_any_array(arrays[0], "Network").shape if arrays else ()
    samples, will_run = shape[0] if shape else 1, who != "plan"
    refusal = _refusal(state, target) if will_run else None

    def fitting(batch: Batch) -> Bound[F]:
        bound = bind(batch)
        if batch.spread:
            bound.check()
        if refusal:  # Only after planning, whose errors about shapes say more.
            raise InvalidArgument(f"{who}: {refusal}")
        return bound

    if (ranks := state.ranks) is None:
        return (batch := Batch(x, target, samples, None)), fitting(batch)
    parts = state.parts()
    frozen = [n for n, own in enumerate(states.parameters(parts).values()) if own.frozen]
    shared = [settings(), objective.mixed, state.losses.weights, f"frozen {frozen}"]
    if state.is_sharded:
        shared.insert(0, f"samples of {[to_any_array(x, who).shape[1:] for x in arrays]}")
    (x, target), bound = with_stand_in((x, target)), None
    if will_run and (guess := ranks.guess(samples)):
        with suppress(Exception):  # Any real fault comes again below, where all ranks hear of it.
            bound = fitting(Batch(x, target, sum(guess.counts), guess, is_a_guess=True))
    ready = bound.plan.executable.holds if bound else None
    spread, is_settled = ranks.spread(who, samples, ", ".join(map(str, shared)), parts, ready)
    batch = Batch(x, target, sum(spread.counts), spread, is_a_guess=is_settled)
    if bound and is_settled:
        return batch, bound
    bound = None
    try:
        bound = fitting(batch)
    finally:
        # A rank that refused by itself would be a call ahead of the others from then on.
        fit = gathered(who, spread.group, bound is not None, "planned")
    if not all(fit):
        raise InvalidArgument(f"{who}: rank {fit.index(0)} has refused its part of the batch")
    return batch, bound


def _refusal(state: TrainState, target: Any) -> str | None:
    """Why the target does not suit a loss given by name, which may be a default left in by mistake.

    A target on a GPU is not checked, since fetching it would stall the device.
    """
    if state.losses.named is None or target is None or isinstance(target, tuple):
        return None
    array = to_any_array(target, "Network")
    if not isinstance(array, np.ndarray) or array.dtype not in FLOATS or array.ndim < 2:
        return None
    is_last = array.ndim > 2 and passes.is_channels_last(state.model)
    return unfit_target(state.losses.named, array, -1 if is_last else 1)
