"""Gathering, merging and adding at indices, as streams."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from plait.backends.gpu.chips import Chip
from plait.backends.gpu.kernels.builder import Builder, Index, Launch, Val, Variable
from plait.backends.gpu.kernels.stream import stream, zeros
from plait.backends.gpu.kernels.tiles import Site, read
from plait.backends.lookups import first_false, gathered, merged, sizes_of
from plait.backends.output import Outlet
from plait.core.dtypes import FLOAT64, FLOATS, INT64
from plait.graph.tasks import Fragment, FusedTask, memory_order
from plait.ops.lookups import Gather, ScatterSum
from plait.ops.sorting import Merge


@dataclass(frozen=True)
class _TileSeeker:
    k: Builder
    site: Site
    axis: int
    operands: Sequence[Fragment]

    @property
    def position(self) -> Val:
        return self.k.index(self.site.index[self.axis]).tile()

    def index(self, number: Val) -> Val:
        return number.cast(self.k.index_type)

    def read(self, operand: int, index: Val | None = None) -> Val:
        site = self.site
        if index is not None:
            site = site.moved([index if a == self.axis else i for a, i in enumerate(site.index)])
        return read(self.k, site, self.operands[operand])

    def variable(self, initial: Val) -> Variable:
        """It has the shape of whatever the first operand's elements vary along."""
        shape = np.broadcast_shapes(initial.shape, self.read(0, initial.like(0)).shape)
        return Variable(self.k, initial.broadcast(shape))

    def loop(self, count: Index) -> AbstractContextManager[object]:
        return self.k.loop(count)


def lookup_launches(chip: Chip, task: FusedTask, output: Outlet) -> list[Launch]:
    op = task.op
    assert isinstance(op, Gather | Merge)

    def found(k: Builder, site: Site) -> Sequence[Val]:
        at, sizes = _TileSeeker(k, site, op.axis, task.operands), sizes_of(task, op.axis)
        k.fits(4 * max(sizes))
        arguments = list(map(k.argument, sizes))
        return merged(at, *arguments) if isinstance(op, Merge) else gathered(at, *arguments)

    return stream(chip, output, memory_order(output.fragment), found, op.name)


def scatter_launches(chip: Chip, task: FusedTask, output: Outlet) -> list[Launch]:
    """Each result finds its stretch of the sorted indices, and adds those terms."""
    op, (x, keys, places) = task.op, task.operands
    assert isinstance(op, ScatterSum)
    if not (count := x.shape[op.axis]):
        return zeros(chip, output, x.dtype)

    def sums(k: Builder, site: Site) -> Sequence[Val]:
        k.fits(2 * count)
        at, length = _TileSeeker(k, site, op.axis, (keys, places, x)), k.argument(count)
        steps, last = k.argument(count.bit_length()), length - 1

        def first_from(index: Val) -> Val:
            ends = index * 0, index * 0 + length
            wanted = ~index.cast(INT64)
            return first_false(at, *ends, steps, lambda n: at.read(0, n.at_most(last)) > wanted)

        start = first_from(at.position)
        terms = site.masked(first_from(at.position + 1) - start, 0)
        total = k.variable(0, FLOAT64 if x.dtype in FLOATS else x.dtype, site.shape)
        with k.loop(k.value(f"tl.max({terms})", k.index_type, ())) as n:
            place = at.index(at.read(1, (start + n).at_most(last)))
            total.value += (terms > n).where(at.read(2, place), 0).cast(total.value.dtype)
        return [total.value.cast(x.dtype)]

    return stream(chip, output, memory_order(output.fragment), sums, "sums at indices")
