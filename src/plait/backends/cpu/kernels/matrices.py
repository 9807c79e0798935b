"""Row-major matrices in scratch memory: filling them from tensors, multiplying, storing them.

Rows are padded to whole register tiles. The padding holds no particular value, and none of it
reaches a column that is real.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeAlias

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.conversions import convert
from plait.backends.cpu.jit.multipliers import Multiplier
from plait.backends.cpu.jit.pointers import Lanes, Ptr
from plait.backends.cpu.jit.targets import Tile
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels import core
from plait.backends.cpu.kernels.access import Access, Site, Source
from plait.backends.cpu.kernels.blocks import BlockLayout, Walk
from plait.backends.cpu.kernels.boxes import Span, vectors
from plait.backends.cpu.kernels.lookahead import Lookahead
from plait.backends.cpu.kernels.words import interleaved, transposed
from plait.backends.symbols import minimum
from plait.core.dtypes import DType
from plait.core.layout import ceil_div

# Changes a vector on its way into or out of a matrix. It also gets the vector's first column.
Adjust: TypeAlias = Callable[[Val, Index], Val]


def as_it_is(x: Val, column: Index) -> Val:
    return x


class Cutout(NamedTuple):
    """Some rows and columns of one of a tensor's matrices, which lie along its last two axes."""

    batch: Sequence[Index]
    rows: Span
    columns: Span
    part: Index = 0

    def site(self, row: Index, column: Index, lanes: Lanes, *, down: bool = False) -> Site:
        index = [*self.batch, self.rows.start + row, self.columns.start + column]
        return Site(index, len(self.batch) + (not down), lanes, part=self.part)


class Factor(NamedTuple):
    """The left matrix of a product. Its elements may lie in either order."""

    start: Ptr
    row_step: int
    column_step: int


@dataclass(frozen=True)
class Matrix:
    """`unit` and `tile` are those of the products which make it, or have it on their right."""

    k: Builder
    start: Ptr
    stride: int
    unit: Multiplier
    tile: Tile

    @staticmethod
    def new(
        k: Builder, rows: int, columns: int, dtype: DType, unit: Multiplier, tile: Tile
    ) -> Matrix:
        """An odd number of panels to a row spreads each panel over all sets of the L1 cache."""
        width = k.target.lanes(dtype)
        stride = (ceil_div(columns, tile.nv * width) | 1) * tile.nv * width
        room = k.scratch(ceil_div(rows, width) * width * stride, dtype)
        return Matrix(k, room, stride, unit, tile)

    @property
    def lanes(self) -> Lanes:
        return Lanes.full(self.k.target.lanes(self.start.dtype))

    @property
    def panel(self) -> int:
        return self.tile.nv * self.lanes.width

    @property
    def factor(self) -> Factor:
        return Factor(self.start, self.stride, 1)

    @property
    def turned_factor(self) -> Factor:
        return Factor(self.start, 1, self.stride)

    def moved(self, row: Index, column: Index) -> Matrix:
        return replace(self, start=self.start + (row * self.stride + column))

    def __getitem__(self, place: tuple[Index, Index]) -> Val:
        return self.moved(*place).start.load(self.lanes)

    def __setitem__(self, place: tuple[Index, Index], vector: Val) -> None:
        self.moved(*place).start.store(vector)

    def clear(self, rows: Index, value: float = 0.0) -> None:
        with self.k.loop(rows * self.stride, self.lanes.width) as n:
            self[0, n] = self.k.const(value, self.start.dtype, self.lanes.width)

    def layout(self, a: Factor, b: Matrix, sizes: Sequence[Span]) -> BlockLayout:
        """For making it as a b. `sizes` are the rows, a sum's terms and the columns."""
        rows, terms, columns = sizes
        offsets = [n * a.row_step for n in range(max(rows.counts or ()))]
        walks = [Walk(self._words(terms), a.column_step, b.stride // self.panel)]
        shape = rows, offsets, walks, columns
        return BlockLayout(self.unit, self.tile, *shape, self.panel, self.stride)

    def _words(self, terms: Span) -> Span:
        each = self.unit.terms
        known = frozenset(ceil_div(count, each) for count in terms.counts or ())
        return Span(0, (terms.count + each - 1) // each, known)

    def _room(self, rows: Span, columns: Span) -> Matrix:
        height, width = (max(span.counts or ()) for span in (rows, columns))
        return Matrix.new(self.k, height, width, self.unit.word, self.unit, self.tile)

    def words_down(self, rows: Span, columns: Span) -> Matrix:
        """It as an operand of a product whose sum runs down its columns."""
        k, each = self.k, self.unit.terms
        if each == 1:
            return self
        words, is_even = (
            self._room(self._words(rows), columns),
            not any(count % each for count in rows.counts or ()),
        )
        with k.loop(rows.count, each) as row, k.loop(columns.count, self.lanes.width) as column:
            terms = [self[row + n, column] for n in range(each)]
            if not is_even:
                terms[-1] = (k.index(row + each) <= rows.count).where(terms[-1], 0.0)
            words[row // each, column] = self.unit.right_words(interleaved(terms))
        return words

    def words_across(self, rows: Span, columns: Span) -> Matrix:
        """It as the left operand of a product whose sum runs along its rows."""
        each = self.unit.terms
        if each == 1:
            return self
        words = self._room(rows, self._words(columns))

        def pack(row: Index, column: Index, lanes: Lanes) -> None:
            terms = self.moved(row, column).start.load(lanes)
            terms = terms if lanes.is_full else lanes.mask(self.k).where(terms, 0.0)
            words[row, column // each] = self.unit.left_words(terms)

        with self.k.loop(rows.count) as row:
            vectors(self.k, columns.from_zero, self.lanes.width * each, partial(pack, row))
        return words

    def multiply(
        self,
        a: Factor,
        b: Matrix,
        sizes: Sequence[Span],
        *,
        adds: bool,
        ahead: Lookahead | None = None,
    ) -> None:
        """Sets it to a b, or adds that. The operands are in words."""
        core.multiply(self.k, self.layout(a, b, sizes), a.start, b.start, self.start, adds, ahead)

    def _each_vector(
        self, rows: Span, columns: Span, visit: Callable[[Index, Index, Lanes], None]
    ) -> None:
        with self.k.loop(rows.count) as row:
            vectors(self.k, columns.from_zero, self.lanes.width, partial(visit, row))

    def load(self, source: Source, cut: Cutout, adjust: Adjust = as_it_is) -> None:
        def copy(row: Index, column: Index, lanes: Lanes) -> None:
            self[row, column] = adjust(source.load(self.k, cut.site(row, column, lanes)), column)

        self._each_vector(cut.rows, cut.columns, copy)

    def store(self, access: Access, cut: Cutout) -> None:
        def copy(row: Index, column: Index, lanes: Lanes) -> None:
            value = convert(self[row, column], access.dtype)
            access.store(self.k, cut.site(row, column, lanes), value)

        self._each_vector(cut.rows, cut.columns, copy)

    def load_turned(self, source: Source, cut: Cutout, adjust: Adjust = as_it_is) -> None:
        """The cutout's rows become its columns."""
        k, width = self.k, self.lanes.width

        def copy(column: Index, row: Index, lanes: Lanes) -> None:
            self[column, row] = adjust(source.load(k, cut.site(row, column, lanes, down=True)), row)

        def turn(row: Index, column: Index, lanes: Lanes) -> None:
            sites = (
                cut.site(minimum(row + n, cut.rows.count - 1), column, lanes) for n in range(width)
            )
            for n, vector in enumerate(transposed([adjust(source.load(k, s), row) for s in sites])):
                self[column + n, row] = vector

        if all(access.strides[-2] in (0, 1) for access in source.reads):
            self._each_vector(cut.columns, cut.rows, copy)
            return
        with k.loop(cut.rows.count, width) as first:
            vectors(k, cut.columns.from_zero, width, partial(turn, first))

    def store_turned(self, access: Access, cut: Cutout, adjust: Adjust = as_it_is) -> None:
        """Its columns become the cutout's rows."""
        k, width = self.k, self.lanes.width

        def turn(row: Index, column: Index, lanes: Lanes) -> None:
            square = transposed([adjust(self[column + n, row], row) for n in range(width)])
            # Rows past the end land on the last one, which is written after them.
            for n, vector in reversed(list(enumerate(square))):
                site = cut.site(minimum(row + n, cut.rows.count - 1), column, lanes)
                access.store(k, site, convert(vector, access.dtype))

        with k.loop(cut.rows.count, width) as first:
            vectors(k, cut.columns.from_zero, width, partial(turn, first))
