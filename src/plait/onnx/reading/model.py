"""Opening an ONNX file, and the module that runs it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from plait.core.errors import DataError, Error, InvalidArgument, Unsupported
from plait.core.notices import listed
from plait.graph import trace
from plait.nn import Module, passes
from plait.nn.module import blended
from plait.nn.noise import Random
from plait.onnx.reading.program import ParsedGraph, analysed
from plait.onnx.reading.run import Replay
from plait.onnx.reading.scopes import every
from plait.onnx.reading.sizes import results_for
from plait.onnx.reading.weights import Tied
from plait.onnx.ties import Undecided
from plait.ops.checks import Blend, Tensor

_LARGEST_FILE = 2**31


def read(path: Path, tied: Tied) -> Module:
    if not os.path.isfile(path):
        raise DataError(f"{path}: there is no such file")
    try:
        if path.stat().st_size >= _LARGEST_FILE:
            raise ValueError("it is larger than 2 GiB, the format's limit")
        model = onnx.load(path, format="protobuf", load_external_data=False)
        _load_external_data(path, model)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        if not model.graph.output:
            raise ValueError("it has no graph with outputs")
        program = analysed(path, model, tied)
    except (Error, MemoryError):
        raise
    except Exception as error:  # Protobuf, onnx and NumPy each have their own error types.
        cause = getattr(error, "strerror", None) or f"it is damaged, or not ONNX ({error})"
        raise DataError(f"{path}: {cause}") from error
    return OnnxModel(program)


def _load_external_data(path: Path, model: onnx.ModelProto) -> None:
    try:
        onnx.load_external_data_for_model(model, str(path.absolute().parent))
    except onnx.checker.ValidationError as error:
        raise DataError(
            f"{path}: its weights must be in files beside it, and not behind links ({error})"
        ) from error


class OnnxModel(Module):
    """An imported model. Its parameters and statistics are named after the file's initializers."""

    def __init__(self, program: ParsedGraph) -> None:
        self._program = program
        nodes = every(step.node for step in program.steps)
        self._layers = {node.output[0]: Random() for node in nodes if node.op_type == "Dropout"}

    def __plait_parts__(self) -> Mapping[str, Any]:
        own = {name: x for name, x in vars(self).items() if name not in ("_program", "_layers")}
        return {**self._program.states, **self._layers, **own}

    def __call__(self, *inputs: Any, out: Any = None, blend: Blend = None, **options: Any) -> Any:
        """Unlike in other modules, an input may decide a shape, and an output may be a constant."""
        if trace.active() or options:
            return super().__call__(*inputs, out=out, blend=blend, **options)
        given = self._named(inputs)
        fixed = {name: np.array(x) for name, x in given.items() if name in self._program.static}
        names = [name for name in given if name not in fixed]

        def record(*values: Any) -> Any:
            with passes.passing(self, training=False):
                results = self._results(dict(zip(names, values, strict=True)) | fixed)
            constants = [y if isinstance(y, np.ndarray) else None for y in results]
            return [None if isinstance(y, np.ndarray) else _as_value(y) for y in results], constants

        key = self._parts_key(), *((x.dtype, x.shape, x.tobytes()) for x in fixed.values())
        arrays = tuple(np.asarray(x) if isinstance(x := given[n], np.generic) else x for n in names)
        bound = self._plans().bind("OnnxModel", record, arrays, key)
        pairs = zip(bound.run(), bound.facts, strict=True)
        results = tuple(y if constant is None else constant.copy() for y, constant in pairs)
        return blended("OnnxModel", results[0] if len(results) == 1 else results, out, blend)

    def forward(self, *inputs: Tensor) -> Any:
        if static := self._program.static:
            raise Unsupported(
                f"OnnxModel: the input {listed(static)} decides a shape, so the model can only be "
                "called on arrays, not traced"
            )
        results = tuple(map(_as_value, self._results(self._named(inputs))))
        return results[0] if len(results) == 1 else results

    def declared(self) -> tuple[list[list[int | None]], Mapping[str, str]]:
        """The inputs' shapes, with None for a free size, and the metadata of a file of Plait's."""
        shapes = (value.type.tensor_type.shape.dim for value in self._program.inputs)
        sizes = [[max(size.dim_value, 0) or None for size in shape] for shape in shapes]
        return sizes, self._program.notes

    def _named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        names = [value.name for value in self._program.inputs]
        if len(inputs) != len(names):
            raise InvalidArgument(
                f"OnnxModel: got {len(inputs)} inputs; it takes {len(names)}: {listed(names)}"
            )
        return dict(zip(names, inputs, strict=True))

    def _results(self, inputs: Mapping[str, Any]) -> list[Any]:
        trained = trace.current().trained
        states = (p for p in self._program.states.values() if isinstance(p, Undecided))
        if names := list({p.initializer: None for p in states if p in trained}):
            raise InvalidArgument(
                f"OnnxModel: several layers share {listed(map(repr, names))}, either on purpose or "
                "because the exporter stored equal arrays once. To train, say which in onnx.load: "
                "tied=True keeps them shared, tied=False gives each layer a copy, and "
                f"tied={names[:1]} keeps only those named. Or freeze them"
            )
        return results_for(Replay(self._program, self.training, self._layers), inputs)


def _as_value(y: Any) -> Any:
    return trace.current().value_of(y, "OnnxModel: an output")
