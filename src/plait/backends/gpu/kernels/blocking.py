"""How a product is cut into programs, and in which type they multiply. Nothing is timed."""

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

# The shortest side of a matrix instruction, in positions.
_LEAST = 16
# The most terms that IEEE arithmetic adds one after another, and the most such runs.
_RUN, _RUNS = 512, 256
# A long sum is split into parts of at least this many steps.
_PART = 8
# What starting a block costs, in positions: on matrix units, and for a depthwise filter.
_OVERHEAD, _DEPTHWISE_OVERHEAD = 64, 8
# The fewest 16-bit numbers that a GPU fetches for its matrix units in the background.
VECTOR = 4
# The sides of a tile, in positions. A large one reads less, but makes fewer programs.
_SMALL, _LARGE = 64, 128
# The bytes of each row that one step of a sum reads: a whole cache line.
_STEP_BYTES = 128
# Splitting a sum is expected to give one program for this many terms.
_SPLIT_TERMS = 2048
# An epilogue that reads more whole tensors than this leaves no registers for a large tile.
_MOST_STREAMS = 3
# With this many registers a thread, two programs of a large tile share a processor.
_SHARING_REGISTERS = 128


def stored_type(operand: Fragment) -> DType | None:
    """The operand's type in memory, if its formula only reads one tensor and perhaps widens it."""
    steps = operand.formula.steps
    is_widened = [step.op for step in steps] == ["input", "cast"] and steps[0].dtype in HALVES
    is_plain = len(steps) == 1 or (is_widened and operand.dtype == FLOAT32)
    return steps[0].dtype if is_plain and operand.reads and operand.reads[0].storage else None


class Unit(NamedTuple):
    """A product's arithmetic. `precision` is "ieee" or "tf32", or empty for 16-bit operands."""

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
        """Splits the sum into enough parts to keep a GPU busy. One step adds `terms` terms."""
        blocks = self.sums.blocks
        wanted = min(self.tile.busy // self.tiles, blocks // _PART)
        steps = min(ceil_div(blocks, max(wanted, 1)), _RUN * _RUNS // terms)
        return replace(self, steps=steps, run=_RUN // terms)


def _side(loops: Contraction, axes: tuple[int, ...], channel: int | None, most: int) -> Side:
    """Channels are innermost in memory. A block that they do not fill goes on into the next tap."""
    if channel not in axes:
        return Side.of(loops.sizes, axes, is_flat=True).cut(_LEAST, most, _OVERHEAD)
    ordered, count = sorted(axes, key=lambda axis: axis == channel), loops.sizes[channel]
    is_flat = count < _LEAST or (count % VECTOR == 0 and count % most > 0)
    side = Side.of(loops.sizes, ordered, is_flat=is_flat)
    return replace(side, is_fixed=side.is_flat).cut(_LEAST, most, _OVERHEAD).trusted()


def _cut(product: Product, channel: int | None, tile: Tile) -> Blocking:
    loops = product.loops
    rows = _side(loops, loops.rows, channel, tile.rows)
    # A reduction would have to mask every element. Elsewhere a limit costs next to nothing.
    rows = rows.trusted() if product.output.reducers else rows
    sums = _side(loops, loops.sums, channel, tile.sums)
    columns = Side.of(loops.sizes, [loops.column]).cut(_LEAST, tile.columns, _OVERHEAD).trusted()
    return Blocking(tile, Side.of(loops.sizes, loops.batch), rows, sums, columns).split(sums.block)


def _depthwise(product: Product, tile: Tile) -> Blocking:
    """The longer of its rows and its sums runs down the tile, and the other has blocks of 1."""
    loops = product.loops
    rows, sums = (Side.of(loops.sizes, axes, is_flat=True) for axes in (loops.rows, loops.sums))
    columns = Side.of(loops.sizes, [loops.column])
    columns = columns.cut(8, tile.columns, _DEPTHWISE_OVERHEAD).trusted()
    height = tile.rows * tile.columns // columns.block
    if rows.length >= sums.length:
        rows, sums = replace(rows, block=height), replace(sums, is_fixed=True)
    else:
        sums = replace(sums, block=height)
    return Blocking(tile, Side.of(loops.sizes, loops.batch), rows, sums, columns).split(1)


def tile_for(product: Product, unit: Unit, chip: Chip) -> Tile:
    loops = product.loops
    if loops.is_depthwise:
        return Tile(rows=16, sums=1, columns=_SMALL, warps=4, stages=1, busy=8 * PROCESSORS)
    depth, columns = _STEP_BYTES // unit.dtype.itemsize, loops.sizes[loops.column]
    small = Tile(_SMALL, depth, _SMALL, warps=4, stages=chip.stages, busy=2 * PROCESSORS)
    if unit.precision == "ieee":
        side = _SMALL // 2 if unit.dtype == FLOAT64 else _SMALL
        return small._replace(rows=side, sums=_LEAST, columns=side)
    rows, sums = (math.prod(loops.sizes[a] for a in axes) for axes in (loops.rows, loops.sums))
    small = small._replace(is_turned=bool(product.output.reducers) and columns >= _SMALL)
    streams = sum(t.is_streamed for t in product.output.fragment.reads)
    large_programs = rows * columns * max(sums // _SPLIT_TERMS, 1) // _LARGE**2
    if large_programs < PROCESSORS or streams > _MOST_STREAMS:
        return small
    if columns <= _SMALL or (streams > 1 and small.is_turned):
        return small._replace(rows=_LARGE)
    # With registers capped, the epilogue's inputs or an integer product's extra sum would spill.
    registers = None if streams or unit.result == INT32 else _SHARING_REGISTERS
    return small._replace(rows=_LARGE, columns=_LARGE, warps=8, registers=registers)


def blocking_of(product: Product, channel: int | None, unit: Unit, chip: Chip) -> Blocking:
    """If A has taps, `channel` is the loop axis along its channels."""
    tile = tile_for(product, unit, chip)
    if product.loops.is_depthwise:
        return _depthwise(product, tile)
    edge = (tile.rows + tile.columns) * unit.dtype.itemsize * tile.stages
    while edge * tile.sums > chip.shared_bytes and tile.sums > _LEAST:
        tile = tile._replace(sums=tile.sums // 2)
    return _cut(product, channel, tile)
