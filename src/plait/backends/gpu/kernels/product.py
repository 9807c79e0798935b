"""Products as implicit matrix multiplications: A's tiles are gathered where they lie.

A depthwise product has no matrix in it, and multiplies its tiles position by position. A long sum
for a small result is split, and the parts are added in order: there are no atomics.
"""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace

from plait.backends.contractions import Contraction, Product
from plait.backends.gpu.chips import PROCESSORS, Chip
from plait.backends.gpu.kernels.builder import Builder, Index, Launch, Val, launch, type_name
from plait.backends.gpu.kernels.sink import Sink
from plait.backends.gpu.kernels.stream import sum_of_parts, zeros
from plait.backends.gpu.kernels.tiles import Place, Side, Site, convert, load, read
from plait.backends.symbols import dot, unflatten
from plait.core.dtypes import BYTES, FLOAT16, FLOAT32, FLOAT64, HALVES, INT32, DType
from plait.core.layout import Shape, ceil_div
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


@dataclass(frozen=True)
class _Unit:
    """What multiplies: the type of its operands, and for float32 whether it is "ieee" or "tf32"."""

    dtype: DType
    precision: str
    result: DType

    @staticmethod
    def of(product: Product, mode: str, chip: Chip) -> _Unit:
        dtype, stored = product.a.dtype, stored_type(product.a)
        if dtype in BYTES:  # One step's sum of products of bytes is exact in float32.
            return _Unit(FLOAT16, "", INT32)
        is_half = stored is not None and stored in HALVES and stored_type(product.b) is not None
        if is_half and stored == stored_type(product.b) and mode != "strict":
            return _Unit(product.a.reads[0].dtype, "", dtype)
        is_rough = mode in ("tensor_op", "allow_conversion") and dtype == FLOAT32 and chip.has_tf32
        return _Unit(dtype, "tf32" if is_rough else "ieee", dtype)

    def multiply(self, k: Builder, a: Val, b: Val, total: Val) -> Val:
        if k.chip.is_interpreted and self.dtype in HALVES:  # It has no bfloat16 arithmetic.
            a, b = convert(a, FLOAT32), convert(b, FLOAT32)
        if self.result == INT32:
            return total + k.value(f"tl.dot({a}, {b})", FLOAT32, total.shape).cast(INT32)
        precision = f', input_precision="{self.precision}"' * bool(self.precision)
        text = f"tl.dot({a}, {b}, {total}{precision}, out_dtype={type_name(total.dtype)})"
        return k.value(text, total.dtype, total.shape)


@dataclass(frozen=True)
class _Blocking:
    """A program makes one tile of rows and columns, from `steps` blocks of the sums."""

    batch: Side
    rows: Side
    sums: Side
    columns: Side
    steps: int = 0

    @property
    def tiles(self) -> int:
        return self.batch.blocks * self.rows.blocks * self.columns.blocks

    @property
    def splits(self) -> int:
        return ceil_div(self.sums.blocks, self.steps)

    def split(self, terms: int) -> _Blocking:
        """Enough parts to keep a GPU busy. Each step adds `terms` to a sum."""
        blocks = self.sums.blocks
        is_busy = 4 * self.tiles >= 3 * PROCESSORS
        wanted = 1 if is_busy else min(2 * PROCESSORS // self.tiles, blocks // _PART)
        return replace(self, steps=min(ceil_div(blocks, max(wanted, 1)), _RUN * _RUNS // terms))


def _side(loops: Contraction, axes: tuple[int, ...], channel: int | None) -> Side:
    """Channels are innermost in memory. If there are few, a block goes on into the next tap."""
    if channel not in axes:
        return Side.of(loops.sizes, axes, is_flat=True)
    ordered = sorted(axes, key=lambda axis: axis == channel)
    return Side.of(loops.sizes, ordered, is_flat=loops.sizes[ordered[-1]] < _LEAST)


def _blocking(loops: Contraction, channel: int | None, unit: _Unit, chip: Chip) -> _Blocking:
    batch, columns = Side.of(loops.sizes, loops.batch), Side.of(loops.sizes, [loops.column])
    if loops.is_depthwise:
        rows, sums = (Side.of(loops.sizes, axes, is_flat=True) for axes in (loops.rows, loops.sums))
        columns = columns.cut(8, 64, overhead=8)
        # The longer of the two runs down the tile.
        long = replace(max(rows, sums, key=lambda side: side.length), block=1024 // columns.block)
        rows, sums = (long, sums) if long.axes == rows.axes else (rows, long)
        return _Blocking(batch, rows, sums, columns).split(1)
    rows, sums = _side(loops, loops.rows, channel), _side(loops, loops.sums, channel)
    is_plain = unit.precision == "ieee"
    widest = 32 if unit.dtype == FLOAT64 else 64 if is_plain else 128
    sums = sums.cut(_LEAST, _LEAST if is_plain else 128 // unit.dtype.itemsize, overhead=32)
    for most in widest, min(widest, 64):
        cut = _Blocking(batch, rows.cut(_LEAST, most, 64), sums, columns.cut(_LEAST, most, 64))
        if cut.tiles * max(sums.blocks // (4 * _PART), 1) >= PROCESSORS:
            break
    edge = (cut.rows.block + cut.columns.block) * unit.dtype.itemsize * chip.stages
    while edge * cut.sums.block > chip.shared_bytes and cut.sums.block > _LEAST:
        cut = replace(cut, sums=replace(cut.sums, block=cut.sums.block // 2))
    return cut.split(cut.sums.block)


@dataclass(frozen=True)
class _Program:
    product: Product
    unit: _Unit
    blocking: _Blocking
    sink: Sink

    def emit(self, k: Builder) -> None:
        cut, loops = self.blocking, self.product.loops
        counts = cut.batch.count(k), k.size(cut.splits), cut.rows.count(k), cut.columns.count(k)
        batch, split, row, column = unflatten(k.program, counts)
        shared, rows = cut.batch.at(k, batch), cut.rows.at(k, row)
        columns, tile = cut.columns.at(k, column, 1), (cut.rows.block, cut.columns.block)
        total = self._sum(k, split, shared, rows, columns)
        site = replace(Site.of(tile, len(loops.sizes), shared, rows, columns), part=split)
        self.sink.drain(k, site, [total], row, 0)

    def _sum(self, k: Builder, split: Index, shared: Place, rows: Place, columns: Place) -> Val:
        cut, unit, is_depthwise = self.blocking, self.unit, self.product.loops.is_depthwise
        height = max(cut.rows.block, cut.sums.block) if is_depthwise else cut.rows.block
        shape, steps = (height, cut.columns.block), k.size(cut.steps)
        first = split * steps
        count = (
            steps if cut.splits == 1 else k.index(k.size(cut.sums.blocks) - first).at_most(steps)
        )
        # Rounding errors grow with the length of a run, so a long sum is a sum of runs.
        run = _RUN if is_depthwise else _RUN // cut.sums.block
        is_long = unit.precision == "ieee" and cut.steps > run
        outer = k.variable(0, unit.result, shape)
        with k.loop((count + run - 1) // run) if is_long else nullcontext(0) as number:
            total = k.variable(0, unit.result, shape) if is_long else outer
            with k.loop(k.index(count - number * run).at_most(run) if is_long else count) as step:
                block = first + number * run + step
                total.value = self._step(k, block, total.value, shared, rows, columns)
            if is_long:
                outer.value += total.value
        return outer.value.reduced("sum", 0) if height > cut.rows.block else outer.value

    def _step(
        self, k: Builder, block: Index, total: Val, shared: Place, rows: Place, columns: Place
    ) -> Val:
        (loops, a, b, _), cut = self.product, self.blocking
        down, rank = cut.sums.at(k, block, 0), len(loops.sizes)
        if loops.is_depthwise:
            site = Site.of(total.shape, rank, shared, rows, down, columns)
            x = self._operand(k, self._of_a(k, site), a)
            w = read(k, Site.of(total.shape, rank, shared, down, columns), b).cast(total.dtype)
            w = site.masked(w, 0) if cut.sums.block > 1 else w
            return total + x * w if total.dtype == INT32 else x.fma(w, total)
        across = Site.of(
            (cut.rows.block, cut.sums.block), rank, shared, rows, cut.sums.at(k, block, 1)
        )
        below = Site.of((cut.sums.block, cut.columns.block), rank, shared, down, columns)
        x, w = self._operand(k, self._of_a(k, across), a), self._operand(k, below, b)
        return self.unit.multiply(k, x, w, total)

    def _of_a(self, k: Builder, site: Site) -> Site:
        """The site in A's own axes. Padding is outside its limits."""
        loops, index, limits = self.product.loops, list[Index](), list[Val]()
        is_padded = any(map(loops.is_padded, loops.coordinates))
        for n, (size, offset, weights) in enumerate(loops.coordinates):
            k.fits(abs(offset) + sum(weight * loops.sizes[axis] for axis, weight in weights))
            moving = [(axis, weight) for axis, weight in weights if loops.sizes[axis] > 1]
            indices = [site.index[axis] for axis, _ in moving]
            # After the image and the channel, all of a convolution's axes are treated alike.
            if n < 2 or len(weights) == 1:
                index.append(dot(indices, [k.size(weight, aligned=True) for _, weight in moving]))
                continue
            index.append(i := k.argument(offset) + dot(indices, [k.argument(w) for _, w in moving]))
            limits += [i >= 0, i < k.argument(size)] if is_padded else []
        return site.moved(index, *limits)

    def _operand(self, k: Builder, site: Site, operand: Fragment) -> Val:
        """The whole tile, with zeros outside."""
        dtype = self.unit.result if self.product.loops.is_depthwise else self.unit.dtype
        if stored_type(operand) is None:
            x = site.masked(read(k, site, operand), 0)
        else:
            x = load(k, site, operand.reads[0], whole=True)
        return x.cast(dtype) if x.dtype in BYTES else convert(x, dtype)


def product_launches(chip: Chip, product: Product, mode: str, channel: int | None) -> list[Launch]:
    """`mode` is the math mode. If A has taps, `channel` is the loop axis along its channels."""
    loops, output = product.loops, product.output
    unit = _Unit.of(product, mode, chip)
    if loops.is_depthwise:
        unit = replace(unit, precision="ieee")
    if 0 in loops.sizes:
        return zeros(chip, output, unit.result)
    cut, made, after = _blocking(loops, channel, unit, chip), output, []
    if cut.splits > 1:
        made, parts = output.split(cut.splits, unit.result)
        after = sum_of_parts(chip, output, parts, cut.splits)
    program = _Program(product, unit, cut, Sink.of(made, cut.rows.blocks))
    blocks: Shape = cut.rows.block, cut.sums.block, cut.columns.block
    how = "depthwise" if loops.is_depthwise else f"product on {unit.precision or unit.dtype.name}"
    first = launch(
        chip,
        program.emit,
        cut.tiles * cut.splits,
        f"{how}, tiles of {'x'.join(map(str, blocks))}",
        warps=8 if blocks[0] * blocks[2] > 128 * 64 else 4,
        stages=1 if loops.is_depthwise else chip.stages,
    )
    return [replace(first, flops=2 * math.prod(loops.sizes)), *after]
