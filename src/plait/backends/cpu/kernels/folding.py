"""Turning the stride of a convolution with few input channels into more channels.

The inputs of each stride-sized square become the channels of one position, and the filter is cut up
alike and filled up with zeros. An 11x11 filter at stride 4 over 3 channels so becomes a 3x3 one at
stride 1 over 48, which suits Winograd. A folded channel is (channel, phase along each axis).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from plait.backends.correlation import Problem, Taps
from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.conversions import convert
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels import costs
from plait.backends.cpu.kernels.access import Site, Source
from plait.backends.cpu.kernels.boxes import LINE
from plait.backends.cpu.kernels.calls import Arguments, Call
from plait.backends.cpu.kernels.stream import Producer, stream_call
from plait.backends.output import Outlet
from plait.backends.symbols import dot, maximum, minimum, unflatten
from plait.core.dtypes import BOOL, FLOAT32, INT32, INT64
from plait.core.layout import Order, Shape, ceil_div, channels_last, dense_strides, round_up
from plait.graph.formula import identity
from plait.graph.tasks import Fragment
from plait.graph.tensors import Tensor
from plait.ops.conv_passes import FEW_CHANNELS, filter_order


@dataclass(frozen=True)
class Folding:
    given: Problem

    @staticmethod
    def of(problem: Problem) -> Folding | None:
        folding = Folding(problem)
        is_plain = problem.groups == 1 and all(axis.dilation == 1 for axis in problem.axes)
        is_narrow = problem.inputs < FEW_CHANNELS <= folding.channels
        overlaps = all(axis.taps >= axis.stride for axis in problem.axes)
        return folding if is_plain and is_narrow and overlaps and not problem.turned else None

    @property
    def strides(self) -> Shape:
        return tuple(axis.stride for axis in self.given.axes)

    @property
    def channels(self) -> int:
        return self.given.inputs * math.prod(self.strides)

    @property
    def problem(self) -> Problem:
        """Its input has the padding in it."""
        axes = tuple(
            Taps(axis.positions, ceil_div(axis.taps, axis.stride), 0, 1, 1, 0, 1)
            for axis in self.given.axes
        )
        sizes = (axis.positions + axis.taps - 1 for axis in axes)
        return Problem(1, (self.given.x[0], self.channels, *sizes), self.given.y, axes)

    def cycles(self, images: int) -> float:
        return images * math.prod(self.problem.x[1:]) * costs.FOLD_CYCLES + 2 * costs.CALL_CYCLES

    def tensors(self) -> tuple[Tensor, Tensor]:
        """Room for the folded input, and for the folded filter or its gradient."""
        problem, rank = self.problem, len(self.given.x)
        w = problem.outputs, self.channels, *(axis.taps for axis in problem.axes)
        return (
            Tensor.dense(problem.x, FLOAT32, channels_last(rank)),
            Tensor.dense(w, FLOAT32, filter_order(rank)),
        )

    def fold_input(self, x: Fragment, folded: Tensor) -> list[Call]:
        order = channels_last(len(x.shape))
        return self._calls(_FoldedInput, x, storing(folded), order, "stage by folding the input")

    def fold_filter(self, w: Fragment, folded: Tensor) -> list[Call]:
        order, detail = filter_order(len(w.shape)), "stage by folding the filter"
        calls = self._calls(_FoldedFilter, w, storing(folded), order, detail)
        return [replace(call, made=folded.storage) for call in calls]

    def unfold_filter(self, folded: Tensor, output: Outlet) -> list[Call]:
        order = filter_order(len(folded.shape))
        return self._calls(
            _UnfoldedFilter, reading(folded), output, order, "merge of a folded filter"
        )

    def _calls(
        self, kind: type[_Mover], source: Fragment, output: Outlet, order: Order, detail: str
    ) -> list[Call]:
        arguments = Arguments()
        producer = kind(self.given.axes, self.given.x[1:], arguments.source(source))
        return stream_call(output, order, arguments, producer, detail, weight=4)


def reading(tensor: Tensor) -> Fragment:
    return Fragment(tensor.shape, identity(tensor.dtype), (tensor,))


def storing(tensor: Tensor) -> Outlet:
    return Outlet(Fragment(tensor.shape, identity(tensor.dtype), (), (tensor,)))


@dataclass(frozen=True)
class _Mover(Producer):
    axes: tuple[Taps, ...]
    sizes: Shape  # The input's channels and positions.
    source: Source

    @property
    def folded(self) -> Shape:
        """The axes that a folded channel counts through."""
        return self.sizes[0], *(axis.stride for axis in self.axes)


class _FoldedInput(_Mover):
    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        (image, first, *place), count = site.index, math.prod(self.folded)
        padded = (min(n, count - 1) for n in range(round_up(count, 4 * LINE)))
        tables = zip(*(unflatten(n, self.folded) for n in padded), strict=True)
        channel, *phases = (
            (k.table(table, INT32) + first).load(replace(site.lanes, active=site.lanes.width))
            for table in tables
        )
        index, is_real = [channel], k.const(True, BOOL, site.lanes.width)
        for axis, size, i, phase in zip(self.axes, self.sizes[1:], place, phases, strict=True):
            at = phase + k.index(i * axis.stride + axis.first).cast(INT32)
            index.append(inside := at.like(minimum(maximum(at, 0), size - 1)))
            is_real &= at.eq(inside)
        there = Site([image, *(i.cast(INT64) for i in index)], 0, site.lanes, step=0)
        return [is_real.where(convert(self.source.load(k, there), FLOAT32), 0.0)]


class _FoldedFilter(_Mover):
    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        (output, folded, *taps), is_real = site.index, k.const(True, BOOL)
        channel, *phases = unflatten(folded, self.folded)
        index = [output, channel]
        for axis, tap, phase in zip(self.axes, taps, phases, strict=True):
            whole = k.index(tap * axis.stride + phase)
            index.append(minimum(whole, axis.taps - 1) * axis.filter_step + axis.filter_first)
            is_real &= whole < axis.taps
        value = convert(self.source.load(k, site.moved(index)), FLOAT32)
        return [is_real.splat(site.lanes.width).where(value, 0.0)]


class _UnfoldedFilter(_Mover):
    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        output, channel, *places = site.index
        taps: list[Index] = []
        phases = [channel]
        for axis, place in zip(self.axes, places, strict=True):
            whole = (place - axis.filter_first) * axis.filter_step
            taps.append(whole // axis.stride)
            phases.append(whole % axis.stride)
        folded = dot(phases, dense_strides(self.folded))
        return [self.source.load(k, site.moved([output, folded, *taps]))]
