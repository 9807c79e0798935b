"""Looking into a step that runs anyway: its layers, their times, their weights and gradients."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import numpy as np

from plait.backends.steps import Times
from plait.core.arrays import Array
from plait.graph.nodes import Value
from plait.graph.state import State
from plait.graph.views import Assemble, Identity, View
from plait.nn import Module, Parameter, states
from plait.nn.parts import walk
from plait.runtime.plan import Plan
from plait.train.network import Network

# A larger tensor is judged by about this many of its elements.
_SAMPLE = 4096


def layers_of(net: Network, plan: Plan, times: Times) -> dict[str, Any]:
    """One row for each call of a layer, and for each stretch of a container's own operators."""
    graph, parts = plan._graph, {"": net.model} | dict(walk(net.model))
    owned = dict(zip(graph.inputs[len(plan.inputs) :], plan._states, strict=True))
    layers = {name for name, part in parts.items() if isinstance(part, Module)}
    leaves = layers - {name.rpartition(".")[0] for name in layers if name}
    rows: list[dict[str, Any]] = []
    row_of: dict[Value, int] = {}
    inputs, counted = set(graph.inputs[: len(plan.inputs)]), set[State]()
    forward = [node for node in graph.nodes if node.layer is not None and node.forward is None]
    forward = [n for n in forward if n.layer in parts or str(n.layer).split(".")[0] != "loss"]
    weights: dict[Value, set[State]] = {
        x: {s} for x, s in owned.items() if isinstance(s, Parameter)
    }
    for node in forward:
        met = set().union(*(weights.get(x, ()) for x in node.inputs))
        for x in inputs.intersection(node.inputs).difference(row_of):
            row_of[x] = len(rows)
            rows.append({"name": "", "kind": "input", "shape": x.shape[1:], "inputs": []})
        if not (sources := [row_of[x] for x in node.inputs if x in row_of]):
            weights.update(dict.fromkeys(node.outputs, met))
            continue
        if rows[-1].get("layer") != node.layer:
            kind = type(parts[node.layer or ""]).__name__ if node.layer in leaves else ""
            rows.append({"layer": node.layer, "name": node.layer, "kind": kind, "inputs": []})
        row, number = rows[-1], len(rows) - 1
        row["inputs"] = sorted({*row["inputs"], *sources} - {number})
        row["parameters"] = row.get("parameters", 0) + sum(
            math.prod(s.shape) for s in met - counted
        )
        counted |= met
        if not row["kind"] and not isinstance(node.op, View | Identity):
            row["kind"] = "concat" if isinstance(node.op, Assemble) else node.label
        # What follows a layer's result, such as its running statistics, has no axis of samples.
        if "shape" not in row or node.outputs[0].shape[:1] == plan.inputs[0].shape[:1]:
            row["shape"] = node.outputs[0].shape[1:]
        row_of.update(dict.fromkeys(node.outputs, number))
    seconds: dict[str | None, float] = defaultdict(float)
    for step, taken in times:
        seconds[step.task.layer] += taken
    for row in rows:
        row["seconds"] = seconds.pop(row.pop("layer"), 0) if "layer" in row else 0
    return {"layers": rows, "other_seconds": float(sum(seconds.values()))}


def _sampled(state: State) -> Array:
    flat = state.value.ravel(order="K")
    # An odd stride does not stay with a few channels, whose counts are mostly even.
    return flat[:: len(flat) // _SAMPLE | 1].astype(np.float64)


def _figures(x: Array) -> list[float]:
    return [float(f) for f in (x.mean(), x.std(), x.min(), x.max(), np.mean(x == 0))]


class Update:
    """Made before a step. Afterwards the optimiser's state tells what gradient it was given, so no
    plan has to keep the gradients."""

    def __init__(self, net: Network) -> None:
        assert net.optimizer is not None
        self._optimizer, self._names = net.optimizer, states.names(net._objective.parts())
        self._before = {p: (p.version, self._state_of(p)) for p in self._names if p.spec.nbytes}

    def _state_of(self, parameter: Parameter) -> list[Array]:
        moments = (self._optimizer._moments.get((parameter, n)) for n in range(2))
        weights = _sampled(parameter)
        return [weights, *(_sampled(m) if m else np.zeros_like(weights) for m in moments)]

    def statistics(self) -> list[dict[str, Any]]:
        """The mean, deviation, least, largest and share of zeros of each weight and gradient."""
        found = []
        with np.errstate(all="ignore"):
            for parameter, (version, before) in self._before.items():
                names, after = self._names[parameter], self._state_of(parameter)
                row: dict[str, Any] = {"name": names[0], "weights": _figures(after[0])}
                if parameter.version is not version:
                    gradient = self._optimizer._for(names)._seen(before, after)
                    size = np.sqrt(
                        np.square(after[0] - before[0]).sum() / np.square(after[0]).sum()
                    )
                    row |= {} if gradient is None else {"gradients": _figures(gradient)}
                    row |= {"update": float(size)}
                found.append(row)
        return found
