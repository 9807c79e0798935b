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

# Stands for a free batch size in rehearsals. Few tensors have it as another of their sizes.
_ANY_BATCH = 23


def results_for(run: Replay, inputs: Mapping[str, Any]) -> list[Any]:
    """Records the outputs, and refuses sizes at which their rows would not be the samples."""
    program = run.program
    for value in program.inputs:
        _check_input(value, inputs[value.name])
    data = [value for value in program.inputs if value.name not in program.static]
    declared = {value.name: _fixed(value, inputs[value.name].shape) for value in data}
    others = [value for value in data if declared[value.name] != inputs[value.name].shape]
    try:
        return _results(run, inputs, data, declared)
    except Error as error:
        if not others:
            raise
        facts = (
            f"the input {value.name!r} is {inputs[value.name].shape}, and the file declares "
            f"{_written(value)}"
            for value in others
        )
        raise type(error)(f"OnnxModel: {'; '.join(facts)}: {error}") from error


def _results(
    run: Replay,
    inputs: Mapping[str, Any],
    data: list[onnx.ValueInfoProto],
    declared: Mapping[str, Shape],
) -> list[Any]:
    program = run.program
    # Each first axis: its declared size, or None if it is free; and its given one.
    firsts = {
        value.name: (_fixed(value, (None,) * len(shape))[0], shape[0])
        for value in data
        if (shape := inputs[value.name].shape)
    }
    changed = (pair for pair in firsts.values() if pair[0] not in (None, pair[1]))
    fixed, given = next(changed, next(iter(firsts.values()), (1, 1)))
    batch = [name for name, pair in firsts.items() if pair in ((fixed, given), (None, given))]
    count = fixed or _ANY_BATCH
    # The given shapes and the declared ones, at one batch size, so that only the others differ.
    ours, theirs = (
        {name: (count, *shape[1:]) if name in batch else shape for name, shape in shapes.items()}
        for shapes in ({name: inputs[name].shape for name in declared}, declared)
    )
    if ours != theirs:
        _check_rows(run, inputs, ours, theirs, count)
    if fixed not in (None, given) and not program.static:
        return _with_batch(run, inputs, batch, SampleAxis(count, given))
    known = run.tensors(inputs)
    for value in program.outputs if fixed != given else ():
        shape = known[value.name].shape
        # With a free batch size, a graph may also mean to sum up its samples.
        is_meant = not fixed and not (shape[:1] == (1,) and _expects_rows(run, value, known, given))
        if shape[:1] != (given,) and not is_meant:
            raise _not_by_sample(value.name, shape)
    return [known[value.name] for value in program.outputs]


def _expects_rows(
    run: Replay, output: onnx.ValueInfoProto, known: Mapping[str, Any], count: int
) -> bool:
    """Whether the output is declared by sample, or a built-in 1 has put all samples in one row."""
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
    run: Replay,
    inputs: Mapping[str, Any],
    ours: Mapping[str, Shape],
    theirs: Mapping[str, Shape],
    count: int,
) -> None:
    """What has a row for each of `count` samples at their sizes must have that at ours."""

    def rehearsed(shapes: Mapping[str, Shape]) -> dict[str, Any]:
        with trace.tracing() as scratch:
            own = {n: scratch.input(Type(shape, inputs[n].dtype)) for n, shape in shapes.items()}
            return replace(run, training=False).tensors({**inputs, **own})

    if any(math.prod(shape[1:]) > MAX_ELEMENTS for shape in theirs.values()):
        return
    try:
        before = rehearsed(theirs)
    except Error:
        return  # The declared sizes do not fit the graph, so they say nothing about it.
    after, nodes = rehearsed(ours), every(step.node for step in run.program.steps)
    titles = {node.output[0]: title(node) for node in nodes if node.op_type == "Reshape"}
    titles |= {value.name: f"the output {value.name!r}" for value in run.program.outputs}
    for name in (name for name in titles if name in before and name in after):
        if before[name].shape[:1] == (count,) != after[name].shape[:1]:
            raise InvalidArgument(f"{titles[name]} would not have one row for each sample")


def _fixed(declared: onnx.ValueInfoProto, free: tuple[Any, ...]) -> tuple[Any, ...]:
    """The declared shape, with the sizes of `free` where it has none."""
    sizes = declared.type.tensor_type.shape.dim
    return (
        tuple(s.dim_value if s.dim_value > 0 else n for s, n in zip(sizes, free, strict=False))
        or free
    )


def _first_name(declared: onnx.ValueInfoProto) -> object:
    """That of its first size. Without one, something that equals nothing else."""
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
