"""Computing an activation again in the backward pass, so that its result need not be kept.

Take y = gelu(x) before a product. The product's filter gradient reads y, and its data gradient
comes just before that. The data gradient's epilogue works out gelu's slope from x, and y is then
only a multiplication away. So it stores y anew, and the forward pass's y is soon dead.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from plait.core.layout import is_dense
from plait.graph.formula import Term
from plait.graph.kinds import Anchor, Cast, Elementwise
from plait.graph.layouts import LaidOut
from plait.graph.nodes import Node, Value
from plait.graph.tensors import Storage, Tensor


@dataclass(frozen=True)
class Again(Elementwise):
    """`op` of its first input. The second is not read, and only decides which group it joins."""

    op: Elementwise

    def formula(self, x: Term, after: Term) -> Term | Sequence[Term]:
        return self.op.formula(x)


def with_repeats(graph: LaidOut) -> LaidOut:
    tensors, places = dict(graph.tensors), {node: n for n, node in enumerate(graph.nodes)}
    makers = {tensors[value].storage: node for node in graph.nodes for value in node.outputs}
    last_reads = {tensors[x].storage: places[node] for node in graph.nodes for x in node.inputs}
    results = {tensors[x].storage for x in (*graph.outputs, *(new for _, new in graph.updates))}
    unary = {(node.op, *node.inputs): node for node in graph.nodes if len(node.inputs) == 1}

    def value_of(tensor: Tensor) -> Value:
        tensors[value := Value(tensor.shape, tensor.dtype, None)] = tensor
        return value

    def is_whole(t: Tensor) -> bool:
        return bool(t.storage and t.storage.nbytes == t.nbytes) and is_dense(t.shape, t.strides)

    # For an anchor: the forward node to repeat after it.
    repeats: dict[Node, Node] = {}
    for node in graph.nodes:
        if not isinstance(node.op, Elementwise) or (op := node.op.repeated) is None:
            continue
        forward, head = (
            unary.get((op, node.inputs[-1])),
            makers.get(tensors[node.inputs[0]].storage),
        )
        while head and isinstance(head.op, Cast):
            head = makers.get(tensors[head.inputs[0]].storage)
        if not (forward and head and isinstance(head.op, Anchor)):
            continue
        y, made = tensors[forward.outputs[0]], tensors[head.outputs[0]]
        is_kept = places[forward] < places[head] < last_reads.get(y.storage, 0)
        is_alike = is_whole(y) and is_whole(made) and head.outputs[0].size == node.outputs[0].size
        if is_kept and is_alike and y.storage not in results:
            repeats[head] = forward

    nodes, moved = list[Node](), dict[Storage | None, Storage]()

    def current(value: Value) -> Value:
        storage = moved.get(tensors[value].storage)
        return value if storage is None else value_of(replace(tensors[value], storage=storage))

    for node in graph.nodes:
        nodes.append(replace(node, inputs=tuple(map(current, node.inputs))) if moved else node)
        if (forward := repeats.get(node)) and isinstance(forward.op, Elementwise):
            y, made = tensors[forward.outputs[0]], tensors[node.outputs[0]]
            inputs = current(forward.inputs[0]), value_of(made.window(y.shape, y.strides))
            moved[y.storage] = Storage(y.nbytes)
            again = current(forward.outputs[0])
            nodes.append(replace(forward, op=Again(forward.op), inputs=inputs, outputs=(again,)))
    return replace(graph, nodes=tuple(nodes), tensors=tensors)
