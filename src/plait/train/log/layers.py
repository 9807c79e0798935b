"""Looking into a step that runs anyway: its layers, their times, their weights and gradients."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from plait.backends.steps import Times
from plait.core.arrays import Array
from plait.graph.nodes import Value
from plait.graph.state import State
from plait.graph.views import Alias, Assemble, View
from plait.nn import Module, Parameter, states
from plait.nn.parts import walk
from plait.optim import Optimizer
from plait.runtime.plan import Plan
from plait.train.step.network import Network

# A larger tensor is judged by about this many of its elements.
_SAMPLE = 4096
_RESOLUTION = 0.02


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


def _sampled(state: State) -> Array:
    flat = state.value.ravel(order="K")
    # A stride that shared a factor with an axis would meet only some of its channels.
    strides = itertools.count(max(len(flat) // _SAMPLE, 1))
    return flat[:: next(n for n in strides if math.gcd(n, len(flat)) == 1)].copy()


def _figures(x: Array) -> list[float]:
    x = x.astype(np.float64)
    return [float(f) for f in (x.mean(), x.std(), x.min(), x.max(), np.mean(x == 0))]


class Update:
    """Samples the weights and moments before a step. Their change gives away the gradients, so no
    plan has to keep those."""

    def __init__(self, net: Network) -> None:
        assert net.optimizer is not None
        self._optimizer, self._names = net.optimizer, states.names(net.train_state.parts())
        self._before = {p: (p.version, self._state_of(p)) for p in self._names if p.spec.nbytes}

    def _state_of(self, parameter: Parameter) -> list[Array]:
        moments = (self._optimizer.moments.made.get((parameter, n)) for n in range(2))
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
                    gradient = _gradient(self._optimizer.for_parameter(names), before, after)
                    row |= {} if gradient is None else {"gradients": _figures(gradient)}
                    old, new = _wide([before[0], after[0]])
                    row["update"] = float(np.linalg.norm(new - old) / np.linalg.norm(new))
                found.append(row)
        return found


def _wide(arrays: Iterable[Array]) -> list[Array]:
    return [x.astype(np.float64) for x in arrays]


def _gradient(optimizer: Optimizer, before: list[Array], after: list[Array]) -> Array | None:
    """None if the update was so small that the state's last bit would change the answer."""
    nudged = [np.nextafter(x, np.full_like(x, np.inf)) for x in after]
    seen, other = (optimizer.implied_gradient(_wide(before), _wide(own)) for own in (after, nudged))
    if seen is None or other is None:
        return None
    is_lost = np.linalg.norm(other - seen) > _RESOLUTION * np.linalg.norm(seen) + 1e-30
    return None if is_lost else seen
