"""Where a kernel's results go: through the epilogue's formula, into tensors and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TypeAlias

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.pointers import Lanes
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels.access import Access, Site, Source, contiguous_axis
from plait.backends.cpu.kernels.boxes import Box, Span, positions, sweep, vectors
from plait.backends.reducers import REDUCERS, RUN, Combine, Reducer
from plait.backends.symbols import is_constant
from plait.core.dtypes import FLOAT32, FLOAT64, DType

_LONG_FORMULA = 36  # In the units of `Formula.cost`.
_AHEAD = 512  # Elements.

Results: TypeAlias = Callable[[Site], Sequence[Val]]


@dataclass(frozen=True)
class Partials:
    """The fields of some reducers' states. Each work item has a part of them to itself.

    The reduced axes are those along which the fields have stride 0.
    """

    reducers: tuple[str, ...]
    fields: tuple[Access, ...]

    def __iter__(self) -> Iterator[tuple[Reducer, Sequence[Access]]]:
        fields = iter(self.fields)
        for name in self.reducers:
            yield REDUCERS[name], [next(fields) for _ in REDUCERS[name].empty]

    def reduces(self, axis: int) -> bool:
        return self.fields[0].strides[axis] == 0


@dataclass(frozen=True)
class Sink:
    source: Source
    stores: tuple[Access, ...]
    partials: Partials | None

    def through(self, change: Callable[[Access], Access]) -> Sink:
        source = replace(self.source, reads=tuple(map(change, self.source.reads)))
        if partials := self.partials:
            partials = replace(partials, fields=tuple(map(change, partials.fields)))
        return Sink(source, tuple(map(change, self.stores)), partials)

    def prefetch(self, k: Builder, site: Site) -> None:
        """Asks for the memory that the epilogue will touch there."""
        for access in (*self.source.reads, *self.stores):
            if access.is_far:
                access.prefetch(k, site)

    def open(self, k: Builder, box: Box, order: Sequence[int], part: Index) -> None:
        """Empties the item's partial results. `box` must cover all that it will drain."""
        if not (partials := self.partials):
            return

        def clear(site: Site) -> None:
            for reducer, fields in partials:
                for field, value in zip(fields, reducer.empty, strict=True):
                    field.store(k, replace(site, part=part), k.const(value, field.dtype, width))

        width = k.target.lanes(FLOAT64)
        kept = [Span(0, 1) if partials.reduces(axis) else span for axis, span in enumerate(box)]
        sweep(k, kept, order, width, clear)

    def drain(
        self,
        k: Builder,
        box: Box,
        order: Sequence[int],
        results: Results,
        part: Index,
        dtype: DType = FLOAT32,
    ) -> None:
        """Runs the epilogue on the kernel's `results`, in vectors along `order`'s last axis."""

        def finish(site: Site, *, store: bool = True) -> Sequence[Val]:
            site = replace(site, part=part)
            values = self.source.results(k, site, results(site))
            for access, value in zip(self.stores if store else (), values, strict=False):
                access.store(k, site, value)
            return values[len(self.stores) :]

        across = contiguous_axis([*self.source.reads, *self.stores], order[-1])
        width = k.target.sweep_lanes(dtype) if across is None else k.target.lanes(dtype)
        if self.partials is None:
            # A long formula is a chain of dependent instructions, so it gets several vectors at
            # once. It also keeps the processor from loading ahead, so its tensors are prefetched.
            is_long = self.source.formula.cost > _LONG_FORMULA and across is None
            if is_long and box[order[-1]].counts is None:
                width = 4 * k.target.lanes(dtype)

            def visit(site: Site) -> None:
                soon = [i + _AHEAD if a == site.axis else i for a, i in enumerate(site.index)]
                left = finish(replace(site, ahead=soon) if is_long else site)
                assert not left

            sweep(k, box, order, width, visit, across)
            return
        run = _ShortRuns(k, self.partials, part, finish)
        if self.partials.reduces(order[-1]):
            run.along_vectors(box, order, width)
        else:
            run.across_vectors(box, order, width)


def _ahead(box: Box, here: Sequence[Index], row: int, column: int, width: int) -> list[Index]:
    """Runs jump from row to row, so the next rows are prefetched in address order."""
    ahead, (down, across) = list(here), (here[axis] - box[axis].start for axis in (row, column))
    ahead[row] = box[row].start + RUN
    ahead[column] = box[column].start + across * RUN + down * width
    return ahead


def folded(x: Val, combine: Combine) -> Val:
    """The lanes combined pairwise, in every lane."""
    half, lanes = x.lanes, range(x.lanes)
    while half := half // 2:
        x = combine(x.shuffle(range(half)), x.shuffle(range(half, 2 * half)))
    return x.shuffle([0 for _ in lanes])


class _ShortRuns:
    """Generates the loops that reduce short runs in registers and merge them into the partials."""

    def __init__(
        self, k: Builder, partials: Partials, part: Index, finish: Callable[..., Sequence[Val]]
    ) -> None:
        self.k, self.partials, self.part, self.finish = k, partials, part, finish

    def across_vectors(self, box: Box, order: Sequence[int], width: int) -> None:
        """Each lane has a result of its own. A run goes along the innermost reduced axes."""
        k, box, inside, along = self.k, list(box), list[int](), order[-1]
        for axis in filter(self.partials.reduces, reversed(order)):
            counts = [box[a].counts for a in (axis, *inside)]
            if is_constant(box[axis].count, 1):
                continue
            if inside and math.prod(max(c) if c else RUN for c in counts) > RUN:
                break
            inside.insert(0, axis)
        # If no reduced axis is longer than 1, the vectors' axis stands in and is not cut.
        cut = inside[0] if inside else along
        with positions(k, box, [axis for axis in order[:-1] if axis not in inside]) as index:
            with box[cut].chunks(k, RUN) if inside else nullcontext(box[cut]) as chunk:
                box[cut], index[cut] = chunk, chunk.start

                def run(start: Index, lanes: Lanes) -> None:
                    first = Site([*index[:along], start, *index[along + 1 :]], along, lanes)
                    self._start(self.finish(first, store=False))
                    with positions(k, box, inside, first.index) as here:
                        ahead = _ahead(box, here, cut, along, width) if inside == [cut] else None
                        self._add(self.finish(replace(first, index=here, ahead=ahead)))
                    self._merge(first, self._states(math.prod(box[a].count for a in inside)))

                vectors(k, box[along], width, run)

    def along_vectors(self, box: Box, order: Sequence[int], width: int) -> None:
        """All lanes go into one result. A run goes along the vectors themselves."""
        k, (*outside, axis) = self.k, order
        with positions(k, box, outside) as index, box[axis].chunks(k, 2 * RUN * width) as chunk:
            index[axis] = chunk.start
            first = Site(index, axis, Lanes(1, 1))
            self._start([x.shuffle([0] * width) for x in self.finish(first, store=False)])

            def add(start: Index, lanes: Lanes) -> None:
                here = [start if a == axis else i for a, i in enumerate(index)]
                mask = None if lanes.is_full else lanes.mask(k)
                self._add(self.finish(Site(here, axis, lanes)), mask)

            vectors(k, chunk, width, add)
            self._merge(first, self._states(chunk.count, folds=True))

    def _start(self, values: Sequence[Val]) -> None:
        self._registers = [
            [self.k.variable(register) for register in reducer.start(x)]
            for (reducer, _), x in zip(self.partials, values, strict=True)
        ]

    def _add(self, values: Sequence[Val], mask: Val | None = None) -> None:
        for (reducer, _), registers, x in zip(self.partials, self._registers, values, strict=True):
            old = [register.value for register in registers]
            for register, before, after in zip(registers, old, reducer.add(old, x), strict=True):
                register.value = after if mask is None else mask.where(after, before)

    def _states(self, count: Index, *, folds: bool = False) -> Iterator[list[Val]]:
        """With `folds`, all lanes together make one state. It has `count` values."""
        for (reducer, _), registers in zip(self.partials, self._registers, strict=True):
            values = [register.value for register in registers]
            if folds:
                values = [x.shuffle([0]) for x in reducer.folded(values, folded)]
            yield reducer.state(values, self.k.index(count).cast(FLOAT64))

    def _merge(self, site: Site, states: Iterable[Sequence[Val]]) -> None:
        site = replace(site, part=self.part)
        for (reducer, fields), state in zip(self.partials, states, strict=True):
            merged = reducer.merge([field.load(self.k, site) for field in fields], state)
            for field, value in zip(fields, merged, strict=True):
                field.store(self.k, site, value)
