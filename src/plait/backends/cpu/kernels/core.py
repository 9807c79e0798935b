"""The register-tiled multiply-accumulate core under matmul, direct convolution and Winograd.

It computes C = A B on scratch memory that is padded to whole tiles, so it needs no masks. A's
elements are broadcast one by one, from any layout. B is packed in panels of NR columns.
In a depthwise product each column has its own A, whose elements are then loaded as vectors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.pointers import Lanes, Ptr
from plait.backends.cpu.jit.targets import Target, Tile
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels import costs
from plait.backends.cpu.kernels.boxes import Span, even_block
from plait.backends.cpu.kernels.lookahead import Lookahead
from plait.backends.symbols import dot
from plait.core.dtypes import INT32, INT64, DType
from plait.core.layout import ceil_div

_UNROLL = 4
_UNROLL_WHOLE = 9


class Walk(NamedTuple):
    """One loop of the sum, with its step in A and its step in rows of B."""

    span: Span
    a_stride: int
    b_stride: int


@dataclass(frozen=True)
class BlockLayout:
    """The layout of one product in scratch memory."""

    tile: Tile
    rows: Span
    row_offsets: Sequence[int]  # Where each row of A starts.
    walks: Sequence[Walk]  # Outermost first.
    columns: Span
    panel_stride: int
    c_stride: int
    is_depthwise: bool = False

    def lookahead(self, k: Builder, dtype: DType, nbytes: int, repeats: int = 1) -> Lookahead:
        """A list with room for the lines that `repeats` such products can prefetch."""
        panels = ceil_div(max(self.columns.counts or ()), self.tile.nv * k.target.lanes(dtype))
        tiles = ceil_div(len(self.row_offsets), self.tile.mr) * panels * repeats
        *outer, inner = (walk.span for walk in _joined(self.walks))
        each = _steps_per_turn(inner)
        turns = math.prod(max(span.counts or ()) for span in (*outer, inner)) // each
        return Lookahead(k, nbytes, tiles, max(turns, 1), each * self.tile.mr * self.tile.nv)


def multiply(
    k: Builder,
    block: BlockLayout,
    a: Ptr,
    b: Ptr,
    c: Ptr,
    accumulate: bool | Val,
    ahead: Lookahead | None = None,
) -> None:
    """Sets C to A B, or adds A B to it. One panel of B stays in L1 while the rows pass by."""
    mr, nr = block.tile.mr, block.tile.nv * k.target.lanes(a.dtype)
    offsets, counts = block.row_offsets, block.rows.counts
    assert counts is not None
    stride = offsets[1] if len(offsets) > 1 else 0
    is_regular = all(offset == n * stride for n, offset in enumerate(offsets))
    table = None if is_regular else k.table(offsets, INT32)
    walks = _joined(block.walks)
    with k.loop(block.columns.count, nr) as column:
        panel = b + column // nr * block.panel_stride
        own = a + column if block.is_depthwise else a

        def tile(row: Index, height: int) -> None:
            if ahead:
                ahead.begin_tile()
            if table is None:
                rows = [own + row * stride + n * stride for n in range(height)]
            else:
                rows = [own + table[row + n].cast(INT64) for n in range(height)]
            out = c + (row * block.c_stride + column)
            _tile(k, block, rows, panel, walks, out, accumulate, ahead)

        whole = block.rows.count // mr * mr
        if max(counts) >= mr:
            with k.loop(whole, mr) as row:
                tile(row, mr)
        for height in sorted({count % mr for count in counts} - {0}):
            with k.when(k.index(block.rows.count - whole).eq(height)):
                tile(whole, height)


def _joined(walks: Sequence[Walk]) -> list[Walk]:
    """Makes one loop of two wherever the outer one continues the inner one."""
    joined: list[Walk] = []
    for outer in reversed(walks):
        inner = joined[-1] if joined else None
        if (
            inner
            and isinstance(n := inner.span.count, int)
            and (outer.a_stride, outer.b_stride) == (inner.a_stride * n, inner.b_stride * n)
        ):
            known = outer.span.counts and frozenset(count * n for count in outer.span.counts)
            joined[-1] = inner._replace(span=Span(0, outer.span.count * n, known))
        else:
            joined.append(outer)
    return joined[::-1] or [Walk(Span(0, 1), 0, 0)]


def _steps_per_turn(inner: Span) -> int:
    count = inner.count
    return count if isinstance(count, int) and 0 < count <= _UNROLL_WHOLE else _UNROLL


def _tile(
    k: Builder,
    block: BlockLayout,
    rows: Sequence[Ptr],
    panel: Ptr,
    walks: Sequence[Walk],
    out: Ptr,
    accumulate: bool | Val,
    ahead: Lookahead | None,
) -> None:
    lanes, nv = Lanes.full(k.target.lanes(panel.dtype)), block.tile.nv
    nr, (*outer, inner) = nv * lanes.width, walks
    sums = [[k.variable(k.const(0, panel.dtype, lanes.width)) for _ in range(nv)] for _ in rows]

    def steps(a_start: Index, b_start: Index, first: Index, count: int) -> None:
        a = [row + (a_start + first * inner.a_stride) for row in rows]
        b = panel + (b_start + first * inner.b_stride) * nr
        for step in range(count):
            # Taps overlap, and keeping an element for a later step would spill an accumulator.
            k.keep_order()
            at = step * inner.b_stride * nr
            columns = [(b + (at + j * lanes.width)).load(lanes) for j in range(nv)]
            for row, totals in zip(a, sums, strict=True):
                first_element = row + step * inner.a_stride
                if block.is_depthwise:
                    elements = [(first_element + j * lanes.width).load(lanes) for j in range(nv)]
                else:
                    elements = [first_element[0].splat(lanes.width)] * nv
                for element, column, total in zip(elements, columns, totals, strict=True):
                    total.value = element.fma(column, total.value)

    with k.loops(walk.span.count for walk in outer) as at:
        starts = dot(at, [w.a_stride for w in outer]), dot(at, [w.b_stride for w in outer])
        count, each = inner.span.count, _steps_per_turn(inner.span)
        with k.loop(whole := count // each * each, each) as first:
            if ahead:
                ahead.turn()
            steps(*starts, first, each)
        if any(n % each for n in inner.span.counts or [1]):
            with k.loop(count - whole) as extra:
                steps(*starts, whole + extra, 1)

    # Each block is summed from zero and added afterwards, which also keeps long sums accurate.
    cells = [
        (out + (i * block.c_stride + j * lanes.width), k.variable(total.value.cast(out.dtype)))
        for i, totals in enumerate(sums)
        for j, total in enumerate(totals)
    ]
    if accumulate is not False:
        with k.when(accumulate):
            for cell, total in cells:
                total.value += cell.load(lanes)
    for cell, total in cells:
        cell.store(total.value)


def _step_cycles(mr: int, nv: int) -> float:
    """One term of a tile's sum is bound by its multiply-adds, its loads, or their latency."""
    return max(max(mr * nv, mr + nv) / costs.ISSUED_PER_CYCLE, costs.LATENCY_CYCLES)


def cycles(tile: Tile, rows: int, depth: float) -> float:
    """An estimate for multiplying `rows` rows of A by one panel of B."""

    def one(height: int) -> float:
        ends = costs.ACCUMULATOR_CYCLES * height * tile.nv
        return depth * _step_cycles(height, tile.nv) + costs.TILE_CYCLES + ends

    return rows // tile.mr * one(tile.mr) + (one(rows % tile.mr) if rows % tile.mr else 0)


def column_blocks(target: Target, dtype: DType, columns: int) -> tuple[Tile, list[int]]:
    """The fastest tile for that many columns, and the block widths to try, narrowest first."""
    lanes = target.lanes(dtype)

    def per_row(tile: Tile) -> float:
        panels = ceil_div(columns, tile.nv * lanes)
        return round(panels * _step_cycles(tile.mr, tile.nv) / tile.mr, 6)

    best = min(target.tiles, key=per_row)
    nr = best.nv * lanes
    return best, sorted({even_block(columns, panels * nr, nr) for panels in (1, 2, 4, 8, 16)})
