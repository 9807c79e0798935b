"""Fetching what a product stages or drains next, while it multiplies.

Staging and draining wait for main memory, while multiplying leaves it idle. So the cache lines that
are needed next are listed first, and each turn of the core's innermost loop prefetches a few.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from plait.backends.cpu.jit.builder import Builder, Variable
from plait.backends.cpu.jit.pointers import Ptr
from plait.backends.cpu.jit.values import Index
from plait.backends.cpu.kernels.access import Access, resolve
from plait.backends.cpu.kernels.boxes import Box, positions
from plait.backends.symbols import dot, is_constant, minimum
from plait.core.arrays import CACHE_LINE
from plait.core.dtypes import INT64, in_memory
from plait.core.layout import Strides, ceil_div
from plait.graph.tensors import Tensor

# Smaller tensors are likely to be in a cache already.
LEAST_BYTES = 1 << 19
# A turn has at least this many multiply-adds for each prefetch. More prefetches would stall it.
_WORK_PER_LINE = 32
_WIDTH = 8  # The addresses that are listed at once.


def is_fetchable(t: Tensor) -> bool:
    return t.is_streamed and 1 in t.strides


class Lookahead:
    """The list of one block's multiplying. Lines beyond its room are left out."""

    def __init__(
        self, k: Builder, nbytes: int, tiles: int, turns: int, work: int, repeats: int
    ) -> None:
        """For about `nbytes`. Each of `tiles` has up to `turns`, of `work` multiply-adds each.

        The tiles are those of `repeats` products.
        """
        wanted = ceil_div(nbytes, CACHE_LINE * tiles * turns)
        self._k, self._rate = k, min(wanted, ceil_div(work, _WORK_PER_LINE))
        self._room = min(self._rate * tiles * turns, 2 * nbytes // CACHE_LINE)
        self._slack, self._turns = self._rate * turns, tiles * turns // repeats
        self._followed: list[tuple[Variable, int]] = []
        self._lines = k.scratch(self._room + self._slack + _WIDTH, INT64)
        self._listed, self._fetched = k.variable(0), k.variable(0)

    def add(self, start: Ptr, count: Index) -> None:
        """Lists the lines of `count` elements."""
        k, listed = self._k, self._listed.value
        end = start.address % CACHE_LINE + count * start.dtype.itemsize
        taken = minimum((end + CACHE_LINE - 1) // CACHE_LINE, self._room - listed)
        first = k.vector(range(0, _WIDTH * CACHE_LINE, CACHE_LINE), INT64) + start.address
        with k.loop(taken, _WIDTH) as n:
            (self._lines + listed + n).store(first + n * CACHE_LINE)
        self._listed.value = listed + taken

    def add_box(
        self, access: Access, box: Box, steps: Sequence[int] | None = None, part: Index = 0
    ) -> None:
        """Lists a box of a tensor. `steps` are the distances between the box's positions."""
        apart, strides = resolve(self._k, access.part_stride), cast(Strides, access.strides)
        moves = [s * step for s, step in zip(strides, steps or [1] * len(box), strict=True)]
        axes = [a for a, span in enumerate(box) if moves[a] and not is_constant(span.count, 1)]
        axes.sort(key=lambda axis: -abs(moves[axis]))
        run: Index = 1
        while axes and isinstance(run, int) and moves[axes[-1]] == run:
            run *= box[axes.pop()].count
        if is_constant(run, 1) or access.is_positions:
            return
        first = self._k.pointer(access.arg, in_memory(access.dtype)) + part * apart
        first += dot([span.start for span in box], strides)
        with positions(self._k, [span.from_zero for span in box], axes) as index:
            self.add(first + dot(index, moves), run)

    def close(self) -> None:
        """Turns that come after the list's end prefetch a line that is in cache."""
        with self._k.loop(self._slack, _WIDTH) as n:
            (self._lines + self._listed.value + n).store(self._lines.address.splat(_WIDTH))

    def follow(self, start: Ptr, count: int) -> None:
        """Also fetches `count` elements, at an even pace over the next product."""
        step = ceil_div(count * start.dtype.itemsize, self._turns)
        self._followed.append((self._k.variable(start.address), step))

    def begin_tile(self) -> None:
        self._fetched.value = minimum(self._fetched.value, self._listed.value)

    def turn(self) -> None:
        for n in range(self._rate):
            self._k.at(self._lines[self._fetched.value + n]).prefetch(level=2)
        self._fetched.value += self._rate
        for address, step in self._followed:
            for n in range(0, step, CACHE_LINE):
                (self._k.at(address.value) + n).prefetch(level=2)
            address.value += step
