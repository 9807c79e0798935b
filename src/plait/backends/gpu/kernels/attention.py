"""Attention in tiles of queries and keys.

Each program owns one tile of one result, and loops over the other side. So the backward pass makes
the weights once for dq and once for dk and dv, and needs no atomics. Features beyond `_WIDEST` are
cut into chunks, which are looped over for a score, and shared among programs for a result.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from plait.backends.attending import Heads, additive, finite_or_zero, inverse_or_zero
from plait.backends.gpu.chips import Chip
from plait.backends.gpu.kernels.blocking import stored_type
from plait.backends.gpu.kernels.builder import Builder, Index, Launch, Val, launch, type_name
from plait.backends.gpu.kernels.tiles import Side, Site, convert, load, read, store
from plait.backends.output import Outlet
from plait.backends.symbols import dot, unflatten
from plait.backends.vmath import decay
from plait.core.dtypes import FLOAT32, HALVES, INT64, DType
from plait.core.layout import dense_strides
from plait.graph.tasks import Fragment, FusedTask
from plait.graph.tensors import Tensor
from plait.ops.attention_passes import Attention, AttentionBackward, AttentionPass, Operands

# The shortest side of a matrix instruction, and the most bytes of one row's features in a tile.
_LEAST, _WIDEST = 16, 256
# The queries and the keys of a tile, on matrix units and in IEEE arithmetic.
_ON_UNITS, _IEEE = 64, 32


class Stretch(NamedTuple):
    """Block `number` of a side that has one axis, or none if its length is 1."""

    side: Side
    number: Index

    def along(self, k: Builder, axis: int) -> tuple[Val, Val]:
        """Its indices along an axis of a tile, and which of them are real."""
        index = k.arange(self.side.block, axis) + self.number * self.side.block
        return index, index < k.argument(self.side.length, self.side, aligned=True)


@dataclass(frozen=True)
class _Tiled:
    heads: Heads
    given: Operands[Fragment]
    stores: Sequence[Tensor]
    unit: DType  # The type that is multiplied.
    queries: Side
    keys: Side
    features: Side
    outputs: Side

    def site(self, k: Builder, head: Sequence[Index], rows: Stretch, columns: Stretch) -> Site:
        (down, is_row), (across, is_column) = rows.along(k, 0), columns.along(k, 1)
        shape = rows.side.block, columns.side.block
        return Site(shape, [*head, down, across], (is_row, is_column))

    def column(self, k: Builder, head: Sequence[Index], queries: Stretch) -> Site:
        index, is_real = queries.along(k, 0)
        return Site((queries.side.block, 1), [*head, index], (is_real,))

    def factor(self, k: Builder, source: Fragment, site: Site) -> Val:
        """The whole tile, with zeros outside."""
        if stored_type(source) is None:
            return site.masked(read(k, site, source), 0)
        return load(k, site, source.reads[0], whole=True)

    def product(self, k: Builder, a: Val, b: Val, total: Val) -> Val:
        a, b = convert(a, self.unit), convert(b, self.unit)
        if k.chip.is_interpreted and self.unit in HALVES:  # No bfloat16 arithmetic there.
            a, b = convert(a, FLOAT32), convert(b, FLOAT32)
        precision = ', input_precision="ieee"' * (self.unit not in HALVES)
        text = f"tl.dot({a}, {b}, {total}{precision}, out_dtype={type_name(total.dtype)})"
        return k.value(text, total.dtype, total.shape)

    def dots(
        self,
        k: Builder,
        head: Sequence[Index],
        left: tuple[Fragment, Stretch],
        right: tuple[Fragment, Stretch],
        side: Side,
    ) -> Val:
        """The product of each row of one tensor with each row of another, along `side`."""
        total = k.variable(0, self.heads.dtype, (left[1].side.block, right[1].side.block))
        with k.loop(side.blocks if side.blocks == 1 else side.count(k)) as chunk:
            a, b = (
                self.factor(k, source, self.site(k, head, rows, Stretch(side, chunk)))
                for source, rows in (left, right)
            )
            total.value = self.product(k, a, _turned(b), total.value)
        return total.value

    def scores(self, k: Builder, head: Sequence[Index], queries: Stretch, keys: Stretch) -> Val:
        """They are -inf outside the tensor."""
        given, scoring, site = self.given, self.heads.scoring, self.site(k, head, queries, keys)
        x = self.dots(k, head, (given.q, queries), (given.k, keys), self.features) * scoring.scale
        if given.mask:
            x += additive(read(k, site, given.mask), x)
        if scoring.is_causal:
            site = site.limited(k.index(site.index[-1]) <= site.index[-2])
        return site.masked(x, -math.inf)

    def dropped(
        self, k: Builder, x: Val, head: Sequence[Index], queries: Stretch, keys: Stretch
    ) -> Val:
        heads, (query, _), (key, _) = self.heads, queries.along(k, 0), keys.along(k, 1)
        words = [read(k, Site((1, 1), [0], ()), word) for word in self.given.key]
        number = k.index(dot(head, [k.size(stride) for stride in dense_strides(heads.batch)]))
        lengths = (k.argument(length).cast(INT64) for length in (heads.queries, heads.keys))
        first = (number.cast(INT64) * next(lengths) + query.cast(INT64)) * next(lengths)
        return heads.dropped(x, first, key.cast(INT64), words)

    def gradients(
        self, k: Builder, head: Sequence[Index], queries: Stretch, keys: Stretch
    ) -> tuple[Val, Val]:
        """The weights after dropout, and the gradient of the scores. Both are 0 outside."""
        given, site, column = (
            self.given,
            self.site(k, head, queries, keys),
            self.column(k, head, queries),
        )
        assert given.dy is not None
        highest, inverse, mean = (read(k, column, row) for row in given.rows)
        weights = decay(self.scores(k, head, queries, keys) - highest) * inverse
        kept = self.dropped(k, weights, head, queries, keys)
        slopes = self.dots(k, head, (given.dy, queries), (given.v, keys), self.outputs)
        return site.masked(kept, 0.0), site.masked(kept.fma(slopes, -(weights * mean)), 0.0)

    def place(self, k: Builder, *sides: Side) -> tuple[list[Index], list[Stretch]]:
        """The program's head, and its block of each side."""
        counts = [*map(k.size, self.heads.batch), *(k.size(side.blocks) for side in sides)]
        found, rank = unflatten(k.program, counts), len(self.heads.batch)
        return found[:rank], list(map(Stretch, sides, found[rank:]))

    def key_blocks_for(self, k: Builder, queries: Stretch) -> Index:
        """Queries and keys have blocks of one size if attention is causal."""
        every = self.keys.count(k)
        return k.index(queries.number + 1).at_most(every) if self.heads.scoring.is_causal else every

    def save(self, k: Builder, n: int, site: Site, x: Val) -> None:
        store(k, site, self.stores[n], convert(x, self.stores[n].dtype))

    def forward(self, k: Builder) -> None:
        head, (queries, outputs) = self.place(k, self.queries, self.outputs)
        dtype, height = self.heads.dtype, self.queries.block
        highest, total = (k.variable(x, dtype, (height, 1)) for x in (-math.inf, 0))
        sums = k.variable(0, dtype, (height, self.outputs.block))
        with k.loop(self.key_blocks_for(k, queries)) as block:
            scores = self.scores(k, head, queries, keys := Stretch(self.keys, block))
            earlier, top = highest.value, scores.reduced("max", 1)
            highest.value = (top > earlier).where(top, earlier)
            level = finite_or_zero(highest.value)
            weights, factor = decay(scores - level), decay(earlier - level)
            total.value = total.value.fma(factor, weights.reduced("sum", 1))
            values = self.factor(k, self.given.v, self.site(k, head, keys, outputs))
            kept = self.dropped(k, weights, head, queries, keys)
            sums.value = self.product(k, kept, values, sums.value * factor)
        inverse, column = inverse_or_zero(total.value), self.column(k, head, queries)
        self.save(k, 0, self.site(k, head, queries, outputs), sums.value * inverse)
        column = column.limited(k.index(outputs.number).eq(0))
        self.save(k, 1, column, finite_or_zero(highest.value))
        self.save(k, 2, column, inverse)

    def query_gradient(self, k: Builder) -> None:
        head, (queries, features) = self.place(k, self.queries, self.features)
        total = k.variable(0, self.heads.dtype, (self.queries.block, self.features.block))
        with k.loop(self.key_blocks_for(k, queries)) as block:
            _, slopes = self.gradients(k, head, queries, keys := Stretch(self.keys, block))
            factor = self.factor(k, self.given.k, self.site(k, head, keys, features))
            total.value = self.product(k, slopes, factor, total.value)
        self.save(
            k, 0, self.site(k, head, queries, features), total.value * self.heads.scoring.scale
        )

    @property
    def wider(self) -> Side:
        return max(self.features, self.outputs, key=lambda side: side.blocks)

    def key_gradients(self, k: Builder) -> None:
        head, (keys, chunk) = self.place(k, self.keys, self.wider)
        features, outputs = (Stretch(side, chunk.number) for side in (self.features, self.outputs))
        dk, dv = (
            k.variable(0, self.heads.dtype, (self.keys.block, x.side.block))
            for x in (features, outputs)
        )
        first = keys.number if self.heads.scoring.is_causal else 0
        assert self.given.dy is not None
        with k.loop(k.index(self.queries.count(k) - first)) as block:
            weights, slopes = self.gradients(
                k, head, queries := Stretch(self.queries, first + block), keys
            )
            for total, a, source, columns in (
                (dv, weights, self.given.dy, outputs),
                (dk, slopes, self.given.q, features),
            ):
                b = self.factor(k, source, self.site(k, head, queries, columns))
                total.value = self.product(k, _turned(a), b, total.value)
        self.save(k, 1, self.site(k, head, keys, features), dk.value * self.heads.scoring.scale)
        self.save(k, 2, self.site(k, head, keys, outputs), dv.value)

    @property
    def mask_grid(self) -> list[int]:
        """The mask's leading axes, and its blocks of queries and of keys."""
        *batch, rows, _ = self.stores[0].shape
        return [*batch, 1 if rows == 1 else self.queries.blocks, self.keys.blocks]

    def mask_gradient(self, k: Builder) -> None:
        *own, block = unflatten(k.program, list(map(k.size, self.mask_grid)))
        every = zip((*self.heads.batch, self.queries.blocks), self.mask_grid, strict=False)
        counts, keys = [count // size for count, size in every], Stretch(self.keys, block)
        total = k.variable(0, self.heads.dtype, (self.queries.block, self.keys.block))
        with k.loop(k.size(math.prod(counts))) as step:
            *head, number = map(operator.add, own, unflatten(step, list(map(k.size, counts))))
            total.value += self.gradients(k, head, Stretch(self.queries, number), keys)[1]
        is_one_row = self.stores[0].shape[-2] == 1
        rows = Stretch(replace(self.queries, block=1) if is_one_row else self.queries, own[-1])
        found = total.value.reduced("sum", 0) if is_one_row else total.value
        self.save(k, 0, self.site(k, own[:-1], rows, keys), found)


def _turned(x: Val) -> Val:
    return x.k.value(f"tl.trans({x})", x.dtype, x.shape[::-1])


def attention_launches(chip: Chip, task: FusedTask, output: Outlet) -> list[Launch]:
    (heads, given), op = Heads.of(task), task.op
    assert isinstance(op, AttentionPass)
    first, *others = (stored_type(x) for x in (given.q, given.k, given.v, given.dy) if x)
    is_half = (
        first is not None and first in HALVES and all(x is not None and x == first for x in others)
    )
    unit = first if first is not None and is_half else heads.dtype
    block, widest = _ON_UNITS if is_half else _IEEE, _WIDEST // unit.itemsize
    sides = [Side((n,), (length,), block) for n, length in enumerate((heads.queries, heads.keys))]
    for n, length in enumerate((heads.features, heads.outputs), 2):
        sides.append(
            Side((n,), (length,), min(max(1 << (length - 1).bit_length(), _LEAST), widest))
        )
    at = _Tiled(heads, given, task.epilogue.stores, unit, *sides)
    kernels: list[tuple[Callable[[Builder], None], int]]
    if isinstance(op, Attention):
        kernels = [(at.forward, heads.count * at.queries.blocks * at.outputs.blocks)]
    elif isinstance(op, AttentionBackward):
        kernels = [
            (at.query_gradient, heads.count * at.queries.blocks * at.features.blocks),
            (at.key_gradients, heads.count * at.keys.blocks * at.wider.blocks),
        ]
    else:
        kernels = [(at.mask_gradient, math.prod(at.mask_grid))]
    how = f"on {unit.name}, tiles of {block}x{block}"
    flops = op.operations(given.q.shape, given.v.shape) // len(kernels)
    return [
        replace(launch(chip, emit, programs, f"{emit.__name__} {how}", stages=2), flops=flops)
        for emit, programs in kernels
    ]
