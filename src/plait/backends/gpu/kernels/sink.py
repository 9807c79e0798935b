"""The end of every kernel: the epilogue's formula, its stores, and its reductions over the tile."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from plait.backends.gpu.kernels.builder import Builder, Index, Val
from plait.backends.gpu.kernels.tiles import Site, evaluate, load, store
from plait.backends.output import Outlet
from plait.backends.reducers import REDUCERS, Combine, Folding, larger
from plait.core.dtypes import FLOAT32, FLOAT64, INT32, INT64
from plait.graph.tensors import Tensor

_MANTISSA = 23  # Bits in a float32.


@dataclass(frozen=True)
class Sink:
    output: Outlet
    fields: Sequence[Tensor]
    is_short: bool  # Whether one tile holds all that goes into a result.

    @staticmethod
    def of(output: Outlet, parts: int) -> Sink:
        return Sink(output, output.claim(parts), parts == 1)

    def fetch(self, k: Builder, site: Site) -> list[Val]:
        """Loads the epilogue's reads early, so that they arrive while the kernel works.

        The kernel then passes them to `drain` after its own results.
        """
        return [load(k, site, tensor) for tensor in self.output.fragment.reads]

    def drain(self, k: Builder, site: Site, results: Sequence[Val], part: Index, axis: int) -> None:
        """Reductions go along `axis` of the tile, into their partial result number `part`."""
        self.reduce(k, site, self.store(k, site, results), part, axis)

    def store(self, k: Builder, site: Site, results: Sequence[Val]) -> list[Val]:
        """Runs the formula and its stores, and returns what is to be reduced."""
        fragment = self.output.fragment
        values = evaluate(k, site, fragment, results)
        if fragment.reads and fragment.stores:
            # A store may replace an element that another warp has yet to read.
            k.line("tl.debug_barrier()")
        for tensor, value in zip(fragment.stores, values, strict=False):
            store(k, site, tensor, value)
        return values[len(fragment.stores) :]

    def reduce(self, k: Builder, site: Site, values: Sequence[Val], part: Index, axis: int) -> None:
        states: list[Val] = []
        for name, x in zip(self.output.reducers, values, strict=True):
            # Most GPUs are slow in float64, and a tree of float32 sums loses little.
            is_exact = name == "product" or (name == "sum" and self.is_short) or x.dtype != FLOAT32
            states += tile_state(name, x.cast(REDUCERS[name].dtype) if is_exact else x, site, axis)
        shape = tuple(1 if n == axis else size for n, size in enumerate(site.shape))
        for field, state in zip(self.fields, states, strict=True):
            store(k, replace(site, shape=shape, part=part), field, state.cast(field.dtype))


def tile_state(name: str, x: Val, site: Site, axis: int) -> Iterable[Val]:
    """The fields of the reducer's state for one tile, reduced along `axis`."""
    if name == "moments":
        return _moments(x, site, axis)
    reducer = REDUCERS[name]
    alone = [x, x.like(0.0)] if name == "exponentials" else [x]
    return reducer.folded(list(map(site.masked, alone, reducer.empty)), folding(axis))


def folding(axis: int) -> Folding[Val]:
    """Combines a whole tile along `axis`."""

    def fold(x: Val, combine: Combine) -> Val:
        if combine is operator.add:
            return x.reduced("sum", axis)
        if combine is operator.mul:
            length = x.shape[axis]
            running = x.k.value(f"tl.cumprod({x}, {axis})", x.dtype, x.shape) if length > 1 else x
            last = x.k.arange(length, axis).eq(length - 1).where(running.bits(INT64), 0)
            return last.reduced("sum", axis).bits(x.dtype)
        assert combine is larger
        if x.dtype == INT64:
            return x.reduced("max", axis)
        has_nan = (is_nan := x.ne(x)).cast(INT32).reduced("max", axis) > 0
        return has_nan.where(math.nan, is_nan.where(-math.inf, x).reduced("max", axis))

    return fold


def _moments(x: Val, site: Site, axis: int) -> Iterator[Val]:
    """The pivot is the tile's mean. Scaled by a power of two, the squares stay within range."""
    line = replace(site, shape=tuple(n if a == axis else 1 for a, n in enumerate(site.shape)))
    count = x.like(site.shape[axis])
    if line.mask() is not None:
        count = line.masked(x.like(1.0), 0.0).reduced("sum", axis)
    x, back = site.masked(x, 0.0), x.k.const(1, FLOAT64)
    if x.dtype == FLOAT32:
        exponent = (x.bits(INT32) & 0xFF << _MANTISSA).reduced("max", axis)
        exponent = exponent.at_most(253 << _MANTISSA).at_least(1 << _MANTISSA)
        x = x * ((254 << _MANTISSA) - exponent).bits(FLOAT32)
        back, total = exponent.bits(FLOAT32).cast(FLOAT64), x.reduced("sum", axis)
        pivot = total * (x.like(1.0) / count)
    else:
        total = (x * (1 / site.shape[axis])).reduced("sum", axis)
        pivot = total * (x.like(site.shape[axis]) / count)
    steps = site.masked(x - pivot, 0.0)
    yield count
    yield from (value.cast(FLOAT64) * back for value in (pivot, steps.reduced("sum", axis)))
    yield (steps * steps).reduced("sum", axis).cast(FLOAT64) * back * back
