"""A model with its losses and an optimiser, trained by fused steps or in separate phases."""

from __future__ import annotations

import functools
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from plait.core import options
from plait.core.arrays import Array
from plait.core.errors import InvalidArgument
from plait.core.interrupts import uninterrupted
from plait.dist import Mesh
from plait.dist.group import agree
from plait.graph import trace, tree
from plait.graph.kinds import cast
from plait.graph.nodes import Value
from plait.nn import Module, Parameter, states
from plait.nn.parts import pass_history
from plait.nn.passes import device_of
from plait.ops.checks import Blend
from plait.ops.ranks.transfer import ALONE, Group
from plait.optim import Optimizer
from plait.optim.clipping import Clipping
from plait.runtime import devices
from plait.runtime.plan import Plan
from plait.runtime.plan_cache import Bound, PlanCache
from plait.train.accumulator import Accumulator
from plait.train.inspection import Inspection, inspect
from plait.train.metrics import Metrics, metrics_of, record_accuracy
from plait.train.objective import Batch, Objective, loss_seed
from plait.train.phases import Phases
from plait.train.ranks import ranks_of, record_means
from plait.train.summary import Summary, summarize


class Network:
    """Each kind of call is one plan, made the first time that it meets a shape.

    `loss` is "cross_entropy", "mse", "huber", "binary_cross_entropy", a loss of `nn`, or a function
    of the output and the target that gives a tensor of shape (). A tuple of losses, in which any
    may be None, goes with tuples of outputs and targets. Several inputs go in a tuple too.

    With a `mesh`, every rank makes the same calls on its part of each batch, which may be empty.
    Batch norm then uses the whole batch, unless `sync_batch_norm` is False.
    `device` is by default that of the Builder that made the model, or else "cpu".

    After a call, `losses` has the value of each loss, `outputs` those of the latest `forward`, and
    with `clip_norm`, `gradient_norm` the norm that the latest update found.
    """

    def __init__(
        self,
        model: Module,
        *,
        loss: Any = "cross_entropy",
        loss_weights: Sequence[float] | None = None,
        optimizer: Optimizer | None = None,
        precision: DTypeLike | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        accumulate: int = 1,
        debug: bool | None = None,
        device: str | None = None,
        mesh: Mesh | None = None,
        sync_batch_norm: bool | None = None,
    ) -> None:
        if not isinstance(model, Module):
            raise InvalidArgument(f"Network: model is {type(model).__name__}; expected nn.Module")
        gpu = devices.chosen("Network", device_of(model) if device is None else device)
        if debug is None:
            debug = os.environ.get("PLAIT_DEBUG", "").strip().lower() not in ("", "0", "false")
        debug = options.flag("Network", "debug", debug)
        self.optimizer = optimizer
        self.losses: tuple[float | None, ...] = ()
        self.outputs: Any = None
        self.gradient_norm: float | None = None
        self._scores: list[tuple[Metrics, Plan]] | None = None
        self._objective = Objective(model, loss, loss_weights, precision, debug)
        self._objective.ranks = ranks_of(mesh, sync_batch_norm, self._objective.parts())
        self._clipping = Clipping(clip_value, clip_norm)
        self._steps_per_update = options.integer("Network", "accumulate", accumulate)
        self._plans, self._accumulator = PlanCache(gpu.name if gpu else "cpu"), Accumulator()
        self._phases = Phases(self._objective, self._accumulator, self._plans)

    @property
    def model(self) -> Module:
        return self._objective.model

    @property
    def device(self) -> str:
        """Where it runs: "cpu", or a name such as "cuda:0"."""
        return str(self._plans.device)

    @property
    def optimizer(self) -> Optimizer | None:
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            raise InvalidArgument(
                f"Network: optimizer is {optimizer!r}; expected one such as optim.SGD(0.01)"
            )
        self._optimizer = optimizer

    @property
    def loss_scale(self) -> float:
        """What gradients are multiplied by inside a float16 backward pass. Otherwise 1."""
        return self._objective.scale.value if self._objective.scale else 1.0

    def step(self, x: Any, target: Any) -> float:
        """Runs forward, loss, backward and update, and returns the loss before the update.

        With `accumulate=n`, every n-th step updates, by the mean gradient of their samples.
        Inputs and labels are checked first, so a refused step changes nothing.
        """
        sums = self._accumulator
        if sums.waiting and not sums.steps:
            raise InvalidArgument(
                "step: gradients from backward are waiting; call update or discard_gradients first"
            )
        batch = self._objective.batch("step", x, target, self._settings)
        bound = self._bind_step(batch, self._scores is not None)
        # Any other step is whole when its plan has run.
        with uninterrupted(enabled=self._steps_per_update > 1 or bool(self._objective.scale)):
            sums.prepare(bound.note)
            loss, losses, accuracy, norm, _ = self._objective.attempt(bound.run_for_the_host)
            self._report(losses, norm)
            if self._steps_per_update > 1:
                sums.waiting.update(bound.note)
                sums.steps, sums.samples = sums.steps + 1, sums.samples + batch.samples
                if sums.steps >= self._steps_per_update:
                    self.update()
        if self._scores is not None:
            metrics = metrics_of(self._objective, loss, accuracy, batch.samples)
            self._scores.append((metrics, bound.plan))
        return float(loss)

    def _scored_step(self, x: Any, target: Any) -> tuple[Metrics, Plan | None]:
        """`step`, by a plan that also works out the accuracy. A subclass's own may run none."""
        self._scores = scores = list[tuple[Metrics, Plan]]()
        try:
            loss = float(self.step(x, target))
        finally:
            self._scores = None
        if not scores:
            return Metrics(loss, None, len(tree.leaves(x)[0])), None
        metrics, plan = scores[-1]
        return replace(metrics, loss=loss), plan

    def forward(
        self,
        x: Any,
        target: Any = None,
        *,
        input_gradient: bool = False,
        parameter_gradients: bool = True,
    ) -> Any:
        """The pass that `backward` follows. Returns the loss, or if no target, the outputs.

        The two flags say which gradients that will compute.
        """
        self.outputs, loss, losses = self._phases.forward(
            x,
            target,
            options.flag("forward", "input_gradient", input_gradient),
            options.flag("forward", "parameter_gradients", parameter_gradients),
        )
        self._report(losses)
        return self.outputs if target is None else float(loss)

    def backward(
        self,
        dy: Any = None,
        *,
        out: Any = None,
        blend: Blend = None,
        parameter_blend: tuple[float, float] = (1.0, 1.0),
    ) -> Any:
        """Differentiates the latest `forward`: its loss, plus its outputs with the gradient `dy`.

        Returns the input's gradient if that was asked for, with `out` and `blend` as for operators.
        The parameters' gradients are blended into those that wait for `update`; by default added.
        """
        if self._accumulator.steps:
            raise InvalidArgument(
                "backward: gradients from step are waiting; call update or discard_gradients first"
            )
        return self._phases.backward(dy, out, blend, parameter_blend)

    def update(self) -> None:
        """Clips the waiting gradients, applies them, and forgets them."""
        sums, optimizer = self._accumulator, self._needed_optimizer("update")
        if not sums.waiting:
            raise InvalidArgument("update: no gradient is waiting; call forward and backward first")

        if self._objective.ranks:
            agree("update", [self._world], f"with {self._settings()}")

        def record(divisor: Value) -> Any:
            now, trained = trace.current(), self._objective.trained()
            held = {
                p: now.value_of(sums.buffers[p], "update") for p in trained if p in sums.waiting
            }
            means = {p: total / cast(divisor, total.dtype) for p, total in held.items()}
            return self._record_update(optimizer, means) if means else None

        key = self._version(), frozenset(sums.waiting)
        bound = self._plans.bind("update", record, (np.array(float(sums.samples or 1)),), key)
        with uninterrupted():  # Gradients that had been applied must not go on waiting.
            self._report(self.losses, bound.run())
            sums.clear()

    def gradients(self) -> dict[str, Array]:
        """Copies of the gradients that wait for `update`, by parameter name."""
        sums = self._accumulator
        return {
            name: np.array(sums.buffers[parameter].value / (sums.samples or 1), order="C")
            for name, parameter in self._objective.parameters().items()
            if parameter in sums.waiting
        }

    def discard_gradients(self) -> None:
        """Forgets the gradients that wait for `update`."""
        self._accumulator.clear()

    def predict(self, x: Any) -> Any:
        """The model's outputs in inference."""
        outputs = self._bind_prediction(x).run()[0]
        if self._objective.is_sharded and not len(tree.flattened(x)[0][0]):
            return tree.mapped(lambda y: y[:0] if y.ndim else y, outputs)
        return outputs

    def evaluate(self, x: Any, target: Any) -> Metrics:
        """Scores one batch in inference. Nothing is learned."""
        return self._evaluate(x, target, with_outputs=False)[0]

    def _evaluate(self, x: Any, target: Any, *, with_outputs: bool) -> tuple[Metrics, Any]:
        """The outputs are (N, C, ...), whatever the model's layout."""
        objective = self._objective

        def record(x: Any, target: Any) -> Any:
            traced = objective.record(x, target, training=False, with_loss=True)
            accuracy = record_accuracy(objective, traced)
            figures = record_means((traced.loss, traced.losses, accuracy))
            return *figures, traced.inner if with_outputs else None, objective.gate("evaluate")

        batch = objective.batch("evaluate", x, target)
        key = objective.version(), with_outputs
        loss, losses, accuracy, outputs, _ = batch.bind(self._plans, "evaluate", record, key).run()
        self._report(losses)
        return metrics_of(objective, loss, accuracy, batch.samples), outputs

    def state_dict(self) -> dict[str, Array]:
        """The model's state dict, and under "loss." that of the losses."""
        return states.state_dict(self._objective.parts())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads every entry or none."""
        states.load_state_dict(self._objective.parts(), state)
        pass_history(state, self.model)

    def plan(self, x: Any, target: Any) -> Plan:
        """The plan that `step` runs for such arrays, to explain or to size. Nothing is run."""
        return self._bind_step(self._objective.batch("plan", x, target), False).plan

    def summary(self, x: Any, target: Any = None) -> Summary:
        """Each layer's output, parameters and FLOPs, and the memory of the plans. Nothing is run.

        With a target and an optimiser, it includes a training step.
        """
        trains = target is not None and self.optimizer is not None
        step = self.plan(x, target) if trains else None
        return summarize(self._objective, self._bind_prediction(x).plan, x, step)

    def inspect(self, x: Any, target: Any = None, *, layers: Sequence[str] = ()) -> Inspection:
        """Figures of the weights and outputs in a training pass and, with a target, the gradients.

        `layers` has patterns of names; by default all are shown. No state changes.
        """
        return inspect(self._objective, self._plans, x, target, layers)

    @property
    def _world(self) -> Group:
        return self._objective.ranks.world if self._objective.ranks else ALONE

    def _settings(self) -> object:
        """What decides an update."""
        own = self.optimizer
        optimizer = own and (type(own).__name__, own._settings(), own.lr_factor)
        return f"{optimizer}, {self._clipping}, accumulate={self._steps_per_update}"

    def _version(self) -> Hashable:
        return self._objective.version(), self.optimizer and self.optimizer._version()

    def _needed_optimizer(self, who: str) -> Optimizer:
        if self.optimizer is None:
            raise InvalidArgument(f"{who}: this Network has no optimizer")
        return self.optimizer

    def _report(self, losses: Sequence[Any], norm: Any = None) -> None:
        self.losses = tuple([None if loss is None else float(loss) for loss in losses])
        self.gradient_norm = self.gradient_norm if norm is None else float(norm)

    def _bind_prediction(self, x: Any) -> Bound:
        objective = self._objective

        def record(x: Any, _: None) -> Any:
            traced = objective.record(x, None, training=False, with_loss=False)
            return traced.outputs, objective.gate("predict")

        batch = objective.own_batch("predict", x, None)
        return batch.bind(self._plans, "predict", record, objective.version())

    def _bind_step(self, batch: Batch, scored: bool) -> Bound:
        waits = self._steps_per_update > 1
        factors = self._accumulator.factors(batch.samples, 1) if waits else None
        record = functools.partial(self._record_step, scored)
        return batch.bind(self._plans, "step", record, (self._version(), scored), factors)

    def _record_step(
        self, scored: bool, x: Any, target: Any, factors: tuple[Value, Value] | None
    ) -> Any:
        objective, optimizer = self._objective, self._needed_optimizer("step")
        now, trained = trace.current(), objective.trained()
        traced = objective.record(x, target, training=True, with_loss=True)
        loss, losses = traced.loss, traced.losses
        assert loss is not None
        objective.check_strays("step")
        nodes, accuracy = tuple(now.nodes), record_accuracy(objective, traced) if scored else None
        gradients, gate = objective.record_gradients("step", nodes, [loss_seed(loss)], trained)
        figures = record_means((loss, losses, accuracy))
        if not gradients:
            raise InvalidArgument("step: the loss depends on no parameter that is trained")
        now.note = () if factors is None else tuple(gradients)
        if factors is None:
            return *figures, self._record_update(optimizer, gradients), gate
        optimizer._rules(states.names(objective.parts()))  # What the update would refuse.
        self._accumulator.record(gradients, factors)
        return *figures, None, gate

    def _record_update(self, optimizer: Optimizer, gradients: Mapping[Parameter, Value]) -> Any:
        ranks = self._objective.ranks
        clipped, norm = self._clipping.record(gradients, ranks.record_total if ranks else None)
        optimizer._record(states.names(self._objective.parts()), clipped)
        return norm
