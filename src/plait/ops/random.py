"""Seeded random tensors. An element depends on the seed, the offset and its position alone."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from plait.core import options
from plait.core.dtypes import FLOAT64, FLOATS, INT32, DType, as_float_dtype, largest
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape, row_major
from plait.graph.call import call
from plait.graph.formula import Term, where
from plait.graph.kinds import Map, cast
from plait.graph.nodes import Recipe, Value
from plait.graph.trace import record
from plait.graph.views import Positions
from plait.ops.bits import counters, stream_key, threefry
from plait.ops.checks import Blend, Tensor, type_of


def _fraction(key: Sequence[Term], counter: Term) -> Term:
    """Uniform in [0, 1), with 53 random bits."""
    low, high = threefry(key, counter)
    upper, lower = ((word >> n).cast(INT32).cast(FLOAT64) for word, n in ((high, 5), (low, 6)))
    return (upper * 2.0**26 + lower) * 2.0**-53


def _uniform(position: Term, key0: Term, key1: Term, *bounds: float) -> Term:
    low, high, least, most = bounds
    u = _fraction((key0, key1), position)
    x = (1 - u) * low + u * high
    return where(x < least, least, where(x > most, most, x))


def _normal(position: Term, key0: Term, key1: Term, mean: float, std: float) -> Term:
    """Box and Muller's method. Over half a turn, sines are distributed as over a whole turn."""
    u, v = (_fraction((key0, key1), position * 2 + n) for n in (0, 1))
    angle = (v - 0.5) * math.pi
    sine = angle.like(1)
    for n in range(20, 0, -2):
        sine = 1 - sine * (angle * angle) * (1 / (n * (n + 1)))
    return ((1 - u).log() * -2).sqrt() * (sine * angle) * std + mean


def _draw(who: str, sample: Map, shape: Shape, dtype: DType, seed: Value, offset: Value) -> Value:
    key = stream_key(seed, offset)
    y = cast(record(sample, record(Positions(shape)), *key), dtype)
    y.order = row_major(len(shape))
    return y


def _inside(low: float, high: float, dtype: DType) -> tuple[float, float]:
    """The least and the largest number of the type in [low, high)."""
    least, most = np.array(low, dtype), np.array(high, dtype)
    top = np.array(largest(dtype), dtype)
    least = least if float(least) >= low else np.nextafter(least, top)
    most = most if float(most) < high else np.nextafter(most, -top)
    return float(least), float(most)


def random_uniform(
    shape: Sequence[int],
    *,
    seed: Any,
    offset: Any = 0,
    low: float = 0.0,
    high: float = 1.0,
    dtype: DTypeLike = "float32",
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """Uniform in [low, high)."""
    who = "random_uniform"
    kind = as_float_dtype(dtype, who)
    low = options.number(who, "low", low, -largest(kind), largest(kind))
    high = options.number(who, "high", high, -largest(kind), largest(kind))
    least, most = _inside(low, high, kind)
    if out is not None and blend is None and (stored := type_of(who, out).dtype) in FLOATS:
        # Rounding to a narrower `out` must not leave the interval either.
        kind = min(kind, stored, key=lambda dtype: dtype.itemsize)
        least, most = _inside(max(low, -largest(kind)), min(high, largest(kind)), kind)
    if not low <= least <= most < high:
        raise InvalidArgument(f"{who}: no {kind} is at least low={low} and below high={high}")
    settings = Map(_uniform, (low, high, least, most)), options.shape(who, "shape", shape), kind
    return call(Recipe(who, _draw, settings), *counters(who, seed, offset), out=out, blend=blend)


def random_normal(
    shape: Sequence[int],
    *,
    seed: Any,
    offset: Any = 0,
    mean: float = 0.0,
    std: float = 1.0,
    dtype: DTypeLike = "float32",
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """Normal, with the given mean and standard deviation."""
    who = "random_normal"
    constants = options.number(who, "mean", mean), options.number(who, "std", std, least=0)
    sample = Map(_normal, constants)
    settings = sample, options.shape(who, "shape", shape), as_float_dtype(dtype, who)
    return call(Recipe(who, _draw, settings), *counters(who, seed, offset), out=out, blend=blend)
