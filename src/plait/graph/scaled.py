"""Floats that are held as integers and a scale.

A graph says `conv(dequantize(x), dequantize(w))`, as ONNX does. While it is expanded, an operator
that finds such inputs may work on the integers instead.
"""

from collections.abc import Sequence
from typing import NamedTuple

from plait.core.dtypes import FLOAT32
from plait.graph import views
from plait.graph.formula import Term
from plait.graph.kinds import mapped
from plait.graph.nodes import Op, Value
from plait.graph.trace import current, record


class Scaled(NamedTuple):
    """The scale is one number if `axis` is None, and else has one for each position along it."""

    integers: Value
    scale: Value
    axis: int | None

    def floats(self) -> Value:
        x = mapped(_dequantize, self.integers, along(self.scale, self.axis, self.integers))
        current().dequantized[x] = self
        return x


def _dequantize(integers: Term, scale: Term) -> Term:
    return integers.cast(FLOAT32) * scale


def along(vector: Value, axis: int | None, like: Value) -> Value:
    return views.broadcast(vector, like.shape, [] if axis is None else [axis])


def source_of(x: Value) -> Scaled | None:
    found: Scaled | None = current().dequantized.get(x)
    return found


def on_integers(op: Op, inputs: Sequence[Value]) -> Sequence[Value] | None:
    """The operator's results, if it can make them from the integers behind its inputs."""
    if not inputs or (source := source_of(inputs[0])) is None:
        return None
    if isinstance(op, views.Transpose) and source.axis is not None:
        return [
            Scaled(record(op, source.integers), source.scale, op.axes.index(source.axis)).floats()
        ]
    if source.axis is not None:
        return None
    if isinstance(op, views.Reshape | views.Transpose):
        return [source._replace(integers=record(op, source.integers)).floats()]
    return op.on_integers(source, *inputs[1:])
