"""Loops over the elements of a window, and over the windows that hold an element."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from plait.backends.axes import Axis
from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels.access import Site
from plait.backends.symbols import dot, maximum
from plait.core.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from plait.core.layout import Shape, ceil_div, dense_strides
from plait.ops.resample import Kind, Mix, tables

# Windows of up to this many positions are unrolled.
_UNROLLED = 16


class Met(NamedTuple):
    """The site on the other side; the element's place in the window, and its number there."""

    site: Site
    taps: Sequence[Index]
    number: Index


@dataclass(frozen=True)
class Sliding:
    """Windows of one size, a stride apart. Elements are numbered within their window."""

    axes: tuple[Axis, ...]

    @property
    def volume(self) -> int:
        return math.prod(axis.window for axis in self.axes)

    @property
    def overlap(self) -> int:
        """The most windows that hold one element."""
        return math.prod(ceil_div(axis.window, axis.stride) for axis in self.axes)

    def _number(self, taps: Sequence[Index]) -> Index:
        return dot(taps, dense_strides(tuple(axis.window for axis in self.axes)))

    def first_member(self, k: Builder, site: Site) -> Index:
        pairs = zip(self.axes, site.index[2:], strict=True)
        return self._number([a.before and maximum(a.before - p * a.stride, 0) for a, p in pairs])

    @contextmanager
    def member(self, k: Builder, site: Site, taps: Sequence[Index]) -> Iterator[Met]:
        """One element of the site's window, unless it is padding."""
        index, inside = list(site.index[:2]), k.const(True, BOOL)
        for axis, position, tap in zip(self.axes, site.index[2:], taps, strict=True):
            index.append(i := k.index(position * axis.stride + tap - axis.before))
            if axis.overhangs:
                inside &= (i >= 0) & (i < axis.size)
        with k.when(inside):
            yield Met(site.moved(index), taps, self._number(taps))

    @contextmanager
    def members(self, k: Builder, site: Site) -> Iterator[Met]:
        with k.loops((axis.window for axis in self.axes), unroll=self.volume <= _UNROLLED) as taps:
            with self.member(k, site, taps) as met:
                yield met

    @contextmanager
    def holders(self, k: Builder, site: Site) -> Iterator[Met]:
        counts = [ceil_div(axis.window, axis.stride) for axis in self.axes]
        with k.loops(counts, unroll=self.overlap <= _UNROLLED) as steps:
            index, taps, inside = list(site.index[:2]), [], k.const(True, BOOL)
            for axis, position, back in zip(self.axes, site.index[2:], steps, strict=True):
                shifted = k.index(position + axis.before)
                window = shifted // axis.stride - back
                index.append(window)
                taps.append(shifted % axis.stride + back * axis.stride)
                if not axis.is_partitioned:
                    inside &= (window >= 0) & (window < axis.pooled) & (taps[-1] < axis.window)
            with k.when(inside):
                yield Met(site.moved(index), taps, self._number(taps))

    def divisor(self, k: Builder, site: Site, count_padding: bool, dtype: DType) -> Val:
        counts = (a.count(p, count_padding) for a, p in zip(self.axes, site.index[2:], strict=True))
        return k.index(math.prod(counts)).cast(dtype)


@dataclass(frozen=True)
class Tabled:
    """Windows that are looked up for each position. Elements are numbered within their map."""

    kind: Kind
    old: Shape
    new: Shape

    def _tables(self, adjoint: bool) -> Sequence[Sequence[Mix]]:
        return tables(self.kind, self.old, self.new, adjoint)

    def longest(self, adjoint: bool) -> int:
        """The most elements that one site meets."""
        return math.prod(max(len(mix.weights) for mix in table) for table in self._tables(adjoint))

    def _number(self, index: Sequence[Index]) -> Index:
        return dot(index[2:], dense_strides(self.old))

    def _starts(self, k: Builder, site: Site, adjoint: bool) -> list[Index]:
        pairs = zip(self._tables(adjoint), site.index[2:], strict=True)
        return [k.table((mix.start for mix in table), INT32)[i].cast(INT64) for table, i in pairs]

    def first_member(self, k: Builder, site: Site) -> Index:
        return self._number([0, 0, *self._starts(k, site, False)])

    @contextmanager
    def weighted(
        self, k: Builder, site: Site, adjoint: bool, dtype: DType
    ) -> Iterator[tuple[Site, Val]]:
        """Loops over the sites on the other side, with the weight of each."""
        counts, weights = [], []
        for table, i in zip(self._tables(adjoint), site.index[2:], strict=True):
            ends = k.table(accumulate((len(mix.weights) for mix in table), initial=0), INT32)
            counts.append((ends[i + 1] - ends[i]).cast(INT64))
            flat = k.table((weight for mix in table for weight in mix.weights), dtype)
            weights.append(flat + ends[i].cast(INT64))
        starts = self._starts(k, site, adjoint)
        with k.loops(counts) as steps:
            first, *rest = (row[step] for row, step in zip(weights, steps, strict=True))
            for factor in rest:
                first *= factor
            index = (start + step for start, step in zip(starts, steps, strict=True))
            yield site.moved([*site.index[:2], *index]), first

    @contextmanager
    def members(self, k: Builder, site: Site) -> Iterator[Met]:
        with self.weighted(k, site, False, FLOAT32) as (member, _):
            yield Met(member, (), self._number(member.index))

    @contextmanager
    def holders(self, k: Builder, site: Site) -> Iterator[Met]:
        with self.weighted(k, site, True, FLOAT32) as (holder, _):
            yield Met(holder, (), self._number(site.index))
