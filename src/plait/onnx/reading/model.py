"""Opening an ONNX file, and the module that runs it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from plait.core.errors import DataError, Error, InvalidArgument, Unsupported
from plait.core.notices import listed
from plait.graph import trace, tree
from plait.nn import Module, passes
from plait.nn.module import blended
from plait.nn.noise import Random
from plait.nn.parts import version
from plait.onnx.reading.constants import folded
from plait.onnx.reading.program import Program, Step, analysed
from plait.onnx.reading.table import READERS, Site
from plait.ops.checks import Blend, Tensor

_LARGEST_FILE = 2**31


def read(path: Path) -> Module:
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
        program = analysed(path, model)
        _check_order(program)
    except (Error, MemoryError):
        raise
    except Exception as error:  # Protobuf, onnx and NumPy each have their own.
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


def _check_order(program: Program) -> None:
    known = {"", *program.constants, *program.states, *(value.name for value in program.inputs)}
    for step in program.steps:
        if missing := set(step.node.input) - known:
            raise ValueError(f"nothing before {step.title} makes {listed(missing)}")
        known.update(step.node.output)
    if missing := set(program.outputs) - known:
        raise ValueError(f"nothing makes the output {listed(missing)}")


class OnnxModel(Module):
    """Its parameters and running statistics have the names of the file's initializers."""

    def __init__(self, program: Program) -> None:
        self._program = program
        dropping = (step.node.output[0] for step in program.steps if step.node.op_type == "Dropout")
        self._layers = {name: Random() for name in dropping}

    def _parts(self) -> Mapping[str, Any]:
        own = {name: x for name, x in vars(self).items() if name not in ("_program", "_layers")}
        return {**self._program.states, **self._layers, **own}

    def __call__(self, *inputs: Any, out: Any = None, blend: Blend = None, **options: Any) -> Any:
        """Unlike other modules, it takes arrays that decide shapes, and can give constants."""
        if trace.active() or options:
            return super().__call__(*inputs, out=out, blend=blend, **options)
        given = self._named(inputs)
        fixed = {name: np.array(x) for name, x in given.items() if name in self._program.static}
        names = [name for name in given if name not in fixed]

        def record(*values: Any) -> Any:
            with passes.passing(self, training=False):
                results = self._results(dict(zip(names, values, strict=True)) | fixed)
            trace.current().note = [y if isinstance(y, np.ndarray) else None for y in results]
            return [None if isinstance(y, np.ndarray) else _as_value(y) for y in results]

        key = version(self), *((x.dtype, x.shape, x.tobytes()) for x in fixed.values())
        arrays = tuple(np.asarray(x) if isinstance(x := given[n], np.generic) else x for n in names)
        bound = self._plans().bind("OnnxModel", record, arrays, key)
        pairs = zip(bound.run(), bound.note, strict=True)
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

    def _named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        names = [value.name for value in self._program.inputs]
        if len(inputs) != len(names):
            raise InvalidArgument(
                f"OnnxModel: got {len(inputs)} inputs; it takes {len(names)}: {listed(names)}"
            )
        return dict(zip(names, inputs, strict=True))

    def _results(self, inputs: Mapping[str, Any]) -> list[Any]:
        program = self._program
        for declared in program.inputs:
            _check_input(declared, inputs[declared.name])
        known: dict[str, Any] = {**program.constants, **program.states, **inputs}
        return self._followed(program.steps, known, program.outputs)

    def _followed(
        self, steps: Sequence[Step], known: dict[str, Any], outputs: list[str]
    ) -> list[Any]:
        needed = {*outputs, *(name for step in steps for name in step.node.input)}
        now = trace.current()
        for step in steps:
            path = ".".join(filter(None, [now.layer, step.node.name or step.node.output[0]]))
            with _naming(step), now.in_layer(path):
                results = self._run(step, known)
            known |= zip(step.node.output, results, strict=False)
            for name in needed.intersection(filter(None, step.node.output)):
                if known.get(name) is None:
                    raise Unsupported(f"{step.title}: Plait does not give its output {name!r}")
        return [known[name] for name in outputs]

    def _run(self, step: Step, known: dict[str, Any]) -> Sequence[Any]:
        node, opset = step.node, self._program.opset
        if step.attributes is None:
            return folded(node, opset, {name: known[name] for name in node.input if name})
        if step.branches:
            steps, outputs = step.branches[not known[node.input[0]].item()]
            return self._followed(steps, dict(known), outputs)
        function = READERS[node.op_type].function
        site = Site(opset, len(node.output), self.training, self._layers.get(node.output[0]))
        inputs = [known[name] if name else None for name in node.input]
        return tree.several(function(site, *inputs, **step.attributes))


def _as_value(y: Any) -> Any:
    return trace.current().value_of(y, "OnnxModel: an output")


def _check_input(declared: onnx.ValueInfoProto, given: Any) -> None:
    """Sizes may differ from the declared ones, as far as the graph allows."""
    kind = declared.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type) if kind.elem_type else given.dtype
    sizes = [str(size.dim_param or size.dim_value or "?") for size in kind.shape.dim]
    if given.dtype != dtype or (kind.HasField("shape") and len(sizes) != len(given.shape)):
        raise InvalidArgument(
            f"OnnxModel: the input {declared.name!r} is {given.dtype} {given.shape}; the model "
            f"takes {dtype} ({', '.join(sizes)})"
        )


@contextmanager
def _naming(step: Step) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{step.title}: {error}") from error
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as e:
        raise InvalidArgument(f"{step.title}: its inputs and attributes do not fit ({e})") from e
