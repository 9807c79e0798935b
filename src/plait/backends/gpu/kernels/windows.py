"""The elements of a window, and the windows that hold an element. Those outside are masked."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from plait.backends.axes import Axis
from plait.backends.gpu.kernels.builder import Builder, Index, Val
from plait.backends.gpu.kernels.tiles import Site, load
from plait.backends.symbols import dot, maximum, minimum, unflatten
from plait.core.arrays import Array
from plait.core.dtypes import FLOAT32, INT32, DType
from plait.core.layout import Shape, ceil_div, dense_strides
from plait.ops.resample import Kind, tables


class Met(NamedTuple):
    """The site on the other side; the element's place in the window, and its number there."""

    site: Site
    taps: Sequence[Index]
    number: Index


@contextmanager
def _box(k: Builder, sizes: Sequence[int]) -> Iterator[list[Index]]:
    k.fits(volume := math.prod(sizes))
    with k.loop(volume) as step:
        yield unflatten(step, sizes)


@dataclass(frozen=True)
class Sliding:
    """Windows of one size, a stride apart. Elements are numbered within their window."""

    axes: tuple[Axis, ...]

    def longest(self, adjoint: bool) -> int:
        """The most elements that one site meets."""
        return math.prod(ceil_div(a.window, a.stride if adjoint else 1) for a in self.axes)

    def _number(self, taps: Sequence[Index]) -> Index:
        return dot(taps, dense_strides(tuple(axis.window for axis in self.axes)))

    def first_member(self, k: Builder, site: Site) -> Index:
        pairs = zip(self.axes, site.index[2:], strict=True)
        return self._number([a.before and maximum(a.before - p * a.stride, 0) for a, p in pairs])

    def member(self, k: Builder, site: Site, taps: Sequence[Index]) -> Met:
        index, limits = list(site.index[:2]), list[Val]()
        for axis, position, tap in zip(self.axes, site.index[2:], taps, strict=True):
            k.fits(axis.pooled * axis.stride + axis.window + axis.after)
            index.append(i := k.index(position * axis.stride + tap - axis.before))
            limits += [i.is_within(k.size(axis.size))] if axis.overhangs else []
        return Met(site.moved(index, *limits), taps, self._number(taps))

    @contextmanager
    def members(self, k: Builder, site: Site) -> Iterator[Met]:
        with _box(k, [axis.window for axis in self.axes]) as taps:
            yield self.member(k, site, taps)

    @contextmanager
    def holders(self, k: Builder, site: Site) -> Iterator[Met]:
        with _box(k, [ceil_div(axis.window, axis.stride) for axis in self.axes]) as steps:
            index, taps, limits = list(site.index[:2]), list[Index](), list[Val]()
            for axis, position, back in zip(self.axes, site.index[2:], steps, strict=True):
                k.fits(axis.size + axis.before, axis.window + axis.stride)
                shifted = k.index(position + axis.before)
                index.append(window := shifted // axis.stride - back)
                taps.append(tap := shifted % axis.stride + back * axis.stride)
                if not axis.is_partitioned:
                    limits += [window.is_within(k.size(axis.pooled)), tap < axis.window]
            yield Met(site.moved(index, *limits), taps, self._number(taps))

    def divisor(self, k: Builder, site: Site, count_padding: bool, dtype: DType) -> Val:
        counts = (a.count(p, count_padding) for a, p in zip(self.axes, site.index[2:], strict=True))
        return k.index(math.prod(counts)).cast(dtype)


def _looked_up(k: Builder, site: Site, table: Array, *index: Index) -> Val:
    return load(k, site.moved(index), k.table(table))


@dataclass(frozen=True)
class Tabled:
    """Windows that are looked up for each position. Elements are numbered within their map."""

    kind: Kind
    old: Shape
    new: Shape

    def _widths(self, adjoint: bool) -> list[int]:
        found = tables(self.kind, self.old, self.new, adjoint)
        return [max(1, *(len(mix.weights) for mix in table)) for table in found]

    def longest(self, adjoint: bool) -> int:
        return math.prod(self._widths(adjoint))

    def _number(self, k: Builder, index: Sequence[Index]) -> Index:
        return dot(index, [k.size(stride) for stride in dense_strides(self.old)])

    def _rows(self, k: Builder, site: Site, adjoint: bool) -> Iterator[list[Val]]:
        """For each axis, the first position on the other side, their count, and where in the
        list of all weights theirs begin."""
        found = tables(self.kind, self.old, self.new, adjoint)
        for table, i in zip(found, site.index[2:], strict=True):
            counts = np.array([len(mix.weights) for mix in table])
            columns = [mix.start for mix in table], counts, counts.cumsum() - counts
            yield [_looked_up(k, site, np.array(c, INT32), i).cast(k.index_type) for c in columns]

    def first_member(self, k: Builder, site: Site) -> Index:
        return self._number(k, [start for start, _, _ in self._rows(k, site, False)])

    @contextmanager
    def weighted(
        self, k: Builder, site: Site, adjoint: bool, dtype: DType
    ) -> Iterator[tuple[Site, Val]]:
        """Loops over the sites on the other side, with the weight of each."""
        rows, found = (
            list(self._rows(k, site, adjoint)),
            tables(self.kind, self.old, self.new, adjoint),
        )
        with _box(k, self._widths(adjoint)) as steps:
            index, limits, weight = list(site.index[:2]), list[Val](), k.const(1, dtype)
            for (start, count, first), step, table in zip(rows, steps, found, strict=True):
                index.append(start + step)
                limits.append(count > step)
                weights = np.array([*(w for mix in table for w in mix.weights), 0], dtype)
                weight *= _looked_up(k, site, weights, first + minimum(count, step))
            yield site.moved(index, *limits), weight

    @contextmanager
    def members(self, k: Builder, site: Site) -> Iterator[Met]:
        with self.weighted(k, site, False, FLOAT32) as (member, _):
            yield Met(member, (), self._number(k, member.index[2:]))

    @contextmanager
    def holders(self, k: Builder, site: Site) -> Iterator[Met]:
        with self.weighted(k, site, True, FLOAT32) as (holder, _):
            yield Met(holder, (), self._number(k, site.index[2:]))
