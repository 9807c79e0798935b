"""Stopping a run at a NaN or an infinity: the debug mode, and loss scaling for float16.

Both put a host node before the plan's end. If it raises, the run has written no state.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from plait import ops
from plait.core.arrays import Array
from plait.core.dtypes import FLOAT32, FLOAT64, FLOATS
from plait.core.errors import NonFiniteError
from plait.graph import trace, tree
from plait.graph.formula import Term
from plait.graph.kinds import Host, cast, mapped, sums, wide
from plait.graph.nodes import Gradients, Node, Type, Value
from plait.graph.state import State
from plait.graph.views import Alias, full
from plait.nn.passes import title
from plait.ops.ranks.collectives import AllReduce
from plait.train.step.ranks import Ranks

T = TypeVar("T")

_FIRST_SCALE, _LEAST_SCALE, _MOST_SCALE = 2.0**16, 2.0**-8, 2.0**24
_RUNS_PER_DOUBLING = 2000


@dataclass(frozen=True)
class _Gate(Host):
    """Raises the message of its first input that is not finite. Its result is 1."""

    messages: tuple[str, ...]

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [Type((), FLOAT32)]

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        for total, message in zip(inputs, self.messages, strict=True):
            if not math.isfinite(total):
                raise NonFiniteError(f"{message} NaN or inf; nothing was changed")
        outputs[0][...] = 1


def _nan_unless_finite(x: Term) -> Term:
    return x - x


def _taint(x: Value) -> Value:
    """0, or NaN if any element is NaN or infinite."""
    return sums(range(x.ndim), mapped(_nan_unless_finite, x))[0]


@dataclass(frozen=True)
class _Probe(Alias):
    """A value to check, if it has a `message`; and likewise its gradient."""

    message: str
    gradient_message: str = ""

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [trace.record(_Probe(self.gradient_message), *grads)]


def probed(tensors: Any, message: str, gradient_message: str = "") -> Any:
    """The same float values, marked for `record_debug_gate`."""

    def mark(x: Any) -> Any:
        is_float = isinstance(x, Value) and x.dtype in FLOATS
        return trace.record(_Probe(message, gradient_message), x) if is_float else x

    return tree.mapped(mark, tensors)


def debug_watcher(path: str, layer: Any, inputs: tuple[Any, ...], call: Callable[..., Any]) -> Any:
    name = title(path, layer)
    outputs = call(*probed(inputs, "", f"the backward pass of {name} is the first to give"))
    return probed(outputs, f"{name} is the first to give")


def record_debug_gate(who: str) -> Value:
    """Checks all the trace's probes, in the order in which they were recorded."""
    nodes = tuple(trace.current().nodes)
    probes = [(n.op.message, n.outputs[0]) for n in nodes if isinstance(n.op, _Probe)]
    probes = [(f"{who}: {message}", x) for message, x in probes if message]
    gate = _Gate(tuple(message for message, _ in probes))
    return trace.record(gate, *(_taint(x) for _, x in probes))


def record_overflow_gate(
    who: str, gradients: Mapping[Any, Value], after: Value | None, ranks: Ranks | None
) -> Value:
    """Checks all the gradients at once. An earlier gate that it comes `after` can say more."""
    checked = [*gradients.values(), *([] if after is None else [after])]
    total = sum(map(_taint, checked), full((), 0, FLOAT64))
    if ranks:  # All must repeat the step together.
        total = trace.record(AllReduce(ranks.world), total)
    return trace.record(_Gate((f"{who}: at every loss scale, the gradients hold",)), total)


class LossScale:
    """Multiplies the gradients on their way back, so that float16 does not lose the small ones.

    A run in which they overflow is repeated at half the scale, so no batch is skipped.
    """

    def __init__(self) -> None:
        self._scale = State(np.array(_FIRST_SCALE, FLOAT32))
        self.good_runs = 0

    @property
    def value(self) -> float:
        return float(self._scale.value)

    @value.setter
    def value(self, scale: float) -> None:
        self._scale.load(np.array(scale, FLOAT32))

    def scaled(self, seed: Value) -> Value:
        scale = trace.current().value_of(self._scale, "loss scaling")
        return cast(wide(seed) * cast(scale, wide(seed).dtype), seed.dtype)

    def unscaled(self, gradients: Mapping[T, Value], gate: Value | None = None) -> dict[T, Value]:
        """The true gradients. They wait for the `gate`, and so does every update made of them."""
        factor = ops.divide(1 if gate is None else gate, self._scale)
        return {key: wide(g) * cast(factor, wide(g).dtype) for key, g in gradients.items()}

    def tried(self, attempt: Callable[[], T], overflows: Callable[[T], bool]) -> T:
        """The result at the first scale that fits, or at the least. The scale is left as it was."""
        first = self.value
        try:
            while overflows(result := attempt()) and self.value > _LEAST_SCALE:
                self.value /= 2
        finally:
            self.value = first
        return result

    def run(self, attempt: Callable[[], T]) -> T:
        first = self.value
        while True:
            try:
                result = attempt()
                break
            except NonFiniteError:
                if self.value <= _LEAST_SCALE:
                    self.value = first
                    raise
                self.value /= 2
        self.good_runs = self.good_runs + 1 if self.value == first else 0
        if self.good_runs == _RUNS_PER_DOUBLING:
            self.value, self.good_runs = min(2 * first, _MOST_SCALE), 0
        return result
