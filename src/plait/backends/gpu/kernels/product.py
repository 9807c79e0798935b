"""Products as implicit matrix multiplications: A's tiles are gathered where they lie.

A depthwise product has no matrix in it, and multiplies its tiles position by position. A long sum
for a small result is split, and the parts are added in order: there are no atomics.
"""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace

from plait.backends.contractions import Contraction, Product
from plait.backends.gpu.chips import Chip
from plait.backends.gpu.kernels.blocking import Blocking, Unit, blocking_of, stored_type
from plait.backends.gpu.kernels.builder import (
    UNROLLED,
    Builder,
    Index,
    Launch,
    Val,
    launch,
    type_name,
)
from plait.backends.gpu.kernels.sink import Sink
from plait.backends.gpu.kernels.stream import sum_of_parts, zeros
from plait.backends.gpu.kernels.tiles import Place, Shifted, Site, convert, load, read
from plait.backends.spaces import reindexer
from plait.backends.symbols import dot, unflatten
from plait.core.dtypes import BYTES, FLOAT32, HALVES, INT32
from plait.core.layout import Shape
from plait.graph.tasks import Fragment
from plait.graph.tensors import Tensor

_Places = tuple[Place, Place, Place]  # A program's batch, rows and columns.


def _in_loop_axes(loops: Contraction, a: Fragment) -> Fragment:
    """A with one axis for each loop. Padding puts its first position before its first element."""
    reindex = reindexer(loops.sizes, [(c.offset, dict(c.weights)) for c in loops.coordinates])

    def change(old: Tensor) -> Tensor:
        new = reindex(old)
        shift = new.offset - old.offset
        return Shifted(old.storage, new.shape, old.dtype, new.strides, old.offset, shift)

    return a.through(change, loops.sizes)


@dataclass(frozen=True)
class _ProductKernel:
    """Here A too has one axis for each loop. If A was padded, it has more channels than B or C."""

    product: Product
    unit: Unit
    blocking: Blocking
    sink: Sink

    @property
    def _down(self) -> int:
        """The axis of the result's tile along which the rows run."""
        return int(self.blocking.tile.is_turned)

    def _shape(self, rows: int, columns: int) -> Shape:
        return (columns, rows) if self._down else (rows, columns)

    def _site(self, shape: Shape, *places: Place) -> Site:
        return Site.of(shape, len(self.product.loops.sizes), *places)

    def emit(self, k: Builder) -> None:
        cut, down = self.blocking, self._down
        counts = cut.batch.count(k), k.size(cut.splits), cut.rows.count(k), cut.columns.count(k)
        batch, split, row, column = unflatten(k.program, counts)
        shared, rows = cut.batch.at(k, batch), cut.rows.at(k, row, down)
        places = shared, rows, cut.columns.at(k, column, 1 - down)
        site = self._site(self._shape(cut.rows.block, cut.columns.block), *places)
        site = replace(self._within(k, site, self.sink.output.shape), part=split)
        reads = self.sink.fetch(k, site) if cut.tile.reads_early else []
        total = self._sum(k, split, places)
        self.sink.drain(k, site, [total, *reads], row, down)

    def _sum(self, k: Builder, split: Index, places: _Places) -> Val:
        cut, unit, is_depthwise = self.blocking, self.unit, self.product.loops.is_depthwise
        height = max(cut.rows.block, cut.sums.block) if is_depthwise else cut.rows.block
        is_unrolled = cut.sums.block == 1 and cut.sums.blocks <= UNROLLED
        shape = self._shape(height, cut.columns.block)
        first = 0 if cut.splits == 1 else split * k.size(cut.steps)
        count = cut.steps if is_unrolled else k.size(cut.steps)
        if cut.splits > 1:
            count = k.index(k.size(cut.sums.blocks) - first).at_most(count)
        # Rounding errors grow with the length of a run, so a long sum is a sum of runs.
        run, is_long = cut.run, unit.precision == "ieee" and cut.steps > cut.run
        outer = k.variable(0, unit.result, shape)
        with k.loop((count + run - 1) // run) if is_long else nullcontext(0) as number:
            total = k.variable(0, unit.result, shape) if is_long else outer
            length = k.index(count - number * run).at_most(run) if is_long else count
            with k.loop(length, unroll=4 if is_depthwise else 1) as step:
                block = first + number * run + step
                take = self._depthwise_step if is_depthwise else self._step
                total.value = take(k, block, total.value, places)
            if is_long:
                outer.value += total.value
        return outer.value.reduced("sum", 0) if height > cut.rows.block else outer.value

    def _depthwise_step(self, k: Builder, block: Index, total: Val, places: _Places) -> Val:
        shared, rows, columns = places
        (_, a, b, _), sums = self.product, self.blocking.sums.at(k, block, 0)
        site = self._site(total.shape, shared, rows, sums, columns)
        x = self._operand(k, self._inside_a(k, site), a)
        w = read(k, self._site(total.shape, shared, sums, columns), b).cast(total.dtype)
        w = site.masked(w, 0) if self.blocking.sums.block > 1 else w
        return total + x * w if total.dtype == INT32 else x.fma(w, total)

    def _step(self, k: Builder, block: Index, total: Val, places: _Places) -> Val:
        shared, rows, columns = places
        (_, a, b, _), cut, down = self.product, self.blocking, self._down
        across, below = (cut.sums.at(k, block, axis) for axis in (1 - down, down))
        of_a = self._site(self._shape(cut.rows.block, cut.sums.block), shared, rows, across)
        of_b = self._site(self._shape(cut.sums.block, cut.columns.block), shared, below, columns)
        x = self._operand(k, self._inside_a(k, of_a), a)
        w = self._operand(k, self._within(k, of_b, b.shape), b)
        return self._multiply(k, *((w, x) if down else (x, w)), total)

    def _multiply(self, k: Builder, left: Val, right: Val, total: Val) -> Val:
        if k.chip.is_interpreted and self.unit.dtype in HALVES:  # No bfloat16 arithmetic there.
            left, right = convert(left, FLOAT32), convert(right, FLOAT32)
        if total.dtype == INT32:
            return total + k.value(f"tl.dot({left}, {right})", FLOAT32, total.shape).cast(INT32)
        precision = f', input_precision="{self.unit.precision}"' * bool(self.unit.precision)
        text = f"tl.dot({left}, {right}, {total}{precision}, out_dtype={type_name(total.dtype)})"
        return k.value(text, total.dtype, total.shape)

    def _inside_a(self, k: Builder, site: Site) -> Site:
        """The site, with limits that leave out A's padding."""
        loops = self.product.loops
        for size, offset, weights in filter(loops.is_padded, loops.coordinates):
            k.fits(abs(offset) + sum(weight * loops.sizes[axis] for axis, weight in weights))
            indices = [site.index[axis] for axis, _ in weights]
            factors = [k.argument(weight) for _, weight in weights]
            place = k.index(k.argument(offset) + dot(indices, factors))
            site = site.limited(place.is_within(k.argument(size)))
        return site

    def _within(self, k: Builder, site: Site, shape: Shape) -> Site:
        """The site, with limits that leave out the channels that only a padded A has."""
        sizes = zip(site.index, shape, self.product.loops.sizes, strict=True)
        return site.limited(*(k.index(i) < own for i, own, most in sizes if 1 < own < most))

    def _operand(self, k: Builder, site: Site, operand: Fragment) -> Val:
        """The whole tile, with zeros outside."""
        if stored_type(operand) is None:
            x = site.masked(read(k, site, operand), 0)
        else:
            x = load(k, site, operand.reads[0], whole=True)
        return x.cast(self.unit.dtype) if x.dtype in BYTES else convert(x, self.unit.dtype)


def product_launches(chip: Chip, product: Product, mode: str, channel: int | None) -> list[Launch]:
    """`mode` is the math mode. If A has taps, `channel` is the loop axis along its channels."""
    (loops, a, b, output), unit = product, Unit.of(product, mode, chip)
    if 0 in loops.sizes:
        return zeros(chip, output, unit.result)
    cut, made, after = blocking_of(product, channel, unit, chip), output, []
    if cut.splits > 1:
        made, parts = output.split(cut.splits, unit.result)
        after = sum_of_parts(chip, output, parts, cut.splits)
    product = product._replace(a=_in_loop_axes(loops, a))
    program = _ProductKernel(product, unit, cut, Sink.of(made, cut.rows.blocks))
    blocks = "x".join(str(side.block) for side in (cut.rows, cut.sums, cut.columns))
    how = "depthwise" if loops.is_depthwise else f"product on {unit.precision or unit.dtype.name}"
    detail, tile = f"{how}, tiles of {blocks}", cut.tile
    options = tile.warps, tile.stages, tile.registers
    first = launch(chip, program.emit, cut.tiles * cut.splits, detail, *options)
    terms = math.prod(map(max, b.shape, output.shape))
    return [replace(first, flops=2 * terms), *after]
