"""Where a graph uses its initializers."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx

from plait.core.arrays import Array
from plait.onnx.reading.constants import FOLDED
from plait.onnx.reading.operators import READERS
from plait.onnx.reading.scopes import UniqueNames, branches, every
from plait.onnx.ties import MOVES

# An input of a node: the name of the node's first output, and the input's position.
Operand: TypeAlias = tuple[str, int]

WEIGHT, CONSTANT, FROZEN = "weight", "constant", "frozen"
# Only the shape or the type of these inputs matters.
_UNREAD = {("Shape", 0), ("CastLike", 1)}
_STATISTICS = {("BatchNormalization", 3): "running_mean", ("BatchNormalization", 4): "running_var"}
# Between a mask and its Softmax, the scores may be moved, scaled, added to and clamped.
_ON_SCORES = MOVES | {"Add", "Mul", "Div", "Max", "Slice"}
_HIDING = -50  # A score this low has no weight left after a softmax.
_STANDARDISING = {"Sub": "mean", "Div": "deviation", "Mul": "deviation"}


class ArrayUse(NamedTuple):
    """Input number `position` of `node` is the array `name`, passed through the nodes `moves`.

    `role` is WEIGHT, CONSTANT, FROZEN or a statistic's name. The node is at `place` in `graph`.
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


def frozen_in(graph: onnx.GraphProto, arrays: Mapping[str, Array]) -> set[Operand]:
    """Where the float `arrays` serve as attention masks, or standardise an input."""
    stored = {
        (use.node.output[0], use.position): arrays[use.name]
        for use, _ in uses_in(graph, {name: name for name in arrays})
        if use.node.op_type in ("Add", "Slice", *_STANDARDISING)
    }
    return {*_masks(graph, stored), *_standardising(graph, stored)}


def _masks(graph: onnx.GraphProto, stored: Mapping[Operand, Array]) -> Iterator[Operand]:
    scores: set[str] = set()
    for node in reversed(list(every(graph.node))):
        if node.op_type == "Softmax":
            scores.update(node.input)
        elif node.op_type in _ON_SCORES and node.output[0] in scores:
            scores.update(node.input)
            for position in (0, 1) if node.op_type in ("Add", "Slice") else ():
                levels = np.unique(stored.get((node.output[0], position), ()))
                if len(levels) == 2 and levels[0] <= _HIDING and levels[1] == 0:
                    yield node.output[0], position


def _standardising(graph: onnx.GraphProto, stored: Mapping[Operand, Array]) -> Iterator[Operand]:
    """An input gets one mean and one deviation at most. A further factor is a weight."""
    constants = {node.output[0] for node in graph.node if node.op_type == "Constant"}
    inputs = {x.name for x in graph.input} - {x.name for x in graph.initializer}
    applied = {name: set[str]() for name in inputs}  # What each form of an input has had so far.
    for node in graph.node:
        if node.op_type in ("Identity", "Cast", "Transpose") and node.input[0] in applied:
            applied[node.output[0]] = applied[node.input[0]]
        if (step := _STANDARDISING.get(node.op_type)) is None:
            continue
        position = 0 if node.op_type == "Mul" and node.input[1] in applied else 1
        if (before := applied.get(node.input[1 - position])) is None:
            continue
        array = stored.get((node.output[0], position))
        if node.input[position] in constants or (array is not None and array.size == 1):
            applied[node.output[0]] = before
        elif array is not None and array.size in array.shape and step not in before:
            applied[node.output[0]] = before | {step}
            if node.op_type != "Mul" or (array != 1).any():  # Ones are a weight's first values.
                yield node.output[0], position


def uses_in(
    graph: onnx.GraphProto, keys: Mapping[str, str], frozen: Container[Operand] = ()
) -> list[tuple[ArrayUse, int]]:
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
        if (node.output[0], position) in frozen:
            return FROZEN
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
