"""A whole ONNX file: the graph, its weights, and what a user of it needs to know."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from plait.core import options
from plait.core.dtypes import FLOAT32, FLOATS, as_dtype
from plait.core.errors import InvalidArgument, Unsupported
from plait.core.layout import Shape
from plait.core.version import __version__
from plait.data import Preprocessing
from plait.graph.nodes import Type
from plait.graph.state import State
from plait.nn import Module
from plait.nn.parts import walk
from plait.nn.passes import is_channels_last
from plait.onnx.ties import TIED, Undecided
from plait.onnx.writing.graph import Writer, carrier
from plait.onnx.writing.operators import WHOLE_RECIPES, opset_for, written
from plait.onnx.writing.steps import TracedModel, twins

_WHO = "onnx.save"
_IR_VERSION = 8
_MOST_BYTES = 2**31 - 2**24


def serialized(
    model: Any,
    shape: Any,
    classes: Any,
    preprocessing: Any,
    notes: dict[str, Any],
    dtype: Any = FLOAT32,
) -> bytes:
    """`notes` go into the metadata, as JSON."""
    if not isinstance(model, Module):
        raise InvalidArgument(f"{_WHO}: model is {type(model).__name__}; expected nn.Module")
    if isinstance(classes, str) or not isinstance(classes, Sequence | None):
        raise InvalidArgument(f"{_WHO}: classes is {classes!r}; it must be a list of names")
    samples = _samples(shape, dtype)
    names = {part: name for name, part in reversed(walk(model)) if isinstance(part, State)}
    for state, name in names.items():
        if state.dtype in FLOATS and state.dtype != FLOAT32:
            raise Unsupported(f"{_WHO}: {name} is {state.dtype}; only float32 can be exported")
    if sum(state.spec.nbytes for state in names) > _MOST_BYTES:
        raise Unsupported(f"{_WHO}: the weights are over 2 GiB, the limit of one ONNX file")
    shapes = [sample.shape for sample in samples]
    function = model if preprocessing is None else _standardizing(model, shapes, preprocessing)
    traced, twin = twins(function, samples, WHOLE_RECIPES)
    graph, tied = _graph(traced, twin, names, opset := opset_for(traced.steps))
    proto = helper.make_model(
        graph,
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", opset)],
        producer_name="plait",
        producer_version=__version__,
    )
    about = _metadata(classes, preprocessing) | notes
    helper.set_model_props(proto, {key: json.dumps(x) for key, x in about.items()} | tied)
    content: bytes = proto.SerializeToString()
    return content


def _samples(shape: Any, dtype: Any) -> list[Type]:
    is_several = isinstance(shape, tuple | list) and shape and isinstance(shape[0], tuple | list)
    shapes = [options.shape(_WHO, "shape", own) for own in (shape if is_several else [shape])]
    dtypes = dtype if isinstance(dtype, tuple | list) else [dtype] * len(shapes)
    if len(dtypes) != len(shapes):
        raise InvalidArgument(
            f"{_WHO}: dtype is {dtype!r}; it must be one type, or one for each of the "
            f"{len(shapes)} inputs"
        )
    return [Type(own, as_dtype(kind, _WHO)) for own, kind in zip(shapes, dtypes, strict=True)]


def _standardizing(model: Module, samples: Sequence[Shape], preprocessing: Any) -> Any:
    if not isinstance(preprocessing, Preprocessing):
        raise InvalidArgument(f"{_WHO}: preprocessing is {preprocessing!r}; expected one")
    is_last, channels = is_channels_last(model), len(preprocessing.mean)
    if len(samples) > 1 or not samples[0] or samples[0][-1 if is_last else 0] != channels:
        raise InvalidArgument(
            f"{_WHO}: the preprocessing is for one input of {channels} channels, and the shape is "
            f"{', '.join(map(str, samples))}"
        )
    sizes = [-1] + [1] * (0 if is_last else len(samples[0]) - 1)
    mean, scale = (
        np.array(figures, FLOAT32).reshape(sizes)
        for figures in (preprocessing.mean, 1 / np.array(preprocessing.std))
    )
    return lambda x: model((x - mean) * scale)


def _metadata(classes: Sequence[str] | None, preprocessing: Preprocessing | None) -> dict[str, Any]:
    """The mean and deviation are left out: they are in the graph, and must not be applied twice."""
    found: dict[str, Any] = {} if classes is None else {"classes": list(map(str, classes))}
    if preprocessing:
        kept = "size", "crop", "interpolation", "white", *["tiled"] * preprocessing.tiled
        found["preprocessing"] = {name: getattr(preprocessing, name) for name in kept}
    return found


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{n}" for n in range(count)]


def _graph(
    traced: TracedModel, twin: TracedModel, names: dict[State, str], opset: int
) -> tuple[onnx.GraphProto, dict[str, str]]:
    """The graph, and the metadata that names its tied weights."""
    ours, theirs = (
        [*t.inputs, *t.states, *(y for step in t.steps for y in step.outputs)]
        for t in (traced, twin)
    )
    inputs = _numbered("input", len(traced.inputs))
    outputs = _numbered("output", len(traced.outputs))
    names = {s: name + "_" * (name in inputs + outputs) for s, name in names.items()}
    w = Writer(dict(zip(ours, theirs, strict=True)), inputs[0], names.values(), opset)
    given = dict(zip(traced.inputs, inputs, strict=True))
    weights = []
    for value, state in traced.states.items():
        array = np.array(state.value, order="C")
        # An array outside the model becomes a Constant, so that an import does not train it.
        given[value] = names.get(state) or w.name_of(array)
        weights += [numpy_helper.from_array(array, names[state])] if state in names else []
    for value, name in given.items():
        w.names[value] = w.cast(name, value.dtype, carrier(value.dtype))
    for step, other in zip(traced.steps, twin.steps, strict=True):
        w.names |= zip(step.outputs, written(w, step, other), strict=False)
    for name, value in zip(outputs, traced.outputs, strict=True):
        result = w.cast(value, carrier(value.dtype), value.dtype)
        w.nodes.append(helper.make_node("Identity", [result], [name], name))
    w.drop_unused(outputs)
    tied = w.reused(name for state, name in names.items() if not isinstance(state, Undecided))
    sources = list(map(w.declared, inputs, traced.inputs))
    results = list(map(w.declared, outputs, traced.outputs))
    graph = helper.make_graph(w.nodes, "plait", sources, results, weights)
    return graph, {TIED: json.dumps(tied)} if tied else {}
