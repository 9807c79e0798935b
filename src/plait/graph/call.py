"""Calling an operator: on a trace if one is open, else at once through the runtime."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from plait.core import options
from plait.core.dtypes import FLOAT64, FLOATS
from plait.core.errors import InvalidArgument
from plait.graph import trace
from plait.graph.formula import Term
from plait.graph.kinds import Elementwise, cast
from plait.graph.nodes import Gradients, Node, Op, Value
from plait.graph.trace import record
from plait.graph.views import unbroadcast


class Recipe(ABC):
    """Several operators under one name. They are recorded, and differentiated, one by one."""

    in_place: ClassVar[bool] = False
    leading_input: ClassVar[int] = 0

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def record(self, *inputs: Any, **_: Any) -> Sequence[Value]: ...


@dataclass(frozen=True)
class Into:
    """Where one result goes: `out = a * result + b * out` for `blend=(a, b)`."""

    out: Any = None
    blend: Any = None


class Runtime:
    """The runtime puts its function here, so that operators need not import it."""

    run: ClassVar[Callable[[Op | Recipe, Sequence[Any], Sequence[Into]], Sequence[Any]]]


def call(op: Op | Recipe, *inputs: Any, out: Any = None, blend: Any = None) -> Any:
    """The operator's first result."""
    return call_all(op, inputs, () if out is None and blend is None else (Into(out, blend),))[0]


def call_all(op: Op | Recipe, inputs: Sequence[Any], into: Sequence[Into] = ()) -> Sequence[Any]:
    """All the operator's results. `into` goes with the leading ones."""
    current = trace.active()
    if current is None:
        return Runtime.run(op, inputs, into)
    values = [current.value_of(source, op.name) for source in inputs]
    results = list(op.record(*values) if isinstance(op, Recipe) else current.add(op, values))
    for n, place in enumerate(into):
        earlier = None if place.out is None else current.value_of(place.out, op.name)
        factors = [current.value_of(f, op.name) for f in blend_factors(op.name, place)]
        results[n] = blended(op.name, results[n], earlier, factors)
    return results


def blend_factors(who: str, place: Into) -> list[Any]:
    """The factors that matter, as tensors: none, (a) or (a, b). With b = 0, `out` is not read."""
    if place.blend is None:
        return []
    if not isinstance(place.blend, tuple | list) or len(place.blend) != 2:
        raise InvalidArgument(f"{who}: blend is {place.blend!r}; it must be a pair (a, b)")
    a, b = (
        f if isinstance(f, Value) else options.number(who, "a blend factor", f) for f in place.blend
    )
    if isinstance(b, Value) or b != 0:
        if place.out is None:
            raise InvalidArgument(f"{who}: blend=(a, b) with b other than 0 needs out")
        factors = [a, b]
    else:
        factors = [a] if isinstance(a, Value) or a != 1 else []
    return [f if isinstance(f, Value) else np.array(f, FLOAT64) for f in factors]


def blended(who: str, result: Value, out: Value | None, factors: Sequence[Value]) -> Value:
    """Records what `out` holds once `result` has been blended into it."""
    if out is not None and out.shape != result.shape:
        raise InvalidArgument(f"{who}: out has shape {out.shape}; the result has {result.shape}")
    dtype = result.dtype if out is None else out.dtype
    if (factors or dtype != result.dtype) and not (dtype in FLOATS and result.dtype in FLOATS):
        raise InvalidArgument(
            f"{who}: the result is {result.dtype} and out is {dtype}; only float types can be "
            "blended or converted"
        )
    if any(factor.shape or factor.dtype not in FLOATS for factor in factors):
        raise InvalidArgument(f"{who}: a blend factor must be a number or a float of shape ()")
    if not factors:
        return cast(result, dtype)
    wide = max(result.dtype, dtype, key=lambda kind: kind.itemsize)
    terms = [result] if len(factors) == 1 or out is None else [result, out]
    pairs = [cast(v, wide) for pair in zip(terms, factors, strict=True) for v in pair]
    return cast(record(Blend(), *pairs), dtype)


@dataclass(frozen=True)
class Blend(Elementwise):
    """x * a, or x * a + y * b."""

    def formula(self, x: Term, a: Term, *rest: Term) -> Term:
        return x.fma(a, rest[0] * rest[1]) if rest else x * a

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (dy,) = grads
        assert dy is not None
        result: list[Value] = []
        for x, factor in zip(node.inputs[::2], node.inputs[1::2], strict=True):
            result += [dy * factor, unbroadcast(dy * x, ())]
        return result
