"""How a product is cut into programs, and what multiplies in them. Only shapes decide it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from plait.backends.contractions import Contraction, Product
from plait.backends.gpu.chips import PROCESSORS, Chip
from plait.backends.gpu.kernels.tiles import Side
from plait.core.dtypes import BYTES, FLOAT16, FLOAT32, FLOAT64, HALVES, INT32, DType
from plait.core.layout import ceil_div
from plait.graph.tasks import Fragment

# The least side of a matrix instruction.
_LEAST = 16
# The most terms that IEEE arithmetic adds one after another, and the most such runs.
_RUN, _RUNS = 512, 256
# The fewest steps that are worth a part of their own.
_PART = 8


def stored_type(operand: Fragment) -> DType | None:
    """Its type in memory, if it is one tensor that is at most widened."""
    steps = operand.formula.steps
    is_widened = [step.op for step in steps] == ["input", "cast"] and steps[0].dtype in HALVES
    is_plain = len(steps) == 1 or (is_widened and operand.dtype == FLOAT32)
    return steps[0].dtype if is_plain and operand.reads and operand.reads[0].storage else None


class Unit(NamedTuple):
    """What multiplies: the type of its operands, and for float32 whether it is "ieee" or "tf32"."""

    dtype: DType
    precision: str
    result: DType

    @staticmethod
    def of(product: Product, mode: str, chip: Chip) -> Unit:
        dtype, stored = product.a.dtype, stored_type(product.a)
        if product.loops.is_depthwise:
            wide = INT32 if dtype in BYTES else dtype
            return Unit(wide, "ieee", wide)
        if dtype in BYTES:  # One step's sum of products of bytes is exact in float32.
            return Unit(FLOAT16, "", INT32)
        is_half = stored is not None and stored in HALVES and stored_type(product.b) is not None
        if is_half and stored == stored_type(product.b) and mode != "strict":
            return Unit(product.a.reads[0].dtype, "", dtype)
        is_rough = mode in ("tensor_op", "allow_conversion") and dtype == FLOAT32 and chip.has_tf32
        return Unit(dtype, "tf32" if is_rough else "ieee", dtype)


class Tile(NamedTuple):
    """The largest blocks of a program, and how it runs."""

    rows: int
    sums: int
    columns: int
    warps: int
    stages: int
    busy: int  # A long sum is split until there are about this many programs.
    is_turned: bool = False  # Rows run across, so a thread holds much of each column's reduction.
    reads_early: bool = False  # The epilogue's inputs are asked for before the sum.
    registers: int | None = None


@dataclass(frozen=True)
class Blocking:
    """A program makes one tile of rows and columns, from `steps` blocks of the sums."""

    tile: Tile
    batch: Side
    rows: Side
    sums: Side
    columns: Side
    steps: int = 0
    run: int = 0  # The most steps that IEEE arithmetic may add one after another.

    @property
    def tiles(self) -> int:
        return self.batch.blocks * self.rows.blocks * self.columns.blocks

    @property
    def splits(self) -> int:
        return ceil_div(self.sums.blocks, self.steps)

    def split(self, terms: int) -> Blocking:
        """Enough parts to keep a GPU busy. Each step adds `terms` to a sum."""
        blocks = self.sums.blocks
        wanted = min(self.tile.busy // self.tiles, blocks // _PART)
        steps = min(ceil_div(blocks, max(wanted, 1)), _RUN * _RUNS // terms)
        return replace(self, steps=steps, run=_RUN // terms)


def _side(loops: Contraction, axes: tuple[int, ...], channel: int | None, most: int) -> Side:
    """Channels are innermost in memory. A block that they do not fill goes on into the next tap."""
    if channel not in axes:
        return Side.of(loops.sizes, axes, is_flat=True).cut(_LEAST, most, 64)
    ordered, count = sorted(axes, key=lambda axis: axis == channel), loops.sizes[channel]
    is_flat = count < _LEAST or (count % 4 == 0 and count % most > 0)
    side = Side.of(loops.sizes, ordered, is_flat=is_flat)
    return replace(side, is_fixed=side.is_flat).cut(_LEAST, most, 64).trusted()


def _cut(product: Product, channel: int | None, tile: Tile) -> Blocking:
    loops = product.loops
    rows = _side(loops, loops.rows, channel, tile.rows)
    # A reduction would have to mask every element. Elsewhere a limit costs next to nothing.
    rows = rows.trusted() if product.output.reducers else rows
    sums = _side(loops, loops.sums, channel, tile.sums)
    columns = Side.of(loops.sizes, [loops.column]).cut(_LEAST, tile.columns, 64).trusted()
    return Blocking(tile, Side.of(loops.sizes, loops.batch), rows, sums, columns).split(sums.block)


def _depthwise(product: Product, tile: Tile) -> Blocking:
    """The longer of its rows and its sums runs down the tile, and the other has blocks of 1."""
    loops = product.loops
    rows, sums = (Side.of(loops.sizes, axes, is_flat=True) for axes in (loops.rows, loops.sums))
    columns = Side.of(loops.sizes, [loops.column]).cut(8, tile.columns, overhead=8).trusted()
    height = tile.rows * tile.columns // columns.block
    if rows.length >= sums.length:
        rows, sums = replace(rows, block=height), replace(sums, is_fixed=True)
    else:
        sums = replace(sums, block=height)
    return Blocking(tile, Side.of(loops.sizes, loops.batch), rows, sums, columns).split(1)


def tile_for(product: Product, unit: Unit, chip: Chip) -> Tile:
    loops = product.loops
    if loops.is_depthwise:
        return Tile(16, 1, 64, 4, 1, 8 * PROCESSORS)
    if unit.precision == "ieee":
        side = 32 if unit.dtype == FLOAT64 else 64
        return Tile(side, _LEAST, side, 4, chip.stages, 2 * PROCESSORS)
    depth, columns = 128 // unit.dtype.itemsize, loops.sizes[loops.column]
    rows, sums = (math.prod(loops.sizes[a] for a in axes) for axes in (loops.rows, loops.sums))
    is_turned = bool(product.output.reducers) and columns >= 64
    streams = sum(t.is_streamed for t in product.output.fragment.reads)
    small = Tile(64, depth, 64, 4, chip.stages, 2 * PROCESSORS, is_turned)
    if rows * columns * max(sums // 2048, 1) < PROCESSORS * 128 * 128 or streams > 3:
        return small
    if columns <= 64 or (streams > 1 and is_turned):
        return small._replace(rows=128)
    # With 128 registers two programs share a processor. Inputs or a second sum would spill.
    registers = None if streams or unit.result == INT32 else 128
    return small._replace(rows=128, columns=128, warps=8, registers=registers)


def blocking_of(product: Product, channel: int | None, unit: Unit, chip: Chip) -> Blocking:
    """If A has taps, `channel` is the loop axis along its channels."""
    tile = tile_for(product, unit, chip)
    if product.loops.is_depthwise:
        return _depthwise(product, tile)
    edge = (tile.rows + tile.columns) * unit.dtype.itemsize * tile.stages
    while edge * tile.sums > chip.shared_bytes and tile.sums > _LEAST:
        tile = tile._replace(sums=tile.sums // 2)
    return _cut(product, channel, tile)
