"""Inputs of other sizes than a file declares. Its graph may have the declared ones built in."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx

from plait.core.errors import Error, InvalidArgument
from plait.core.layout import Shape
from plait.graph import trace
from plait.graph.nodes import Type
from plait.onnx.reading.batching import batched
from plait.onnx.reading.constants import MAX_ELEMENTS
from plait.onnx.reading.run import Replay
from plait.onnx.reading.samples import SampleAxis, Samples
from plait.onnx.reading.scopes import every, title

# Replaces a free batch size in trial traces. Few other axes have this size by chance.
_ANY_BATCH = 23


def results_for(run: Replay, inputs: Mapping[str, Any]) -> list[Any]:
    """Records the outputs, and refuses sizes at which their rows would not be the samples."""
    program = run.program
    for value in program.inputs:
        _check_input(value, inputs[value.name])
    data = [value for value in program.inputs if value.name not in program.static]
    try:
        return _results(run, inputs, data)
    except Error as error:
        shapes = [(value, inputs[value.name].shape) for value in data]
        facts = [
            f"the input {value.name!r} is {shape}, and the file declares {_written(value)}"
            for value, shape in shapes
            if _fixed(value, shape) != shape
        ]
        if not facts:
            raise
        raise type(error)(f"OnnxModel: {'; '.join(facts)}: {error}") from error


def _results(run: Replay, inputs: Mapping[str, Any], data: list[onnx.ValueInfoProto]) -> list[Any]:
    """`data` has the inputs that do not decide shapes."""
    declared, given, names = _batch_sizes(inputs, data)
    _check_rows(run, inputs, data, names, declared or _ANY_BATCH)
    if declared and declared != given and not run.program.static:
        return _with_batch(run, inputs, names, SampleAxis(declared, given))
    known = run.tensors(inputs)
    for value in run.program.outputs:
        shape = known[value.name].shape
        if declared == given or shape[:1] == (given,):
            continue
        # With a free batch size, a graph may also mean to sum up its samples.
        if declared or (shape[:1] == (1,) and _expects_rows(run, value, known, given)):
            raise _not_by_sample(value.name, shape)
    return [known[value.name] for value in run.program.outputs]


def _batch_sizes(
    inputs: Mapping[str, Any], data: list[onnx.ValueInfoProto]
) -> tuple[int | None, int, list[str]]:
    """The declared batch size (None if it is free), the given one, and the inputs that have it."""
    firsts = {
        value.name: (_fixed(value, (None,) * len(shape))[0], shape[0])
        for value in data
        if (shape := inputs[value.name].shape)
    }
    # An input whose first size is not the declared one decides. Otherwise the first input does.
    changed = [pair for pair in firsts.values() if pair[0] not in (None, pair[1])]
    declared, given = (changed or list(firsts.values()) or [(1, 1)])[0]
    names = [name for name, pair in firsts.items() if pair in ((declared, given), (None, given))]
    return declared, given, names


def _expects_rows(
    run: Replay, output: onnx.ValueInfoProto, known: Mapping[str, Any], count: int
) -> bool:
    """Whether the output declares a batch axis, or a reshape has put all samples in one row."""
    nodes = every(step.node for step in run.program.steps)
    rows = (
        (known[node.input[0]].shape[:1], known[node.output[0]].shape[:1])
        for node in nodes
        if node.op_type in ("Reshape", "Flatten") and node.output[0] in known
    )
    return _first_name(output) in map(_first_name, run.program.inputs) or ((count,), (1,)) in rows


def _with_batch(
    run: Replay, inputs: Mapping[str, Any], names: list[str], batch: SampleAxis
) -> list[Any]:
    marked = {name: Samples(inputs[name], 0, batch.declared) for name in names}
    known = replace(run, call=functools.partial(batched, batch)).tensors({**inputs, **marked})
    results = []
    for value in run.program.outputs:
        if isinstance(y := known[value.name], Samples):
            if (y.axis, y.size) != (0, batch.declared):
                raise _not_by_sample(value.name, y.tensor.shape)
        elif batch.is_measured:
            raise _not_by_sample(value.name, y.shape)
        results.append(y.tensor if isinstance(y, Samples) else y)
    return results


def _not_by_sample(name: str, shape: Shape) -> InvalidArgument:
    return InvalidArgument(f"the output {name!r} would be {shape}, and its rows not the samples")


def _check_rows(
    run: Replay, inputs: Mapping[str, Any], data: list[Any], names: list[str], count: int
) -> None:
    """A result with one row per sample at the declared sizes must have that at the given ones.

    Both are traced with `count` samples in the inputs `names`, so only the other sizes differ.
    """

    def rehearsed(shapes: Mapping[str, Shape]) -> dict[str, Any]:
        with trace.tracing() as scratch:
            own = {n: scratch.input(Type(shape, inputs[n].dtype)) for n, shape in shapes.items()}
            return replace(run, training=False).tensors({**inputs, **own})

    given = {value.name: inputs[value.name].shape for value in data}
    declared = {value.name: _fixed(value, given[value.name]) for value in data}
    for shapes in given, declared:
        shapes.update({name: (count, *shapes[name][1:]) for name in names})
    if given == declared or any(math.prod(s[1:]) > MAX_ELEMENTS for s in declared.values()):
        return
    try:
        before = rehearsed(declared)
    except Error:
        return  # The declared sizes do not fit the graph, so they say nothing about it.
    after, nodes = rehearsed(given), every(step.node for step in run.program.steps)
    titles = {node.output[0]: title(node) for node in nodes if node.op_type == "Reshape"}
    titles |= {value.name: f"the output {value.name!r}" for value in run.program.outputs}
    for name in (name for name in titles if name in before and name in after):
        if before[name].shape[:1] == (count,) != after[name].shape[:1]:
            raise InvalidArgument(f"{titles[name]} would not have one row for each sample")


def _fixed(declared: onnx.ValueInfoProto, free: tuple[Any, ...]) -> tuple[Any, ...]:
    """The declared shape. Sizes that the file leaves open are taken from `free`."""
    sizes = declared.type.tensor_type.shape.dim
    shape = tuple(s.dim_value if s.dim_value > 0 else n for s, n in zip(sizes, free, strict=False))
    return shape or free


def _first_name(declared: onnx.ValueInfoProto) -> object:
    """The name of the first axis, such as "batch". If it has none, an object equal to no other."""
    sizes = declared.type.tensor_type.shape.dim
    return (sizes and sizes[0].dim_param) or object()


def _written(declared: onnx.ValueInfoProto) -> str:
    sizes = declared.type.tensor_type.shape.dim
    return f"({', '.join(str(size.dim_param or size.dim_value or '?') for size in sizes)})"


def _check_input(declared: onnx.ValueInfoProto, given: Any) -> None:
    kind = declared.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type) if kind.elem_type else given.dtype
    if given.dtype != dtype or (kind.HasField("shape") and len(kind.shape.dim) != len(given.shape)):
        raise InvalidArgument(
            f"OnnxModel: the input {declared.name!r} is {given.dtype} {given.shape}; the model "
            f"takes {dtype} {_written(declared)}"
        )
