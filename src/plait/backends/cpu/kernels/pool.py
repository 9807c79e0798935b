"""Pooling, resizing and tiling as streams, with vectors along the channels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from operator import and_, mul

from plait.backends.cpu.jit.builder import Builder, Variable
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels.access import Site, Source
from plait.backends.cpu.kernels.calls import Arguments, Call
from plait.backends.cpu.kernels.stream import stream_call
from plait.backends.output import Outlet
from plait.backends.pooling import Pooler
from plait.core.dtypes import BOOL, INT32, INT64, DType
from plait.core.layout import channels_last
from plait.graph.tasks import FusedTask
from plait.ops.pool import AvgPool, MaxPool
from plait.ops.resample import AdaptiveMaxPool, Mix, Resample

# Windows of up to this many positions are unrolled.
_UNROLLED = 16


class _VectorCursor:
    """A `windows.Cursor` on one vector. It branches around positions outside the tensor."""

    def __init__(self, k: Builder, site: Site, operands: Sequence[Source]) -> None:
        self.k, self.site, self.operands, self.index = k, site, operands, site.index

    def integer(self, index: Index) -> Val:
        return self.k.index(index)

    def size(self, number: int) -> int:
        return number

    def fits(self, *numbers: int) -> None:
        """Indices always have 64 bits."""

    def is_within(self, index: Val, size: int) -> Val:
        return (index >= 0) & (index < size)

    def variable(self, number: float, dtype: DType) -> Variable:
        return self.k.variable(self.k.const(number, dtype, self.site.lanes.width))

    def read(self, operand: int = 0) -> Val:
        return self.operands[operand].load(self.k, self.site)

    def masked(self, x: Val, other: float) -> Val:
        return x

    @contextmanager
    def moved(self, index: Sequence[Index], *limits: Sequence[Val]) -> Iterator[_VectorCursor]:
        by_axis = (reduce(and_, own) for own in limits)
        with self.k.when(reduce(and_, by_axis, self.k.const(True, BOOL))):
            yield _VectorCursor(self.k, self.site.moved(index), self.operands)

    def loops(self, counts: Sequence[int]) -> AbstractContextManager[list[Index]]:
        return self.k.loops(counts, unroll=math.prod(counts) <= _UNROLLED)

    def starts(self, mixes: Sequence[Sequence[Mix]]) -> list[Val]:
        tables = (self.k.table((mix.start for mix in table), INT32) for table in mixes)
        return [table[i].cast(INT64) for table, i in zip(tables, self.index[2:], strict=True)]

    @contextmanager
    def weighted(
        self, mixes: Sequence[Sequence[Mix]], dtype: DType
    ) -> Iterator[tuple[_VectorCursor, Val]]:
        k, counts, weights = self.k, [], []
        for table, i in zip(mixes, self.index[2:], strict=True):
            ends = k.table(accumulate((len(mix.weights) for mix in table), initial=0), INT32)
            counts.append((ends[i + 1] - ends[i]).cast(INT64))
            flat = k.table((weight for mix in table for weight in mix.weights), dtype)
            weights.append(flat + ends[i].cast(INT64))
        starts = self.starts(mixes)
        with k.loops(counts) as steps:
            weight = reduce(mul, [row[step] for row, step in zip(weights, steps, strict=True)])
            place = (start + step for start, step in zip(starts, steps, strict=True))
            with self.moved([*self.index[:2], *place]) as there:
                yield there, weight


@dataclass(frozen=True)
class _Pooled:
    pooler: Pooler
    operands: tuple[Source, ...]

    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        return self.pooler.results(_VectorCursor(k, site, self.operands))


def pool_calls(task: FusedTask, output: Outlet, target: Target) -> list[Call]:
    arguments, pooler = Arguments(), Pooler.of(task)
    producer = _Pooled(pooler, tuple(map(arguments.source, task.operands)))
    # The other operators read about one element for each that they make.
    reads_many = isinstance(task.op, MaxPool | AvgPool | AdaptiveMaxPool | Resample)
    reads = pooler.windows.longest(pooler.adjoint) if reads_many else 1
    order = channels_last(len(output.shape))
    return stream_call(output, order, arguments, producer, "windows", reads)
