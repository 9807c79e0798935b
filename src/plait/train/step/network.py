"""A model with its losses and an optimiser, trained by fused steps or in separate phases."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from plait.backends.steps import timing
from plait.core import options
from plait.core.arrays import Array
from plait.core.dtypes import FLOAT16
from plait.core.errors import InvalidArgument
from plait.dist import Mesh
from plait.graph import tree
from plait.nn import Module
from plait.nn.passes import device_of
from plait.ops.checks import Blend
from plait.optim import Optimizer
from plait.optim.clipping import Clipping
from plait.runtime import devices
from plait.runtime.budget import Budget
from plait.runtime.plan import Plan
from plait.runtime.plan_cache import PlanCache
from plait.train.step.finite import LossScale
from plait.train.step.fused import PLAIN_LOOK, FusedPlans, StepLook, StepResult, as_floats
from plait.train.step.inspection import Inspection, inspect
from plait.train.step.losses import Losses
from plait.train.step.metrics import Metrics
from plait.train.step.objective import Objective, mixed_precision
from plait.train.step.phases import Phases
from plait.train.step.ranks import ranks_of
from plait.train.step.state import TrainState
from plait.train.step.summary import Summary, summarize
from plait.train.step.warm_up import WarmUp


class Network:
    """A model with its losses and optimiser. Each kind of call compiles one plan for each shape.

    `loss` is "cross_entropy", "dice_cross_entropy", "mse", "huber", "binary_cross_entropy", a loss
    of `nn`, or a function of the output and the target that gives a tensor of shape (). A tuple of
    losses, in which any may be None, goes with tuples of outputs and targets. Several inputs go in
    a tuple too.

    With a `mesh`, every rank makes the same calls on its part of each batch, which may be empty.
    Batch norm then uses the whole batch, unless `sync_batch_norm` is False.

    With `warm_up_batch_norm`, running statistics are the plain mean of the first 1 / momentum
    batches, so they owe nothing to their first values. By default `fit` does that for statistics
    that are still untouched, and `step` does not.

    `memory`, such as "2GB", limits the workspace of a step. The step then computes some values
    twice, to the same bits. By default the limit is what the device has free.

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
        warm_up_batch_norm: bool | None = None,
        memory: int | str | None = None,
    ) -> None:
        if not isinstance(model, Module):
            raise InvalidArgument(f"Network: model is {type(model).__name__}; expected nn.Module")
        gpu = devices.chosen("Network", device_of(model) if device is None else device)
        if debug is None:
            debug = os.environ.get("PLAIT_DEBUG", "").strip().lower() not in ("", "0", "false")
        debug = options.flag("Network", "debug", debug)
        if warm_up_batch_norm is not None:
            warm_up_batch_norm = options.flag("Network", "warm_up_batch_norm", warm_up_batch_norm)
        self.train_state = state = TrainState(model, Losses(loss, loss_weights))
        self.optimizer = optimizer
        mixed = mixed_precision(precision)
        state.loss_scale = LossScale() if mixed and mixed.dtype == FLOAT16 else None
        state.ranks = ranks_of(mesh, sync_batch_norm, state.parts())
        objective = Objective(state, mixed, debug, WarmUp(warm_up_batch_norm))
        budget = Budget(None if memory is None else options.byte_count("Network", "memory", memory))
        plans = PlanCache(gpu.name if gpu else "cpu", {"step": budget})
        clipping = Clipping(clip_value, clip_norm)
        steps_per_update = options.integer("Network", "accumulate", accumulate)
        self.fused = FusedPlans(state, objective, plans, clipping, steps_per_update)
        self._phases = Phases(objective, plans)
        self._results: list[StepResult] = []
        self._look: StepLook | None = None
        self.losses: tuple[float | None, ...] = ()
        self.outputs: Any = None
        self.gradient_norm: float | None = None

    def __repr__(self) -> str:
        losses = (getattr(x, "__name__", type(x).__name__) for x in self.train_state.losses.each)
        model = repr(self.model).partition("\n")[0]
        return f"Network({model}; {', '.join(losses)}; {self.optimizer!r}; on {self.device})"

    @property
    def model(self) -> Module:
        return self.train_state.model

    @property
    def device(self) -> str:
        """Where it runs: "cpu", or a name such as "cuda:0"."""
        return str(self.fused.plans.device)

    @property
    def optimizer(self) -> Optimizer | None:
        return self.train_state.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            raise InvalidArgument(
                f"Network: optimizer is {optimizer!r}; expected one such as optim.SGD(0.01)"
            )
        self.train_state.optimizer = optimizer

    @property
    def loss_scale(self) -> float:
        """What gradients are multiplied by inside a float16 backward pass. Otherwise 1."""
        return self.train_state.loss_scale.value if self.train_state.loss_scale else 1.0

    def step(self, x: Any, target: Any) -> float:
        """Runs forward, loss, backward and update, and returns the loss before the update.

        With `accumulate=n`, every n-th step updates, by the mean gradient of their samples.
        Inputs and labels are checked first, so a refused step changes nothing.
        """
        result = self.fused.step(x, target, look=self._look, update=self.update)
        self.losses = result.losses
        if result.gradient_norm is not None:
            self.gradient_norm = result.gradient_norm
        if self._look:
            self._results.append(result)
        return result.loss

    def step_in_full(self, x: Any, target: Any, look: StepLook = PLAIN_LOOK) -> StepResult:
        """`step`, with its whole result. It has the same bits whatever the `look`.

        It goes through `step` because a subclass may have its own, which returns only a loss.
        """
        self._results = results = list[StepResult]()
        self._look, start = look, time.perf_counter()
        try:
            with timing() if look.times else nullcontext() as times:
                loss = float(self.step(x, target))
        finally:
            self._results, self._look = [], None
        seconds = time.perf_counter() - start
        last = results[-1] if results else StepResult(loss, len(tree.leaves(x)[0]))
        return last._replace(
            loss=loss, gradient_norm=self.gradient_norm, seconds=seconds, times=times
        )

    def forward(
        self,
        x: Any,
        target: Any = None,
        *,
        input_gradient: bool = False,
        parameter_gradients: bool = True,
    ) -> Any:
        """The pass that `backward` follows. Returns the loss, or if no target, the outputs.

        The two flags say which gradients `backward` will compute.
        """
        self.outputs, loss, losses = self._phases.forward(
            x,
            target,
            options.flag("forward", "input_gradient", input_gradient),
            options.flag("forward", "parameter_gradients", parameter_gradients),
        )
        self.losses = as_floats(losses)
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
        if self.train_state.gradients.steps:
            raise InvalidArgument(
                "backward: gradients from step are waiting; call update or discard_gradients first"
            )
        return self._phases.backward(dy, out, blend, parameter_blend)

    def update(self) -> None:
        """Clips the waiting gradients, applies them, and forgets them."""
        if (norm := self.fused.update()) is not None:
            self.gradient_norm = norm

    def gradients(self) -> dict[str, Array]:
        """Copies of the gradients that wait for `update`, by parameter name."""
        sums = self.train_state.gradients
        return {
            name: np.array(sums.buffers[parameter].value / (sums.samples or 1), order="C")
            for name, parameter in self.train_state.parameters().items()
            if parameter in sums.waiting
        }

    def discard_gradients(self) -> None:
        """Forgets the gradients that wait for `update`."""
        self.train_state.gradients.clear()

    def predict(self, x: Any) -> Any:
        """The model's outputs in inference."""
        outputs = self.fused.bind_prediction(x).run()[0]
        if self.train_state.is_sharded and not len(tree.flattened(x)[0][0]):
            return tree.mapped(lambda y: y[:0] if y.ndim else y, outputs)
        return outputs

    def evaluate(self, x: Any, target: Any) -> Metrics:
        """Scores one batch in inference. Nothing is learned."""
        metrics, self.losses, _ = self.fused.evaluate(x, target, with_outputs=False)
        return metrics

    def evaluate_in_full(self, x: Any, target: Any) -> tuple[Metrics, Any]:
        """`evaluate`, with the outputs too. They are (N, C, ...), whatever the model's layout."""
        metrics, self.losses, outputs = self.fused.evaluate(x, target, with_outputs=True)
        return metrics, outputs

    def state_dict(self) -> dict[str, Array]:
        """The model's state dict, and under "loss." that of the losses."""
        return self.train_state.weights()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads every entry or none."""
        self.train_state.load_weights(state)

    def plan(self, x: Any, target: Any) -> Plan:
        """The plan that `step` runs for such arrays, to explain or to size. Nothing is run."""
        return self.fused.planned_step("plan", x, target, None)[1].plan

    def summary(self, x: Any, target: Any = None) -> Summary:
        """Each layer's output, parameters and FLOPs, and the memory of the plans. Nothing is run.

        With a target and an optimiser, it includes a training step.
        """
        trains = target is not None and self.optimizer is not None
        step = self.plan(x, target) if trains else None
        return summarize(self.fused.objective, self.fused.bind_prediction(x, "plan").plan, x, step)

    def inspect(self, x: Any, target: Any = None, *, layers: Sequence[str] = ()) -> Inspection:
        """Figures of the weights and outputs in a training pass and, with a target, the gradients.

        `layers` has patterns of names; by default all are shown. No state changes.
        """
        return inspect(self.fused.objective, self.fused.plans, x, target, layers)
