"""The arrays of one call, and finding the plan for them. With a mesh, all ranks do so together."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from plait.core.dtypes import FLOATS
from plait.core.errors import InvalidArgument
from plait.dist.group import gathered
from plait.graph import trace, tree
from plait.nn import passes, states
from plait.ops.ranks.batch import Spread
from plait.ops.ranks.transfer import ALONE
from plait.runtime.inputs import to_any_array
from plait.runtime.plan_cache import Bound, PlanCache
from plait.train.step.logits import unfit_target
from plait.train.step.objective import Objective
from plait.train.step.ranks import with_stand_in
from plait.train.step.state import TrainState

F = TypeVar("F")


class Batch(NamedTuple):
    """`samples` counts those of all ranks. `refusal` says what is wrong with the target."""

    x: Any
    target: Any
    samples: int
    spread: Spread | None
    refusal: str | None = None

    def bind_alone(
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

        return plans.bind(who, spread_out, (self.x, self.target, *others), (key, self.spread))

    def bind(self, plans: PlanCache, who: str, *rest: Any) -> Bound[Any]:
        """`bind_alone`, which fails on all ranks if it does on one."""
        is_fit = False
        try:
            bound: Bound[Any] = self.bind_alone(plans, who, *rest)
            if self.spread:
                bound.check()
            if self.refusal:  # Only after planning, whose errors about shapes say more.
                raise InvalidArgument(f"{who}: {self.refusal}")
            is_fit = True
        finally:
            # A rank that refused by itself would be a call ahead of the others from then on.
            fit = gathered(who, self.spread.group if self.spread else ALONE, is_fit, "planned")
        if not all(fit):
            raise InvalidArgument(f"{who}: rank {fit.index(0)} has refused its part of the batch")
        return bound


def batch_of(
    objective: Objective, who: str, x: Any, target: Any, settings: Callable[[], object] = tuple
) -> Batch:
    """With a mesh, every rank must call it, with the same `settings`."""
    state, (arrays, _) = objective.state, tree.flattened(x)
    shape = to_any_array(arrays[0], "Network").shape if arrays else ()
    samples = shape[0] if shape else 1
    refusal = None if who == "plan" else _refusal(state, target)
    if state.ranks is None:
        return Batch(x, target, samples, None, refusal)
    parts = state.parts()
    frozen = [n for n, own in enumerate(states.parameters(parts).values()) if own.frozen]
    shared = [settings(), objective.mixed, state.losses.weights, f"frozen {frozen}"]
    if state.is_sharded:
        shared.insert(0, f"samples of {[to_any_array(x, who).shape[1:] for x in arrays]}")
    spread = state.ranks.spread(who, samples, ", ".join(map(str, shared)), parts)
    x, target = with_stand_in((x, target))
    return Batch(x, target, sum(spread.counts), spread, refusal)


def own_batch(objective: Objective, who: str, x: Any, target: Any) -> Batch:
    """For a call that needs no other rank, unless the model itself spans ranks."""
    is_alone = not objective.state.is_sharded
    return Batch(x, target, 0, None) if is_alone else batch_of(objective, who, x, target)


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
