"""Convolution as one small product for each of the points of a Winograd tile.

Maps are indexed (group, image, positions..., channel) and filters (group, taps..., in, out).
The data gradient is a forward pass with the filter turned round. The filter gradient is the
adjoint: its sum runs over the tiles, and its rows are the input channels.

The terms of a word are neighbouring input channels, or for the filter gradient neighbouring tiles.
They are laid side by side before the transform, which treats all lanes alike.
"""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self, cast

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.conversions import convert
from plait.backends.cpu.jit.multipliers import Multiplier
from plait.backends.cpu.jit.pointers import Lanes, Ptr
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels import core, costs
from plait.backends.cpu.kernels.access import Access, Site, Source, contiguous_axis
from plait.backends.cpu.kernels.blocks import BlockLayout, Walk
from plait.backends.cpu.kernels.boxes import (
    LINE,
    Box,
    Span,
    block_counts,
    blocks_in,
    even_block,
    sweep,
)
from plait.backends.cpu.kernels.scheme import At, Blocks, Cycles, Role, Scheme, Side, Sizes
from plait.backends.cpu.kernels.sink import Sink
from plait.backends.cpu.kernels.tilings import Cut, Tiles
from plait.backends.cpu.kernels.toom_cook import Matrix, transposed
from plait.backends.cpu.kernels.transforms import Load, Store, cell, transform_tile
from plait.backends.cpu.kernels.words import interleaved, sweep_turned, terms_at
from plait.backends.symbols import maximum, minimum
from plait.core.dtypes import FLOAT32, INT32
from plait.core.layout import Shape, ceil_div, round_up, row_major


@dataclass(frozen=True)
class Channels:
    """A convolution's groups, and the channels of each."""

    groups: int
    inputs: int
    outputs: int
    gathers_filter: bool = False  # Whether the filter's output channels are apart in memory.


@dataclass(frozen=True)
class Winograd(Scheme):
    channels: Channels
    tiling: Tiles
    rows: int
    depth: int  # In words.
    columns: int

    @classmethod
    def schemes(
        cls, channels: Channels, tiling: Tiles, target: Target, unit: Multiplier
    ) -> Iterator[Scheme]:
        tile, widths = core.column_blocks(target, unit, channels.outputs)
        tiles = ceil_div(tiling.count, 1 if cls is Forward else unit.terms)
        inputs = ceil_div(channels.inputs, unit.terms if cls is Forward else 1)
        by_tile = {even_block(tiles, n * tile.mr, tile.mr) for n in (2, 4, 6, 8, 12, 16, 24)}
        by_input = {even_block(inputs, n, LINE) for n in (16, 32, 48, 64, 96, 128, 256)}
        heights, depths = (by_tile, by_input) if cls is Forward else (by_input, by_tile)
        for block in itertools.product(sorted(heights), sorted(depths), widths):
            yield cls(target, unit, tile, channels, tiling, *block)

    @property
    def points(self) -> int:
        return self.tiling.points

    @property
    def samples(self) -> int:
        return self.tiling.images

    def with_samples(self, samples: int) -> Self:
        return replace(self, tiling=replace(self.tiling, images=samples))

    def is_open(self, role: Role) -> bool:
        return not self.is_filter(role)

    @property
    def suits_points_apart(self) -> bool:
        """Few channels or narrow words multiply too fast to repay the memory that this takes."""
        fewest = min(self.channels.inputs, self.channels.outputs)
        return self.unit.terms == 1 and fewest >= costs.APART_CHANNELS

    @property
    def width(self) -> int:
        return round_up(self.columns, self.nr)

    @abstractmethod
    def extents(self, samples: Index) -> tuple[Index, Index]:
        """The number of rows, and of words in the sum."""

    @abstractmethod
    def a_strides(self) -> tuple[int, int]:
        """The steps in a staged plane of A from row to row, and from term to term."""

    def planes(self) -> Sizes:
        """The size of one point's matrix. An odd number of lines spreads them over the cache."""
        row, term = self.a_strides()
        a = max(self.rows * row, self.depth * term)
        sizes = a, self.depth * self.width, self.rows * self.width
        return Sizes(*((ceil_div(size, LINE) | 1) * LINE for size in sizes))

    def lines(self, role: Role) -> int:
        by_rows = role == "c" or (role == "a" and self.is_filter("b"))
        return self.rows if by_rows else self.depth

    def describe(self) -> str:
        block = f"{self.rows}x{self.depth * self.unit.terms}x{self.columns}"
        return f"Winograd {self.tiling}, blocks of {block}"

    def _flops_of(self, products: int) -> int:
        return 2 * products * self.channels.groups * self.channels.inputs * self.channels.outputs

    def flops(self) -> int:
        return self._flops_of(self.points * self.tiling.count)

    def blocks_for(self, samples: Index) -> Blocks[Index]:
        sizes = *self.extents(samples), self.channels.outputs
        counts = block_counts(sizes, (self.rows, self.depth, self.columns))
        return Blocks(self.channels.groups, *counts)

    def sizes(self) -> Sizes:
        return Sizes(*(plane * self.points for plane in self.planes()))

    def spans(self, at: At) -> tuple[Span, Span, Span]:
        rows, depth = self.extents(at.samples)
        return (
            Span.block(at.row, self.rows, rows),
            Span.block(at.sum, self.depth, depth),
            Span.block(at.column, self.columns, self.channels.outputs),
        )

    def layout(self, at: At) -> BlockLayout:
        (rows, terms, columns), (row, term) = self.spans(at), self.a_strides()
        offsets, walks = range(0, self.rows * row, row), [Walk(terms, term, 1)]
        panel = self.depth * self.nr
        return BlockLayout(self.unit, self.tile, rows, offsets, walks, columns, panel, self.width)

    @abstractmethod
    def is_filter(self, role: Role) -> bool: ...

    def filter_box(self, at: At, inputs: Span, outputs: Span) -> list[Span]:
        return [Span(at.batch, 1), *(Span(0, n) for n in self.tiling.taps), inputs, outputs]

    @contextmanager
    def footprint(self, k: Builder, role: Role, at: At) -> Iterator[tuple[Box, list[int] | None]]:
        """A tile of the input stands for its last positions, which no earlier tile has."""
        rows, words, outputs = self.spans(at)
        first, each = words.start * self.unit.terms, self.unit.terms
        terms = Span(first, words.count * each)
        tiles, inputs = (rows, terms) if self.is_filter("b") else (terms, rows)
        if self.is_filter(role):
            yield self.filter_box(at, inputs, outputs), None
            return
        with k.loop(tiles.count) as n:
            image, numbers = self.tiling.corner(tiles.start + n)
            box, steps = [Span(at.batch, 1), Span(image, 1)], [1, 1]
            for cut, number in zip(self.tiling.cuts, numbers, strict=True):
                start, count, step = cut.first_output(number), cut.m, cut.line.gap
                if role == "a":
                    count, step = min(cut.m * cut.line.step, cut.reach), cut.line.dilation
                    start = start * cut.line.stride + cut.line.first + (cut.reach - count) * step
                box.append(Span(start, count))
                steps.append(step)
            yield [*box, inputs if role == "a" else outputs], [*steps, 1]

    def multiply_cycles(self) -> float:
        (rows, depth), n = cast(tuple[int, int], self.extents(self.samples)), self.blocks()
        last = rows % self.rows
        if self.is_open("c") and self.samples > 1:
            last = min(round_up(last, self.tile.mr), self.rows)
        panel = sum(
            count * core.cycles(self.unit, self.tile, height, depth / n.sums, self.width // self.nr)
            for count, height in ((rows // self.rows, self.rows), (1, last))
        )
        return n.batch * self.points * n.sums * ceil_div(self.channels.outputs, self.nr) * panel

    def transform_cycles(self, count: int, channels: int, block: int, sides: Shape) -> float:
        """For `count` tiles, between their points and tiles of that many `sides`."""
        tiling, vectors = self.tiling, ceil_div(channels, self.target.lanes(FLOAT32))
        rates = costs.rates(self.target)
        new = [cut.m * cut.line.step for cut in tiling.cuts] if sides is tiling.reach else sides
        each = math.prod(new) * self.target.vector_bytes / self.unit.terms
        each, size, lines = each * costs.FAR_CYCLES_PER_BYTE, math.prod(sides), 0
        for side, points in zip(sides, tiling.shape, strict=True):
            if points > 1:
                lines, size = lines + size // side, size // side * points
                each += size * (rates.point_cycles + rates.term_cycles * min(side, points))
        starts = ceil_div(channels, block) * costs.TRANSFORM_ROW_CYCLES * lines
        return self.channels.groups * count * (vectors * each + starts)

    def loader(
        self, k: Builder, side: Side, source: Source, at: At, tile: Index, terms: int
    ) -> Load:
        """Reads a tile of the input for A, or of dy for B. Lanes have `terms` channels each."""
        (image, numbers), inputs = self.tiling.corner(tile), self.channels.inputs
        axes = []
        for cut, number in zip(self.tiling.cuts, numbers, strict=True):
            line, starts = cut.line, [cut.first_output(n) for n in (number, 0, cut.count - 1)]
            if side == "a":
                starts = [start * line.stride + line.first for start in starts]
                axes.append((starts, line.dilation, cut.reach, line.size))
            else:
                axes.append((starts, line.gap, cut.m, line.positions))

        def load(place: Sequence[Index], c: Index, lanes: Lanes) -> Val:
            index, keep = [], k.const(-1, INT32)
            for n, ((start, least, most), step, count, size) in zip(place, axes, strict=True):
                i, (low, high) = start + n * step, (n, n) if isinstance(n, int) else (0, count - 1)
                if least + low * step < 0 or most + high * step >= size:
                    inside = minimum(maximum(i, 0), size - 1)
                    keep, i = k.index(inside).eq(i).where(keep, 0), inside
                index.append(i)
            along = len(index) + 2
            site = Site([at.batch, image, *index, c * terms], along, lanes, terms)
            left = inputs - c * terms if inputs % terms else None
            value = convert(terms_at(k, source, site, terms, along, 1, left), FLOAT32)
            return (value.bits(INT32) & keep).bits(FLOAT32)

        return load

    def spread_inputs(self, k: Builder, load: Load, at: At, inputs: Span, line: Ptr) -> None:
        """Stages one row or word of each plane of A, from `line` on."""
        plane, matrices = self.planes().a, [cut.matrices.bt for cut in self.tiling.cuts]

        def store(place: Sequence[Index], c: Index, value: Val) -> None:
            there = cell(line, place, self.tiling.shape, plane, c - inputs.start)
            _put(at, there, max(self.a_strides()), self.unit.left_words(value))

        transform_tile(k, matrices, inputs, load, store, self.unit.terms)

    def into_b(self, at: At, b: Ptr, word: Index, columns: Span) -> Store:
        plane, nr = self.planes().b, self.nr

        def store(place: Sequence[Index], c: Index, value: Val) -> None:
            column = c - columns.start
            within = (column // nr * self.depth + word) * nr + column % nr
            there = cell(b, place, self.tiling.shape, plane, within)
            _put(at, there, nr, self.unit.right_words(value))

        return store

    def gather_row(
        self, k: Builder, matrices: Sequence[Matrix], at: At, c: Ptr, row: Index, columns: Span
    ) -> Callable[[Sequence[Index], Site], list[Val]]:
        """Transforms one row of C back, and returns the reader of the small tile that it gives."""
        shape, plane, pitch = tuple(map(len, matrices)), self.planes().c, self.width
        result, line = k.scratch(math.prod(shape) * pitch, FLOAT32), c + row * pitch
        whole = Lanes.full(k.target.lanes(FLOAT32))

        def load(place: Sequence[Index], column: Index, _: Lanes) -> Val:
            there = cell(line, place, self.tiling.shape, plane, column)
            _fetch_ahead(at, there, pitch)
            return there.load(whole)

        def store(place: Sequence[Index], column: Index, value: Val) -> None:
            cell(result, place, shape, pitch, column).store(value)

        transform_tile(k, matrices, columns.from_zero, load, store)
        return lambda place, site: [
            cell(result, place, shape, pitch, site.index[-1] - columns.start).load(site.lanes)
        ]


def _put(at: At, there: Ptr, step: int, words: Val) -> None:
    if at.is_uncached:
        there.store_uncached(words)
    else:
        _fetch_ahead(at, there, step)
        there.store(words)


def _fetch_ahead(at: At, there: Ptr, step: int) -> None:
    """Each point's plane is a stream of its own, and hardware does not follow that many."""
    if at.is_shared:
        (there + step).prefetch()


class Forward(Winograd):
    """Rows are tiles, and the sum runs over the input channels."""

    def extents(self, samples: Index) -> tuple[Index, Index]:
        return samples * self.tiling.per_image, ceil_div(self.channels.inputs, self.unit.terms)

    def is_filter(self, role: Role) -> bool:
        return role == "b"

    def a_strides(self) -> tuple[int, int]:
        return round_up(self.depth, LINE), 1

    def cycles(self) -> Cycles:
        own, tiling = self.channels, self.tiling
        b = self.transform_cycles(own.inputs, own.outputs, self.columns, tiling.taps)
        if own.gathers_filter:
            b += self._flops_of(math.prod(tiling.taps)) / 2 * costs.GATHER_CYCLES
        depth = self.depth * self.unit.terms
        return Cycles(
            self.transform_cycles(tiling.count, own.inputs, depth, tiling.reach),
            b,
            self.multiply_cycles(),
            self.transform_cycles(tiling.count, own.outputs, self.columns, tiling.m),
        )

    def stage_a(self, k: Builder, source: Source, at: At, a: Ptr) -> None:
        tiles, inputs, _ = self.spans(at)
        own = tiles.piece(*at.piece)
        with k.loop(own.count) as n:
            load = self.loader(k, "a", source, at, own.start + n, self.unit.terms)
            line = a + (own.start + n - tiles.start) * self.a_strides()[0]
            self.spread_inputs(k, load, at, inputs, line)

    def stage_b(self, k: Builder, source: Source, at: At, b: Ptr) -> None:
        (_, inputs, outputs), terms, taps = self.spans(at), self.unit.terms, self.tiling.taps
        lanes, pitch, along = k.target.lanes(self.dtype), self.width, len(taps) + 1
        # A line's worth of words is copied first, in whatever order reads the filter best.
        copy, order = k.scratch(LINE * math.prod(taps) * pitch, self.dtype), row_major(along + 2)
        with inputs.piece(*at.piece).chunks(k, LINE) as chunk:

            def place(index: Sequence[Index]) -> Ptr:
                _, *tap, i, o = index
                return cell(copy, [i - chunk.start, *tap], (LINE, *taps), pitch, o - outputs.start)

            def words(site: Site) -> Val:
                *others, i, o = site.index
                step, count = terms if site.axis == along else 1, self.channels.inputs
                there = Site([*others, i * terms, o], site.axis, site.lanes, step)
                left = count - i * terms if count % terms else None
                return self.unit.right_words(terms_at(k, source, there, terms, along, 1, left))

            box = self.filter_box(at, chunk, outputs)
            if (across := contiguous_axis(source.reads, along + 1)) == along:
                sweep_turned(k, box, order, along, self.dtype, words, place)
            else:
                sweep(k, box, order, lanes, lambda at: place(at.index).store(words(at)), across)
            with k.loop(chunk.count) as i:

                def load(tap: Sequence[Index], o: Index, _: Lanes) -> Val:
                    loaded = place([0, *tap, chunk.start + i, o]).load(Lanes.full(lanes))
                    return convert(loaded.bits(self.unit.types[1]), FLOAT32)

                store = self.into_b(at, b, chunk.start - inputs.start + i, outputs)
                matrices = [cut.matrices.g for cut in self.tiling.cuts]
                transform_tile(k, matrices, outputs, load, store, terms)

    def drain(self, k: Builder, sink: Sink, at: At, c: Ptr, part: Index) -> None:
        (tiles, _, outputs), cuts = self.spans(at), self.tiling.cuts
        order, sink = row_major(2 * len(cuts) + 3), sink.through(self._in_phases)
        sink.open(k, [Span(at.batch, 1), *[Span(0, 1)] * (len(order) - 2), outputs], order, part)
        own, matrices = tiles.piece(*at.piece), [cut.matrices.at for cut in cuts]
        with k.loop(own.count) as n:
            read = self.gather_row(k, matrices, at, c, own.start + n - tiles.start, outputs)
            image, numbers = self.tiling.corner(own.start + n)
            spans = itertools.chain(*map(Cut.outputs, cuts, numbers))
            box = [Span(at.batch, 1), Span(image, 1), *spans, outputs]

            def results(site: Site) -> list[Val]:
                return read([site.index[axis] - box[axis].start for axis in order[3::2]], site)

            sink.drain(k, box, order, results, part)

    def _in_phases(self, access: Access) -> Access:
        """Each axis of the map becomes two: a dilated filter's phase, and the position in that."""
        group, image, *places, channel = access.strides
        steps = zip(places, self.tiling.cuts, strict=True)
        split = (cast(int, stride) * n for stride, cut in steps for n in (1, cut.line.gap))
        return replace(access, strides=(group, image, *split, channel))


class FilterGradient(Winograd):
    """Rows are input channels, and the sum runs over the tiles."""

    def extents(self, samples: Index) -> tuple[Index, Index]:
        return self.channels.inputs, blocks_in(samples * self.tiling.per_image, self.unit.terms)

    def is_filter(self, role: Role) -> bool:
        return role == "c"

    def a_strides(self) -> tuple[int, int]:
        return 1, (ceil_div(self.rows, LINE) | 1) * LINE

    def cycles(self) -> Cycles:
        own, tiling = self.channels, self.tiling
        return Cycles(
            self.transform_cycles(tiling.count, own.inputs, self.rows, tiling.reach),
            self.transform_cycles(tiling.count, own.outputs, self.columns, tiling.m),
            self.multiply_cycles(),
            self.transform_cycles(own.inputs, own.outputs, self.columns, tiling.taps),
        )

    def _word_loader(self, k: Builder, side: Side, source: Source, at: At, word: Index) -> Load:
        """Reads the tiles of one word side by side. A tile past the last one is 0."""
        terms, last = self.unit.terms, at.samples * self.tiling.per_image - 1
        tiles = [word * terms + n for n in range(terms)]
        loads = [self.loader(k, side, source, at, minimum(tile, last), 1) for tile in tiles]

        def load(place: Sequence[Index], c: Index, lanes: Lanes) -> Val:
            values = [own(place, c, lanes) for own in loads]
            if self.tiling.per_image % terms:
                values[-1] = (k.index(tiles[-1]) <= last).where(values[-1], 0.0)
            return interleaved(values)

        return load

    def stage_a(self, k: Builder, source: Source, at: At, a: Ptr) -> None:
        inputs, words, _ = self.spans(at)
        own = words.piece(*at.piece)
        with k.loop(own.count) as n:
            load = self._word_loader(k, "a", source, at, own.start + n)
            line = a + (own.start + n - words.start) * self.a_strides()[1]
            self.spread_inputs(k, load, at, inputs, line)

    def stage_b(self, k: Builder, source: Source, at: At, b: Ptr) -> None:
        _, words, outputs = self.spans(at)
        own = words.piece(*at.piece)
        matrices = [transposed(cut.matrices.at) for cut in self.tiling.cuts]
        with k.loop(own.count) as n:
            load = self._word_loader(k, "b", source, at, own.start + n)
            store = self.into_b(at, b, own.start + n - words.start, outputs)
            transform_tile(k, matrices, outputs, load, store, self.unit.terms)

    def drain(self, k: Builder, sink: Sink, at: At, c: Ptr, part: Index) -> None:
        inputs, _, outputs = self.spans(at)
        matrices = [transposed(cut.matrices.g) for cut in self.tiling.cuts]
        own = inputs.piece(*at.piece)
        with k.loop(own.count) as n:
            read = self.gather_row(k, matrices, at, c, own.start + n - inputs.start, outputs)
            box = self.filter_box(at, Span(own.start + n, 1), outputs)
            order = row_major(len(box))
            sink.drain(k, box, order, lambda site: read(site.index[1:-2], site), part)
