"""Tracing a model for export.

A trace has fixed shapes. To see which sizes follow the batch, the model is traced at two batch
sizes. A step's *twin* is the same step in the other trace.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait.core.errors import InvalidArgument, Unsupported
from plait.core.interrupts import contained
from plait.graph import tree
from plait.graph.nodes import Op, Recipe, Type, Value
from plait.graph.trace import Trace, tracing

# Large primes, so that nothing matches them by chance.
BATCHES = 1009, 1013


class Operation(NamedTuple):
    """`label` names the public operator that the step is, or is a part of."""

    label: str
    op: Any
    inputs: Sequence[Value]
    keywords: Mapping[str, Value]
    outputs: Sequence[Value]


class _Recording(Trace):
    """A trace that records each recipe named in `whole` as one step, not as its parts."""

    def __init__(self, whole: Collection[str]) -> None:
        super().__init__()
        self.steps: list[Operation] = []
        self._whole = whole

    def add(self, op: Op, inputs: Sequence[Value]) -> tuple[Value, ...]:
        outputs = super().add(op, inputs)
        self.steps.append(Operation(self.label or op.name, op, inputs, {}, outputs))
        return outputs

    def follow(
        self, recipe: Recipe, inputs: Sequence[Value], keywords: Mapping[str, Value]
    ) -> list[Value]:
        start = len(self.steps)
        with self.setting(label=self.label or recipe.name):
            outputs = super().follow(recipe, inputs, keywords)
        if recipe.name in self._whole:
            self.steps[start:] = [Operation(recipe.name, recipe, inputs, keywords, outputs)]
        return outputs


class TracedModel(NamedTuple):
    inputs: Sequence[Value]
    steps: Sequence[Operation]
    outputs: Sequence[Value]
    states: Mapping[Value, Any]


@contained
def _traced(
    function: Callable[..., Any], batch: int, samples: Sequence[Type], whole: Collection[str]
) -> TracedModel:
    recording = _Recording(whole)
    with tracing(recording):
        results = function(
            *(recording.input(Type((batch, *shape), dtype)) for shape, dtype in samples)
        )
        outputs = [recording.value_of(y, "the model's output") for y in tree.leaves(results)]
    needed, kept = set(outputs), []
    for step in reversed(recording.steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(step.inputs, step.keywords.values())
            kept.append(step)
    states = {value: state for state, value in recording.captured.items() if value in needed}
    return TracedModel(recording.inputs, kept[::-1], outputs, states)


def depends_on_the_batch(what: str) -> Unsupported:
    return Unsupported(f"onnx.save: {what} depends on the batch size, which the file leaves free")


def twins(
    function: Callable[..., Any], samples: Sequence[Type], whole: Collection[str]
) -> tuple[TracedModel, TracedModel]:
    # If the model fails at every batch size, the error should show shapes with a batch of 1.
    _traced(function, 1, samples, whole)
    try:
        one, other = (_traced(function, n, samples, whole) for n in BATCHES)
    except InvalidArgument as error:
        raise depends_on_the_batch("whether the model fits together") from error
    if [step.op.name for step in one.steps] != [step.op.name for step in other.steps]:
        raise depends_on_the_batch("which operators the model uses")
    for a, b in zip(one.states.values(), other.states.values(), strict=False):
        if a is not b and not np.array_equal(a.value, b.value, equal_nan=True):
            raise depends_on_the_batch("a constant in the model")
    return one, other
