"""An ONNX graph, checked, with its constants told apart from what is computed and trained."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from onnx import helper, numpy_helper

from plait.core.arrays import Array
from plait.core.dtypes import FLOATS
from plait.core.errors import Unsupported
from plait.core.notices import listed
from plait.graph.state import State
from plait.nn import Parameter
from plait.onnx.reading import arithmetic, layers, pooling, resize, shapes  # noqa: F401
from plait.onnx.reading.constants import FOLDED
from plait.onnx.reading.table import READERS
from plait.ops.conv_passes import filter_order

FIRST_OPSET = 9
# Inputs that are weights even if they have one element.
_WEIGHTS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu", "BatchNormalization"}


class Step(NamedTuple):
    """`attributes` is None for a node whose inputs are all constants.

    An If has its `branches`, each with the names of its results: for true, and for false.
    """

    node: onnx.NodeProto
    attributes: dict[str, Any] | None
    branches: Sequence[tuple[list[Step], list[str]]] = ()

    @property
    def title(self) -> str:
        return f"node {self.node.name or self.node.output[0]!r} ({self.node.op_type})"


@dataclass(frozen=True)
class Program:
    """`static` names the inputs that decide shapes. A plan is made for each of their values."""

    opset: int
    inputs: list[onnx.ValueInfoProto]
    static: set[str]
    steps: list[Step]
    outputs: list[str]
    constants: dict[str, Array]
    states: dict[str, State]


def analysed(path: Path, model: onnx.ModelProto) -> Program:
    graph = model.graph
    opset = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 0)
    if opset < FIRST_OPSET:
        raise Unsupported(f"{path}: its opset is {opset}; Plait reads {FIRST_OPSET} and later")
    if graph.sparse_initializer:
        raise Unsupported(f"{path}: it has sparse initializers")
    graphs = [graph, *(branch for node in _every(graph.node) for branch in _branches(node))]
    stored = {x.name: numpy_helper.to_array(x) for own in graphs for x in own.initializer}
    nodes, outputs = [], [value.name for value in graph.output]
    for node in graph.node:
        # Exporters store weights that happen to be equal once. They must be trained apart.
        if node.op_type == "Identity" and node.input[0] in stored:
            stored[node.output[0]] = stored[node.input[0]]
        else:
            nodes.append(node)
    inputs = [value for value in graph.input if value.name not in stored]
    deciding, uses = _deciding(list(_every(nodes))), defaultdict(set)
    for node in _every(nodes):
        for position, name in enumerate(node.input):
            uses[name].add((node.op_type, position))
    states = {
        name: state
        for name, array in stored.items()
        if name not in deciding and (state := _state(array, uses[name])) is not None
    }
    constants = {name: array for name, array in stored.items() if name not in states}
    static = deciding & {value.name for value in inputs}
    steps = _steps(path, nodes, {"", *constants, *static})
    return Program(opset, inputs, static, steps, outputs, constants, states)


def _branches(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    graphs = {attribute.name: attribute.g for attribute in node.attribute}
    return [graphs["then_branch"], graphs["else_branch"]] if node.op_type == "If" else []


def _every(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield from _every(inner for branch in _branches(node) for inner in branch.node)
        yield node


def _deciding(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """The names whose values, not just their shapes, decide a shape."""
    found: set[str] = set()
    for node in reversed(nodes):
        if node.op_type in FOLDED and not found.isdisjoint(node.output):
            found.update(node.input)
        elif reader := READERS.get(node.op_type):
            found.update(name for n, name in enumerate(node.input) if n in reader.static)
    return found - {""}


def _state(array: Array, uses: set[tuple[str, int]]) -> State | None:
    """None for a constant: what is not float, and a lone number in a formula."""
    operators = {operator for operator, _ in uses}
    is_number = array.size <= 1 and not operators & _WEIGHTS
    if array.dtype not in FLOATS or is_number or not operators or operators - READERS.keys():
        return None
    if uses & {("BatchNormalization", 3), ("BatchNormalization", 4)}:
        return State(array)
    is_filter = array.ndim > 1 and uses & {("Conv", 1), ("ConvTranspose", 1), ("Gemm", 1)}
    return Parameter(array, order=filter_order(array.ndim) if is_filter else None)


def _steps(path: Path, nodes: Sequence[onnx.NodeProto], known: set[str]) -> list[Step]:
    steps, problems = list[Step](), list[str]()
    for node in nodes:
        is_ours = node.domain in ("", "ai.onnx")
        if is_ours and node.op_type in FOLDED and known.issuperset(node.input):
            known.update(node.output)
            steps.append(Step(node, None))
        elif is_ours and node.op_type == "If" and node.input[0] in known:
            branches = [
                (_steps(path, list(own.node), known), [value.name for value in own.output])
                for own in _branches(node)
            ]
            steps.append(Step(node, {}, branches))
        elif is_ours and node.op_type in READERS:
            known.update(node.output if node.op_type == "Shape" else ())
            steps.append(Step(node, {a.name: _attribute(a) for a in node.attribute}))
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


def _problems(step: Step, known: set[str]) -> Iterator[str]:
    reader, operator = READERS[step.node.op_type], step.node.op_type
    parameters = inspect.signature(reader.function).parameters.values()
    keywords = {p.name for p in parameters if p.kind == p.KEYWORD_ONLY}
    for name, value in (step.attributes or {}).items():
        if name not in keywords:
            yield f"the attribute {name} of {operator}"
        elif value not in reader.choices.get(name, [value]):
            yield f"{name}={value!r} in {operator}"
    for position, name in enumerate(step.node.input):
        if position in reader.static and name not in known:
            yield f"an input {position} of {operator} that is computed from data"
