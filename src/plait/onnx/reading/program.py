"""An ONNX graph, checked, with its constants told apart from what is computed and trained."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from onnx import helper

from plait.core.arrays import Array
from plait.core.errors import Unsupported
from plait.core.notices import listed
from plait.graph.state import State
from plait.onnx.reading.constants import FOLDED
from plait.onnx.reading.operators import READERS
from plait.onnx.reading.scopes import branches
from plait.onnx.reading.uses import deciding
from plait.onnx.reading.weights import Tied, weights_of

FIRST_OPSET = 7


class ParsedNode(NamedTuple):
    """`attributes` is None for a node whose inputs are all constants.

    An If has two `branches`, for true and for false. Each is its nodes and its results' names.
    """

    node: onnx.NodeProto
    attributes: dict[str, Any] | None
    branches: Sequence[tuple[list[ParsedNode], list[str]]] = ()


@dataclass(frozen=True)
class ParsedGraph:
    """`static` names the inputs that decide shapes. Each of their values gets its own plan."""

    opset: int
    inputs: list[onnx.ValueInfoProto]
    static: set[str]
    steps: list[ParsedNode]
    outputs: list[onnx.ValueInfoProto]
    constants: dict[str, Array]
    states: dict[str, State]
    notes: dict[str, str]  # The metadata, if Plait wrote the file.


def analysed(path: Path, model: onnx.ModelProto, tied: Tied) -> ParsedGraph:
    graph = model.graph
    opset = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 0)
    if opset < FIRST_OPSET:
        raise Unsupported(f"{path}: its opset is {opset}; Plait reads {FIRST_OPSET} and later")
    if graph.sparse_initializer:
        raise Unsupported(f"{path}: it has sparse initializers")
    stored = {x.name for x in graph.initializer}
    inputs = [value for value in graph.input if value.name not in stored]
    constants, states = weights_of(model, tied)
    static = deciding(graph) & {value.name for value in inputs}
    steps = _steps(path, graph.node, {"", *constants, *static})
    notes = {x.key: x.value for x in model.metadata_props if model.producer_name == "plait"}
    return ParsedGraph(opset, inputs, static, steps, list(graph.output), constants, states, notes)


def _steps(path: Path, nodes: Iterable[onnx.NodeProto], known: set[str]) -> list[ParsedNode]:
    steps, problems = list[ParsedNode](), list[str]()
    for node in nodes:
        is_ours = node.domain in ("", "ai.onnx")
        if is_ours and node.op_type in FOLDED and known.issuperset(node.input):
            known.update(node.output)
            steps.append(ParsedNode(node, None))
        elif is_ours and node.op_type == "If" and node.input[0] in known:
            both = [
                (_steps(path, own.node, known), [value.name for value in own.output])
                for own in branches(node)
            ]
            steps.append(ParsedNode(node, {}, both))
        elif is_ours and node.op_type in READERS:
            casts_a_constant = node.op_type == "CastLike" and node.input[0] in known
            known.update(node.output if node.op_type == "Shape" or casts_a_constant else ())
            steps.append(ParsedNode(node, {a.name: _attribute(a) for a in node.attribute}))
            problems += _problems(steps[-1], known)
        else:
            name = f"{node.domain}.{node.op_type}".lstrip(".")
            problems.append(f"the operator {name}{' on data' * (name in (*FOLDED, 'If'))}")
    if problems:
        raise Unsupported(f"{path}: Plait does not support {listed(dict.fromkeys(problems))}")
    return steps


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _problems(step: ParsedNode, known: set[str]) -> Iterator[str]:
    reader, operator = READERS[step.node.op_type], step.node.op_type
    for name, value in (step.attributes or {}).items():
        if name not in reader.attributes:
            yield f"the attribute {name} of {operator}"
        elif value not in reader.choices.get(name, [value]):
            yield f"{name}={value!r} in {operator}"
    for position, name in enumerate(step.node.input):
        if position in reader.static and name not in known:
            yield f"an input {position} of {operator} that is computed from data"
