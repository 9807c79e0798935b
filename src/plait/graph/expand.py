"""Rewriting a graph in the few kinds of operator that back ends know."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from plait.core.dtypes import widened
from plait.core.layout import Strides, order_of
from plait.graph import views
from plait.graph.kinds import Anchor, Cast, Composite, Elementwise, Host, broadcast_shape, cast
from plait.graph.loose import loose_values
from plait.graph.nodes import Dataflow, Op, Value
from plait.graph.scaled import on_integers
from plait.graph.trace import Trace, tracing


class _Expansion(Trace):
    """A trace that expands composites, makes broadcasts explicit and records no node twice."""

    is_expanding = True

    def __init__(self, on_a_gpu: bool, has_bfloat16: bool) -> None:
        super().__init__()
        self.is_for_a_gpu, self._has_bfloat16 = on_a_gpu, has_bfloat16
        self._seen: dict[Hashable, tuple[Value, ...]] = {}
        # Maps a float32 copy to its 16-bit source. An anchor reads the source, at half the bytes.
        self._narrow: dict[Value, Value] = {}

    def add(self, op: Op, inputs: Sequence[Value]) -> tuple[Value, ...]:
        if isinstance(op, Composite):
            return tuple(op.expand(*inputs))
        if self.dequantized and (results := on_integers(op, inputs)):
            return tuple(results)
        if isinstance(op, Elementwise):
            shape = broadcast_shape(op.name, [value.shape for value in inputs])
            inputs = [views.broadcast(value, shape) for value in inputs]
        if isinstance(op, Anchor) and op.widens:
            dtype = op.matrix_type(inputs) if self.is_for_a_gpu else None
            is_given = self._has_bfloat16 and any(x.dtype.name == "bfloat16" for x in inputs)
            if is_given and (dtype := op.matrix_type(inputs)) is not None:
                op = op.on_bfloat16()
            inputs = [self._narrow.get(value, value) for value in inputs]
            inputs = inputs if dtype is None else [cast(value, dtype) for value in inputs]
        key = (op, *inputs)
        if isinstance(op, Host) or key not in self._seen:
            self._seen[key] = super().add(op, inputs)
            self.makers |= dict.fromkeys(self._seen[key], self.nodes[-1])
        if isinstance(op, Cast) and widened(inputs[0].dtype) == op.dtype:
            self._narrow[self._seen[key][0]] = inputs[0]
        return self._seen[key]


def expand(
    graph: Dataflow, strides: Sequence[Strides], on_a_gpu: bool, has_bfloat16: bool
) -> Dataflow:
    with tracing(_Expansion(on_a_gpu, has_bfloat16)) as trace:
        new = {value: trace.input(value.type) for value in graph.inputs}
        for value, own in zip(trace.inputs, strides, strict=True):
            value.order = order_of(own)
        for node in graph.nodes:
            trace.label, trace.layer = node.label, node.layer
            results = trace.add(node.op, [new[value] for value in node.inputs])
            assert [v.type for v in results] == [v.type for v in node.outputs], node.op
            new.update(zip(node.outputs, results, strict=True))
    assert not trace.captured, "a composite's constants belong in its formulas"
    outputs = tuple(new[value] for value in graph.outputs)
    updates = tuple((new[old], new[value]) for old, value in graph.updates)
    loose, exact = (frozenset(map(new.__getitem__, own)) for own in loose_values(graph))
    expanded = Dataflow(tuple(trace.inputs), tuple(trace.nodes), outputs, updates).pruned()
    return replace(expanded, loose=loose, exact=exact)
