"""*Streams*: kernels that visit each position once, for elementwise work, reductions and pools."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from plait.backends.gpu.chips import PROCESSORS, Chip
from plait.backends.gpu.kernels.builder import Builder, Index, Launch, Val, launch
from plait.backends.gpu.kernels.sink import Sink, folding
from plait.backends.gpu.kernels.tiles import Place, Side, Site, load
from plait.backends.output import Outlet
from plait.backends.reducers import REDUCERS
from plait.backends.symbols import unflatten
from plait.core.dtypes import FLOAT32, FLOAT64, DType
from plait.core.layout import Order, ceil_div, moving_axes, row_major
from plait.graph.tasks import Reduction
from plait.graph.tensors import Tensor

# Computes the values which a stream's epilogue starts from.
Producer: TypeAlias = Callable[[Builder, Site], Sequence[Val]]

# Positions in a tile: of plain work, of windows, and of a reduction that takes one tile at a time.
_TILE, _WINDOWS_TILE, _REDUCED_TILE = 2048, 1024, 4096
_WIDEST = 64
# A longer sum would lose accuracy in float32.
_SHORT_SUM = 16
# With fewer programs than this, a GPU is not kept busy.
_BUSY = 8 * PROCESSORS


class _Partition(NamedTuple):
    """The axes of `outer` are not reduced, and a program has one position of them."""

    outer: Side
    rows: Side
    columns: Side
    reduced: int  # The axis of the tile that reductions go along: 0 for rows, 1 for columns.


def _tiling(output: Outlet, order: Order, volume: int) -> _Partition:
    """Columns follow the innermost axis. Each side of a tile is reduced whole, or not at all."""
    shape = output.shape
    *others, inner = [axis for axis in order if shape[axis] > 1] or order[-1:]
    alike = [a for a in others if output.fields and output.reduces(a) == output.reduces(inner)]
    across = [axis for axis in others if axis not in alike]
    # A transposition needs whole cache lines on both sides.
    ends = (moving_axes(t.strides)[-1:] for t in output.tensors if t.is_streamed)
    turned = next((a for end in ends for a in end if a in across and shape[a] >= 32), None)
    rows = Side.of(shape, sorted(across, key=lambda a: a == turned), is_flat=turned is None)
    along = output.reduces(inner) and shape[inner] > 1
    widest = volume if not across or along else 32 if turned is not None else _WIDEST
    columns = Side.of(shape, [*alike, inner] if along else [inner]).cut(1, widest, overhead=8)
    height = volume // columns.block
    # Few tile sizes make few kernels, so a short side is not cut closely.
    rows = replace(rows, block=1 if not rows.axes else min(height, _roomy(rows.length)))
    if not across:
        columns = replace(columns, block=min(volume, _roomy(columns.length)))
    return _Partition(Side.of(shape, [] if along else alike), rows, columns, int(along))


def _roomy(length: int) -> int:
    return next((size for size in (1, 16, 128, 1024) if size >= length), 1 << 16)


def _volume(output: Outlet, has_producer: bool) -> int:
    if has_producer:
        return _WINDOWS_TILE
    if output.fields and set(output.reducers) != {"sum"}:
        return _REDUCED_TILE
    return _TILE if math.prod(output.shape) >= 4 * PROCESSORS * _TILE or output.fields else 1024


class Work(NamedTuple):
    """Tiles that do not depend on each other. `emit` writes the code for one, given its number.

    It also gets the place along the axes that the tiles leave out, and that place's number.
    """

    emit: Callable[[Builder, Index, Place, Index], None]
    tiles: int
    detail: str
    warps: int

    def launches(self, chip: Chip) -> list[Launch]:
        def emit(k: Builder) -> None:
            self.emit(k, k.program, Place({}), 0)

        return [launch(chip, emit, self.tiles, self.detail, warps=self.warps)]


def stream(
    chip: Chip,
    output: Outlet,
    order: Order,
    producer: Producer | None,
    detail: str,
    volume: int | None = None,
) -> list[Launch]:
    if 0 in output.shape:
        return []
    volume = volume or _volume(output, bool(producer))
    return streaming(output, order, producer, detail, volume).launches(chip)


def streaming(
    output: Outlet,
    order: Order,
    producer: Producer | None,
    detail: str,
    volume: int,
    places: int = 1,
) -> Work:
    """It covers the axes in `order`. A reduction gets parts for `places` along the others."""
    outer, *sides, reduced = _tiling(output, order, volume)
    tile, blocks = tuple(side.block for side in sides), sides[reduced].blocks
    # A program adds up several tiles, so that there are few partial results to merge.
    turns = places * math.prod(side.blocks for side in (outer, *sides)) // _BUSY
    turns = max(min(turns, blocks, _SHORT_SUM), 1) if set(output.reducers) == {"sum"} else 1
    parts = ceil_div(blocks, turns)
    sink = Sink(output, output.claim(places * parts), places * blocks == 1)

    def emit(k: Builder, program: Index, given: Place, place: Index) -> None:
        counts = [side.count(k) for side in sides]
        counts[reduced] = counts[reduced] if turns == 1 else k.argument(parts)
        number, *numbers = unflatten(program, [outer.count(k), *counts])
        across = sides[1 - reduced].at(k, numbers[1 - reduced], 1 - reduced)
        kept, part = (given, outer.at(k, number), across), numbers[reduced]
        part = part if places == 1 else place * counts[reduced] + part

        def visit(block: Index) -> tuple[Site, list[Val]]:
            site = Site.of(tile, len(output.shape), *kept, sides[reduced].at(k, block, reduced))
            return site, sink.store(k, site, producer(k, site) if producer else ())

        if turns == 1:
            sink.reduce(k, *visit(numbers[reduced]), part, reduced)
            return
        formula = output.fragment.formula
        types = [formula.steps[n].dtype for n in formula.results[len(output.fragment.stores) :]]
        totals = [k.variable(0, FLOAT32 if t == FLOAT32 else FLOAT64, tile) for t in types]
        first = numbers[reduced] * (most := k.argument(turns))
        with k.loop(k.index(k.argument(blocks) - first).at_most(most)) as turn:
            site, values = visit(first + turn)
            for total, value in zip(totals, values, strict=True):
                total.value += site.masked(value.cast(total.value.dtype), 0.0)
        site = Site.of(tile, len(output.shape), *kept)
        sink.reduce(k, site, [total.value for total in totals], part, reduced)

    programs, detail = (
        outer.blocks * sides[1 - reduced].blocks * parts,
        f"{detail}, tiles of {tile[0]}x{tile[1]}",
    )
    return Work(emit, programs, detail, 8 if math.prod(tile) > 2048 else 4)


def elementwise(
    chip: Chip, output: Outlet, detail: str = "elementwise", producer: Producer | None = None
) -> list[Launch]:
    output, _ = output.joined()
    return stream(chip, output, row_major(len(output.shape)), producer, detail)


def zeros(chip: Chip, output: Outlet, dtype: DType) -> list[Launch]:
    """Runs the epilogue on the result of an empty sum."""
    return elementwise(chip, output, "zeros", lambda k, site: [k.const(0, dtype)])


def sum_of_parts(chip: Chip, output: Outlet, parts: Tensor, count: int) -> list[Launch]:
    """Adds the parts of a split sum in order, and runs the epilogue on the total."""
    output, (parts,) = output.joined(parts)
    dtype = FLOAT64 if parts.dtype == FLOAT32 and count > _SHORT_SUM else parts.dtype

    def total(k: Builder, site: Site) -> Sequence[Val]:
        found = k.variable(0, dtype, site.shape)
        with k.loop(k.size(count), unroll=8) as part:
            found.value += load(k, replace(site, part=part), parts).cast(dtype)
        return [found.value.cast(parts.dtype)]

    volume = 1024 if math.prod(output.shape) >= 1024 * PROCESSORS or output.fields else 128
    order = row_major(len(output.shape))
    return stream(chip, output, order, total, f"sum of {count} parts", volume)


def _merging_tile(count: int, results: int) -> tuple[int, int, int]:
    """A tile's parts and results, and its warps. With many parts, the threads share them out."""
    if results == 1:
        return 256, 1, 4
    if count <= 8:
        return 1, 128, 4
    return (64, 4, 4) if count <= 256 else (256, 4, 16)


def finish(chip: Chip, reduced: Outlet, reduction: Reduction) -> list[Launch]:
    """Merges a reduction's parts in a fixed order, and runs what follows it."""
    if 0 in reduction.finish.shape:
        return []
    output, fields = Outlet(reduction.finish).joined(*reduced.kept_fields(reduction))
    return finishing(output, row_major(len(output.shape)), reduced, fields).launches(chip)


def finishing(output: Outlet, order: Order, reduced: Outlet, fields: Sequence[Tensor]) -> Work:
    """It covers the axes in `order`. `fields` are those of `reduced`, in the shape of `output`."""
    count, rank = reduced.tally.parts, len(output.shape)
    height, width, warps = _merging_tile(count, math.prod(output.shape[axis] for axis in order))
    columns = replace(Side.of(output.shape, order, is_flat=True), block=width)
    parts = Side((rank,), (count,), height)
    tile, sink = (parts.block, width), Sink.of(output, 0)

    def emit(k: Builder, program: Index, given: Place, place: Index) -> None:
        site, supply = Site.of(tile, rank, given, columns.at(k, program, 1)), iter(fields)
        merged, reads = [], sink.fetch(k, replace(site, shape=(1, width)))
        for name in reduced.reducers:
            own = [next(supply) for _ in REDUCERS[name].empty]
            merged += REDUCERS[name].results(_merged(k, site, name, own, parts))
        sink.drain(k, replace(site, shape=(1, width)), merged + reads, 0, 0)

    return Work(emit, columns.blocks, f"merge of {count} parts", warps)


def _merged(k: Builder, site: Site, name: str, fields: Sequence[Tensor], parts: Side) -> list[Val]:
    reducer = REDUCERS[name]
    if not parts.length:
        return [k.const(empty, reducer.dtype) for empty in reducer.empty]
    state = [k.variable(empty, reducer.dtype, site.shape) for empty in reducer.empty]
    if name == "moments":
        # All threads keep the first part's pivot. The count of 1 that holds it is taken back below.
        pivot = load(k, site, fields[1])
        state[0].value, state[1].value = pivot.like(1.0), pivot
    with k.loop(parts.count(k), unroll=4) as block:
        index, limits, _ = parts.at(k, block)
        there = replace(site.limited(*limits), part=index[parts.axes[0]])
        other = [
            there.masked(load(k, there, f), x) for f, x in zip(fields, reducer.empty, strict=True)
        ]
        for field, value in zip(state, reducer.merge([f.value for f in state], other), strict=True):
            field.value = value
    if name != "moments":
        return reducer.folded([field.value for field in state], folding(0))
    count, _, total, squares = (field.value for field in state)
    count, total, squares = (x.reduced("sum", 0) for x in (count - 1.0, total, squares))
    return [count, pivot, total, squares]
