"""Looking into a step that runs anyway: its layers, their times, their weights and gradients."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plait.backends.steps import Times
from plait.core.arrays import Array
from plait.graph.nodes import Value
from plait.graph.views import Alias, Assemble, View
from plait.nn import Module, Parameter, states
from plait.nn.parts import walk
from plait.runtime.plan import Plan
from plait.train.step.network import Network

# A larger tensor is judged by about this many of its elements.
_SAMPLE = 4096


def layers_of(net: Network, plan: Plan, times: Times) -> dict[str, Any]:
    """One row for each call of a layer, and for each stretch of a container's own operators."""
    graph, parts = plan.dataflow, {"": net.model} | dict(walk(net.model))
    owned = dict(zip(graph.inputs[len(plan.inputs) :], plan.states, strict=True))
    layers = {name for name, part in parts.items() if isinstance(part, Module)}
    leaves = layers - {name.rpartition(".")[0] for name in layers if name}
    rows: list[dict[str, Any]] = []
    row_of: dict[Value, int] = {}
    inputs, counted = set(graph.inputs[: len(plan.inputs)]), set[Parameter]()
    forward = [node for node in graph.nodes if node.layer is not None and node.forward is None]
    forward = [n for n in forward if n.layer in parts or str(n.layer).split(".")[0] != "loss"]
    weights = {x: {s} for x, s in owned.items() if isinstance(s, Parameter)}
    same: dict[Value, Value] = {}  # Marks and changes of axis order, which no layer has made.
    for node in graph.nodes:
        if node.layer is None and isinstance(node.op, View | Alias):
            same[node.outputs[0]] = same.get(node.inputs[0], node.inputs[0])
    for node in forward:
        reads = [same.get(x, x) for x in node.inputs]
        met = set().union(*(weights.get(x, ()) for x in reads))
        for x in inputs.intersection(reads).difference(row_of):
            row_of[x] = len(rows)
            rows.append({"name": "", "kind": "input", "shape": x.shape[1:], "inputs": []})
        if not (sources := [row_of[x] for x in reads if x in row_of]):
            weights.update(dict.fromkeys(node.outputs, met))
            continue
        if isinstance(node.op, Alias) and len(sources) == 1 and node.layer not in leaves:
            row_of[node.outputs[0]] = sources[0]
            continue
        if rows[-1].get("layer") != node.layer:
            kind = type(parts[node.layer or ""]).__name__ if node.layer in leaves else ""
            rows.append({"layer": node.layer, "name": node.layer, "kind": kind, "inputs": []})
        row, number = rows[-1], len(rows) - 1
        row["inputs"] = sorted({*row["inputs"], *sources} - {number})
        new_parameters = sum(math.prod(s.shape) for s in met - counted)
        row["parameters"] = row.get("parameters", 0) + new_parameters
        counted |= met
        if not row["kind"] and not isinstance(node.op, View | Alias):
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


def median_of(views: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The last of these results of `layers_of`, with the median times of all that are like it."""

    def form(view: dict[str, Any]) -> list[Any]:
        return [(row["name"], row["shape"]) for row in view["layers"]]

    alike = [view for view in views if form(view) == form(views[-1])]
    times = [[*(row["seconds"] for row in own["layers"]), own["other_seconds"]] for own in alike]
    *seconds, other = np.median(times, 0).tolist()
    rows = [row | {"seconds": own} for row, own in zip(views[-1]["layers"], seconds, strict=True)]
    return {"layers": rows, "other_seconds": other, "samples": len(alike)}


def _sampled(values: Array) -> Array:
    flat = values.ravel(order="K")
    # A stride that shared a factor with an axis would meet only some of its channels.
    strides = itertools.count(max(len(flat) // _SAMPLE, 1))
    return flat[:: next(n for n in strides if math.gcd(n, len(flat)) == 1)].astype(np.float64)


def _figures(x: Array) -> list[float]:
    return [float(f) for f in (x.mean(), x.std(), x.min(), x.max(), np.mean(x == 0))]


class Update:
    """Samples the weights before a step, to tell how far that moves them."""

    def __init__(self, net: Network) -> None:
        self._names = states.names(net.train_state.parts())
        self._before = {p: (p.version, _sampled(p.value)) for p in self._names if p.spec.nbytes}

    def statistics(self, gradients: Mapping[str, Array]) -> list[dict[str, Any]]:
        """The mean, deviation, least, largest and share of zeros of each weight and gradient."""
        found = []
        with np.errstate(all="ignore"):
            for parameter, (version, old) in self._before.items():
                name, new = self._names[parameter][0], _sampled(parameter.value)
                row: dict[str, Any] = {"name": name, "weights": _figures(new)}
                if name in gradients:
                    row["gradients"] = _figures(_sampled(gradients[name]))
                if parameter.version is not version:
                    row["update"] = float(np.linalg.norm(new - old) / (np.linalg.norm(new) or 1))
                found.append(row)
        return found
