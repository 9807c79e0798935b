"""Tracing a model with its losses, and their gradients."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait import nn, ops
from plait.core import options
from plait.core.dtypes import FLOAT16, FLOAT32, FLOAT64, FLOATS, HALVES, as_float_dtype
from plait.core.errors import InvalidArgument
from plait.dist.group import gathered
from plait.graph import trace, tree, views
from plait.graph.autodiff import backpropagate
from plait.graph.kinds import cast, wide
from plait.graph.nodes import Node, Value
from plait.nn import passes, states
from plait.nn.losses import Loss
from plait.nn.parts import Parameter, version, walk
from plait.ops.precision import MixedPrecision
from plait.ops.ranks.batch import Spread
from plait.runtime.inputs import to_any_array
from plait.runtime.plan import check_arity
from plait.runtime.plan_cache import Bound, PlanCache
from plait.train.finite import (
    LossScale,
    debug_watcher,
    probed,
    record_debug_gate,
    record_overflow_gate,
)
from plait.train.logits import BINARY, CROSS_ENTROPY, Logits, expecting_logits, unfit_target
from plait.train.ranks import Ranks, shard_of, with_stand_in

_LOSSES = {
    "cross_entropy": nn.CrossEntropy,
    "mse": nn.MSE,
    "huber": nn.Huber,
    "binary_cross_entropy": nn.BinaryCrossEntropy,
}


class Traced(NamedTuple):
    """One pass. `outputs` are in the caller's axis order; `inner` and `targets` are (N, C, ...).

    Where a cross-entropy takes one of `inner`, that is logits.
    """

    outputs: Any
    inner: Any
    targets: Any
    loss: Value | None
    losses: tuple[Value | None, ...]


class Batch(NamedTuple):
    """`samples` counts those of all ranks."""

    x: Any
    target: Any
    samples: int
    spread: Spread | None
    refusal: str | None = None

    def bind(
        self, plans: PlanCache, who: str, record: Callable[..., Any], key: Hashable, *others: Any
    ) -> Bound:
        def spread_out(*inputs: Any) -> Any:
            trace.current().spread = self.spread
            return record(*inputs)

        inputs, is_fit = (self.x, self.target, *others), False
        if self.spread is None:
            return self._unless_refused(who, plans.bind(who, record, inputs, (key, None)))
        try:
            (bound := plans.bind(who, spread_out, inputs, (key, self.spread))).check()
            self._unless_refused(who, bound)
            is_fit = True
        finally:
            # A rank that refused by itself would be a call ahead of the others from then on.
            fit = gathered(who, self.spread.group, is_fit, "planned")
        if not all(fit):
            raise InvalidArgument(f"{who}: rank {fit.index(0)} has refused its part of the batch")
        return bound

    def _unless_refused(self, who: str, bound: Bound) -> Bound:
        """After planning, since a wrong shape is the better thing to be told."""
        if self.refusal:
            raise InvalidArgument(f"{who}: {self.refusal}")
        return bound


def loss_seed(loss: Value) -> tuple[Value, Value]:
    """Where a backward pass starts. A rank's loss counts by its share of the samples."""
    spread = passes.current_spread()
    return loss, views.full((), spread.share if spread else 1, loss.dtype)


def _checked_loss(loss: Any) -> Callable[..., Any]:
    if isinstance(loss, type):
        raise InvalidArgument(f"Network: loss is the class {loss.__name__}; call it to make one")
    made: Callable[..., Any] = (
        loss if callable(loss) else _LOSSES[options.choice("Network", "loss", loss, _LOSSES)]()
    )
    return made


class _Losses(nn.Module):
    def __init__(self, loss: Any) -> None:
        self.loss = loss


class Objective:
    def __init__(
        self, model: nn.Module, loss: Any, weights: Any, precision: Any, debug: bool
    ) -> None:
        self.model, self.debug = model, debug
        self.is_paired = isinstance(loss, tuple | list)
        given = loss if self.is_paired else [loss]
        self._named = loss if isinstance(loss, str) and loss in (CROSS_ENTROPY, BINARY) else None
        self.losses = tuple(None if each is None else _checked_loss(each) for each in given)
        self._losses = _Losses(self.losses if self.is_paired else self.losses[0])
        weights = [1.0] * len(given) if weights is None else weights
        if not isinstance(weights, tuple | list) or len(weights) != len(given):
            raise InvalidArgument(
                f"Network: loss_weights is {weights!r}; it must be {len(given)} numbers, one for "
                "each loss"
            )
        self.weights = [options.number("Network", "a loss weight", weight) for weight in weights]
        dtype = FLOAT32 if precision is None else as_float_dtype(precision, "Network: precision")
        if dtype == FLOAT64:
            raise InvalidArgument(
                "Network: precision is float64; it must be float32, bfloat16 or float16. For "
                "float64, make the layers with that dtype"
            )
        self.mixed = MixedPrecision(dtype) if dtype in HALVES else None
        self.scale = LossScale() if dtype == FLOAT16 else None
        self.ranks: Ranks | None = None

    def ignore(self, label: int) -> None:
        """Makes each cross-entropy leave out this label. The caller's objects do not change."""
        losses = [nn.CrossEntropy() if loss is ops.cross_entropy else loss for loss in self.losses]
        for n, loss in enumerate(losses):
            if isinstance(loss, nn.CrossEntropy) and loss.ignore_index is None:
                losses[n] = loss = copy.copy(loss)
                loss.ignore_index = label
            if isinstance(loss, nn.CrossEntropy) and loss.ignore_index != label:
                raise InvalidArgument(
                    f"fit: the loss ignores the label {loss.ignore_index} and the data set "
                    f"{label}; take ignore_index from the loss, and pass both values to load"
                )
        self.losses = tuple(losses)
        self._losses = _Losses(self.losses if self.is_paired else self.losses[0])

    def batch(self, who: str, x: Any, target: Any, settings: Callable[[], object] = tuple) -> Batch:
        """With a mesh, every rank must call it, with the same `settings`."""
        arrays, _ = tree.flattened(x)
        shape = to_any_array(arrays[0], "Network").shape if arrays else ()
        samples = shape[0] if shape else 1
        refusal = None if who == "plan" else self._refusal(target)
        if self.ranks is None:
            return Batch(x, target, samples, None, refusal)
        parts = self.parts()
        frozen = [n for n, own in enumerate(states.parameters(parts).values()) if own.frozen]
        shared = [settings(), self.mixed, self.weights, f"frozen {frozen}"]
        if self.is_sharded:
            shared.insert(0, f"samples of {[to_any_array(x, who).shape[1:] for x in arrays]}")
        spread = self.ranks.spread(who, samples, ", ".join(map(str, shared)), parts)
        x, target = with_stand_in((x, target))
        return Batch(x, target, sum(spread.counts), spread, refusal)

    def _refusal(self, target: Any) -> str | None:
        """A loss that was merely named may not have been meant. On a GPU, a look would stall it."""
        if self._named is None or target is None or isinstance(target, tuple):
            return None
        array = to_any_array(target, "Network")
        if not isinstance(array, np.ndarray) or array.dtype not in FLOATS or array.ndim < 2:
            return None
        is_last = array.ndim > 2 and passes.is_channels_last(self.model)
        return unfit_target(self._named, array, -1 if is_last else 1)

    def own_batch(self, who: str, x: Any, target: Any) -> Batch:
        """Unless the model itself spans ranks, this one needs no other."""
        return self.batch(who, x, target) if self.is_sharded else Batch(x, target, 0, None)

    @property
    def is_sharded(self) -> bool:
        return self.ranks is not None and any(map(shard_of, self.parameters().values()))

    def parts(self) -> list[tuple[str, Any]]:
        """The model's parts, and then under "loss" those that only the losses have."""
        own = walk(self.model)
        known, names = {id(part) for _, part in own}, {name for name, _ in own}
        others = ((name, part) for name, part in walk(self._losses) if id(part) not in known)
        return own + [(f"_{name}" if name in names else name, part) for name, part in others]

    def parameters(self) -> dict[str, Parameter]:
        return states.parameters(self.parts())

    def version(self) -> Hashable:
        return version(self.model), version(self._losses)

    def trained(self) -> dict[Parameter, Value]:
        """The parameters that are not frozen, in the current trace. Call it before `record`."""
        now = trace.current()
        own = {p: now.value_of(p, "Network") for p in self.parameters().values() if not p.frozen}
        now.trained = own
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
        self._check_types()
        if self.debug:
            watcher = watcher or debug_watcher
            probed(inputs, "the input holds")
            probed(target, "the target holds")
            for name, parameter in self.parameters().items():
                probed(now.value_of(parameter, "Network"), f"the parameter {name} holds")
        if is_last := passes.is_channels_last(self.model):
            inputs = passes.channels_to_front(inputs)
        with (
            passes.passing(self.model, training=training, watcher=watcher),
            now.converting(self.mixed),
            passes.explaining_axes(is_last),
        ):
            inner = self.model(*inputs)
        inner = tree.mapped(lambda y: now.value_of(y, "Network: the model's output"), inner)
        inner = tree.mapped(wide, inner) if self.mixed else inner
        outputs = passes.channels_to_back(inner, inputs) if is_last else inner
        if not with_loss:
            return Traced(outputs, inner, None, None, ())
        target = _maps_to_front(target, inner, inputs) if is_last else target
        logits = Logits(now.nodes)
        with (
            passes.passing(self._losses, training=training),
            now.converting(logits),
            passes.explaining_axes(is_last),
        ):
            losses = self._record_losses(inner, target, logits)
        scored = [
            logits.of(y, CROSS_ENTROPY) if expecting_logits(loss) == CROSS_ENTROPY else y
            for loss, y, _ in self.pairs(inner, target)
        ]
        inner = tuple(scored) if self.is_paired else scored[0]
        terms = [(y, w) for y, w in zip(losses, self.weights, strict=True) if y is not None]
        if not terms:
            raise InvalidArgument("Network: it has no loss; use forward(x) and backward(dy)")
        if len(terms) == 1 and terms[0][1] == 1:
            return Traced(outputs, inner, target, terms[0][0], losses)
        first, *rest = (cast(loss, FLOAT64) * weight for loss, weight in terms)
        return Traced(outputs, inner, target, sum(rest, first), losses)

    def _check_types(self) -> None:
        for name, parameter in self.model.parameters().items() if self.mixed else ():
            if parameter.dtype != FLOAT32:
                raise InvalidArgument(
                    f"Network: {name} is {parameter.dtype}; mixed precision keeps float32 weights"
                )

    def pairs(self, outputs: Any, target: Any) -> list[tuple[Any, Any, Any]]:
        """Each loss with its output and its target."""
        if not self.is_paired:
            return [(self.losses[0], outputs, target)]
        for name, given in ("output", outputs), ("target", target):
            count = len(given) if isinstance(given, tuple | list) else 1
            if count != len(self.losses) or not isinstance(given, tuple | list):
                raise InvalidArgument(
                    f"Network: there are {len(self.losses)} losses, so the {name} must be a tuple "
                    f"of as many; it is {tree.mapped(lambda x: x.shape, given)}"
                )
        return list(zip(self.losses, outputs, target, strict=True))

    def _record_losses(self, outputs: Any, target: Any, logits: Logits) -> tuple[Value | None, ...]:
        found: list[Value | None] = []
        for n, (loss, y, wanted) in enumerate(self.pairs(outputs, target)):
            if loss is None:
                found.append(None)
                continue
            name = f"loss {n}" if self.is_paired else "the loss"
            if isinstance(y, tuple | list) and isinstance(loss, Loss):
                raise InvalidArgument(
                    f"Network: {name} takes one output, and the model gives "
                    f"{tree.mapped(lambda x: x.shape, y)}; give a tuple of losses, one for each"
                )
            check_arity(f"Network: {name}", loss, y, wanted)
            if (kind := expecting_logits(loss)) and isinstance(y, Value):
                y = logits.of(y, kind)
            if self.debug:
                y = probed(y, "", f"the backward pass of {name} is the first to give")
            with passes.naming(f"loss.{n}" if self.is_paired else "", loss):
                value = loss(y, wanted)
            if not isinstance(value, Value) or value.shape or value.dtype not in FLOATS:
                raise InvalidArgument(
                    f"Network: {name} is {value!r}; it must be a float of shape ()"
                )
            found.append(probed(value, f"{name} is the first to give") if self.debug else value)
        return tuple(found)

    def check_strays(self, who: str) -> None:
        used = [s for s in trace.current().captured if isinstance(s, Parameter) and not s.frozen]
        if strays := set(used).difference(self.parameters().values()):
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
        if self.scale:
            seeds = [(y, self.scale.scaled(dy)) for y, dy in seeds]
        found = zip(sources, backpropagate(nodes, seeds, list(sources.values())), strict=True)
        gradients = {key: grad for key, grad in found if grad is not None}
        if not checked:
            return self.scale.unscaled(gradients) if self.scale else gradients, None
        if self.ranks:
            gradients = self.ranks.record_sums(gradients)
        for name, parameter in reversed(self.parameters().items()) if self.debug else ():
            probed(gradients.get(parameter), f"the gradient of {name} is the first to hold")
        gate = self.gate(who)
        if self.scale:
            gradients = self.scale.unscaled(
                gradients, record_overflow_gate(who, gradients, gate, self.ranks)
            )
        return gradients, gate

    def attempt(self, run: Callable[[], Any]) -> Any:
        """Runs a plan that has gradients, again if need be until their scale fits."""
        return self.scale.run(run) if self.scale else run()


def _maps_to_front(target: Any, outputs: Any, inputs: Any) -> Any:
    """Targets have a channel axis, except for integer labels with an axis fewer than an output."""
    ranks = {y.ndim for y in tree.leaves(outputs)}

    def one(x: Value) -> Any:
        is_labels = x.dtype not in FLOATS and x.ndim + 1 in ranks
        return x if is_labels else passes.channels_to_front(x, inputs)

    return tree.mapped(one, target)
