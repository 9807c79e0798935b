"""Row-major matrices in scratch memory: filling them from tensors, multiplying, storing them.

Rows are padded to whole register tiles. The padding holds no particular value, and none of it
reaches a column that is real.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.conversions import convert
from plait.backends.cpu.jit.pointers import Lanes, Ptr
from plait.backends.cpu.jit.targets import Tile
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels import core
from plait.backends.cpu.kernels.access import Access, Site, Source
from plait.backends.cpu.kernels.boxes import Span, vectors
from plait.backends.cpu.kernels.lookahead import Lookahead
from plait.backends.symbols import minimum
from plait.core.dtypes import DType
from plait.core.layout import ceil_div

# Changes a vector on its way into or out of a matrix. It also gets the vector's first column.
Adjust: TypeAlias = Callable[[Val, Index], Val]


def _as_it_is(x: Val, column: Index) -> Val:
    return x


def transposed(rows: Sequence[Val]) -> list[Val]:
    """A square of vectors, mirrored about its diagonal."""
    square, width = list(rows), len(rows)
    for gap in (1 << n for n in range((width - 1).bit_length())):
        low = [width + n - gap if n & gap else n for n in range(width)]
        for row in (n for n in range(width) if not n & gap):
            a, b = square[row], square[row + gap]
            square[row], square[row + gap] = a.shuffle(low, b), a.shuffle([n + gap for n in low], b)
    return square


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
    """`tile` is that of the products which make it, or have it on their right."""

    k: Builder
    start: Ptr
    stride: int
    tile: Tile

    @staticmethod
    def new(k: Builder, rows: int, columns: int, dtype: DType, tile: Tile) -> Matrix:
        """An odd number of panels to a row spreads each panel over all sets of the L1 cache."""
        width = k.target.lanes(dtype)
        stride = (ceil_div(columns, tile.nv * width) | 1) * tile.nv * width
        return Matrix(k, k.scratch(ceil_div(rows, width) * width * stride, dtype), stride, tile)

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
        return Matrix(self.k, self.start + (row * self.stride + column), self.stride, self.tile)

    def __getitem__(self, place: tuple[Index, Index]) -> Val:
        return self.moved(*place).start.load(self.lanes)

    def __setitem__(self, place: tuple[Index, Index], vector: Val) -> None:
        self.moved(*place).start.store(vector)

    def clear(self, rows: Index, value: float = 0.0) -> None:
        with self.k.loop(rows * self.stride, self.lanes.width) as n:
            self[0, n] = self.k.const(value, self.start.dtype, self.lanes.width)

    def layout(self, a: Factor, b: Matrix, sizes: Sequence[Span]) -> core.BlockLayout:
        """For making it as a b. `sizes` are the rows, a sum's terms and the columns."""
        rows, terms, columns = sizes
        offsets = [n * a.row_step for n in range(max(rows.counts or ()))]
        walk = core.Walk(terms, a.column_step, b.stride // self.panel)
        return core.BlockLayout(self.tile, rows, offsets, [walk], columns, self.panel, self.stride)

    def multiply(
        self,
        a: Factor,
        b: Matrix,
        sizes: Sequence[Span],
        *,
        adds: bool,
        ahead: Lookahead | None = None,
    ) -> None:
        """Sets it to a b, or adds that."""
        core.multiply(self.k, self.layout(a, b, sizes), a.start, b.start, self.start, adds, ahead)

    def _each_vector(
        self, rows: Span, columns: Span, visit: Callable[[Index, Index, Lanes], None]
    ) -> None:
        with self.k.loop(rows.count) as row:
            vectors(self.k, columns.from_zero, self.lanes.width, partial(visit, row))

    def load(self, source: Source, cut: Cutout, adjust: Adjust = _as_it_is) -> None:
        def copy(row: Index, column: Index, lanes: Lanes) -> None:
            self[row, column] = adjust(source.load(self.k, cut.site(row, column, lanes)), column)

        self._each_vector(cut.rows, cut.columns, copy)

    def store(self, access: Access, cut: Cutout) -> None:
        def copy(row: Index, column: Index, lanes: Lanes) -> None:
            value = convert(self[row, column], access.dtype)
            access.store(self.k, cut.site(row, column, lanes), value)

        self._each_vector(cut.rows, cut.columns, copy)

    def load_turned(self, source: Source, cut: Cutout, adjust: Adjust = _as_it_is) -> None:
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

    def store_turned(self, access: Access, cut: Cutout, adjust: Adjust = _as_it_is) -> None:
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
