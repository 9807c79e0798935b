"""Direct products: one generator for matmul and for every pass of convolution.

A problem is a nest of loops, each over a batch, row or sum axis, or over the one column axis:

    C[batch, rows, column] = sum of A[coordinates] * B[batch, sums, column]

Each coordinate of A is a weighted sum of loop indices, and A is 0 outside its bounds. That
covers taps, strides, dilation, padding and groups in any number of dimensions. A block of A is
staged as the zero-padded patch that it reads, in its own memory order, and never unfolded.

For a multiplier whose words hold several terms, one axis of the sum is *packed*: it counts words.
Without such a multiplier, 8-bit data is staged as float32, in which a block's sum is exact, and
blocks are added in int32.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from plait.backends.contractions import Contraction
from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.multipliers import Multiplier, multiplier_for, plain_multiplier
from plait.backends.cpu.jit.pointers import Ptr
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels import core, costs
from plait.backends.cpu.kernels.access import Site, Source, contiguous_axis
from plait.backends.cpu.kernels.blocks import BlockLayout, Walk
from plait.backends.cpu.kernels.boxes import (
    LINE,
    Box,
    Span,
    block_counts,
    blocks_in,
    box_of,
    fill_block,
    positions,
    sweep,
)
from plait.backends.cpu.kernels.scheme import At, Blocks, Cycles, Role, Scheme, Sizes
from plait.backends.cpu.kernels.sink import Sink
from plait.backends.cpu.kernels.words import sweep_turned, terms_at
from plait.backends.symbols import dot, maximum, minimum
from plait.core.arrays import CACHE_LINE
from plait.core.dtypes import BYTES, INT32, DType
from plait.core.layout import Order, Shape, ceil_div, round_up, with_size

# The most products of two bytes whose sum is exact in float32.
_EXACT_TERMS = 2**24 // (255 * 128)
# In elements. Wide strides and dilation can make a block of A far larger than its data.
_LARGEST_PATCH = 1 << 22
# Blocks are tried at about these numbers of rows, and of terms of the sum.
_ROWS, _DEPTHS = (12, 24, 48, 96, 192, 384, 768), (64, 144, 288, 576)


@dataclass(frozen=True)
class Nest(Contraction):
    """A contraction with its tensors' layouts. A block fills the last axes of rows and sums first.

    The orders list the axes as they lie in memory: A's own, and the loop axes of B and of C.
    """

    a_order: Order
    b_order: Order
    c_order: Order
    open_axis: int  # No coordinate of A has both this axis and another.
    packed: int | None = None
    length: int = 0  # The terms along the packed axis.

    def with_samples(self, samples: int, terms: int = 1) -> Nest:
        axis, is_packed = self.open_axis, self.open_axis == self.packed
        sizes = with_size(self.sizes, axis, ceil_div(samples, terms) if is_packed else samples)
        coordinates = tuple(
            own._replace(size=samples) if axis in dict(own.weights) else own
            for own in self.coordinates
        )
        length = samples if is_packed else self.length
        return replace(self, sizes=sizes, coordinates=coordinates, length=length)

    def coordinate_of(self, axis: int) -> int:
        return next(n for n, own in enumerate(self.coordinates) if axis in dict(own.weights))

    def in_words(self, terms: int) -> Nest | None:
        """Packed along the axis that wastes least, and among equals the innermost one in A."""

        def can_pack(axis: int) -> bool:
            """A word must not reach into padding, and a short one must serve no other position."""
            own = self.coordinates[self.coordinate_of(axis)]
            others = (a for a, _ in own.weights if a != axis and a not in self.batch)
            is_alone = all(self.sizes[other] == 1 for other in others)
            return not self.is_padded(own) and (is_alone or self.sizes[axis] % terms == 0)

        def waste(axis: int) -> tuple[float, int]:
            size = self.sizes[axis]
            return round_up(size, terms) / size, -self.a_order.index(self.coordinate_of(axis))

        axis = min(filter(can_pack, self.sums), key=waste, default=None)
        if axis is None or self.is_depthwise:
            return None
        sizes = tuple(ceil_div(n, terms) if a == axis else n for a, n in enumerate(self.sizes))
        coordinates = tuple(
            own._replace(weights=tuple((a, w * terms if a == axis else w) for a, w in own.weights))
            for own in self.coordinates
        )
        length = self.sizes[axis]
        return replace(self, sizes=sizes, coordinates=coordinates, packed=axis, length=length)


class _Patch(NamedTuple):
    """The layout of a staged block of A. All but `loop_strides` are by A's own axes."""

    steps: list[int]  # How far apart in A its positions are.
    extents: list[int]
    strides: list[int]
    order: Order
    size: int
    loop_strides: list[int]


def direct_schemes(nest: Nest, target: Target, dtype: DType) -> Iterator[Scheme]:
    """For an A of `dtype`. The plain multiplier is tried unless a better one's words are full."""
    unit = multiplier_for(target, dtype)
    if unit.terms > 1 and (packed := nest.in_words(unit.terms)):
        yield from _schemes(packed, target, unit, dtype)
        if packed.length >= 2 * unit.terms and not unit.is_tiled:
            return
    yield from _schemes(nest, target, plain_multiplier(dtype), dtype)


def _schemes(nest: Nest, target: Target, unit: Multiplier, dtype: DType) -> Iterator[Scheme]:
    def blocks(axes: Sequence[int], volumes: Sequence[int], multiple: int) -> list[Shape]:
        sizes = [nest.sizes[axis] for axis in axes]
        return list(dict.fromkeys(fill_block(sizes, volume, multiple) for volume in volumes))

    tile, widths = core.column_blocks(target, unit, nest.sizes[nest.column])

    def scheme_of(rows: Shape, sums: Shape, width: int) -> Direct:
        axes = (*nest.rows, *nest.sums, nest.column)
        chosen = dict(zip(axes, (*rows, *sums, width), strict=True))
        block = tuple(chosen.get(axis, 1) for axis in range(len(nest.sizes)))
        return Direct(target, unit, tile, nest, block, dtype)

    heights, depths = blocks(nest.rows, _ROWS, 1), blocks(nest.sums, _DEPTHS, LINE)
    for rows, sums, width in itertools.product(heights, depths, widths):
        scheme = scheme_of(rows, sums, width)
        is_inexact = dtype in BYTES and unit.terms == 1 and math.prod(sums) > _EXACT_TERMS
        if scheme.patch.size < _LARGEST_PATCH and not is_inexact:
            yield scheme
    # Single positions always fit, however far apart strides and dilation put them.
    yield scheme_of((1,) * len(nest.rows), (1,) * len(nest.sums), widths[0])


@dataclass(frozen=True)
class Direct(Scheme):
    nest: Nest
    block: Shape
    given: DType  # The type of A's elements.

    @property
    def result_type(self) -> DType:
        return INT32 if self.given in BYTES else self.unit.total

    @property
    def columns_share_a(self) -> bool:
        return not self.nest.is_depthwise

    @property
    def samples(self) -> int:
        nest = self.nest
        return nest.length if nest.open_axis == nest.packed else nest.sizes[nest.open_axis]

    def with_samples(self, samples: int) -> Self:
        return replace(self, nest=self.nest.with_samples(samples, self.unit.terms))

    def is_open(self, role: Role) -> bool:
        nest = self.nest
        return nest.open_axis not in {"a": [nest.column], "b": nest.rows, "c": nest.sums}[role]

    @functools.cached_property
    def patch(self) -> _Patch:
        steps, extents = [], []
        for coordinate in self.nest.coordinates:
            moving = [(a, w) for a, w in coordinate.weights if self.block[a] > 1]
            steps.append(math.gcd(*(w for _, w in moving)) or 1)
            extents.append(sum(w // steps[-1] * (self.block[a] - 1) for a, w in moving) + 1)
        order = tuple(sorted(self.nest.a_order, key=lambda axis: extents[axis] > 1))
        strides, size = [0] * len(order), 1
        for axis in reversed(order):
            strides[axis], size = size, _staggered(size * extents[axis])
        loop_strides = [0] * len(self.block)
        for coordinate, step, stride in zip(self.nest.coordinates, steps, strides, strict=True):
            for axis, weight in coordinate.weights:
                loop_strides[axis] += weight // step * stride if self.block[axis] > 1 else 0
        size = round_up(size + max(self.nr, LINE), LINE)
        return _Patch(steps, extents, strides, order, size, loop_strides)

    @property
    def width(self) -> int:
        return round_up(self.block[self.nest.column], self.nr)

    def _volume(self, axes: Sequence[int]) -> int:
        return math.prod(self.block[axis] for axis in axes)

    def _kinds(self, samples: Index) -> Iterator[tuple[Sequence[int], list[Index], list[int]]]:
        """The axes of each kind, with their sizes and their blocks."""
        nest, sizes = self.nest, list[Index](self.nest.sizes)
        is_packed = nest.open_axis == nest.packed
        sizes[nest.open_axis] = blocks_in(samples, self.unit.terms) if is_packed else samples
        for axes in nest.batch, nest.rows, nest.sums, [nest.column]:
            yield axes, [sizes[a] for a in axes], [self.block[a] for a in axes]

    def _flattened(self, axes: Sequence[int]) -> dict[int, int]:
        """The stride of each axis when a block's rows, or its terms, are counted in A's order."""
        strides, stride = {}, 1
        for axis in sorted(axes, key=lambda a: self.patch.loop_strides[a]):
            if self.block[axis] > 1:
                strides[axis], stride = stride, stride * self.block[axis]
        return dict(reversed(strides.items()))

    def lines(self, role: Role) -> int:
        return max(self.block[axis] for axis in self.nest.sums) if role == "b" else 1

    def describe(self) -> str:
        nest, kind = self.nest, "depthwise" if self.nest.is_depthwise else "direct"
        rows, depth = self._volume(nest.rows), self._volume(nest.sums) * self.unit.terms
        return f"{kind}, blocks of {rows}x{depth}x{self.block[nest.column]}"

    def flops(self) -> int:
        nest = self.nest
        return 2 * math.prod(
            nest.length if a == nest.packed else n for a, n in enumerate(nest.sizes)
        )

    def blocks_for(self, samples: Index) -> Blocks[Index]:
        counts = (block_counts(sizes, block) for _, sizes, block in self._kinds(samples))
        return Blocks(*(functools.reduce(operator.mul, own, 1) for own in counts))

    def sizes(self) -> Sizes:
        b = self._volume(self.nest.sums) * self.width
        c = self._volume(self.nest.rows) * _staggered(self.width)
        return Sizes(self.patch.size, round_up(b, LINE), round_up(c, LINE))

    def cycles(self) -> Cycles:
        nest, patch, n, lanes = self.nest, self.patch, self.blocks(), self.target.lanes(self.dtype)
        rows, depth = self._volume(nest.rows), self._volume(nest.sums)
        columns, itemsize = nest.sizes[nest.column], self.dtype.itemsize

        def copy(elements: float, run: int, whole: int, gathers: bool) -> float:
            per_vector = lanes * costs.GATHER_CYCLES if gathers else costs.VECTOR_CYCLES
            per_run = costs.RUN_CYCLES + ceil_div(run, lanes) * per_vector
            per_run += costs.JUMP_CYCLES * (run < whole)
            memory = round_up(run * itemsize, CACHE_LINE) * costs.FAR_CYCLES_PER_BYTE
            return elements / run * (per_run + memory)

        inner = patch.order[-1]
        is_along = nest.packed is not None and nest.coordinate_of(nest.packed) == inner
        each = self.unit.terms if is_along else 1
        whole, gathers = ceil_div(nest.coordinates[inner].size, each), patch.steps[inner] > each
        a = copy(math.prod(patch.extents), patch.extents[inner], whole, gathers)
        a += costs.PATCH_CYCLES
        run = self.block[nest.column]
        b = copy(depth * columns, run, columns, nest.b_order[-1] != nest.column)
        drain = copy(rows * columns, run, columns, nest.c_order[-1] != nest.column)
        drain += columns * costs.PART_CYCLES
        panel = core.cycles(self.unit, self.tile, rows, depth, self.width // self.nr)
        if depth * self.nr * itemsize > self.target.l1_bytes * costs.L1_SHARE:
            panel *= costs.L1_MISS_FACTOR
        if sums := self._flattened(nest.sums):
            panel *= 1 + costs.LOOP_START_STEPS / self.block[list(sums)[-1]]
        # The open axis's last block may be nearly empty.
        size, block = nest.sizes[nest.open_axis], self.block[nest.open_axis]
        row_blocks, sum_blocks = (
            count * size / round_up(size, block) if nest.open_axis in axes else count
            for count, axes in ((n.rows, nest.rows), (n.sums, nest.sums))
        )
        return Cycles(
            n.batch * row_blocks * sum_blocks * a,
            n.batch * sum_blocks * b,
            n.batch * row_blocks * sum_blocks * ceil_div(columns, self.nr) * panel,
            n.batch * row_blocks * drain,
        )

    def _box(self, at: At) -> list[Span]:
        box = [Span(0, 1)] * len(self.block)
        for number, (axes, sizes, block) in zip(at[:4], self._kinds(at.samples), strict=True):
            for axis, span in zip(axes, box_of(number, sizes, block), strict=True):
                box[axis] = span
        return box

    def _patch_at(self, at: At) -> tuple[list[Index], list[Span]]:
        """Where in A a block's patch starts, and the box of the patch that is not padding."""
        nest, patch, box = self.nest, self.patch, self._box(at)
        origins, real = [], []
        for coordinate, step in zip(nest.coordinates, patch.steps, strict=True):
            axes, weights = zip(*coordinate.weights, strict=True)
            origin = dot([box[axis].start for axis in axes], weights) + coordinate.offset
            moving = [(box[x], w // step) for x, w in coordinate.weights if self.block[x] > 1]
            span = Span(0, dot([s.count - 1 for s, _ in moving], [w for _, w in moving]) + 1)
            if nest.is_padded(coordinate):
                low = blocks_in(maximum(-origin, 0), step)
                high = blocks_in(maximum(coordinate.size - origin, 0), step)
                span = Span(low, maximum(minimum(high, span.count) - low, 0))
            elif len(moving) == 1:
                span = Span(0, span.count, moving[0][0].counts)
            origins.append(origin)
            real.append(span)
        return origins, real

    @contextmanager
    def footprint(self, k: Builder, role: Role, at: At) -> Iterator[tuple[Box, list[int] | None]]:
        if role != "a":
            yield self._box(at), None
            return
        spans = zip(*self._patch_at(at), self.patch.steps, strict=True)
        yield [Span(o + s.start * step, s.count) for o, s, step in spans], self.patch.steps

    def _terms_left(self, at: At, word: Index) -> Index | None:
        """Those from a word of the packed axis on, if its last word may be short."""
        nest, terms = self.nest, self.unit.terms
        if nest.packed == nest.open_axis:
            return at.samples - word * terms
        return nest.length - word * terms if nest.length % terms else None

    def stage_a(self, k: Builder, source: Source, at: At, a: Ptr) -> None:
        patch, (origins, real) = self.patch, self._patch_at(at)
        nest, terms = self.nest, self.unit.terms
        packed = nest.sums[0] if nest.packed is None else nest.packed
        first, along = self._box(at)[packed].start, nest.coordinate_of(packed)
        gap = dict(nest.coordinates[along].weights)[packed] // terms
        self._zero_padding(k, real, a)

        def copy(site: Site) -> None:
            index = [o + i * s for o, i, s in zip(origins, site.index, patch.steps, strict=True)]
            there = Site(index, site.axis, site.lanes, patch.steps[site.axis])
            left = self._terms_left(at, first + site.index[along])
            words = self.unit.left_words(terms_at(k, source, there, terms, along, gap, left))
            (a + dot(site.index, patch.strides)).store(words, site.lanes)

        sweep(k, real, patch.order, k.target.sweep_lanes(self.dtype), copy)

    def _zero_padding(self, k: Builder, real: Sequence[Span], a: Ptr) -> None:
        """Zeroes the patch outside the `real` box, and maybe a vector more, before the copy."""
        patch, zeros = self.patch, k.const(self.unit.zero(self.given), self.dtype, LINE)
        for depth, axis in enumerate(patch.order):
            if not self.nest.is_padded(self.nest.coordinates[axis]):
                continue
            low = minimum(real[axis].start, patch.extents[axis])
            ends = (0, low), (low + real[axis].count, patch.extents[axis])
            with positions(k, real, patch.order[:depth], [0] * len(real)) as index:
                for start, stop in ends:
                    first = a + (dot(index, patch.strides) + start * patch.strides[axis])
                    with k.loop((stop - start) * patch.strides[axis], LINE) as n:
                        (first + n).store(zeros)

    def stage_b(self, k: Builder, source: Source, at: At, b: Ptr) -> None:
        nest, box, nr, terms = self.nest, self._box(at), self.nr, self.unit.terms
        flat, panel = self._flattened(nest.sums), self._volume(nest.sums) * nr
        packed = nest.sums[0] if nest.packed is None else nest.packed

        def words(site: Site) -> Val:
            index = [i * terms if axis == packed else i for axis, i in enumerate(site.index)]
            there = Site(index, site.axis, site.lanes, terms if site.axis == packed else 1)
            left = self._terms_left(at, site.index[packed])
            return self.unit.right_words(terms_at(k, source, there, terms, packed, 1, left))

        def place(index: Sequence[Index]) -> Ptr:
            local = [i - span.start for i, span in zip(index, box, strict=True)]
            row, column = dot([local[axis] for axis in flat], [*flat.values()]), local[nest.column]
            return b + (column // nr * panel + row * nr + column % nr)

        across, lanes = contiguous_axis(source.reads, nest.column), k.target.lanes(self.dtype)
        order = [*(axis for axis in nest.b_order if axis in nest.sums), nest.column]
        longest, own = max(nest.sums, key=self.block.__getitem__), list(box)
        own[longest] = box[longest].piece(*at.piece, lanes if longest == across else 1)
        if across in nest.sums and self.block[across] >= lanes // 2:
            sweep_turned(k, own, order, across, self.dtype, words, place)
            return
        width = nr if across is None and terms == 1 else lanes
        sweep(k, own, order, width, lambda site: place(site.index).store(words(site)), across)

    def layout(self, at: At) -> BlockLayout:
        nest, box, strides = self.nest, self._box(at), self.patch.loop_strides
        flat = self._flattened(nest.rows)
        offsets = [
            sum(i * strides[axis] for i, axis in zip(index, flat, strict=True))
            for index in itertools.product(*(range(self.block[axis]) for axis in flat))
        ]
        # Only the outermost axis shortens a last block. Other missing rows are made and ignored.
        outer, each = next(((box[a], stride) for a, stride in flat.items()), (Span(0, 1), 1))
        rows = Span(0, outer.count * each, frozenset(n * each for n in outer.counts or ()))
        walks = [Walk(box[x], strides[x], s) for x, s in self._flattened(nest.sums).items()]
        panel, columns = self._volume(nest.sums) * self.nr, box[nest.column]
        rest = _staggered(self.width), nest.is_depthwise, self.unit.zero(self.given)
        return BlockLayout(self.unit, self.tile, rows, offsets, walks, columns, panel, *rest)

    def drain(self, k: Builder, sink: Sink, at: At, c: Ptr, part: Index) -> None:
        nest, box, flat = self.nest, self._box(at), self._flattened(self.nest.rows)
        for axis in nest.sums:
            box[axis] = Span(0, 1)

        def results(site: Site) -> list[Val]:
            local = [i - span.start for i, span in zip(site.index, box, strict=True)]
            row = dot([local[axis] for axis in flat], list(flat.values()))
            return [(c + (row * _staggered(self.width) + local[nest.column])).load(site.lanes)]

        order = [*(axis for axis in nest.c_order if axis in nest.rows), nest.column]
        sink.open(k, box, order, part)
        sink.drain(k, box, order, results, part, self.dtype)


def _staggered(stride: int) -> int:
    """Rows a multiple of 1 KiB apart would crowd into a few sets of the L1 cache."""
    return stride + LINE if stride % 256 == 0 else stride
