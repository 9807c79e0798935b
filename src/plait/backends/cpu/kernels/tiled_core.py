"""The core for a multiplier that takes whole matrices of 16 x 16 words.

It gets the same blocks as the vector core. A's rows may lie anywhere, so each group of rows is
first *unfolded* into a plain matrix. Both operands are padded with zeros to whole matrices.
"""

import itertools
import math
from collections.abc import Sequence

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.pointers import Lanes, Ptr
from plait.backends.cpu.jit.tile_registers import SIDE, tile_registers
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels.blocks import BlockLayout, Walk, joined
from plait.backends.cpu.kernels.boxes import vectors
from plait.backends.cpu.kernels.lookahead import Lookahead
from plait.backends.cpu.kernels.words import transposed
from plait.backends.symbols import dot, minimum
from plait.core.dtypes import INT32, INT64
from plait.core.layout import round_up

_ROW = Lanes.full(SIDE)
# The first registers of each kind. Those of C come before them.
_A, _B = 4, 6


def multiply(
    k: Builder,
    block: BlockLayout,
    a: Ptr,
    b: Ptr,
    c: Ptr,
    accumulate: bool | Val,
    ahead: Lookahead | None,
) -> None:
    (mr, nv), nr = block.tile, block.tile.nv * SIDE
    down, across = range(mr // SIDE), range(nv)
    cells = list(enumerate(itertools.product(down, across)))
    left, sums = _PlainRows(k, block, a), k.scratch(mr * nr, c.dtype)
    b, panel_stride, b_pitch = _padded(k, block, b, left.depth)
    with tile_registers(k, block.unit) as tiles, k.loop(block.rows.count, mr) as first:
        left.take(first, height := minimum(block.rows.count - first, mr))
        with k.loop(block.columns.count, nr) as column:
            if ahead:
                ahead.begin_tile()
            for n, _ in cells:
                tiles.clear(n)
            with k.loop(left.depth, SIDE) as word:
                if ahead:
                    ahead.turn()
                panel = b + (column // nr * panel_stride + word * b_pitch)
                for n, (i, j) in cells:
                    if j == 0:
                        tiles.load(_A + i, left.start + word + i * SIDE * left.pitch, left.pitch)
                    if i == 0:
                        tiles.load(_B + j, panel + j * SIDE, b_pitch)
                    tiles.add_products(n, _A + i, _B + j)
            for n, (i, j) in cells:
                tiles.store(n, sums + (i * nr + j) * SIDE, nr)
            with k.loop(height) as row:
                out, lanes = c + ((first + row) * block.c_stride + column), Lanes.full(nr)
                total = k.variable((sums + row * nr).load(lanes))
                with k.when(accumulate):
                    total.value += out.load(lanes)
                out.store(total.value)


def _offsets(k: Builder, walks: Sequence[Walk], strides: Sequence[int], most: int) -> Ptr:
    """A table of where each word of the sum lies. The entries after the last word are 0."""
    table, count = k.scratch(most + SIDE, INT64), k.variable(0)
    with k.loops(walk.span.count for walk in walks) as at:
        table[count.value] = dot(at, strides)
        count.value += 1
    (table + count.value).store(k.const(0, INT64, SIDE))
    return table


def _padded(k: Builder, block: BlockLayout, b: Ptr, depth: Index) -> tuple[Ptr, int, int]:
    """B with evenly spaced rows and whole matrices; its panels' stride, and its rows'."""
    nr = block.tile.nv * SIDE
    walks = joined([walk._replace(a_stride=walk.b_stride) for walk in block.walks])
    if len(walks) == 1 and not any(count % SIDE for count in walks[0].span.counts or [1]):
        return b, block.panel_stride, walks[0].b_stride * nr
    most = round_up(block.depth, SIDE)
    rows = _offsets(k, walks, [walk.b_stride * nr for walk in walks], most)
    copy = k.scratch(most * round_up(max(block.columns.counts or ()), nr), INT32)
    with k.loop(block.columns.count, nr) as column, k.loop((depth + SIDE - 1) // SIDE * SIDE) as n:
        words = (b + column // nr * block.panel_stride + rows[n]).load(Lanes.full(nr))
        (copy + (column * most + n * nr)).store((k.index(n) < depth).where(words, 0))
    return copy, most * nr, nr


class _PlainRows:
    """A plain matrix for one tile's rows of A. Rows past the last hold no particular value."""

    def __init__(self, k: Builder, block: BlockLayout, a: Ptr) -> None:
        self._k, self._a, self._walks = k, a, joined(block.walks)
        self._rows, most = k.table(block.row_offsets, INT32), round_up(block.depth, SIDE)
        self.depth: Index = math.prod(walk.span.count for walk in self._walks)
        self.pitch = (most // SIDE + 1 | 1) * SIDE
        self.start = k.scratch(block.tile.mr * self.pitch, INT32)
        steps = itertools.pairwise(block.row_offsets)
        self._rows_adjoin = all(y - x == 1 for n, (x, y) in enumerate(steps, 1) if n % SIDE)
        if self._walks[-1].a_stride != 1:
            self._words = _offsets(k, self._walks, [walk.a_stride for walk in self._walks], most)

    def take(self, first: Index, height: Index) -> None:
        k, is_copied = self._k, self._walks[-1].a_stride == 1
        is_turned = self._rows_adjoin and not is_copied
        with k.loop(height, SIDE if is_turned else 1) as row:
            source = self._a + self._rows[first + row].cast(INT64)
            own = self._copy if is_copied else self._turn if is_turned else self._gather
            own(source, self.start + row * self.pitch)
        with k.loop(height) as row:
            (self.start + row * self.pitch + self.depth).store(k.const(0, INT32, SIDE))

    def _copy(self, source: Ptr, line: Ptr) -> None:
        k, (*outer, inner), done = self._k, self._walks, self._k.variable(0)
        with k.loops(walk.span.count for walk in outer) as at:
            run, place = source + dot(at, [walk.a_stride for walk in outer]), line + done.value

            def copy(n: Index, lanes: Lanes) -> None:
                (place + n).store((run + n).load(lanes))

            vectors(k, inner.span.from_zero, SIDE, copy)
            done.value += inner.span.count

    def _turn(self, source: Ptr, line: Ptr) -> None:
        with self._k.loop(self.depth, SIDE) as first:
            square = [(source + self._words[first + n]).load(_ROW) for n in range(SIDE)]
            for row, words in enumerate(transposed(square)):
                (line + first + row * self.pitch).store(words)

    def _gather(self, source: Ptr, line: Ptr) -> None:
        with self._k.loop(self.depth, SIDE) as first:
            (line + first).store(source.gather((self._words + first).load(_ROW), _ROW))
