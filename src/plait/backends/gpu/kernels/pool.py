"""Pooling, resizing, tiling and sums over channels, as streams."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import accumulate, chain
from operator import mul

import numpy as np

from plait.backends.gpu.chips import Chip
from plait.backends.gpu.kernels.builder import Builder, Index, Launch, Val, Variable
from plait.backends.gpu.kernels.stream import stream
from plait.backends.gpu.kernels.tiles import Site, load, read
from plait.backends.output import Outlet
from plait.backends.pooling import Pooler
from plait.backends.symbols import minimum, unflatten
from plait.backends.windows import widest
from plait.core.dtypes import INT32, DType
from plait.core.layout import channels_last
from plait.graph.tasks import Fragment, FusedTask, memory_order
from plait.ops.lrn import ChannelSums
from plait.ops.resample import Mix


class _TileCursor:
    """A `windows.Cursor` on one tile. It masks positions outside the tensor."""

    def __init__(self, k: Builder, site: Site, operands: Sequence[Fragment]) -> None:
        self.k, self.site, self.operands, self.index = k, site, operands, site.index
        self.integer, self.size, self.fits, self.masked = k.index, k.size, k.fits, site.masked

    def is_within(self, index: Val, size: int) -> Val:
        return index.is_within(self.k.size(size))

    def variable(self, number: float, dtype: DType) -> Variable:
        return self.k.variable(number, dtype, self.site.shape)

    def read(self, operand: int = 0) -> Val:
        return read(self.k, self.site, self.operands[operand])

    @contextmanager
    def moved(self, index: Sequence[Index], *limits: Sequence[Val]) -> Iterator[_TileCursor]:
        yield _TileCursor(self.k, self.site.moved(index, *chain(*limits)), self.operands)

    @contextmanager
    def loops(self, counts: Sequence[int]) -> Iterator[list[Index]]:
        self.k.fits(volume := math.prod(counts))
        with self.k.loop(volume) as step:
            yield unflatten(step, counts)

    def _look_up(self, numbers: Sequence[float], dtype: DType, index: Index) -> Val:
        return load(self.k, self.site.moved([index]), self.k.table(np.array(numbers, dtype)))

    def _rows(self, mixes: Sequence[Sequence[Mix]]) -> Iterator[list[Val]]:
        """For each axis: the mix's start, its length, and the place of its first weight."""
        for table, i in zip(mixes, self.index[2:], strict=True):
            counts = [len(mix.weights) for mix in table]
            columns = [mix.start for mix in table], counts, [0, *accumulate(counts[:-1])]
            yield [self._look_up(column, INT32, i).cast(self.k.index_type) for column in columns]

    def starts(self, mixes: Sequence[Sequence[Mix]]) -> list[Val]:
        return [start for start, _, _ in self._rows(mixes)]

    @contextmanager
    def weighted(
        self, mixes: Sequence[Sequence[Mix]], dtype: DType
    ) -> Iterator[tuple[_TileCursor, Val]]:
        """All positions of a tile take as many steps as the longest mix, and mask the surplus."""
        rows = list(self._rows(mixes))
        with self.loops([widest(table) for table in mixes]) as steps:
            index, limits, weight = list(self.index[:2]), [], self.k.const(1, dtype)
            for (start, count, first), step, table in zip(rows, steps, mixes, strict=True):
                index.append(start + step)
                limits.append(count > step)
                weights = [*(w for mix in table for w in mix.weights), 0]
                weight *= self._look_up(weights, dtype, first + minimum(count, step))
            with self.moved(index, limits) as there:
                yield there, weight


def pool_launches(chip: Chip, task: FusedTask, output: Outlet) -> list[Launch]:
    def pooled(k: Builder, site: Site) -> Sequence[Val]:
        return Pooler.of(task).results(_TileCursor(k, site, task.operands))

    return stream(chip, output, channels_last(len(output.shape)), pooled, "windows")


def channel_launches(chip: Chip, task: FusedTask, output: Outlet) -> list[Launch]:
    op, x = task.op, task.operands[0]
    assert isinstance(op, ChannelSums)
    below, above = (min(reach, x.shape[1]) for reach in (op.below, op.above))

    def sums(k: Builder, site: Site) -> Sequence[Val]:
        total, (image, channel, *place) = k.variable(0, x.dtype, site.shape), site.index
        with k.loop(below + 1 + above) as step:
            other = k.index(channel + step - below)
            there = site.moved([image, other, *place], other.is_within(k.size(x.shape[1])))
            value = there.masked(reduce(mul, (read(k, there, own) for own in task.operands)), 0.0)
            total.value = value.fma(value, total.value) if op.squares else total.value + value
        return [total.value]

    return stream(chip, output, memory_order(x), sums, "channel windows")
