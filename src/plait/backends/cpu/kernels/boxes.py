"""Boxes of positions: cutting a tensor into them, and looping over one in vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.pointers import Lanes
from plait.backends.cpu.jit.values import Index
from plait.backends.cpu.kernels.access import Site
from plait.backends.symbols import maximum, minimum, unflatten
from plait.core.layout import Shape, ceil_div, round_up

# The float32 elements in a cache line. They are also whole vectors on every target.
LINE = 16


@dataclass(frozen=True)
class Span:
    """`count` positions from `start` on. `known` lists what a run-time count can be."""

    start: Index
    count: Index
    known: frozenset[int] | None = None

    @property
    def counts(self) -> frozenset[int] | None:
        return frozenset([self.count]) if isinstance(self.count, int) else self.known

    @property
    def from_zero(self) -> Span:
        return Span(0, self.count, self.known)

    @staticmethod
    def block(number: Index, size: Index, extent: Index) -> Span:
        """Block `number` of an axis that is cut every `size` positions."""
        known = None
        if isinstance(size, int):
            if isinstance(extent, int) and size >= extent:
                return Span(0, extent)
            if size == 1 or (isinstance(extent, int) and extent % size == 0):
                return Span(number * size, size)
            lasts = [extent % size] if isinstance(extent, int) else range(1, size)
            known = frozenset([size, *lasts])
        return Span(number * size, minimum(extent - number * size, size), known)

    def piece(self, number: Index, pieces: int, multiple: int = 1) -> Span:
        """One of `pieces` about equal parts. The last ones may be empty."""
        if pieces == 1:
            return self
        assert self.counts is not None
        size = round_up(ceil_div(max(self.counts), pieces), multiple)
        count = minimum(maximum(self.count - number * size, 0), size)
        known = {0, size, *(c % size for c in self.counts)}
        return Span(self.start + number * size, count, frozenset(known))

    def rounded_up(self, multiple: int) -> Span:
        """From 0 to the next multiple, but no further than the longest that it can be."""
        assert self.counts is not None
        most = max(self.counts)
        count = minimum(blocks_in(self.count, multiple) * multiple, most)
        return Span(0, count, frozenset(min(round_up(c, multiple), most) for c in self.counts))

    @contextmanager
    def chunks(self, k: Builder, size: int) -> Iterator[Span]:
        """Loops over pieces of at most `size` positions."""
        counts = self.counts
        if counts and max(counts) <= size:
            yield self
            return
        known = counts and frozenset(n for c in counts for n in (min(c, size), c % size) if n)
        with k.loop(self.count, size) as done:
            count = size if known == frozenset([size]) else minimum(self.count - done, size)
            yield Span(self.start + done, count, known)


Box: TypeAlias = Sequence[Span]


def blocks_in(size: Index, block: Index) -> Index:
    return (size + (block - 1)) // block


def block_counts(shape: Sequence[Index], block: Sequence[Index]) -> list[Index]:
    return [blocks_in(size, step) for size, step in zip(shape, block, strict=True)]


def box_of(number: Index, shape: Sequence[Index], block: Sequence[Index]) -> list[Span]:
    """The box of that number, counted in row-major order."""
    numbers = unflatten(number, block_counts(shape, block))
    return list(map(Span.block, numbers, block, shape))


def even_block(size: int, most: int, multiple: int = 1) -> int:
    """The block size that cuts `size` into about equal pieces, none much larger than `most`."""
    pieces = ceil_div(max(size, 1), round_up(max(most, 1), multiple))
    return max(size, 1) if pieces == 1 else round_up(ceil_div(size, pieces), multiple)


def fill_block(shape: Sequence[int], volume: int, multiple: int = 1) -> Shape:
    """A block of about `volume` positions: whole inner axes, one cut axis, and 1 before that.

    The last axis is cut only at a `multiple`.
    """
    block = list[int]()
    for size in reversed(shape):
        block.append(even_block(size, volume, 1 if block else multiple))
        volume = volume // block[-1] if block[-1] >= size else 1
    return tuple(reversed(block))


def vectors(k: Builder, span: Span, width: int, body: Callable[[Index, Lanes], None]) -> None:
    """Generates `body` for the span's whole vectors, and again for its tail if it may have one."""
    counts, whole = span.counts, span.count // width * width
    if counts is None or max(counts) >= width:
        with k.loop(whole, width) as done:
            body(span.start + done, Lanes.full(width))
    tails = None if counts is None else {count % width for count in counts} - {0}
    if tails != set():
        with k.when(whole < span.count):
            active = tails.pop() if tails and len(tails) == 1 else span.count - whole
            body(span.start + whole, Lanes(width, active))


@contextmanager
def positions(
    k: Builder, box: Box, axes: Sequence[int], index: Sequence[Index] | None = None
) -> Iterator[list[Index]]:
    """Loops over `axes` of the box. The other coordinates are `index`'s, or the box's first."""
    here = [span.start for span in box] if index is None else list(index)
    with k.loops(box[axis].count for axis in axes) as steps:
        for axis, step in zip(axes, steps, strict=True):
            here[axis] = box[axis].start + step
        yield here


def sweep(
    k: Builder,
    box: Box,
    order: Sequence[int],
    width: int,
    body: Callable[[Site], None],
    inner: int | None = None,
) -> None:
    """Visits the box in vectors along the last axis of `order`.

    Axis `inner` is looped inside each vector, so that a gather uses up its cache lines.
    """
    *outer, axis = order
    inside = [inner] if inner in outer else []
    with positions(k, box, [a for a in outer if a != inner]) as index:

        def visit(start: Index, lanes: Lanes) -> None:
            with positions(k, box, inside, index) as here:
                here[axis] = start
                body(Site(here, axis, lanes))

        vectors(k, box[axis], width, visit)
