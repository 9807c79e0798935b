"""A traced graph as plain data, for people to look at."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from plait.core.dtypes import DType
from plait.core.layout import Shape
from plait.graph import nodes
from plait.graph.views import Named


@dataclass(frozen=True)
class GraphValue:
    """A tensor. If an operator made it for its gradient, `role` names it, such as "argmax"."""

    name: str
    shape: Shape
    dtype: DType
    role: str = ""

    def __str__(self) -> str:
        size = "x".join(map(str, self.shape))
        return f"{self.name}{self.role and f' ({self.role})'}: {self.dtype}[{size}]"


@dataclass(frozen=True, eq=False)
class GraphNode:
    """An operator. A gradient node has the `forward` node that it belongs to."""

    op: str
    options: Mapping[str, Any]
    inputs: tuple[GraphValue, ...]
    outputs: tuple[GraphValue, ...]
    forward: GraphNode | None

    @property
    def saved(self) -> tuple[GraphValue, ...]:
        """The inputs of a gradient node that are inputs or outputs of its forward node."""
        kept = () if self.forward is None else self.forward.inputs + self.forward.outputs
        return tuple(value for value in self.inputs if value in kept)

    def __str__(self) -> str:
        arguments = ", ".join(value.name for value in self.inputs)
        origin = f"  # gradient of {self.forward.outputs[0].name}" if self.forward else ""
        return f"{', '.join(map(str, self.outputs))} = {self.op}({arguments}){origin}"


@dataclass(frozen=True)
class Graph:
    """The operators of a plan as they were traced, before fusion. See `Plan.graph`."""

    inputs: tuple[GraphValue, ...]
    nodes: tuple[GraphNode, ...]
    outputs: tuple[GraphValue, ...]

    def __str__(self) -> str:
        results = ", ".join(value.name for value in self.outputs)
        return "\n".join([*map(str, self.inputs + self.nodes), f"return {results}"])

    def to_dot(self) -> str:
        """Graphviz source. Gradient nodes are shaded, and saved state reaches them dashed."""
        makers = {value: f"in{n}" for n, value in enumerate(self.inputs)}
        lines = [f"{maker} [shape=ellipse label={_quoted(x.name)}]" for x, maker in makers.items()]
        for n, node in enumerate(self.nodes):
            shade = ' style=filled fillcolor="#fde8cd"' if node.forward else ""
            lines.append(f"op{n} [label={_quoted(node.op)}{shade}]")
            for value in node.inputs:
                style = " style=dashed" if value in node.saved else ""
                lines.append(f"{makers[value]} -> op{n} [label={_quoted(str(value))}{style}]")
            makers.update((value, f"op{n}") for value in node.outputs)
        for n, value in enumerate(self.outputs):
            lines.append(f'out{n} [shape=ellipse label="result {n}"]')
            lines.append(f"{makers[value]} -> out{n} [label={_quoted(str(value))}]")
        body = "".join(f"  {line}\n" for line in ["node [shape=box]", "edge [fontsize=9]", *lines])
        return f"digraph plait {{\n{body}}}\n"


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def inspected(graph: nodes.Dataflow, declared: int) -> Graph:
    """`declared` is the number of inputs that are not state."""
    values: dict[nodes.Value, GraphValue] = {}
    seen: dict[nodes.Node, GraphNode] = {}

    def show(value: nodes.Value, name: str = "", role: str = "") -> GraphValue:
        new = GraphValue(name or f"%{len(values)}", value.shape, value.dtype, role)
        return values.setdefault(value, new)

    def node_of(node: nodes.Node) -> GraphNode:
        if node not in seen:
            op = node.op
            forward = None if node.forward is None else node_of(node.forward)
            inputs, roles = tuple(map(show, node.inputs)), dict(enumerate(op.saved_state, 1))
            name = op.tag if isinstance(op, Named) else ""
            outputs = tuple(show(y, name, roles.get(n, "")) for n, y in enumerate(node.outputs))
            options: dict[str, Any] = dataclasses.asdict(op) if dataclasses.is_dataclass(op) else {}
            seen[node] = GraphNode(op.name, options, inputs, outputs, forward)
        return seen[node]

    inputs = tuple(
        show(value, f"input{n}" if n < declared else f"state{n - declared}")
        for n, value in enumerate(graph.inputs)
    )
    return Graph(inputs, tuple(map(node_of, graph.nodes)), tuple(map(show, graph.outputs)))
