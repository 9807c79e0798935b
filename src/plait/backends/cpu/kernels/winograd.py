"""3x3 convolution as one small product for each of the points of a Winograd tile.

Maps are indexed (group, image, row, column, channel) and filters (group, row, column, in, out).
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
from dataclasses import dataclass

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.conversions import convert
from plait.backends.cpu.jit.multipliers import Multiplier
from plait.backends.cpu.jit.pointers import Lanes, Ptr
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels import core, costs
from plait.backends.cpu.kernels.access import Site, Source, contiguous_axis
from plait.backends.cpu.kernels.blocks import BlockLayout, Walk
from plait.backends.cpu.kernels.boxes import LINE, Box, Span, even_block, sweep
from plait.backends.cpu.kernels.product import At, Blocks, Cycles, Role, Scheme, Side, Sizes
from plait.backends.cpu.kernels.sink import Sink
from plait.backends.cpu.kernels.transforms import (
    TAPS,
    Load,
    Matrix,
    Store,
    Transforms,
    transform_tile,
    transforms,
    transposed,
)
from plait.backends.cpu.kernels.words import interleaved, sweep_turned, terms_at
from plait.backends.symbols import maximum, minimum, unflatten
from plait.core.dtypes import FLOAT32, INT32
from plait.core.layout import ceil_div, round_up

_ORDER, _FILTER = (0, 1, 2, 3, 4), (TAPS, TAPS)
Pair = tuple[int, int]
# A tile's outputs, by the type that its transformed operands are rounded to. In bfloat16 even 2x4
# tiles miss the type's stated accuracy, on sparse data.
TILES = {"float32": ((2, 2), (4, 4)), "bfloat16": ((2, 2),)}


@dataclass(frozen=True)
class Maps:
    """The sizes of a convolution. Channels are per group; padding may be negative."""

    groups: int
    images: int
    inputs: int
    outputs: int
    input_size: Pair
    output_size: Pair
    padding: Pair
    gathers_filter: bool = False  # Whether the filter's output channels are apart in memory.

    def grid(self, m: Pair) -> tuple[int, ...]:
        """The images, and the rows and columns of the tiles that cover one output map."""
        return self.images, *map(ceil_div, self.output_size, m)


@dataclass(frozen=True)
class Winograd(Scheme):
    maps: Maps
    m: Pair
    rows: int
    depth: int  # In words.
    columns: int

    @classmethod
    def schemes(
        cls, maps: Maps, target: Target, unit: Multiplier, sizes: Sequence[Pair]
    ) -> Iterator[Scheme]:
        tile, widths = core.column_blocks(target, unit, maps.outputs)
        for m in sizes:
            tiles = ceil_div(math.prod(maps.grid(m)), 1 if cls is Forward else unit.terms)
            inputs = ceil_div(maps.inputs, unit.terms if cls is Forward else 1)
            by_tile = {even_block(tiles, n * tile.mr, tile.mr) for n in (2, 4, 6, 8, 12, 16, 24)}
            by_input = {even_block(inputs, n, LINE) for n in (16, 32, 48, 64, 96, 128, 256)}
            heights, depths = (by_tile, by_input) if cls is Forward else (by_input, by_tile)
            for block in itertools.product(sorted(heights), sorted(depths), widths):
                yield cls(target, unit, tile, maps, m, *block)

    @property
    def n(self) -> Pair:
        return self.m[0] + TAPS - 1, self.m[1] + TAPS - 1

    @property
    def matrices(self) -> list[Transforms]:
        return list(map(transforms, self.m))

    @property
    def points(self) -> int:
        return math.prod(self.n)

    @property
    def tiles(self) -> int:
        return math.prod(self.maps.grid(self.m))

    @property
    def width(self) -> int:
        return round_up(self.columns, self.nr)

    @abstractmethod
    def extents(self) -> tuple[int, int]:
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

    def describe(self) -> str:
        side, block = (
            "x".join(map(str, self.m)),
            f"{self.rows}x{self.depth * self.unit.terms}x{self.columns}",
        )
        return f"Winograd F({side}, 3x3), blocks of {block}"

    def flops(self) -> int:
        maps = self.maps
        pairs = maps.groups * maps.inputs * maps.outputs
        return 2 * TAPS**2 * pairs * maps.images * math.prod(maps.output_size)

    def flops_saved(self) -> int:
        maps = self.maps
        return (
            self.flops() - 2 * self.points * self.tiles * maps.groups * maps.inputs * maps.outputs
        )

    def blocks(self) -> Blocks:
        sizes = *self.extents(), self.maps.outputs
        counts = map(ceil_div, sizes, (self.rows, self.depth, self.columns))
        return Blocks(self.maps.groups, *counts)

    def sizes(self) -> Sizes:
        return Sizes(*(plane * self.points for plane in self.planes()))

    def spans(self, at: At) -> tuple[Span, Span, Span]:
        rows, depth = self.extents()
        return (
            Span.block(at.row, self.rows, rows),
            Span.block(at.sum, self.depth, depth),
            Span.block(at.column, self.columns, self.maps.outputs),
        )

    def layout(self, at: At) -> BlockLayout:
        (rows, terms, columns), (row, term) = self.spans(at), self.a_strides()
        offsets, walks = range(0, self.rows * row, row), [Walk(terms, term, 1)]
        panel = self.depth * self.nr
        return BlockLayout(self.unit, self.tile, rows, offsets, walks, columns, panel, self.width)

    @abstractmethod
    def is_filter(self, role: Role) -> bool: ...

    @contextmanager
    def footprint(self, k: Builder, role: Role, at: At) -> Iterator[tuple[Box, None]]:
        """A tile of the input stands for its last m rows and columns, which no earlier tile has."""
        rows, words, outputs = self.spans(at)
        first, each = words.start * self.unit.terms, self.unit.terms
        terms = Span(first, words.count * each)
        tiles, inputs = (rows, terms) if self.is_filter("b") else (terms, rows)
        group, maps = Span(at.batch, 1), self.maps
        if self.is_filter(role):
            yield [group, Span(0, TAPS), Span(0, TAPS), inputs, outputs], None
            return
        shifts = [TAPS - 1 - n for n in maps.padding] if role == "a" else [0, 0]
        with k.loop(tiles.count) as n:
            image, *corner = unflatten(tiles.start + n, maps.grid(self.m))
            sides = (Span(i * m + by, m) for i, m, by in zip(corner, self.m, shifts, strict=True))
            yield [group, Span(image, 1), *sides, inputs if role == "a" else outputs], None

    def multiply_cycles(self) -> float:
        (rows, depth), n = self.extents(), self.blocks()
        panel = sum(
            count * core.cycles(self.unit, self.tile, height, depth / n.sums, self.width // self.nr)
            for count, height in ((rows // self.rows, self.rows), (1, rows % self.rows))
        )
        return n.batch * self.points * n.sums * ceil_div(self.maps.outputs, self.nr) * panel

    def transform_cycles(self, count: int, channels: int, block: int, sides: Pair) -> float:
        """For `count` tiles, between their points and as many elements far in memory as `sides`."""
        vectors, (height, width) = ceil_div(channels, self.target.lanes(FLOAT32)), self.n
        nbytes = math.prod(map(min, sides, self.m)) * self.target.vector_bytes / self.unit.terms
        halfway = (height * sides[1] + width * sides[0]) / 2
        each = costs.POINT_CYCLES * (self.points + halfway) + nbytes * costs.FAR_CYCLES_PER_BYTE
        starts = ceil_div(channels, block) * costs.TRANSFORM_ROW_CYCLES * (height + width) / 2
        return self.maps.groups * count * (vectors * each + starts)

    def loader(
        self, k: Builder, side: Side, source: Source, at: At, tile: Index, terms: int
    ) -> Load:
        """Reads a tile of the input for A, or of dy for B. Lanes have `terms` channels each."""
        maps, grid = self.maps, self.maps.grid(self.m)
        size, padding, sides = maps.input_size, maps.padding, self.n
        if side == "b":
            size, padding, sides = maps.output_size, (0, 0), self.m
        image, *corner = unflatten(tile, grid)

        def load(r: int, s: Index, c: Index, lanes: Lanes) -> Val:
            place, keep = [], k.const(-1, INT32)
            for axis, offset in enumerate((r, s)):
                i = corner[axis] * self.m[axis] + offset - padding[axis]
                last = (grid[1 + axis] - 1) * self.m[axis] - padding[axis]
                reach = (r, r) if axis == 0 else (0, sides[1] - 1)
                if reach[0] < padding[axis] or last + reach[1] >= size[axis]:
                    inside = minimum(maximum(i, 0), size[axis] - 1)
                    keep, i = k.index(inside).eq(i).where(keep, 0), inside
                place.append(i)
            site = Site([at.batch, image, *place, c * terms], 4, lanes, terms)
            left = maps.inputs - c * terms if maps.inputs % terms else None
            value = convert(terms_at(k, source, site, terms, 4, 1, left), FLOAT32)
            return (value.bits(INT32) & keep).bits(FLOAT32)

        return load

    def spread_inputs(self, k: Builder, load: Load, inputs: Span, line: Ptr) -> None:
        """Stages one row or word of each plane of A, from `line` on."""
        plane, matrices = self.planes().a, [own.bt for own in self.matrices]

        def store(r: Index, s: int, c: Index, value: Val) -> None:
            place = line + (r * self.n[1] * plane + c - inputs.start) + s * plane
            place.store(self.unit.left_words(value))

        transform_tile(k, matrices, inputs, load, store, self.unit.terms)

    def into_b(self, b: Ptr, word: Index, columns: Span) -> Store:
        plane, nr = self.planes().b, self.nr

        def store(r: Index, s: int, c: Index, value: Val) -> None:
            column = c - columns.start
            place = (column // nr * self.depth + word) * nr + column % nr
            (b + (r * self.n[1] * plane + place) + s * plane).store(self.unit.right_words(value))

        return store

    def gather_row(
        self, k: Builder, matrices: Sequence[Matrix], c: Ptr, row: Index, columns: Span
    ) -> Callable[[Index, Index, Site], list[Val]]:
        """Transforms one row of C back, and returns the reader of the small tile that it gives."""
        (height, side), plane, pitch = map(len, matrices), self.planes().c, self.width
        result, line = k.scratch(height * side * pitch, FLOAT32), c + row * pitch

        def load(r: int, s: Index, column: Index, lanes: Lanes) -> Val:
            first = line + (s * plane + column)
            return (first + r * self.n[1] * plane).load(Lanes.full(lanes.width))

        def store(r: Index, s: int, column: Index, value: Val) -> None:
            (result + (r * side * pitch + column) + s * pitch).store(value)

        transform_tile(k, matrices, Span(0, columns.count, columns.known), load, store)
        return lambda r, s, site: [
            (result + ((r * side + s) * pitch + site.index[4] - columns.start)).load(site.lanes)
        ]


class Forward(Winograd):
    """Rows are tiles, and the sum runs over the input channels."""

    def extents(self) -> tuple[int, int]:
        return self.tiles, ceil_div(self.maps.inputs, self.unit.terms)

    def is_filter(self, role: Role) -> bool:
        return role == "b"

    def a_strides(self) -> tuple[int, int]:
        return round_up(self.depth, LINE), 1

    def cycles(self) -> Cycles:
        maps = self.maps
        b = self.transform_cycles(maps.inputs, maps.outputs, self.columns, _FILTER)
        if maps.gathers_filter:
            b += maps.groups * maps.inputs * maps.outputs * TAPS**2 * costs.GATHER_CYCLES
        return Cycles(
            self.transform_cycles(self.tiles, maps.inputs, self.depth * self.unit.terms, self.n),
            b,
            self.multiply_cycles(),
            self.transform_cycles(self.tiles, maps.outputs, self.columns, self.m),
        )

    def stage_a(self, k: Builder, source: Source, at: At, a: Ptr) -> None:
        tiles, inputs, _ = self.spans(at)
        own = tiles.piece(*at.piece)
        with k.loop(own.count) as n:
            load = self.loader(k, "a", source, at, own.start + n, self.unit.terms)
            line = a + (own.start + n - tiles.start) * self.a_strides()[0]
            self.spread_inputs(k, load, inputs, line)

    def stage_b(self, k: Builder, source: Source, at: At, b: Ptr) -> None:
        (_, inputs, outputs), terms = self.spans(at), self.unit.terms
        lanes, pitch = k.target.lanes(self.dtype), self.width
        # A line's worth of words is copied first, in whatever order reads the filter best.
        copy = k.scratch(LINE * TAPS**2 * pitch, self.dtype)
        with inputs.piece(*at.piece).chunks(k, LINE) as chunk:

            def place(index: Sequence[Index]) -> Ptr:
                _, r, s, i, o = index
                return copy + (
                    (((i - chunk.start) * TAPS + r) * TAPS + s) * pitch + o - outputs.start
                )

            def words(site: Site) -> Val:
                *others, i, o = site.index
                there = Site(
                    [*others, i * terms, o], site.axis, site.lanes, terms if site.axis == 3 else 1
                )
                left = self.maps.inputs - i * terms if self.maps.inputs % terms else None
                return self.unit.right_words(terms_at(k, source, there, terms, 3, 1, left))

            box = [Span(at.batch, 1), Span(0, TAPS), Span(0, TAPS), chunk, outputs]
            if (across := contiguous_axis(source.reads, 4)) == 3:
                sweep_turned(k, box, _ORDER, 3, self.dtype, words, place)
            else:
                sweep(k, box, _ORDER, lanes, lambda at: place(at.index).store(words(at)), across)
            with k.loop(chunk.count) as i:

                def load(r: int, s: Index, o: Index, _: Lanes) -> Val:
                    loaded = place([0, r, s, chunk.start + i, o]).load(Lanes.full(lanes))
                    return convert(loaded.bits(self.unit.types[1]), FLOAT32)

                store = self.into_b(b, chunk.start - inputs.start + i, outputs)
                transform_tile(k, [own.g for own in self.matrices], outputs, load, store, terms)

    def drain(self, k: Builder, sink: Sink, at: At, c: Ptr, part: Index) -> None:
        (tiles, _, outputs), group = self.spans(at), Span(at.batch, 1)
        sink.open(k, [group, *[Span(0, 1)] * 3, outputs], _ORDER, part)
        with k.loop(tiles.count) as t:
            read = self.gather_row(k, [own.at for own in self.matrices], c, t, outputs)
            image, *corner = unflatten(tiles.start + t, self.maps.grid(self.m))
            rows, columns = map(Span.block, corner, self.m, self.maps.output_size)

            def results(site: Site) -> list[Val]:
                return read(site.index[2] - rows.start, site.index[3] - columns.start, site)

            sink.drain(k, [group, Span(image, 1), rows, columns, outputs], _ORDER, results, part)


class FilterGradient(Winograd):
    """Rows are input channels, and the sum runs over the tiles."""

    def extents(self) -> tuple[int, int]:
        return self.maps.inputs, ceil_div(self.tiles, self.unit.terms)

    def is_filter(self, role: Role) -> bool:
        return role == "c"

    def a_strides(self) -> tuple[int, int]:
        return 1, (ceil_div(self.rows, LINE) | 1) * LINE

    def cycles(self) -> Cycles:
        maps = self.maps
        return Cycles(
            self.transform_cycles(self.tiles, maps.inputs, self.rows, self.n),
            self.transform_cycles(self.tiles, maps.outputs, self.columns, self.m),
            self.multiply_cycles(),
            self.transform_cycles(maps.inputs, maps.outputs, self.columns, _FILTER),
        )

    def _word_loader(self, k: Builder, side: Side, source: Source, at: At, word: Index) -> Load:
        """Reads the tiles of one word side by side. A tile past the last one is 0."""
        terms, last = self.unit.terms, self.tiles - 1
        tiles = [word * terms + n for n in range(terms)]
        loads = [self.loader(k, side, source, at, minimum(tile, last), 1) for tile in tiles]

        def load(r: int, s: Index, c: Index, lanes: Lanes) -> Val:
            values = [own(r, s, c, lanes) for own in loads]
            if self.tiles % terms:
                values[-1] = (k.index(tiles[-1]) <= last).where(values[-1], 0.0)
            return interleaved(values)

        return load

    def stage_a(self, k: Builder, source: Source, at: At, a: Ptr) -> None:
        inputs, words, _ = self.spans(at)
        own = words.piece(*at.piece)
        with k.loop(own.count) as n:
            load = self._word_loader(k, "a", source, at, own.start + n)
            line = a + (own.start + n - words.start) * self.a_strides()[1]
            self.spread_inputs(k, load, inputs, line)

    def stage_b(self, k: Builder, source: Source, at: At, b: Ptr) -> None:
        _, words, outputs = self.spans(at)
        own, matrices = words.piece(*at.piece), [transposed(own.at) for own in self.matrices]
        with k.loop(own.count) as n:
            load = self._word_loader(k, "b", source, at, own.start + n)
            store = self.into_b(b, own.start + n - words.start, outputs)
            transform_tile(k, matrices, outputs, load, store, self.unit.terms)

    def drain(self, k: Builder, sink: Sink, at: At, c: Ptr, part: Index) -> None:
        (inputs, _, outputs), taps = self.spans(at), Span(0, TAPS)
        with k.loop(inputs.count) as i:
            read = self.gather_row(k, [transposed(own.g) for own in self.matrices], c, i, outputs)
            box = [Span(at.batch, 1), taps, taps, Span(inputs.start + i, 1), outputs]
            sink.drain(k, box, _ORDER, lambda site: read(site.index[1], site.index[2], site), part)
