"""Reverse-mode differentiation of the nodes in a trace."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from plait.core.dtypes import FLOATS
from plait.graph.kinds import cast
from plait.graph.nodes import Dataflow, Node, Op, Value
from plait.graph.trace import current, record
from plait.graph.views import Assemble, Slice, StopGradient, along


def backpropagate(
    nodes: Sequence[Node], seeds: Sequence[tuple[Value, Value]], sources: Sequence[Value]
) -> list[Value | None]:
    """Records the gradient of each source, given the gradients of some results of `nodes`.

    A source that no seed depends on gets None.
    """
    trace, affected = current(), set(sources)
    for node in nodes:
        if not affected.isdisjoint(node.inputs) and not isinstance(node.op, StopGradient):
            affected.update(value for value in node.outputs if value.dtype in FLOATS)
    gradients: dict[Value, Value] = {}
    # The slices of each value whose gradients are waiting, so that they can be laid side by side.
    sliced: dict[Value, list[tuple[Node, Value]]] = defaultdict(list)

    def accumulate(value: Value, grad: Value | None) -> None:
        if grad is not None and value in affected:
            assert grad.shape == value.shape, (value, grad)
            grad = cast(grad, value.dtype)
            gradients[value] = grad + gradients[value] if value in gradients else grad

    def total(value: Value) -> Value | None:
        if parts := sliced.pop(value, None):
            with trace.setting(forward=parts[0][0], converter=None):
                found = _spread_out(value, parts)
            for grad in found:
                accumulate(value, grad)
        return gradients.get(value)

    for value, seed in seeds:
        accumulate(value, seed)
    for node in reversed(nodes):
        grads = list(map(total, node.outputs))
        if all(grad is None for grad in grads) or affected.isdisjoint(node.inputs):
            continue
        if isinstance(node.op, Slice) and grads[0] is not None:
            sliced[node.inputs[0]].append((node, grads[0]))
            continue
        with trace.setting(forward=node, converter=None):
            found = node.op.gradient(node, grads)
        for value, grad in zip(node.inputs, found, strict=True):
            accumulate(value, grad)
    return list(map(total, sources))


def _spread_out(x: Value, parts: Sequence[tuple[Node, Value]]) -> list[Value | None]:
    """Gradients of x from those of its slices: one if they cut x into pieces, else one each."""
    boxes = tuple(node.op.box for node, _ in parts if isinstance(node.op, Slice))
    for axis, size in enumerate(x.shape):
        cuts = sorted((box[axis] for box in boxes), key=lambda cut: cut.start)
        ends = [0, *(cut.stop for cut in cuts)]
        is_tiled = ends == [*(cut.start for cut in cuts), size] and all(
            cut and cut.step == 1 for cut in cuts
        )
        if is_tiled and all(box == along(x.shape, axis, box[axis]) for box in boxes):
            return [record(Assemble(x.shape, boxes), *(grad for _, grad in parts))]
    return [node.op.gradient(node, [grad])[0] for node, grad in parts]


def differentiable(
    nodes: Sequence[Node], results: Sequence[Value], sources: Sequence[Value]
) -> tuple[set[Value], set[Value]]:
    """The results and the sources that can be differentiated.

    Where a path from a source to a result crosses an operator with no gradient, both are left out.
    """
    passable = [node for node in nodes if not isinstance(node.op, StopGradient)]
    forward = [(node.op, node.inputs, node.outputs) for node in passable]
    backward = [(node.op, node.outputs, node.inputs) for node in reversed(passable)]
    return set(results) - _blocked(sources, forward), set(sources) - _blocked(results, backward)


def _blocked(
    starts: Sequence[Value], walk: Iterable[tuple[Op, Sequence[Value], Sequence[Value]]]
) -> set[Value]:
    """The floats that a walk from `starts` reaches through an operator without a gradient."""
    reached, blocked = set(starts), set[Value]()
    for op, before, after in walk:
        if not reached.isdisjoint(before):
            floats = [value for value in after if value.dtype in FLOATS]
            reached.update(floats)
            if not op.has_gradient or not blocked.isdisjoint(before):
                blocked.update(floats)
    return blocked


def saved_values(backward: Sequence[Node], results: Sequence[Value]) -> list[Value]:
    """The values that the nodes of a backward pass need but do not make."""
    needed = Dataflow((), tuple(backward), tuple(results)).pruned().nodes
    made = {value for node in needed for value in node.outputs}
    used = [*(value for node in needed for value in node.inputs), *results]
    return [value for value in dict.fromkeys(used) if value not in made]
