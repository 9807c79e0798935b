"""Rewriting a graph in the few kinds of operator that back ends know."""

from collections.abc import Hashable, Sequence

from plait.graph import views
from plait.graph.kinds import Composite, Elementwise, Host, broadcast_shape
from plait.graph.nodes import Graph, Op, Value
from plait.graph.trace import Trace, tracing


class _Expansion(Trace):
    """A trace that opens composites, spells out broadcasts and records no node twice."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[Hashable, tuple[Value, ...]] = {}

    def add(self, op: Op, inputs: Sequence[Value]) -> tuple[Value, ...]:
        if isinstance(op, Composite):
            return tuple(op.expand(*inputs))
        if isinstance(op, Elementwise):
            shape = broadcast_shape(op.name, [value.shape for value in inputs])
            inputs = [views.broadcast(value, shape) for value in inputs]
        key = (op, *inputs)
        if isinstance(op, Host) or key not in self._seen:
            self._seen[key] = super().add(op, inputs)
        return self._seen[key]


def expand(graph: Graph) -> Graph:
    with tracing(_Expansion()) as trace:
        new = {value: trace.input(value.type) for value in graph.inputs}
        for node in graph.nodes:
            trace.label = node.label
            results = trace.add(node.op, [new[value] for value in node.inputs])
            assert [v.type for v in results] == [v.type for v in node.outputs], node.op
            new.update(zip(node.outputs, results, strict=True))
    assert not trace.captured, "a composite's constants belong in its formulas"
    outputs = tuple(new[value] for value in graph.outputs)
    updates = tuple((new[old], new[value]) for old, value in graph.updates)
    return Graph(tuple(trace.inputs), tuple(trace.nodes), outputs, updates).pruned()
