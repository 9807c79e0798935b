"""Calling an operator: on a trace if one is open, else at once through the runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from plait.core import upward
from plait.core.dtypes import HALVES
from plait.core.errors import InvalidArgument
from plait.graph import trace
from plait.graph.blend import Into, blend_factors, blended
from plait.graph.kinds import wide
from plait.graph.nodes import Op, Recipe, Value


def call(
    op: Op | Recipe,
    *inputs: Any,
    optional: Mapping[str, Any] | None = None,
    out: Any = None,
    blend: Any = None,
) -> Any:
    """The operator's first result."""
    into = () if out is None and blend is None else (Into(out, blend),)
    return call_all(op, inputs, into, optional)[0]


def call_all(
    op: Op | Recipe,
    inputs: Sequence[Any],
    into: Sequence[Into] = (),
    optional: Mapping[str, Any] | None = None,
) -> Sequence[Any]:
    """All the operator's results. `into` says where the first few of them go."""
    if optional and (given := {name: x for name, x in optional.items() if x is not None}):
        assert isinstance(op, Recipe)
        op, inputs = op._replace(keywords=tuple(given)), [*inputs, *given.values()]
    current = trace.active()
    if current is None:
        results: Sequence[Any] = upward.module("runtime.eager").run(op, inputs, into)
        return results

    def values(sources: Sequence[Any]) -> list[Value]:
        return [current.value_of(source, op.name) for source in sources]

    outs = [None if place.out is None else values([place.out])[0] for place in into]
    factors = [values(blend_factors(op.name, place)) for place in into]
    if (converter := current.converter) is None:
        return record_call(op, values(inputs), outs, factors)
    with current.converting(None):
        return record_call(op, converter(op.name, values(inputs)), outs, factors)


def record_call(
    op: Op | Recipe,
    inputs: Sequence[Value],
    outs: Sequence[Value | None],
    factors: Sequence[Sequence[Value]],
) -> list[Value]:
    """Records the operator, and the blending of its leading results."""
    results = exact = _record(op, inputs)
    for n, (out, own) in enumerate(zip(outs, factors, strict=True)):
        dtype = results[n].dtype if out is None else out.dtype
        # A 16-bit result that is blended or converted is rounded once, at the very end.
        if results[n].dtype in HALVES and (own or dtype != results[n].dtype) and exact is results:
            exact = list(results) if op.selects else _record(op, [wide(value) for value in inputs])
        results[n] = blended(op.name, exact[n], out, own, dtype)
    return results


def _record(op: Op | Recipe, inputs: Sequence[Value]) -> list[Value]:
    if isinstance(op, Op):
        return list(trace.current().add(op, inputs))
    count = len(inputs) - len(op.keywords)
    keywords = dict(zip(op.keywords, inputs[count:], strict=True))
    return trace.current().follow(op, inputs[:count], keywords)


def places(who: str, out: Any, blends: Sequence[Any]) -> list[Into]:
    """Where each of several results goes. `out` has one entry for each, and any may be None."""
    outs = [None] * len(blends) if out is None else out
    if not isinstance(outs, tuple | list) or len(outs) != len(blends):
        raise InvalidArgument(f"{who}: out must be a tuple of {len(blends)}, one for each result")
    return list(map(Into, outs, blends))
