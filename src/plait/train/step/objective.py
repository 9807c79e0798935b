"""Tracing a model with its losses, and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from plait.core.dtypes import FLOAT32, FLOAT64, FLOATS, HALVES, as_float_dtype
from plait.core.errors import InvalidArgument
from plait.data.changes import MixedTargets
from plait.graph import trace, tree, views
from plait.graph.autodiff import backpropagate
from plait.graph.kinds import cast, wide
from plait.graph.nodes import Node, Value
from plait.nn import passes
from plait.nn.parts import Parameter
from plait.ops.precision import MixedPrecision
from plait.train.step.finite import debug_watcher, probed, record_debug_gate, record_overflow_gate
from plait.train.step.logits import Logits, expecting_logits
from plait.train.step.state import TrainState
from plait.train.step.warm_up import WarmUp


class Traced(NamedTuple):
    """One pass. `outputs` are in the caller's axis order; `inner` and `targets` are (N, C, ...).

    In `inner`, the output for a cross-entropy is logits, even after a final softmax or sigmoid.
    """

    outputs: Any
    inner: Any
    targets: Any
    loss: Value | None
    losses: tuple[Value | None, ...]


def loss_seed(loss: Value) -> tuple[Value, Value]:
    """Where a backward pass starts. A rank's loss counts by its share of the samples."""
    spread = passes.current_spread()
    return loss, views.full((), spread.share if spread else 1, loss.dtype)


def mixed_precision(precision: Any) -> MixedPrecision | None:
    dtype = FLOAT32 if precision is None else as_float_dtype(precision, "Network: precision")
    if dtype == FLOAT64:
        raise InvalidArgument(
            "Network: precision is float64; it must be float32, bfloat16 or float16. For "
            "float64, make the layers with that dtype"
        )
    return MixedPrecision(dtype) if dtype in HALVES else None


@dataclass(frozen=True, eq=False)
class Objective:
    """Records a model's passes into the current trace, for each of a network's plans."""

    state: TrainState
    mixed: MixedPrecision | None
    debug: bool
    warm_up: WarmUp

    def trained(self) -> dict[Parameter, Value]:
        """The parameters that are not frozen, in the current trace. Call it before `record`."""
        now, every = trace.current(), self.state.parameters().values()
        now.trained = own = {p: now.value_of(p, "Network") for p in every if not p.frozen}
        return own

    def record(
        self,
        x: Any,
        target: Any,
        *,
        training: bool,
        with_loss: bool,
        watcher: passes.Watcher | None = None,
    ) -> Traced:
        now, inputs = trace.current(), tree.several(x)
        model, losses = self.state.model, self.state.losses
        self._check_types()
        if self.debug:
            watcher = watcher or debug_watcher
            probed(inputs, "the input holds")
            probed(target, "the target holds")
            for name, parameter in self.state.parameters().items():
                probed(now.value_of(parameter, "Network"), f"the parameter {name} holds")
        if is_last := passes.is_channels_last(model):
            inputs = passes.channels_to_front(inputs)
        with (
            passes.passing(
                model,
                training=training,
                watcher=watcher,
                warm_up_batch_norm=self.warm_up.is_on,
            ),
            now.converting(self.mixed),
            passes.explaining_axes(is_last),
        ):
            inner = model(*inputs)
        inner = tree.mapped(lambda y: now.value_of(y, "Network: the model's output"), inner)
        inner = tree.mapped(wide, inner) if self.mixed else inner
        outputs = passes.channels_to_back(inner, inputs) if is_last else inner
        if not with_loss:
            return Traced(outputs, inner, None, None, ())
        target = _maps_to_front(target, inner, inputs) if is_last else target
        logits, mixed = Logits(now.nodes), target if isinstance(target, MixedTargets) else None
        target = mixed.first if mixed else target
        with (
            passes.passing(losses.module, training=training),
            now.converting(logits),
            passes.explaining_axes(is_last),
        ):
            values = losses.record(inner, target, logits, self.debug)
            if mixed:
                others, share = (
                    losses.record(inner, mixed.second, logits, self.debug),
                    mixed.shares[0],
                )
                pairs = zip(values, others, strict=True)
                values = tuple(
                    None if a is None else b + (a - b) * cast(share, a.dtype) for a, b in pairs
                )
        scored = [
            logits.of(y, kind) if (kind := expecting_logits(loss)) else y
            for loss, y, _ in losses.pairs(inner, target)
        ]
        inner = tuple(scored) if losses.is_paired else scored[0]
        return Traced(outputs, inner, target, losses.total(values), values)

    def _check_types(self) -> None:
        for name, parameter in self.state.model.parameters().items() if self.mixed else ():
            if parameter.dtype != FLOAT32:
                raise InvalidArgument(
                    f"Network: {name} is {parameter.dtype}; mixed precision keeps float32 weights"
                )

    def check_strays(self, who: str) -> None:
        used = [s for s in trace.current().captured if isinstance(s, Parameter) and not s.frozen]
        if strays := set(used).difference(self.state.parameters().values()):
            raise InvalidArgument(
                f"{who}: the loss uses {strays.pop()!r}, which is not a part of the model and "
                "would be neither trained nor saved; keep its layer in an attribute of the model"
            )

    def gate(self, who: str) -> Value | None:
        """In debug mode, the check of everything so far. It runs only if the plan returns it."""
        return record_debug_gate(who) if self.debug else None

    def record_gradients(
        self,
        who: str,
        nodes: Sequence[Node],
        seeds: Sequence[tuple[Value, Value]],
        sources: dict[Any, Value],
        *,
        checked: bool = True,
    ) -> tuple[dict[Any, Value], Value | None]:
        """The gradient of each source that has one; and the debug mode's gate.

        Unless they are `checked`, gradients that are not finite stop nothing.
        """
        scale = self.state.loss_scale
        if scale:
            seeds = [(y, scale.scaled(dy)) for y, dy in seeds]
        found = zip(sources, backpropagate(nodes, seeds, list(sources.values())), strict=True)
        gradients = {key: grad for key, grad in found if grad is not None}
        if not checked:
            return scale.unscaled(gradients) if scale else gradients, None
        if self.state.ranks:
            gradients = self.state.ranks.record_sums(gradients)
        for name, parameter in reversed(self.state.parameters().items()) if self.debug else ():
            probed(gradients.get(parameter), f"the gradient of {name} is the first to hold")
        gate = self.gate(who)
        if scale:
            overflow_gate = record_overflow_gate(who, gradients, gate, self.state.ranks)
            gradients = scale.unscaled(gradients, overflow_gate)
        return gradients, gate

    def attempt(self, run: Callable[[], Any]) -> Any:
        """Runs a plan that has gradients, again if need be until their scale fits."""
        return self.state.loss_scale.run(run) if self.state.loss_scale else run()


def _maps_to_front(target: Any, outputs: Any, inputs: Any) -> Any:
    """Targets have a channel axis, except for integer labels with an axis fewer than an output."""
    ranks = {y.ndim for y in tree.leaves(outputs)}

    def one(x: Value) -> Any:
        is_labels = x.dtype not in FLOATS and x.ndim + 1 in ranks
        return x if is_labels else passes.channels_to_front(x, inputs)

    return tree.mapped(one, target)
