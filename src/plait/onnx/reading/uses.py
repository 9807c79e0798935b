"""Where a graph uses its initializers."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx

from plait.onnx.reading.constants import FOLDED
from plait.onnx.reading.operators import READERS
from plait.onnx.reading.scopes import UniqueNames, branches, every
from plait.onnx.ties import MOVES

WEIGHT, CONSTANT = "weight", "constant"
# Only the shape or the type of these inputs matters.
_UNREAD = {("Shape", 0), ("CastLike", 1)}
_STATISTICS = {("BatchNormalization", 3): "running_mean", ("BatchNormalization", 4): "running_var"}


class ArrayUse(NamedTuple):
    """Input number `position` of `node` is the array `name`, passed through the nodes `moves`.

    `role` is WEIGHT, CONSTANT, or the name of a statistic. The node is at `place` in `graph`.
    """

    name: str
    role: str
    moves: tuple[onnx.NodeProto, ...]
    node: onnx.NodeProto
    position: int
    graph: onnx.GraphProto
    place: int


def deciding(graph: onnx.GraphProto) -> set[str]:
    """The names whose values, not just their shapes, decide a shape."""
    found: set[str] = set()
    for node in reversed(list(every(graph.node))):
        if node.op_type in FOLDED and not found.isdisjoint(node.output):
            found.update(node.input)
        elif node.op_type == "CastLike" and node.output[0] in found:
            found.add(node.input[0])
        elif reader := READERS.get(node.op_type):
            found.update(name for n, name in enumerate(node.input) if n in reader.static)
    return found - {""}


def uses_in(graph: onnx.GraphProto, keys: Mapping[str, str]) -> list[tuple[ArrayUse, int]]:
    """Each use of a name in `keys`, and the number of earlier uses with the same key and role.

    Only one branch of an If runs, so each counts from the same number.
    """
    fixed = deciding(graph)
    sources: dict[str, tuple[str, tuple[onnx.NodeProto, ...]]] = {name: (name, ()) for name in keys}

    def role(node: onnx.NodeProto, position: int) -> str:
        reader = READERS.get(node.op_type)
        is_folded = node.op_type in FOLDED and not fixed.isdisjoint(node.output)
        if is_folded or not reader or position in reader.static:
            return CONSTANT
        return _STATISTICS.get((node.op_type, position), WEIGHT)

    def visit(
        own: onnx.GraphProto, counts: Counter[tuple[str, str]]
    ) -> Iterator[tuple[ArrayUse, int]]:
        results = {value.name for value in own.output}
        for place, node in enumerate(own.node):
            before = counts.copy() if branches(node) else counts
            for branch in branches(node):
                yield from visit(branch, inner := before.copy())
                counts |= inner
            for position, given in enumerate(node.input):
                if given not in sources or (node.op_type, position) in _UNREAD:
                    continue
                name, moves = sources[given]
                if node.op_type in MOVES and not position and node.output[0] not in results:
                    sources[node.output[0]] = name, (*moves, node)
                    continue
                use = ArrayUse(name, role(node, position), moves, node, position, own, place)
                yield use, counts[keys[name], use.role]
                counts[keys[name], use.role] += 1

    return list(visit(graph, Counter()))


def redirect(uses: Sequence[tuple[ArrayUse, str]], names: UniqueNames) -> None:
    """Makes each use read the array whose name it is paired with, through copies of its moves."""
    for use, name in sorted(uses, key=lambda pair: -pair[0].place):
        moves = []
        for move in use.moves:
            if move.op_type != "Identity":
                moves.append(own := onnx.NodeProto())
                own.CopyFrom(move)
                own.input[0], name = name, names.fresh(f"{name}.{move.op_type}")
                own.output[0] = name
        use.node.input[use.position] = name
        for move in reversed(moves):
            use.graph.node.insert(use.place, move)
