"""The table of the operators that can be written, and writing one step with it."""

from collections.abc import Iterable, Sequence
from typing import Any

from plait.core.dtypes import BOOL, FLOAT64, UINT64
from plait.core.errors import Unsupported
from plait.graph.kinds import Map
from plait.graph.nodes import Recipe
from plait.onnx.writing import elementwise, layers, maps, reductions, shapes
from plait.onnx.writing.graph import Writer
from plait.onnx.writing.steps import Operation, depends_on_the_batch
from plait.ops.logic import Bitwise

# The other rules have float32 constants, or operators that runtimes lack in float64.
_OF_ANY_TYPE = (
    elementwise.RULES_OF_ANY_TYPE | reductions.RULES_OF_ANY_TYPE | shapes.RULES_OF_ANY_TYPE
)
_RULES = _OF_ANY_TYPE | elementwise.RULES | layers.RULES | maps.RULES
WHOLE_RECIPES = [name for name in _RULES if isinstance(name, str)]


def opset_for(steps: Iterable[Operation]) -> int:
    """17, unless the model needs the bitwise operators of 18."""
    on_bits = (isinstance(step.op, Bitwise) and step.outputs[0].dtype != BOOL for step in steps)
    return 18 if any(on_bits) else 17


def _kind(op: Any) -> Any:
    if isinstance(op, Recipe):
        return op.name
    return (Map, op.name) if isinstance(op, Map) else type(op)


def written(w: Writer, step: Operation, twin: Operation) -> Sequence[str]:
    """Writes the step, and gives the names of its results. Saved state is left out."""
    if (names := shapes.moved(w, step, twin)) is not None:
        return names
    op, kind = step.op, _kind(step.op)
    if kind not in _RULES:
        raise Unsupported(f"onnx.save: the operator {step.label} cannot be exported")
    for x in (*step.inputs, *step.outputs):
        if x.dtype == UINT64 or (x.dtype == FLOAT64 and kind not in _OF_ANY_TYPE):
            raise Unsupported(
                f"onnx.save: the operator {step.label} cannot be exported in {x.dtype}"
            )
    if op != twin.op:
        raise depends_on_the_batch(f"an option of {op.name}")
    found = _RULES[kind](w, op, *step.inputs, **step.keywords)
    pairs = zip(found if isinstance(found, tuple) else [found], step.outputs, strict=False)
    return [w.rounded(w.name_of(result), y.dtype) for result, y in pairs]
