"""Attention in blocks of queries and keys, on the register-tiled core.

Scores are held with a row for each key and a column for each query, so a vector's lanes are
different queries. The softmax then needs no arithmetic across lanes, and k and v are used as they
lie. A panel of scores is made, turned into weights and used while it is in the L1 cache.

Matrices hold floats. For a multiplier of bfloat16, each operand is copied into words first.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from plait.backends.attending import Heads, additive, finite_or_zero, inverse_or_zero
from plait.backends.cpu.jit.builder import Builder, Kernel
from plait.backends.cpu.jit.conversions import convert
from plait.backends.cpu.jit.multipliers import Multiplier, multiplier_for
from plait.backends.cpu.jit.pointers import Lanes
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels import costs
from plait.backends.cpu.kernels.access import Access, Site, Source
from plait.backends.cpu.kernels.boxes import Span, even_block, vectors
from plait.backends.cpu.kernels.calls import Arguments, Call
from plait.backends.cpu.kernels.core import column_blocks, lookahead
from plait.backends.cpu.kernels.lookahead import Lookahead
from plait.backends.cpu.kernels.matrices import Cutout, Matrix, as_it_is
from plait.backends.cpu.kernels.merging import sum_calls
from plait.backends.cpu.kernels.sink import folded
from plait.backends.cpu.kernels.words import factors
from plait.backends.output import Outlet
from plait.backends.symbols import dot, maximum, minimum, unflatten
from plait.backends.vmath import decay
from plait.core.dtypes import INT32, INT64
from plait.core.layout import Shape, ceil_div, dense_strides, with_size
from plait.graph.formula import converting
from plait.graph.tasks import Fragment, FusedTask
from plait.ops.attention_passes import Attention, AttentionBackward, AttentionPass, Operands

# The most queries in a block, and the fewest that still repay copying the keys for them.
_MOST_QUERIES, _FEWEST_QUERIES = 256, 64
_L1_SHARE = 1 / 2  # What a panel of scores may fill.
_MOST_KEYS = 256
# With fewer heads than `_BUSY`, up to `_MOST_SPLITS` items share one head's backward pass.
_BUSY, _MOST_SPLITS = 32, 8


@dataclass(frozen=True)
class _Blocked:
    """What the three kernels have in common."""

    heads: Heads
    unit: Multiplier
    query_block: int
    key_block: int
    given: Operands[Source]
    stores: tuple[Access, ...]

    @property
    def query_blocks(self) -> int:
        return ceil_div(self.heads.queries, self.query_block)

    @property
    def is_short(self) -> bool:
        """Whether an item is a whole head, which fits in cache."""
        return self.query_blocks == 1 and self.heads.keys <= _MOST_KEYS

    def queries(self, number: Index) -> Span:
        return Span.block(number, self.query_block, self.heads.queries)

    def keys(self, number: Index) -> Span:
        return Span.block(number, self.key_block, self.heads.keys)

    def key_blocks_for(self, queries: Span) -> Index:
        heads, end = self.heads, queries.start + queries.count
        seen = minimum(end, heads.keys) if heads.scoring.is_causal else heads.keys
        return (seen + self.key_block - 1) // self.key_block


class _Scorer:
    """Generates the work on one block of queries and one of keys, and owns the scratch for it."""

    def __init__(self, k: Builder, kernel: _Blocked) -> None:
        self.k, self.heads, self.given, self.kernel = k, kernel.heads, kernel.given, kernel
        self.features, self.outputs = Span(0, self.heads.features), Span(0, self.heads.outputs)
        self.q, self.scores = self.by_query(self.heads.features), self.by_query(kernel.key_block)
        self.keys = self.by_feature(kernel.key_block, self.heads.features)
        self.values = self.by_feature(kernel.key_block, self.heads.outputs)
        self.width, self.panel = self.q.lanes.width, Span(0, self.q.panel)
        self.words = [word.load(k, Site([0], 0, Lanes(self.width, 1))) for word in self.given.key]
        self.ahead: Lookahead | None = None
        # Scaling q costs less than scaling the scores, but words would round the scaled q.
        is_exact = abs(math.frexp(self.heads.scoring.scale)[0]) == 0.5
        self.scales_q = kernel.unit.terms == 1 or is_exact
        self.mask = self.scores if self.scales_q else self.by_query(kernel.key_block)

    def _listing(self, nbytes: int, blocks: int) -> Lookahead:
        """A list that is prefetched while the scores of that many blocks of keys are made."""
        sizes = Span(0, self.kernel.key_block), self.features, Span(0, self.kernel.query_block)
        layout = self.scores.layout(self.keys.factor, self.q, sizes)
        self.ahead = lookahead(self.k, layout, nbytes, blocks)
        return self.ahead

    def fetch_next_head(self, head: Sequence[Index]) -> None:
        """A short head prefetches its own results, and the inputs of the next item."""
        heads, kernel, given = self.heads, self.kernel, self.given
        if not kernel.is_short:
            return
        q, k = (heads.queries, heads.features), (heads.keys, heads.features)
        y, v = (heads.queries, heads.outputs), (heads.keys, heads.outputs)
        inputs = zip((given.q, given.k, given.v, given.dy), (q, k, v, y), strict=True)
        results = zip(kernel.stores, (q, k, v) if given.dy else (y,), strict=False)
        coming = unflatten(self.k.next_item, heads.batch)
        matrices = [(store, head, shape) for store, shape in results]
        matrices += [(read, coming, shape) for x, shape in inputs if x for read in x.reads]
        nbytes = sum(x.dtype.itemsize * math.prod(shape) for x, _, shape in matrices)
        ahead = self._listing(nbytes, heads.keys // kernel.key_block)
        for tensor, index, shape in matrices:
            ahead.add_box(tensor, [*(Span(i, 1) for i in index), *(Span(0, n) for n in shape)])
        ahead.close()

    def fetch_next_keys(self, *sums: Matrix) -> None:
        """A long head prefetches its next block of keys and values, and its rows of the `sums`."""
        heads, keys, size = self.heads, self.span, self.kernel.key_block
        if self.kernel.is_short:
            return
        row = heads.features + heads.outputs + sum(total.stride for total in sums)
        ahead = self._listing(row * size * heads.dtype.itemsize, 1)
        for total in sums:
            ahead.add(total.moved(keys.start, 0).start, keys.count * total.stride)
        box = [*(Span(i, 1) for i in self.head), Span((keys.start + size) % heads.keys, size)]
        for source, columns in (self.given.k, self.features), (self.given.v, self.outputs):
            for tensor in source.reads:
                ahead.add_box(tensor, [*box, columns])
        ahead.close()

    def by_query(self, rows: int) -> Matrix:
        """A matrix with a column for each query of a block."""
        return self.by_feature(rows, self.kernel.query_block)

    def by_feature(self, rows: int, columns: int) -> Matrix:
        tile, _ = column_blocks(self.k.target, self.kernel.unit, columns)
        return Matrix.new(self.k, rows, columns, self.heads.dtype, self.kernel.unit, tile)

    def scaled(self, x: Val, column: Index) -> Val:
        return x * self.heads.scoring.scale

    def take_queries(self, head: Sequence[Index], queries: Span) -> None:
        self.head, self.queries = head, queries
        cut = Cutout(head, queries, self.features)
        self.q.load_turned(self.given.q, cut, self.scaled if self.scales_q else as_it_is)
        self.q_words = self.q.words_down(self.features, queries)

    def take_keys(self, keys: Span) -> None:
        self.span = keys
        self.keys.load(self.given.k, Cutout(self.head, keys, self.features))
        self.values.load(self.given.v, Cutout(self.head, keys, self.outputs))
        self.key_words = self.keys.words_across(keys, self.features)
        if mask := self.given.mask:
            like = self.k.const(0, self.heads.dtype, self.width)
            cut = Cutout(self.head, self.queries, keys)
            self.mask.load_turned(mask, cut, lambda x, _: additive(x, like))

    @contextmanager
    def panels(self) -> Iterator[tuple[Index, list[Index]]]:
        """Makes each panel of scores. Yields its first column, and that of each of its vectors."""
        with self.k.loop(self.queries.count, self.q.panel) as first:
            sizes, has_mask = (self.span, self.features, self.panel), self.heads.scoring.has_mask
            scores, q = self.scores.moved(0, first), self.q_words.moved(0, first)
            adds, columns = has_mask and self.scales_q, range(0, self.q.panel, self.width)
            scores.multiply(self.key_words.factor, q, sizes, adds=adds, ahead=self.ahead)
            if not self.scales_q:
                with self.k.loop(self.span.count) as row:
                    for n in columns:
                        score = scores[row, n] * self.heads.scoring.scale
                        scores[row, n] = score + self.mask[row, first + n] if has_mask else score
            yield first, [first + n for n in columns]

    def score(self, row: Index, column: Index) -> Val:
        if not self.heads.scoring.is_causal:
            return self.scores[row, column]
        ahead = self.k.index(self.span.start + row - self.queries.start - column)
        lead = self.k.index(maximum(minimum(ahead, self.width), 0)).cast(INT32)
        is_hidden = self.k.vector(range(self.width), INT32) < lead
        return is_hidden.where(-math.inf, self.scores[row, column])

    def dropped(self, x: Val, row: Index, column: Index) -> Val:
        k, heads = self.k, self.heads
        query = dot(self.head, dense_strides(heads.batch)) * heads.queries + self.queries.start
        first = (k.vector(range(self.width), INT64) + (query + column)) * heads.keys
        return heads.dropped(x, first, k.index(self.span.start + row), self.words)

    def each_query(self, visit: Callable[[Index, Site], None]) -> None:
        """Visits the block's part of a tensor that has one number for each query."""

        def at(column: Index, lanes: Lanes) -> None:
            visit(column, Site([*self.head, self.queries.start + column], len(self.head), lanes))

        vectors(self.k, self.queries.from_zero, self.width, at)


@dataclass(frozen=True)
class AttentionKernel(_Blocked):
    """An item makes one block of queries. It rescales its sums when a higher score turns up."""

    def emit(self, k: Builder) -> None:
        *head, number = unflatten(k.item, [*self.heads.batch, self.query_blocks])
        at = _Scorer(k, self)
        sums, highest, totals = at.by_query(self.heads.outputs), at.by_query(1), at.by_query(1)
        at.fetch_next_head(head)
        at.take_queries(head, self.queries(number))
        sums.clear(self.heads.outputs)
        highest.clear(1, -math.inf)
        totals.clear(1)
        with k.loop(self.key_blocks_for(at.queries)) as block:
            at.take_keys(self.keys(block))
            at.fetch_next_keys()
            values = at.values.words_down(at.span, at.outputs).turned_factor
            with at.panels() as (first, columns):
                scales = self._weigh(at, columns, highest, totals)
                with k.when(block > 0), k.loop(self.heads.outputs) as row:
                    for column, factor in zip(columns, scales, strict=True):
                        sums[row, column] *= factor
                weights = at.scores.moved(0, first).words_down(at.span, at.panel)
                sizes = at.outputs, at.span, at.panel
                sums.moved(0, first).multiply(values, weights, sizes, adds=True)

        def save(column: Index, site: Site) -> None:
            totals[0, column] = inverse_or_zero(totals[0, column])
            self.stores[1].store(k, site, finite_or_zero(highest[0, column]))
            self.stores[2].store(k, site, totals[0, column])

        at.each_query(save)
        cut = Cutout(head, at.queries, at.outputs)
        sums.store_turned(self.stores[0], cut, lambda x, column: x * totals[0, column])

    def _weigh(
        self, at: _Scorer, columns: Sequence[Index], highest: Matrix, totals: Matrix
    ) -> list[Val]:
        """Turns a panel's scores into weights, and gives the factors for the earlier sums."""
        k, earlier = at.k, [highest[0, column] for column in columns]
        tops = list(map(k.variable, earlier))
        with k.loop(at.span.count) as row:
            for column, top in zip(columns, tops, strict=True):
                top.value = ((score := at.score(row, column)) > top.value).where(score, top.value)
        levels = [finite_or_zero(top.value) for top in tops]
        added = [k.variable(level.like(0.0)) for level in levels]
        with k.loop(at.span.count) as row:
            for column, level, total in zip(columns, levels, added, strict=True):
                weight = decay(at.score(row, column) - level)
                total.value += weight
                at.scores[row, column] = at.dropped(weight, row, column)
        scales = [decay(old - level) for old, level in zip(earlier, levels, strict=True)]
        for column, top, total, factor in zip(columns, tops, added, scales, strict=True):
            highest[0, column] = top.value
            totals[0, column] = totals[0, column].fma(factor, total.value)
        return scales


class _Differentiator(_Scorer):
    """Also makes the gradient of the scores, in `slopes`. It leaves the weights in `scores`."""

    def __init__(self, k: Builder, kernel: _Blocked) -> None:
        super().__init__(k, kernel)
        self.dy, self.slopes = self.by_query(self.heads.outputs), self.by_query(kernel.key_block)
        self.saved = self.by_query(len(self.given.rows))

    def take_queries(self, head: Sequence[Index], queries: Span) -> None:
        super().take_queries(head, queries)
        assert self.given.dy is not None
        self.dy.load_turned(self.given.dy, Cutout(head, queries, self.outputs))
        self.dy_words = self.dy.words_down(self.outputs, queries)

        def fetch(column: Index, site: Site) -> None:
            for n, source in enumerate(self.given.rows):
                self.saved[n, column] = source.load(self.k, site)

        self.each_query(fetch)

    @contextmanager
    def panels(self) -> Iterator[tuple[Index, list[Index]]]:
        values = self.values.words_across(self.span, self.outputs).factor
        with super().panels() as (first, columns):
            slopes, sizes = self.slopes.moved(0, first), (self.span, self.outputs, self.panel)
            slopes.multiply(values, self.dy_words.moved(0, first), sizes, adds=False)
            with self.k.loop(self.span.count) as row:
                for column in columns:
                    highest, inverse, mean = (self.saved[n, column] for n in range(3))
                    weight = decay(self.score(row, column) - highest) * inverse
                    self.scores[row, column] = kept = self.dropped(weight, row, column)
                    self.slopes[row, column] = kept.fma(self.slopes[row, column], -(weight * mean))
            yield first, columns


@dataclass(frozen=True)
class AttentionBackwardKernel(_Blocked):
    """An item takes every `splits`-th block of one head's queries, and adds up their dk and dv."""

    splits: int

    def emit(self, k: Builder) -> None:
        heads, at = self.heads, _Differentiator(k, self)
        *head, split = unflatten(k.item, [*heads.batch, self.splits])
        sizes, dq = (heads.features, heads.outputs), at.by_query(heads.features)
        q, dy = (at.by_feature(self.query_block, size) for size in sizes)
        dk, dv = (at.by_feature(heads.keys, size) for size in sizes)
        at.fetch_next_head(head)
        dk.clear(heads.keys)
        dv.clear(heads.keys)
        assert self.given.dy is not None
        with k.loop(self.query_blocks - split, self.splits) as number:
            at.take_queries(head, queries := self.queries(split + number))
            q.load(self.given.q, Cutout(head, queries, at.features), at.scaled)
            dy.load(self.given.dy, Cutout(head, queries, at.outputs))
            q_words, dy_words = (
                q.words_down(queries, at.features),
                dy.words_down(queries, at.outputs),
            )
            dq.clear(heads.features)
            with k.loop(self.key_blocks_for(queries)) as block:
                at.take_keys(keys := self.keys(block))
                at.fetch_next_keys(dk, dv)
                turned = at.keys.words_down(keys, at.features).turned_factor
                with at.panels() as (first, _):
                    slopes = at.slopes.moved(0, first).words_down(keys, at.panel)
                    shape = at.features, keys, at.panel
                    dq.moved(0, first).multiply(turned, slopes, shape, adds=True)
                sums = (dv, at.scores, dy_words, at.outputs), (dk, at.slopes, q_words, at.features)
                for total, a, b, columns in sums:
                    left, shape = a.words_across(keys, queries).factor, (keys, queries, columns)
                    total.moved(keys.start, 0).multiply(left, b, shape, adds=True)
            dq.store_turned(self.stores[0], Cutout(head, queries, at.features), at.scaled)
        dk.store(self.stores[1], Cutout(head, Span(0, heads.keys), at.features, split))
        dv.store(self.stores[2], Cutout(head, Span(0, heads.keys), at.outputs, split))


@dataclass(frozen=True)
class MaskGradientKernel(_Blocked):
    """An item makes one block of the result. It loops over the axes that the mask lacks."""

    own: Shape  # The mask's leading axes, and then its blocks of queries.
    is_one_row: bool  # Whether all queries share the mask.

    def emit(self, k: Builder) -> None:
        at, (store,) = _Differentiator(k, self), self.stores
        *own, block = unflatten(k.item, [*self.own, ceil_div(self.heads.keys, self.key_block)])
        keys, total = self.keys(block), at.by_query(self.key_block)
        total.clear(self.key_block)
        every = zip((*self.heads.batch, self.query_blocks), self.own, strict=True)
        with k.loops(count // size for count, size in every) as others:
            *head, number = map(operator.add, own, others)
            at.take_queries(head, queries := self.queries(number))
            at.take_keys(keys)
            with at.panels() as (_, columns), k.loop(keys.count) as row:
                for column in columns:
                    is_real = Lanes(at.width, k.index(queries.count - column)).mask(k)
                    total[row, column] += is_real.where(at.slopes[row, column], 0.0)
        if not self.is_one_row:
            total.store_turned(store, Cutout(own[:-1], self.queries(own[-1]), keys))
            return
        with k.loop(keys.count) as row:
            across = k.variable(total[row, 0].like(0.0))
            with k.loop(self.query_block, at.width) as column:
                across.value += total[row, column]
            site = Cutout(own[:-1], Span(0, 1), keys).site(0, row, Lanes(at.width, 1))
            store.store(k, site, convert(folded(across.value, operator.add), store.dtype))


def _blocks(heads: Heads, target: Target, unit: Multiplier, *, is_forward: bool) -> tuple[int, int]:
    """The queries and the keys of a block."""
    most = _MOST_QUERIES
    busy = costs.MANY_ITEMS if is_forward else _BUSY
    while most > _FEWEST_QUERIES and heads.count * ceil_div(heads.queries, most) < busy // 2:
        most //= 2
    tile, _ = column_blocks(target, unit, min(heads.queries, most))
    panel = tile.nv * target.lanes(heads.dtype)
    keys = min(int(target.l1_bytes * _L1_SHARE) // (panel * heads.dtype.itemsize), _MOST_KEYS)
    return even_block(heads.queries, most, panel), even_block(heads.keys, keys, tile.mr)


def _for_any_batch(heads: Heads) -> Heads:
    """The items count through the samples, so the code need only know that there are several."""
    if not heads.batch or heads.batch[0] == 1 or not heads.has_few_scores:
        return heads
    return replace(heads, batch=with_size(heads.batch, 0, 2))


def attention_calls(task: FusedTask, output: Outlet, target: Target) -> list[Call]:
    (heads, given), op, arguments = Heads.of(task), task.op, Arguments()
    assert isinstance(op, AttentionPass)
    # A mask has its own type. Its gradient rounds nothing if all factors are bfloat16 already.
    factor, *_ = factors([x for x in (given.q, given.k, given.v, given.dy) if x], target)
    is_for_mask = not isinstance(op, Attention | AttentionBackward)
    unit = multiplier_for(target, (factor if is_for_mask else task.epilogue.stores[0]).dtype)
    queries, keys = _blocks(heads, target, unit, is_forward=isinstance(op, Attention))
    blocks, stores, after = (
        ceil_div(heads.queries, queries),
        list(task.epilogue.stores),
        list[Call](),
    )
    splits = min(ceil_div(_BUSY, heads.count), blocks, _MOST_SPLITS)
    for n in (1, 2) if isinstance(op, AttentionBackward) and splits > 1 else ():
        whole = Outlet(
            Fragment(stores[n].shape, converting(heads.dtype, stores[n].dtype), (), (stores[n],))
        )
        _, stores[n] = whole.split(splits, heads.dtype)
        after += sum_calls(whole, stores[n], splits)
    common = (
        heads if is_for_mask else _for_any_batch(heads),
        unit,
        queries,
        keys,
        given.mapped(arguments.source),
        tuple(map(arguments.access, stores)),
    )
    kernel: Kernel
    if isinstance(op, Attention):
        kernel, items = AttentionKernel(*common), heads.count * blocks
    elif isinstance(op, AttentionBackward):
        kernel, items = AttentionBackwardKernel(*common, splits), heads.count * splits
    else:
        *batch, rows, _ = stores[0].shape
        own = *batch, ceil_div(rows, queries)
        kernel, items = (
            MaskGradientKernel(*common, own, rows == 1),
            math.prod(own) * ceil_div(heads.keys, keys),
        )
    call = arguments.product(kernel, items, f"blocks of {queries} queries and {keys} keys", unit)
    return [replace(call, flops=op.operations(given.q.shape, given.v.shape)), *after]
