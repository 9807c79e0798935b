"""The kernel that visits each position once: elementwise work, reductions and window operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from plait.backends.gpu.chips import Chip
from plait.backends.gpu.kernels.builder import Builder, Launch, Val, launch
from plait.backends.gpu.kernels.sink import Sink, tile_state
from plait.backends.gpu.kernels.tiles import Side, Site, load
from plait.backends.output import Output
from plait.backends.reducers import REDUCERS
from plait.backends.symbols import unflatten
from plait.core.dtypes import FLOAT32, FLOAT64, DType
from plait.core.layout import Order, moving_axes, row_major
from plait.graph.tasks import Reduction
from plait.graph.tensors import Tensor

# Computes the values which a stream's epilogue starts from.
Producer: TypeAlias = Callable[[Builder, Site], Sequence[Val]]

# Positions in a tile. One that is reduced is larger, so that there are few partial results.
_TILE, _REDUCED_TILE = 1024, 4096
# A longer sum of parts would lose accuracy in float32.
_SHORT_SUM = 16


class _Tiling(NamedTuple):
    """The axes of `outer` are not reduced, and a program has one position of them."""

    outer: Side
    rows: Side
    columns: Side
    reduced: int  # The axis of the tile.


def _tiling(output: Output, order: Order, volume: int) -> _Tiling:
    """Columns follow the innermost axis. Each side of a tile is reduced whole, or not at all."""
    shape = output.shape
    *others, inner = [axis for axis in order if shape[axis] > 1] or order[-1:]
    alike = [a for a in others if output.fields and output.reduces(a) == output.reduces(inner)]
    across = [axis for axis in others if axis not in alike]
    # A transposition needs whole cache lines on both sides.
    ends = (moving_axes(t.strides)[-1:] for t in output.tensors if t.is_streamed)
    turned = next(
        (end[0] for end in ends if end and end[0] in across and shape[end[0]] >= 32), None
    )
    rows = Side.of(shape, sorted(across, key=lambda a: a == turned), is_flat=turned is None)
    along = output.reduces(inner) and shape[inner] > 1
    widest = volume if not across or along else 32 if turned is not None else 64
    columns = Side.of(shape, [*alike, inner] if along else [inner]).cut(1, widest, overhead=8)
    height = volume // columns.block
    # Few tile sizes make few kernels, so a short side is not cut closely.
    rows = replace(rows, block=1 if not rows.axes else min(height, _roomy(rows.length)))
    columns = replace(
        columns, block=columns.block if across else min(volume, _roomy(columns.length))
    )
    return _Tiling(Side.of(shape, [] if along else alike), rows, columns, int(along))


def _roomy(length: int) -> int:
    return next(
        size for size in (1, 16, 128, 1024, _REDUCED_TILE) if size >= min(length, _REDUCED_TILE)
    )


def stream(
    chip: Chip, output: Output, order: Order, producer: Producer | None, detail: str
) -> list[Launch]:
    if 0 in output.shape:
        return []
    volume = _REDUCED_TILE if output.fields and not producer else _TILE
    outer, rows, columns, reduced = _tiling(output, order, volume)
    sides, tile = (outer, rows, columns), (rows.block, columns.block)
    sink = Sink.of(output, (rows, columns)[reduced].blocks)

    def emit(k: Builder) -> None:
        numbers = unflatten(k.program, [side.count(k) for side in sides])
        places = map(lambda side, n, axis: side.at(k, n, axis), sides, numbers, (0, 0, 1))
        site = Site.of(tile, len(output.shape), *places)
        sink.drain(k, site, producer(k, site) if producer else (), numbers[1 + reduced], reduced)

    programs, warps = math.prod(side.blocks for side in sides), 4 + 4 * (math.prod(tile) > _TILE)
    return [launch(chip, emit, programs, f"{detail}, tiles of {tile[0]}x{tile[1]}", warps=warps)]


def elementwise(
    chip: Chip, output: Output, detail: str = "elementwise", producer: Producer | None = None
) -> list[Launch]:
    output, _ = output.joined()
    return stream(chip, output, row_major(len(output.shape)), producer, detail)


def zeros(chip: Chip, output: Output, dtype: DType) -> list[Launch]:
    """Runs the epilogue on the result of an empty sum."""
    return elementwise(chip, output, "zeros", lambda k, site: [k.const(0, dtype)])


def sum_of_parts(chip: Chip, output: Output, parts: Tensor, count: int) -> list[Launch]:
    """Adds the parts of a split sum in order, and runs the epilogue on the total."""
    output, (parts,) = output.joined(parts)
    dtype = FLOAT64 if parts.dtype == FLOAT32 and count > _SHORT_SUM else parts.dtype

    def total(k: Builder, site: Site) -> Sequence[Val]:
        found = k.variable(0, dtype, site.shape)
        with k.loop(k.size(count), unroll=4) as part:
            found.value += load(k, replace(site, part=part), parts).cast(dtype)
        return [found.value.cast(parts.dtype)]

    return stream(chip, output, row_major(len(output.shape)), total, f"sum of {count} parts")


def finish(chip: Chip, reduced: Output, reduction: Reduction) -> list[Launch]:
    """Merges a reduction's parts in a fixed order, and runs what follows it."""
    if 0 in reduction.finish.shape:
        return []
    count = reduced.tally.parts
    output, fields = Output(reduction.finish).joined(*reduced.kept_fields(reduction))
    rank, results = len(output.shape), math.prod(output.shape)
    # With few results, the threads of a program share out the parts.
    width = 1 if results == 1 else 8 if count > 8 else 128
    columns = replace(Side.of(output.shape, range(rank), is_flat=True), block=width)
    parts = Side((rank,), (count,), 1 if width > 8 else _TILE // 4 // width, is_flat=True)
    tile, sink = (parts.block, width), Sink.of(output, 0)

    def emit(k: Builder) -> None:
        site, supply = Site.of(tile, rank, columns.at(k, k.program, 1)), iter(fields)
        merged = []
        for name in reduction.reducers:
            own = [next(supply) for _ in REDUCERS[name].empty]
            merged += REDUCERS[name].results(_merged(k, site, name, own, parts))
        sink.drain(k, replace(site, shape=(1, width)), merged, 0, 0)

    return [launch(chip, emit, columns.blocks, f"merge of {count} parts")]


def _merged(k: Builder, site: Site, name: str, fields: Sequence[Tensor], parts: Side) -> list[Val]:
    reducer = REDUCERS[name]
    if not parts.length:
        return [k.const(empty, FLOAT64) for empty in reducer.empty]
    state = [k.variable(empty, FLOAT64, site.shape) for empty in reducer.empty]
    if name == "moments":
        # All threads keep the first part's pivot. The count of 1 that holds it is taken back below.
        pivot = load(k, site, fields[1])
        state[0].value, state[1].value = pivot.like(1.0), pivot
    with k.loop(parts.count(k)) as block:
        index, limits = parts.at(k, block)
        there = replace(site.moved(site.index, *limits), part=index[parts.axes[0]])
        other = [
            there.masked(load(k, there, f), x) for f, x in zip(fields, reducer.empty, strict=True)
        ]
        for field, value in zip(state, reducer.merge([f.value for f in state], other), strict=True):
            field.value = value
    if name != "moments":
        return list(tile_state(name, state[0].value, site, 0))
    count, _, total, squares = (field.value for field in state)
    return [
        (count - 1.0).reduced("sum", 0),
        pivot,
        total.reduced("sum", 0),
        squares.reduced("sum", 0),
    ]
