"""The register-tiled multiply-accumulate core under matmul, direct convolution and Winograd.

It computes C = A B on scratch memory that is padded to whole tiles, so it needs no masks. A's
words are broadcast one by one, from any layout. B is packed in panels of NR columns.
In a depthwise product each column has its own A, whose elements are then loaded as vectors.
"""

from __future__ import annotations

from collections.abc import Sequence

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.multipliers import Multiplier
from plait.backends.cpu.jit.pointers import Lanes, Ptr
from plait.backends.cpu.jit.targets import Target, Tile
from plait.backends.cpu.jit.tile_registers import SIDE
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels import costs, tiled_core
from plait.backends.cpu.kernels.blocks import BlockLayout, joined
from plait.backends.cpu.kernels.boxes import Span, even_block
from plait.backends.cpu.kernels.lookahead import Lookahead
from plait.backends.symbols import dot
from plait.core.dtypes import INT32, INT64
from plait.core.layout import ceil_div, round_up

_UNROLL = 4
_UNROLL_WHOLE = 9
# Each height of a last tile needs code of its own. Beyond this many, extra rows are made instead.
_MOST_TAILS = 2


def lookahead(k: Builder, block: BlockLayout, nbytes: int, repeats: int = 1) -> Lookahead:
    """A list with room for the lines that `repeats` such products can prefetch."""
    mr, nv = block.tile
    panels = ceil_div(max(block.columns.counts or ()), nv * k.target.lanes(block.unit.word))
    tiles = ceil_div(len(block.row_offsets), mr) * panels * repeats
    if block.unit.is_tiled:
        return Lookahead(k, nbytes, tiles, ceil_div(block.depth, SIDE), SIDE * mr * nv, repeats)
    each = _steps_per_turn(joined(block.walks)[-1].span)
    return Lookahead(k, nbytes, tiles, max(block.depth // each, 1), each * mr * nv, repeats)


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
    if block.unit.is_tiled:
        tiled_core.multiply(k, block, a, b, c, accumulate, ahead)
        return
    (mr, nv), width = block.tile, k.target.lanes(a.dtype)
    offsets, span, nr = block.row_offsets, block.rows, nv * width
    if len({count % mr for count in span.counts or ()} - {0}) > _MOST_TAILS:
        span = span.rounded_up(mr)
    counts = span.counts
    assert counts is not None
    stride = offsets[1] if len(offsets) > 1 else 0
    is_regular = all(offset == n * stride for n, offset in enumerate(offsets))
    table = None if is_regular else k.table(offsets, INT32)
    with k.loop(block.columns.count, nr) as column:
        panel = b + column // nr * block.panel_stride
        own = a + column if block.is_depthwise else a
        starts = [k.const(0, block.unit.total, width)] * nv
        if block.zero:  # What a row of zeros would give is taken off every row.
            (bias,) = _sums(k, block, [k.const(block.zero, a.dtype, width)], panel, starts, None)
            starts = [-total for total in bias]

        def tile(row: Index, height: int) -> None:
            if ahead:
                ahead.begin_tile()
            if table is None:
                rows = [own + row * stride + n * stride for n in range(height)]
            else:
                rows = [own + table[row + n].cast(INT64) for n in range(height)]
            sums = _sums(k, block, rows, panel, starts, ahead)
            _store(k, sums, c + (row * block.c_stride + column), block.c_stride, accumulate)

        whole = span.count // mr * mr
        if max(counts) >= mr:
            with k.loop(whole, mr) as row:
                tile(row, mr)
        for height in sorted({count % mr for count in counts} - {0}):
            with k.when(k.index(span.count - whole).eq(height)):
                tile(whole, height)


def _steps_per_turn(inner: Span) -> int:
    count = inner.count
    return count if isinstance(count, int) and 0 < count <= _UNROLL_WHOLE else _UNROLL


def _sums(
    k: Builder,
    block: BlockLayout,
    rows: Sequence[Ptr | Val],
    panel: Ptr,
    starts: Sequence[Val],
    ahead: Lookahead | None,
) -> list[list[Val]]:
    """One tile. A row is given by its first word, or as a vector if all its words are equal."""
    lanes, nv = Lanes.full(k.target.lanes(panel.dtype)), block.tile.nv
    nr, (*outer, inner) = nv * lanes.width, joined(block.walks)
    sums = [list(map(k.variable, starts)) for _ in rows]

    def factors(row: Ptr | Val, offset: int) -> list[Val]:
        if isinstance(row, Val):
            return [row] * nv
        if block.is_depthwise:
            return [(row + (offset + j * lanes.width)).load(lanes) for j in range(nv)]
        return [row[offset].splat(lanes.width)] * nv

    def steps(a_start: Index, b_start: Index, first: Index, count: int) -> None:
        moved = a_start + first * inner.a_stride
        a = [row + moved if isinstance(row, Ptr) else row for row in rows]
        b = panel + (b_start + first * inner.b_stride) * nr
        for step in range(count):
            # Taps overlap, and keeping an element for a later step would spill an accumulator.
            k.keep_order()
            at = step * inner.b_stride * nr
            columns = [(b + (at + j * lanes.width)).load(lanes) for j in range(nv)]
            for row, totals in zip(a, sums, strict=True):
                words = factors(row, step * inner.a_stride)
                for word, column, total in zip(words, columns, totals, strict=True):
                    total.value = block.unit.add_products(total.value, word, column)

    with k.loops(walk.span.count for walk in outer) as at:
        corner = dot(at, [w.a_stride for w in outer]), dot(at, [w.b_stride for w in outer])
        count, each = inner.span.count, _steps_per_turn(inner.span)
        with k.loop(whole := count // each * each, each) as first:
            if ahead:
                ahead.turn()
            steps(*corner, first, each)
        if any(n % each for n in inner.span.counts or [1]):
            with k.loop(count - whole) as extra:
                steps(*corner, whole + extra, 1)
    return [[total.value for total in totals] for totals in sums]


def _store(
    k: Builder, sums: Sequence[Sequence[Val]], out: Ptr, stride: int, accumulate: bool | Val
) -> None:
    """Each block is summed from zero and added afterwards, which also keeps long sums accurate."""
    cells = [
        (out + (i * stride + j * total.lanes), k.variable(total.cast(out.dtype)))
        for i, totals in enumerate(sums)
        for j, total in enumerate(totals)
    ]
    if accumulate is not False:
        with k.when(accumulate):
            for cell, total in cells:
                total.value += cell.load(Lanes.full(sums[0][0].lanes))
    for cell, total in cells:
        cell.store(total.value)


def _step_cycles(unit: Multiplier, mr: int, nv: int) -> float:
    """One word of a tile's sum is bound by its multiply-adds, its loads, or their latency."""
    if unit.is_tiled:
        return max(mr * nv / unit.per_cycle, costs.TILED_STEP_CYCLES)
    return max(mr * nv / unit.per_cycle, (mr + nv) / costs.LOADS_PER_CYCLE, unit.latency)


def cycles(unit: Multiplier, tile: Tile, rows: int, depth: float, panels: int = 1) -> float:
    """An estimate for multiplying `rows` rows of A by one of a block's `panels` panels of B."""

    def one(height: int) -> float:
        ends = costs.ACCUMULATOR_CYCLES * height * tile.nv
        return depth * _step_cycles(unit, height, tile.nv) + costs.TILE_CYCLES + ends

    if unit.is_tiled:
        depth = round_up(round(depth), SIDE)
        once = rows * depth / SIDE * costs.UNFOLD_CYCLES + costs.CONFIGURE_CYCLES
        return ceil_div(rows, tile.mr) * one(tile.mr) + once / panels
    return rows // tile.mr * one(tile.mr) + (one(rows % tile.mr) if rows % tile.mr else 0)


def column_blocks(target: Target, unit: Multiplier, columns: int) -> tuple[Tile, list[int]]:
    """The fastest tile for that many columns, and the block widths to try, narrowest first."""
    lanes = target.lanes(unit.word)

    def per_row(tile: Tile) -> float:
        panels = ceil_div(columns, tile.nv * lanes)
        return round(panels * _step_cycles(unit, tile.mr, tile.nv) / tile.mr, 6)

    best = min(unit.tiles or target.tiles, key=per_row)
    nr = best.nv * lanes
    return best, sorted({even_block(columns, panels * nr, nr) for panels in (1, 2, 4, 8, 16)})
