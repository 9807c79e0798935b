"""A forward pass that saves what its gradients need, and the backward pass that follows it."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

from plait.core import options
from plait.core.device_array import DeviceArray
from plait.core.dtypes import FLOATS
from plait.core.errors import InvalidArgument
from plait.core.layout import order_of
from plait.core.spec import Spec
from plait.graph import trace, tree, views
from plait.graph.autodiff import differentiable
from plait.graph.kinds import cast
from plait.graph.nodes import Value
from plait.graph.state import State
from plait.graph.tape import Shelf, Tape
from plait.nn.module import blended, check_places
from plait.nn.parts import Parameter
from plait.nn.passes import current_spread
from plait.ops.checks import Blend
from plait.ops.ranks.batch import Spread
from plait.runtime.devices import to_device
from plait.runtime.plan_cache import Bound, PlanCache
from plait.runtime.vjp import paired
from plait.train.step.batch import Batch, planned
from plait.train.step.objective import Objective, Traced, loss_seed
from plait.train.step.ranks import record_means


class _Recorded(NamedTuple):
    """The values of a forward trace that its backward pass refers to. `x` is None unless wanted."""

    tape: Tape
    traced: Traced
    x: Any
    parameters: dict[Parameter, Value]
    spread: Spread | None


class _Waiting(NamedTuple):
    recorded: _Recorded
    inputs: tuple[Spec, ...]
    versions: dict[State, object]
    is_on_a_gpu: bool  # Whether the inputs were on a GPU. If so, their gradient stays there.


class Phases:
    def __init__(self, objective: Objective, plans: PlanCache) -> None:
        self._objective, self._state, self._plans = objective, objective.state, plans
        self._shelf, self._lock = Shelf(), threading.RLock()
        self._waiting: _Waiting | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no pass waiting."""
        return Phases, (self._objective, self._plans)

    def forward(self, x: Any, target: Any, for_input: bool, for_parameters: bool) -> Any:
        """Returns the outputs, the total loss and each loss."""
        objective = self._objective

        def record(x: Any, target: Any) -> tuple[Any, _Recorded]:
            trained = objective.trained() if for_parameters else {}
            traced = objective.record(x, target, training=True, with_loss=target is not None)
            if for_parameters:
                objective.check_strays("forward")
            gate, figures = objective.gate("forward"), record_means((traced.loss, traced.losses))
            results = _floats((traced.outputs, traced.loss))
            sources = [*trained.values(), *_floats(x if for_input else None)]
            # An output that has no gradient is no fault until `backward` is given one for it.
            able = differentiable(trace.current().nodes, results, sources)[0]
            results = [y for y in results if y in able or y is traced.loss] or results
            tape = Tape(results, sources, self._shelf)
            recorded = _Recorded(tape, traced, x if for_input else None, trained, current_spread())
            return (traced.outputs, *figures, gate), recorded

        key = self._state.version(), for_input, for_parameters, objective.warm_up.is_on

        def bind(batch: Batch) -> Bound[_Recorded]:
            if batch.spread and not all(batch.spread.counts):
                raise InvalidArgument(
                    "forward: a rank has no samples, which only step and evaluate allow"
                )
            return batch.bind(self._plans, "forward", record, key)

        with self._lock:
            _, bound = planned(objective, "forward", x, target, bind)
            tape = bound.facts.tape
            self._waiting = None
            with self._shelf.reserved(tape.nbytes, bound.allocate):
                results = bound.run()[:3]
            versions = {state: state.version for state in tape.borrowed}
            is_on_a_gpu = any(isinstance(x, DeviceArray) for x in bound.arrays)
            self._waiting = _Waiting(bound.facts, bound.plan.inputs, versions, is_on_a_gpu)
        return results

    def backward(self, dy: Any, out: Any, blend: Blend, parameter_blend: Blend) -> Any:
        with self._lock:
            recorded, inputs, _, is_on_a_gpu = self._checked_waiting()
            self._check_places(recorded, out, blend)
            sums, (new, old) = self._state.gradients, _pair(parameter_blend)
            factors = sums.factors(new, old)
            if is_on_a_gpu:
                factors = tree.mapped(lambda x: to_device(x, str(self._plans.device)), factors)
            dy = tree.in_order_of(recorded.traced.outputs, dy)

            def record(dy: Any, factors: tuple[Value, Value]) -> Any:
                return self._record_backward(recorded, inputs, dy, factors)

            bound = self._plans.bind("backward", record, (dy, factors), recorded.tape)
            sums.prepare(bound.facts)
            with self._shelf.reserved(recorded.tape.nbytes, bound.allocate):
                dx, _ = self._objective.attempt(bound.run)
            sums.scale(sums.waiting.difference(bound.facts), old)
            sums.waiting.update(bound.facts)
            self._waiting = None
        return blended("backward", dx, out, blend)

    def _checked_waiting(self) -> _Waiting:
        if self._waiting is None:
            raise InvalidArgument("backward: no forward pass is waiting; each serves one backward")
        for state, version in self._waiting.versions.items():
            if state.version is not version:
                name = next((name for name, part in self._state.parts() if part is state), state)
                raise InvalidArgument(
                    f"backward: {name} has changed since the forward pass; run forward again"
                )
        return self._waiting

    def _check_places(self, recorded: _Recorded, out: Any, blend: Blend) -> None:
        if out is None and blend is None:
            return
        if recorded.x is None:
            raise InvalidArgument("backward: out and blend need forward(..., input_gradient=True)")
        check_places("backward", _floats(recorded.x), out, blend)

    def _record_backward(
        self, recorded: _Recorded, inputs: tuple[Spec, ...], dy: Any, factors: tuple[Value, Value]
    ) -> tuple[Any, tuple[Parameter, ...]]:
        """Returns the plan's outputs, and the parameters that get a gradient."""
        trace.current().spread = recorded.spread
        nodes, twin = recorded.tape.reopen()
        loss, seeds = recorded.traced.loss, _seeds(recorded.traced.outputs, dy)
        if loss is not None:
            seeds.append(loss_seed(loss))
        if not seeds:
            raise InvalidArgument("backward: the forward pass had no target, so dy is needed")
        sources = dict[Any, Value](recorded.parameters) | {x: x for x in _floats(recorded.x)}
        found, gate = self._objective.record_gradients(
            "backward",
            nodes,
            [(twin(y), grad) for y, grad in seeds],
            {key: twin(value) for key, value in sources.items()},
        )
        reached = {p: found[p] for p in recorded.parameters if p in found}
        if not reached and recorded.x is None:
            raise InvalidArgument(
                "backward: nothing needs a gradient: the output depends on no parameter that is "
                "trained, and forward was not asked for the input's"
            )
        self._state.gradients.record(reached, factors)
        specs = dict(zip(tree.leaves(recorded.x), inputs, strict=False))

        def input_gradient(x: Value) -> Value | None:
            if x.dtype not in FLOATS:
                return None
            grad = cast(found[x], x.dtype) if x in found else views.full(x.shape, 0, x.dtype)
            grad = trace.record(views.Alias(), grad)
            grad.order = order_of(specs[x].strides)
            return grad

        return (tree.mapped(input_gradient, recorded.x), gate), tuple(reached)


def _floats(values: Any) -> list[Value]:
    return [value for value in tree.leaves(values) if value.dtype in FLOATS]


def _seeds(outputs: Any, dy: Any) -> list[tuple[Value, Value]]:
    """Each output with its gradient, where `dy` gives one."""
    if dy is None:
        return []
    results, grads = tree.leaves(outputs), _with_gaps(dy)
    if len(results) != len(grads):
        raise InvalidArgument(f"backward: got {len(grads)} gradients for {len(results)} outputs")
    given = [(y, y if grad is None else grad) for y, grad in zip(results, grads, strict=True)]
    return [(y, grad) for y, grad in paired("backward", *zip(*given, strict=True)) if grad is not y]


def _with_gaps(dy: Any) -> list[Any]:
    return [leaf for part in dy for leaf in _with_gaps(part)] if isinstance(dy, tuple) else [dy]


def _pair(blend: Any) -> tuple[float, float]:
    if not isinstance(blend, tuple | list) or len(blend) != 2:
        raise InvalidArgument(f"backward: parameter_blend is {blend!r}; it must be a pair (a, b)")
    a, b = (options.number("backward", "a blend factor", factor) for factor in blend)
    return a, b
