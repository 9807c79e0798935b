"""3x3 convolution as one small product for each of the n x n points of a Winograd tile.

Maps are indexed (group, image, row, column, channel) and filters (group, row, column, in, out).
The data gradient is a forward pass with the filter turned round. The filter gradient is the
adjoint: its sum runs over the tiles, and its rows are the input channels.
"""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.pointers import Lanes, Ptr
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels import core, costs
from plait.backends.cpu.kernels.access import Site, Source, contiguous_axis
from plait.backends.cpu.kernels.boxes import LINE, Box, Span, even_block, sweep
from plait.backends.cpu.kernels.product import At, Blocks, Cycles, Role, Scheme, Side, Sizes
from plait.backends.cpu.kernels.sink import Sink
from plait.backends.cpu.kernels.transforms import (
    TAPS,
    Matrix,
    Store,
    transform_tile,
    transforms,
    transposed,
)
from plait.backends.symbols import maximum, minimum, unflatten
from plait.core.dtypes import FLOAT32, INT32
from plait.core.layout import ceil_div, round_up

_ORDER = (0, 1, 2, 3, 4)
Pair = tuple[int, int]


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

    def grid(self, m: int) -> tuple[int, int, int]:
        """The images, and the rows and columns of m x m tiles that cover one output map."""
        return self.images, ceil_div(self.output_size[0], m), ceil_div(self.output_size[1], m)


@dataclass(frozen=True)
class Winograd(Scheme):
    maps: Maps
    m: int
    rows: int
    depth: int
    columns: int

    @classmethod
    def schemes(cls, maps: Maps, target: Target, sides: Sequence[int]) -> Iterator[Scheme]:
        tile, widths = core.column_blocks(target, FLOAT32, maps.outputs)
        for m in sides:
            tiles = math.prod(maps.grid(m))
            by_tile = {even_block(tiles, n * tile.mr, tile.mr) for n in (2, 4, 6, 8, 12, 16, 24)}
            by_input = {even_block(maps.inputs, n, LINE) for n in (16, 32, 48, 64, 96, 128, 256)}
            heights, depths = (by_tile, by_input) if cls is Forward else (by_input, by_tile)
            for block in itertools.product(sorted(heights), sorted(depths), widths):
                yield cls(target, FLOAT32, tile, maps, m, *block)

    @property
    def n(self) -> int:
        return self.m + TAPS - 1

    @property
    def points(self) -> int:
        return self.n**2

    @property
    def tiles(self) -> int:
        return math.prod(self.maps.grid(self.m))

    @property
    def width(self) -> int:
        return round_up(self.columns, self.nr)

    @abstractmethod
    def extents(self) -> tuple[int, int]:
        """The number of rows, and of terms in the sum."""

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
        side, block = f"{self.m}x{self.m}", f"{self.rows}x{self.depth}x{self.columns}"
        return f"Winograd F({side}, 3x3), blocks of {block}"

    def flops(self) -> int:
        maps = self.maps
        pairs = maps.groups * maps.inputs * maps.outputs
        return 2 * TAPS**2 * pairs * maps.images * math.prod(maps.output_size)

    def blocks(self) -> Blocks:
        sizes = *self.extents(), self.maps.outputs
        counts = map(ceil_div, sizes, (self.rows, self.depth, self.columns))
        return Blocks(self.maps.groups, *counts)

    def sizes(self) -> Sizes:
        return Sizes(*(plane * self.n**2 for plane in self.planes()))

    def spans(self, at: At) -> tuple[Span, Span, Span]:
        rows, depth = self.extents()
        return (
            Span.block(at.row, self.rows, rows),
            Span.block(at.sum, self.depth, depth),
            Span.block(at.column, self.columns, self.maps.outputs),
        )

    def layout(self, at: At) -> core.BlockLayout:
        (rows, terms, columns), (row, term) = self.spans(at), self.a_strides()
        offsets, walks = range(0, self.rows * row, row), [core.Walk(terms, term, 1)]
        panel = self.depth * self.nr
        return core.BlockLayout(self.tile, rows, offsets, walks, columns, panel, self.width)

    @abstractmethod
    def is_filter(self, role: Role) -> bool: ...

    @contextmanager
    def footprint(self, k: Builder, role: Role, at: At) -> Iterator[tuple[Box, None]]:
        """A tile of the input stands for its last m rows and columns, which no earlier tile has."""
        rows, terms, outputs = self.spans(at)
        tiles, inputs = (rows, terms) if self.is_filter("b") else (terms, rows)
        group, maps = Span(at.batch, 1), self.maps
        if self.is_filter(role):
            yield [group, Span(0, TAPS), Span(0, TAPS), inputs, outputs], None
            return
        shifts = [TAPS - 1 - n for n in maps.padding] if role == "a" else [0, 0]
        with k.loop(tiles.count) as n:
            image, *corner = unflatten(tiles.start + n, maps.grid(self.m))
            sides = (Span(i * self.m + by, self.m) for i, by in zip(corner, shifts, strict=True))
            yield [group, Span(image, 1), *sides, inputs if role == "a" else outputs], None

    def multiply_cycles(self) -> float:
        (rows, depth), n = self.extents(), self.blocks()
        panel = sum(
            count * core.cycles(self.tile, height, depth / n.sums)
            for count, height in ((rows // self.rows, self.rows), (1, rows % self.rows))
        )
        return n.batch * self.n**2 * n.sums * ceil_div(self.maps.outputs, self.nr) * panel

    def transform_cycles(self, count: int, channels: int, block: int, side: int) -> float:
        """For `count` tiles, between n x n points and side x side elements far in memory."""
        vectors = ceil_div(channels, self.target.lanes(self.dtype))
        memory = min(side, self.m) ** 2 * self.target.vector_bytes * costs.FAR_CYCLES_PER_BYTE
        each = costs.POINT_CYCLES * self.n * (self.n + side) + memory
        starts = ceil_div(channels, block) * costs.TRANSFORM_ROW_CYCLES * self.n
        return self.maps.groups * count * (vectors * each + starts)

    def spread_tile(
        self, k: Builder, side: Side, source: Source, at: At, tile: Index, span: Span, store: Store
    ) -> None:
        """Transforms one tile's `span` of channels: of the input for A, or of dy for B."""
        maps, grid = self.maps, self.maps.grid(self.m)
        if side == "a":
            matrix, size, padding = transforms(self.m).bt, maps.input_size, maps.padding
        else:
            matrix, size, padding = transposed(transforms(self.m).at), maps.output_size, (0, 0)
        image, *corner = unflatten(tile, grid)

        def load(r: int, s: Index, c: Index, lanes: Lanes) -> Val:
            place, keep = [], k.const(-1, INT32)
            for axis, offset in enumerate((r, s)):
                i = corner[axis] * self.m + offset - padding[axis]
                last = (grid[1 + axis] - 1) * self.m - padding[axis]
                reach = (r, r) if axis == 0 else (0, len(matrix[0]) - 1)
                if reach[0] < padding[axis] or last + reach[1] >= size[axis]:
                    inside = minimum(maximum(i, 0), size[axis] - 1)
                    keep, i = k.index(inside).eq(i).where(keep, 0), inside
                place.append(i)
            value = source.load(k, Site([at.batch, image, *place, c], 4, lanes))
            return (value.bits(INT32) & keep).bits(self.dtype)

        transform_tile(k, matrix, span, load, store)

    def spread_inputs(
        self, k: Builder, source: Source, at: At, tiles: Span, inputs: Span, a: Ptr, pitch: int
    ) -> None:
        """Stages the input's tiles, `pitch` apart in each plane of A."""
        own, plane = tiles.piece(*at.piece), self.planes().a
        with k.loop(own.count) as n:
            tile = own.start + n
            line = a + (tile - tiles.start) * pitch

            def store(r: Index, s: int, c: Index, value: Val) -> None:
                (line + (r * self.n * plane + c - inputs.start) + s * plane).store(value)

            self.spread_tile(k, "a", source, at, tile, inputs, store)

    def into_b(self, b: Ptr, term: Index, columns: Span) -> Store:
        plane, nr = self.planes().b, self.nr

        def store(r: Index, s: int, c: Index, value: Val) -> None:
            column = c - columns.start
            place = (column // nr * self.depth + term) * nr + column % nr
            (b + (r * self.n * plane + place) + s * plane).store(value)

        return store

    def gather_row(
        self, k: Builder, matrix: Matrix, c: Ptr, row: Index, columns: Span
    ) -> Callable[[Index, Index, Site], list[Val]]:
        """Transforms one row of C back, and returns the reader of the small tile that it gives."""
        side, plane, pitch = len(matrix), self.planes().c, self.width
        result, line = k.scratch(side * side * pitch, self.dtype), c + row * pitch

        def load(r: int, s: Index, column: Index, lanes: Lanes) -> Val:
            return (line + (s * plane + column) + r * self.n * plane).load(Lanes.full(lanes.width))

        def store(r: Index, s: int, column: Index, value: Val) -> None:
            (result + (r * side * pitch + column) + s * pitch).store(value)

        transform_tile(k, matrix, Span(0, columns.count, columns.known), load, store)
        return lambda r, s, site: [
            (result + ((r * side + s) * pitch + site.index[4] - columns.start)).load(site.lanes)
        ]


class Forward(Winograd):
    """Rows are tiles, and the sum runs over the input channels."""

    def extents(self) -> tuple[int, int]:
        return self.tiles, self.maps.inputs

    def is_filter(self, role: Role) -> bool:
        return role == "b"

    def a_strides(self) -> tuple[int, int]:
        return round_up(self.depth, LINE), 1

    def cycles(self) -> Cycles:
        maps = self.maps
        b = self.transform_cycles(maps.inputs, maps.outputs, self.columns, TAPS)
        if maps.gathers_filter:
            b += maps.groups * maps.inputs * maps.outputs * TAPS**2 * costs.GATHER_CYCLES
        return Cycles(
            self.transform_cycles(self.tiles, maps.inputs, self.depth, self.n),
            b,
            self.multiply_cycles(),
            self.transform_cycles(self.tiles, maps.outputs, self.columns, self.m),
        )

    def stage_a(self, k: Builder, source: Source, at: At, a: Ptr) -> None:
        tiles, inputs, _ = self.spans(at)
        self.spread_inputs(k, source, at, tiles, inputs, a, self.a_strides()[0])

    def stage_b(self, k: Builder, source: Source, at: At, b: Ptr) -> None:
        _, inputs, outputs = self.spans(at)
        lanes, pitch = k.target.lanes(self.dtype), self.width
        # A line's worth of input channels is copied first, in whatever order reads the filter best.
        copy = k.scratch(LINE * TAPS**2 * pitch, self.dtype)
        with inputs.piece(*at.piece).chunks(k, LINE) as chunk:

            def place(r: Index, s: Index, i: Index, o: Index) -> Ptr:
                return copy + (((i * TAPS + r) * TAPS + s) * pitch + o - outputs.start)

            def fetch(site: Site) -> None:
                _, r, s, i, o = site.index
                place(r, s, i - chunk.start, o).store(source.load(k, site))

            box = [Span(at.batch, 1), Span(0, TAPS), Span(0, TAPS), chunk, outputs]
            sweep(k, box, _ORDER, lanes, fetch, contiguous_axis(source.reads, 4))
            with k.loop(chunk.count) as i:

                def load(r: int, s: Index, o: Index, _: Lanes) -> Val:
                    return place(r, s, i, o).load(Lanes.full(lanes))

                store = self.into_b(b, chunk.start - inputs.start + i, outputs)
                transform_tile(k, transforms(self.m).g, outputs, load, store)

    def drain(self, k: Builder, sink: Sink, at: At, c: Ptr, part: Index) -> None:
        (tiles, _, outputs), group = self.spans(at), Span(at.batch, 1)
        sink.open(k, [group, *[Span(0, 1)] * 3, outputs], _ORDER, part)
        with k.loop(tiles.count) as t:
            read = self.gather_row(k, transforms(self.m).at, c, t, outputs)
            image, *corner = unflatten(tiles.start + t, self.maps.grid(self.m))
            rows, columns = map(Span.block, corner, (self.m, self.m), self.maps.output_size)

            def results(site: Site) -> list[Val]:
                return read(site.index[2] - rows.start, site.index[3] - columns.start, site)

            sink.drain(k, [group, Span(image, 1), rows, columns, outputs], _ORDER, results, part)


class FilterGradient(Winograd):
    """Rows are input channels, and the sum runs over the tiles."""

    def extents(self) -> tuple[int, int]:
        return self.maps.inputs, self.tiles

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
            self.transform_cycles(maps.inputs, maps.outputs, self.columns, TAPS),
        )

    def stage_a(self, k: Builder, source: Source, at: At, a: Ptr) -> None:
        inputs, tiles, _ = self.spans(at)
        self.spread_inputs(k, source, at, tiles, inputs, a, self.a_strides()[1])

    def stage_b(self, k: Builder, source: Source, at: At, b: Ptr) -> None:
        _, tiles, outputs = self.spans(at)
        own = tiles.piece(*at.piece)
        with k.loop(own.count) as n:
            t = own.start - tiles.start + n
            store = self.into_b(b, t, outputs)
            self.spread_tile(k, "b", source, at, tiles.start + t, outputs, store)

    def drain(self, k: Builder, sink: Sink, at: At, c: Ptr, part: Index) -> None:
        (inputs, _, outputs), taps = self.spans(at), Span(0, TAPS)
        with k.loop(inputs.count) as i:
            read = self.gather_row(k, transposed(transforms(self.m).g), c, i, outputs)
            box = [Span(at.batch, 1), taps, taps, Span(inputs.start + i, 1), outputs]
            sink.drain(k, box, _ORDER, lambda site: read(site.index[1], site.index[2], site), part)
