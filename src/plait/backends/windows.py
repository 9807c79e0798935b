"""Loops over a window's elements (its *members*) and over an element's windows (its *holders*)."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol

from plait.backends.symbols import S, dot, maximum, minimum
from plait.core.dtypes import FLOAT32, DType
from plait.core.layout import Shape, ceil_div, dense_strides
from plait.ops.pool import Window
from plait.ops.resample import Kind, Mix, tables


class Carried(Protocol[S]):
    """A variable that a loop carries."""

    value: S


class Cursor(Protocol[S]):
    """The positions that a kernel works on at once: a vector on the CPU, or a tile on a GPU.

    A CPU kernel branches around a position outside its tensor, and a GPU kernel masks it.
    """

    @property
    def index(self) -> Sequence[int | S]:
        """The image, the channel, and then the place in the map."""

    def integer(self, index: int | S) -> S: ...

    def size(self, number: int) -> int | S:
        """A size or stride, which the kernel may take as an argument."""

    def fits(self, *numbers: int) -> None:
        """Makes the kernel's index type wide enough for these numbers."""

    def is_within(self, index: S, size: int) -> S: ...

    def variable(self, number: float, dtype: DType) -> Carried[S]: ...

    def read(self, operand: int = 0) -> S:
        """The task's operand at the cursor. Outside the limits it is arbitrary until `masked`."""

    def masked(self, x: S, other: float) -> S: ...

    def moved(
        self, index: Sequence[int | S], *limits: Sequence[S]
    ) -> AbstractContextManager[Cursor[S]]:
        """A cursor at `index`. What the `with` block reads is valid only where `limits` hold."""

    def loops(self, counts: Sequence[int]) -> AbstractContextManager[Sequence[int | S]]: ...

    def starts(self, mixes: Sequence[Sequence[Mix]]) -> Sequence[S]:
        """For each axis of the map, the first position that the cursor's `Mix` takes in."""

    def weighted(
        self, mixes: Sequence[Sequence[Mix]], dtype: DType
    ) -> AbstractContextManager[tuple[Cursor[S], S]]:
        """Loops over the positions in this position's mix, with the weight of each."""


class Met(NamedTuple, Generic[S]):
    """A member or a holder. `taps` and `number` both say where in the window the element is."""

    at: Cursor[S]
    taps: Sequence[int | S]
    number: int | S


@dataclass(frozen=True)
class Axis:
    """`pooled` windows along `size` elements, which have padding `before` and `after` them."""

    size: int
    pooled: int
    window: int
    stride: int
    before: int = 0
    after: int = 0

    @property
    def overhangs(self) -> bool:
        return self.before > 0 or (self.pooled - 1) * self.stride + self.window > self.size

    @property
    def is_partitioned(self) -> bool:
        """Whether each element is in exactly one window."""
        return self.window == self.stride and self.pooled * self.stride >= self.before + self.size

    def count(self, position: int | S, count_padding: bool) -> int | S:
        """The number of elements that the average of a window divides by."""
        if not self.overhangs:
            return self.window
        start = position * self.stride - self.before
        low, high = (-self.before, self.size + self.after) if count_padding else (0, self.size)
        return minimum(start + self.window, high) - maximum(start, low)


@dataclass(frozen=True)
class Sliding:
    """Windows of one size, a stride apart. Elements are numbered within their window."""

    axes: tuple[Axis, ...]

    @staticmethod
    def of(window: Window, whole: Shape, pooled: Shape) -> Sliding:
        axes = zip(whole[2:], pooled[2:], window.size, window.stride, window.padding, strict=True)
        return Sliding(tuple(Axis(n, p, size, step, *pad) for n, p, size, step, pad in axes))

    def longest(self, adjoint: bool) -> int:
        """The most members of a window or, with `adjoint`, the most holders of an element."""
        return math.prod(ceil_div(a.window, a.stride if adjoint else 1) for a in self.axes)

    def _number(self, taps: Sequence[int | S]) -> int | S:
        return dot(taps, dense_strides(tuple(axis.window for axis in self.axes)))

    def first_member(self, at: Cursor[S]) -> int | S:
        pairs = zip(self.axes, at.index[2:], strict=True)
        return self._number([a.before and maximum(a.before - p * a.stride, 0) for a, p in pairs])

    @contextmanager
    def member(self, at: Cursor[S], taps: Sequence[int | S]) -> Iterator[Met[S]]:
        """One element of the cursor's window, unless it is padding."""
        index, limits = list(at.index[:2]), []
        for axis, position, tap in zip(self.axes, at.index[2:], taps, strict=True):
            at.fits(axis.pooled * axis.stride + axis.window + axis.after)
            index.append(i := at.integer(position * axis.stride + tap - axis.before))
            if axis.overhangs:
                limits.append([at.is_within(i, axis.size)])
        with at.moved(index, *limits) as there:
            yield Met(there, taps, self._number(taps))

    @contextmanager
    def members(self, at: Cursor[S]) -> Iterator[Met[S]]:
        with at.loops([axis.window for axis in self.axes]) as taps, self.member(at, taps) as met:
            yield met

    @contextmanager
    def holders(self, at: Cursor[S]) -> Iterator[Met[S]]:
        with at.loops([ceil_div(axis.window, axis.stride) for axis in self.axes]) as steps:
            index, taps, limits = list(at.index[:2]), [], []
            for axis, position, back in zip(self.axes, at.index[2:], steps, strict=True):
                at.fits(axis.size + axis.before, axis.window + axis.stride)
                shifted = at.integer(position + axis.before)
                index.append(window := shifted // axis.stride - back)
                taps.append(tap := shifted % axis.stride + back * axis.stride)
                if not axis.is_partitioned:
                    limits.append([at.is_within(window, axis.pooled), tap < axis.window])
            with at.moved(index, *limits) as there:
                yield Met(there, taps, self._number(taps))

    def divisor(self, at: Cursor[S], count_padding: bool) -> S:
        counts = (a.count(p, count_padding) for a, p in zip(self.axes, at.index[2:], strict=True))
        return at.integer(math.prod(counts))


@dataclass(frozen=True)
class Tabled:
    """Windows that are looked up for each position. Elements are numbered within their map."""

    kind: Kind
    old: Shape
    new: Shape

    def mixes(self, adjoint: bool) -> Sequence[Sequence[Mix]]:
        return tables(self.kind, self.old, self.new, adjoint)

    def longest(self, adjoint: bool) -> int:
        return math.prod(map(widest, self.mixes(adjoint)))

    def _number(self, at: Cursor[S], place: Sequence[int | S]) -> int | S:
        return dot(place, [at.size(stride) for stride in dense_strides(self.old)])

    def first_member(self, at: Cursor[S]) -> int | S:
        return self._number(at, at.starts(self.mixes(False)))

    @contextmanager
    def members(self, at: Cursor[S]) -> Iterator[Met[S]]:
        with at.weighted(self.mixes(False), FLOAT32) as (member, _):
            yield Met(member, (), self._number(at, member.index[2:]))

    @contextmanager
    def holders(self, at: Cursor[S]) -> Iterator[Met[S]]:
        with at.weighted(self.mixes(True), FLOAT32) as (holder, _):
            yield Met(holder, (), self._number(at, at.index[2:]))


def widest(table: Sequence[Mix]) -> int:
    return max(1, *(len(mix.weights) for mix in table))
