"""The plans that each do a whole job in one run: a step, an update, an evaluation, a prediction."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from plait.backends.steps import Times
from plait.core.errors import InvalidArgument
from plait.core.interrupts import uninterrupted
from plait.data.changes import MixedTargets
from plait.dist.group import agree
from plait.graph import trace, tree
from plait.graph.kinds import cast
from plait.graph.nodes import Value
from plait.nn import Parameter, states
from plait.optim import Optimizer
from plait.optim.clipping import Clipping
from plait.runtime.budget import OverBudgetError
from plait.runtime.plan import Plan
from plait.runtime.plan_cache import Bound, PlanCache
from plait.train.step.batch import Batch, planned
from plait.train.step.metrics import Metrics, metrics_of, record_accuracy, record_sample_losses
from plait.train.step.objective import Objective, loss_seed
from plait.train.step.ranks import record_means
from plait.train.step.state import TrainState


class StepLook(NamedTuple):
    """What a step finds out beyond its loss and accuracy. For `times`, it runs kernel by kernel."""

    times: bool = False
    gradients: bool = False
    sample_losses: bool = False


PLAIN_LOOK = StepLook()


class StepResult(NamedTuple):
    """What one step found, before its update. `losses` has the value of each loss.

    `seconds` is its whole time, of which it spent `planning_seconds` on finding or making its
    `plan`. If it was timed kernel by kernel, `times` has the result. `sample_losses` is for finding
    bad labels. If they were asked for, `gradients` has them by parameter name.
    """

    loss: float
    samples: int
    accuracy: float | None = None
    losses: tuple[float | None, ...] = ()
    gradient_norm: float | None = None
    plan: Plan | None = None
    planning_seconds: float = 0.0
    seconds: float = 0.0
    times: Times | None = None
    sample_losses: Any = None
    gradients: Mapping[str, Any] | None = None


def as_floats(losses: Any) -> tuple[float | None, ...]:
    return tuple([None if loss is None else float(loss) for loss in losses])


def _sums_of(plan: Plan) -> Counter[object]:
    """How a plan adds things up. Elementwise work has the same bits in whichever kernel."""
    steps = (step for step in plan.executable.steps if step.task.op or step.task.reduction)
    return Counter((step.kind, step.call and (step.call.detail, step.call.items)) for step in steps)


@dataclass(frozen=True, eq=False)
class FusedPlans:
    state: TrainState
    objective: Objective
    plans: PlanCache
    clipping: Clipping
    steps_per_update: int

    @property
    def next_step_updates(self) -> bool:
        return self.state.gradients.steps + 1 >= self.steps_per_update

    def step(
        self, x: Any, target: Any, *, look: StepLook | None, update: Callable[[], None]
    ) -> StepResult:
        """Without a `look`, it leaves out the accuracy. `update` applies accumulated gradients."""
        sums, waits = self.state.gradients, self.steps_per_update > 1
        if sums.waiting and not sums.steps:
            raise InvalidArgument(
                "step: gradients from backward are waiting; call update or discard_gradients first"
            )
        start = time.perf_counter()
        batch, usual = self.planned_step("step", x, target, look)
        if batch.is_a_guess:  # No rank has planned, so the time went on waiting for the slowest.
            batch, start = batch._replace(is_a_guess=False), time.perf_counter()
        bound = self._watching(batch, look, usual) if look and look.gradients else usual
        planning = time.perf_counter() - start
        # Accumulation and loss scaling keep counts after the plan, which Ctrl-C must not cut off.
        with uninterrupted(enabled=waits or bool(self.state.loss_scale)):
            sums.prepare(bound.facts)
            results = self.objective.attempt(bound.run_for_the_host)
            loss, losses, accuracy, norm, _, each, gradients = results
            if waits:
                sums.waiting.update(bound.facts)
                sums.steps, sums.samples = sums.steps + 1, sums.samples + batch.samples
                if sums.steps >= self.steps_per_update:
                    update()
        if accuracy is not None:
            accuracy = metrics_of(self.state.losses, loss, accuracy, batch.samples).accuracy
        norm = None if norm is None else float(norm)
        return StepResult(
            float(loss),
            batch.samples,
            accuracy,
            as_floats(losses),
            norm,
            usual.plan,
            planning,
            sample_losses=each,
            gradients=gradients,
        )

    def update(self) -> float | None:
        """Returns the norm of the gradients, if they are clipped by it."""
        sums, optimizer = self.state.gradients, self._optimizer("update")
        if not sums.waiting:
            raise InvalidArgument("update: no gradient is waiting; call forward and backward first")
        if self.state.ranks:
            agree("update", [self.state.world], f"with {self._settings()}")

        def record(divisor: Value) -> Any:
            waiting = [p for p in self.objective.trained() if p in sums.waiting]
            held = {p: trace.current().value_of(sums.buffers[p], "update") for p in waiting}
            means = {p: total / cast(divisor, total.dtype) for p, total in held.items()}
            return self._record_update(optimizer, means) if means else None, None

        key = self._version(), frozenset(sums.waiting)
        bound = self.plans.bind("update", record, (np.array(float(sums.samples or 1)),), key)
        with uninterrupted():  # Gradients that had been applied must not go on waiting.
            norm = bound.run()
            sums.clear()
        return None if norm is None else float(norm)

    def evaluate(self, x: Any, target: Any, *, with_outputs: bool) -> tuple[Metrics, Any, Any]:
        """Also returns each loss, and the outputs as (N, C, ...) whatever the model's layout."""

        def record(x: Any, target: Any) -> Any:
            traced = self.objective.record(x, target, training=False, with_loss=True)
            accuracy = record_accuracy(self.state.losses, traced)
            figures = record_means((traced.loss, traced.losses, accuracy))
            outputs = traced.inner if with_outputs else None
            return (*figures, outputs, self.objective.gate("evaluate")), None

        key = self.state.version(), with_outputs
        batch, bound = planned(
            self.objective,
            "evaluate",
            x,
            target,
            lambda batch: batch.bind(self.plans, "evaluate", record, key),
        )
        loss, losses, accuracy, outputs, _ = bound.run()
        metrics = metrics_of(self.state.losses, loss, accuracy, batch.samples)
        return metrics, as_floats(losses), outputs

    def bind_prediction(self, x: Any, who: str = "predict") -> Bound[None]:
        def record(x: Any, _: None) -> Any:
            traced = self.objective.record(x, None, training=False, with_loss=False)
            return (traced.outputs, self.objective.gate("predict")), None

        def bind(batch: Batch) -> Bound[None]:
            return batch.bind(self.plans, "predict", record, self.state.version())

        return planned(self.objective, who, x, None, bind, is_alone=True)[1]

    def planned_step(
        self, who: str, x: Any, target: Any, look: StepLook | None
    ) -> tuple[Batch, Bound[tuple[Parameter, ...]]]:
        """The plan's `facts` are the parameters whose gradients the step leaves waiting."""
        bind = functools.partial(self._bind_step, look=look)
        return planned(self.objective, who, x, target, bind, settings=self._settings)

    def _bind_step(
        self, batch: Batch, look: StepLook | None, watched: bool = False
    ) -> Bound[tuple[Parameter, ...]]:
        waits = self.steps_per_update > 1
        factors = self.state.gradients.factors(batch.samples, 1) if waits else None
        is_mixed = isinstance(batch.target, MixedTargets)
        form = look is not None, bool(look and look.sample_losses), watched, is_mixed
        record = functools.partial(self._record_step, form)
        key = self._version(), form, self.objective.warm_up.is_on
        return batch.bind(self.plans, "step", record, key, factors)

    def _watching(self, batch: Batch, look: StepLook, usual: Bound[Any]) -> Bound[Any]:
        """The same step, which also gives its gradients; unless that might change a bit of it.

        Updates are fused into the kernels of their gradients, so the usual plan never stores those.
        """
        with suppress(OverBudgetError):
            watched = self._bind_step(batch, look, watched=True)
            # Only one rank watches, so its transfers must stay the same too.
            is_alike = watched.plan.executable.holds == usual.plan.executable.holds
            if is_alike and _sums_of(watched.plan) == _sums_of(usual.plan):
                return watched
        return usual

    def check_budget(self, x: Any, target: Any, short: int, look: StepLook) -> None:
        """Plans for this batch and a shorter one, which may use algorithms that need more memory.

        A refusal names what would do for both.
        """
        if self.plans.budgets["step"].nbytes is None:
            return
        refusals = []
        for x_part, target_part in (
            (x, target),
            tree.mapped(lambda array: array[:short], (x, target)),
        ):
            try:
                self.planned_step("step", x_part, target_part, look)
            except OverBudgetError as refusal:
                refusals.append(refusal)
        if refusals:
            raise max(refusals, key=lambda refusal: refusal.least)

    def _record_step(
        self, form: tuple[bool, ...], x: Any, target: Any, factors: Any
    ) -> tuple[Any, tuple[Parameter, ...]]:
        state, objective, optimizer = self.state, self.objective, self._optimizer("step")
        trained, (scored, by_sample, watched, is_mixed) = objective.trained(), form
        target = MixedTargets(*target) if is_mixed else target  # A plan takes it as a plain tuple.
        traced = objective.record(x, target, training=True, with_loss=True)
        loss, losses = traced.loss, traced.losses
        assert loss is not None
        objective.check_strays("step")
        nodes = tuple(trace.current().nodes)
        accuracy = record_accuracy(state.losses, traced) if scored else None
        each = record_sample_losses(state.losses, traced) if by_sample else None
        gradients, gate = objective.record_gradients("step", nodes, [loss_seed(loss)], trained)
        figures = record_means((loss, losses, accuracy))
        if not gradients:
            raise InvalidArgument("step: the loss depends on no parameter that is trained")
        names = states.names(state.parts())
        shown = {names[p][0]: gradient for p, gradient in gradients.items()} if watched else None
        if factors is None:
            return (*figures, self._record_update(optimizer, gradients), gate, each, shown), ()
        optimizer.by_parameter(names)  # Refuses now what the update would.
        state.gradients.record(gradients, factors)
        return (*figures, None, gate, each, shown), tuple(gradients)

    def _record_update(self, optimizer: Optimizer, gradients: Mapping[Parameter, Value]) -> Any:
        ranks = self.state.ranks
        clipped, norm = self.clipping.record(gradients, ranks.record_total if ranks else None)
        optimizer.record_update(states.names(self.state.parts()), clipped)
        return norm

    def _settings(self) -> object:
        """What decides an update, for the ranks to compare."""
        own = self.state.optimizer
        optimizer = own and (type(own).__name__, own.settings(), own.lr_factor)
        return f"{optimizer}, {self.clipping}, accumulate={self.steps_per_update}"

    def _version(self) -> Hashable:
        return self.state.version(), self.state.optimizer and self.state.optimizer.version()

    def _optimizer(self, who: str) -> Optimizer:
        if self.state.optimizer is None:
            raise InvalidArgument(f"{who}: this Network has no optimizer")
        return self.state.optimizer
