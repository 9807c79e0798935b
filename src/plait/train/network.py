"""A model with a loss and an optimiser, trained one fused step at a time."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from plait import ops
from plait.core import options
from plait.core.arrays import Array
from plait.core.dtypes import FLOATS
from plait.core.errors import InvalidArgument
from plait.graph import trace, tree
from plait.graph.autodiff import backpropagate
from plait.graph.nodes import Value
from plait.nn.module import Module, Parameter, traced, version
from plait.ops.checks import type_of
from plait.optim import Optimizer
from plait.runtime.devices import check_device
from plait.runtime.inputs import to_array
from plait.runtime.plan import Plan, PlanCache


def _mean_squared_error(y: Value, target: Value) -> Any:
    if type_of("mse", y) != type_of("mse", target):
        raise InvalidArgument(
            f"mse: the output is {y!r} and the target {target!r}; they must be alike"
        )
    return ops.reduce((y - target) ** 2, "mean")


_LOSSES: dict[str, Callable[[Any, Any], Any]] = {
    "cross_entropy": ops.cross_entropy,
    "mse": _mean_squared_error,
}


@dataclass(frozen=True)
class Metrics:
    """The mean loss, and the share of labels that the model ranks first if it classifies."""

    loss: float
    accuracy: float | None
    samples: int


class Network:
    """Each kind of call is one plan, made the first time that it meets a shape.

    `loss` is "cross_entropy", "mse", or a function of the model's output and the target that gives
    a tensor of shape (). Several inputs or targets go in a tuple.
    """

    def __init__(
        self,
        model: Module,
        *,
        loss: str | Callable[[Any, Any], Any] = "cross_entropy",
        optimizer: Optimizer | None = None,
        device: str = "cpu",
    ) -> None:
        check_device("Network", device)
        if not isinstance(model, Module):
            raise InvalidArgument(f"Network: model is {type(model).__name__}; expected nn.Module")
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            raise InvalidArgument(
                f"Network: optimizer is {optimizer!r}; expected one such as optim.SGD(0.01)"
            )
        self.model, self.optimizer = model, optimizer
        self._loss = (
            loss if callable(loss) else _LOSSES[options.choice("Network", "loss", loss, _LOSSES)]
        )
        self._plans = PlanCache()

    def step(self, x: Any, target: Any) -> float:
        """Runs forward, loss, backward and update, and returns the loss before the update.

        Inputs and labels are checked first, so a refused step changes nothing.
        """
        return float(self._run("step", self._record_step, x, target))

    def predict(self, x: Any) -> Any:
        """The model's outputs in inference."""
        return self._run("predict", lambda x, _: self._forward(x, training=False), x, None)

    def evaluate(self, x: Any, target: Any) -> Metrics:
        """Scores one batch in inference. Nothing is learned."""
        outputs, loss = self._run("evaluate", self._record_evaluation, x, target)
        accuracy = None
        if self._loss is ops.cross_entropy:
            hits = outputs.argmax(1) == to_array(target, "evaluate")
            accuracy = float(np.mean(hits & ~np.isnan(outputs).any(1)))
        first = to_array(tree.leaves(x)[0], "evaluate")
        return Metrics(float(loss), accuracy, len(first) if first.ndim else 1)

    def plan(self, x: Any, target: Any) -> Plan:
        """The plan that `step` runs for such arrays, to explain or to size. Nothing is run."""
        return self._plan("step", self._record_step, x, target)[0]

    def _run(self, who: str, function: Callable[[Any, Any], Any], x: Any, target: Any) -> Any:
        plan, arrays = self._plan(who, function, x, target)
        return plan(*arrays)

    def _plan(
        self, who: str, function: Callable[[Any, Any], Any], x: Any, target: Any
    ) -> tuple[Plan, list[Array]]:
        parts = [part if isinstance(part, tuple) else (part,) for part in (x, target)]
        count = len(parts[0])
        given = [*parts[0], *(() if who == "predict" else parts[1])]
        arrays = [to_array(source, who) for source in given]

        def flat(*values: Value) -> Any:
            targets = values[count:]
            return function(
                values[:count], targets if isinstance(target, tuple) else next(iter(targets), None)
            )

        return self._plans.plan(
            who, flat, arrays, (count, isinstance(target, tuple), self._version())
        ), arrays

    def _version(self) -> Hashable:
        optimizer = self.optimizer
        return (
            version(self.model),
            version(self._loss),
            optimizer,
            optimizer and optimizer._version(),
        )

    def _forward(self, inputs: tuple[Value, ...], *, training: bool) -> Any:
        return traced(self.model, inputs, {}, training=training)

    def _record_loss(self, outputs: Any, target: Any) -> Value:
        loss = self._loss(outputs, target)
        if not isinstance(loss, Value) or loss.shape or loss.dtype not in FLOATS:
            raise InvalidArgument(f"Network: the loss is {loss!r}; it must be a float of shape ()")
        return loss

    def _record_evaluation(self, inputs: tuple[Value, ...], target: Any) -> tuple[Any, Value]:
        outputs = self._forward(inputs, training=False)
        return outputs, self._record_loss(outputs, target)

    def _record_step(self, inputs: tuple[Value, ...], target: Any) -> Value:
        if self.optimizer is None:
            raise InvalidArgument("step: this Network has no optimizer")
        now = trace.current()
        parameters = list(self.model.parameters().values())
        sources = [now.value_of(parameter, "step") for parameter in parameters]
        loss = self._record_loss(self._forward(inputs, training=True), target)
        used = (state for state in now.captured if isinstance(state, Parameter))
        if strays := set(used).difference(parameters):
            raise InvalidArgument(
                f"step: the loss uses {strays.pop()!r}, which is not a part of the model and would "
                "be neither trained nor saved; keep its layer in an attribute of the model"
            )
        seed = now.value_of(np.ones((), loss.dtype), "step")
        found = backpropagate(tuple(now.nodes), [(loss, seed)], sources)
        gradients = {p: grad for p, grad in zip(parameters, found, strict=True) if grad is not None}
        if not gradients:
            raise InvalidArgument("step: the loss depends on no parameter of the model")
        self.optimizer._record(gradients)
        return loss
