"""`out = a * result + b * out`: the one mechanism behind every operator's `out=` and `blend=`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from plait.core import options
from plait.core.dtypes import FLOAT32, FLOAT64, FLOATS, DType
from plait.core.errors import InvalidArgument
from plait.graph.formula import Term, where
from plait.graph.kinds import Elementwise, cast
from plait.graph.nodes import Gradients, Node, Value
from plait.graph.trace import record
from plait.graph.views import unbroadcast


class Into(NamedTuple):
    """Where one result goes."""

    out: Any = None
    blend: Any = None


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


def blended(
    who: str, result: Value, out: Value | None, factors: Sequence[Value], dtype: DType
) -> Value:
    """Records what `out`, of type `dtype`, holds once `result` has been blended into it."""
    if out is not None and out.shape != result.shape:
        raise InvalidArgument(f"{who}: out has shape {out.shape}; the result has {result.shape}")
    if (factors or dtype != result.dtype) and not (dtype in FLOATS and result.dtype in FLOATS):
        raise InvalidArgument(
            f"{who}: the result is {result.dtype} and out is {dtype}; only float types can be "
            "blended or converted"
        )
    if any(factor.shape or factor.dtype not in FLOATS for factor in factors):
        raise InvalidArgument(f"{who}: a blend factor must be a number or a float of shape ()")
    new = result
    if factors:
        kind = FLOAT64 if FLOAT64 in (result.dtype, dtype) else FLOAT32
        terms = [result] if len(factors) == 1 or out is None else [result, out]
        pairs = zip(terms, factors, strict=True)
        new = record(Blend(), *(cast(value, kind) for pair in pairs for value in pair))
    new = cast(new, dtype)
    new.order = result.order
    return new


@dataclass(frozen=True)
class Blend(Elementwise):
    """x * a, or x * a + y * b. If b turns out to be 0 at run time, even a NaN in y is ignored."""

    def formula(self, x: Term, a: Term, *rest: Term) -> Term:
        if not rest:
            return x * a
        y, b = rest
        return x.fma(a, where(b.eq(0), 0, y * b))

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (dy,) = grads
        assert dy is not None
        result: list[Value] = []
        for x, factor in zip(node.inputs[::2], node.inputs[1::2], strict=True):
            result += [dy * factor, unbroadcast(dy * x, ())]
        return result
