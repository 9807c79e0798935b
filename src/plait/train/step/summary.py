"""What a model is made of, and what it costs, from its trace alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from plait.core.arrays import format_bytes
from plait.core.interrupts import contained
from plait.core.layout import Shape
from plait.core.tables import table
from plait.graph import trace, tree
from plait.graph.nodes import Node, Type
from plait.graph.state import State
from plait.nn import Parameter, states
from plait.nn.parts import walk
from plait.runtime.plan import Plan
from plait.train.step.objective import Objective


@dataclass(frozen=True)
class LayerSummary:
    """One call of a layer. Parameters and FLOPs leave out those of the layers that it calls."""

    name: str
    kind: str
    shapes: tuple[Shape, ...]
    parameters: int
    flops: int


@dataclass(frozen=True, repr=False)
class Summary:
    """FLOPs are those of the convolutions and matrix products, by the plain algorithm.

    The bytes are all that a plan needs beside its inputs and outputs: weights, the optimiser's
    state and the workspace. `print` gives a table.
    """

    layers: tuple[LayerSummary, ...]
    parameters: int
    trained_parameters: int
    flops: int
    predict_bytes: int
    step_flops: int | None
    step_bytes: int | None

    def __repr__(self) -> str:
        rows = [("layer", "kind", "output", "parameters", "FLOPs")]
        for layer in self.layers:
            shapes = ", ".join("x".join(map(str, shape)) or "scalar" for shape in layer.shapes)
            counts = f"{layer.parameters:,}" * bool(layer.parameters), _flops(layer.flops)
            rows.append((layer.name or "(model)", layer.kind, shapes, *counts))
        lines = [
            table(rows, left=3),
            "",
            f"parameters: {self.parameters:,}, of which {self.trained_parameters:,} are trained",
            f"predict: {_flops(self.flops) or '0 '}FLOPs, {format_bytes(self.predict_bytes)}",
        ]
        if self.step_flops is not None and self.step_bytes is not None:
            flops = _flops(self.step_flops) or "0 "
            lines.append(f"step: {flops}FLOPs, {format_bytes(self.step_bytes)}")
        return "\n".join(lines)


def _flops(count: int) -> str:
    for unit, size in ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} " if count else ""


def _count(nodes: Iterable[Node]) -> int:
    return sum(node.op.flops(node) for node in nodes)


def _size(parameters: Iterable[State]) -> int:
    return sum(math.prod(parameter.shape) for parameter in parameters)


def _bytes(plan: Plan) -> int:
    return plan.workspace_bytes + plan.derived_bytes + sum(s.spec.nbytes for s in plan.states)


@contained
def summarize(objective: Objective, predict: Plan, x: Any, step: Plan | None) -> Summary:
    rows: list[LayerSummary] = []
    counted: set[Parameter] = set()

    def watch(path: str, layer: Any, inputs: tuple[Any, ...], call: Callable[..., Any]) -> Any:
        start, first = len(now.nodes), len(rows)
        outputs = call(*inputs)
        own = set(states.names(walk(layer))) - counted
        counted.update(own)
        flops = _count(now.nodes[start:]) - sum(row.flops for row in rows[first:])
        shapes = tuple(y.shape for y in tree.leaves(outputs))
        # A container has a row only if it adds something to those of its layers.
        if len(rows) == first or own or flops or shapes != rows[-1].shapes:
            kind = getattr(layer, "__name__", type(layer).__name__)
            rows.append(LayerSummary(path, kind, shapes, _size(own), flops))
        return outputs

    with trace.tracing() as now:
        now.is_for_a_cache = True  # It will not run, so the ranks need not agree on it.
        values = [now.input(Type(spec.shape, spec.dtype)) for spec in predict.inputs]
        inputs = tree.rebuilt(tree.flattened(x)[1], values)
        objective.record(inputs, None, training=False, with_loss=False, watcher=watch)
    parameters = objective.state.parameters().values()
    return Summary(
        tuple(rows),
        _size(parameters),
        _size(parameter for parameter in parameters if not parameter.frozen),
        _count(predict.dataflow.nodes),
        _bytes(predict),
        None if step is None else _count(step.dataflow.nodes),
        None if step is None else _bytes(step),
    )
