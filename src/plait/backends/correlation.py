"""Convolution's three passes as products, in 1 to 3 dimensions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from plait.backends.contractions import Contraction, Coordinate, Product
from plait.backends.output import Outlet
from plait.backends.spaces import Affine, reindexing
from plait.core.layout import Shape, ceil_div
from plait.graph.tasks import Fragment, FusedTask
from plait.ops.conv_passes import Conv, ConvBackwardData, ConvPass, Geometry

# The loop axes of a convolution. One for each output position follows, then one for each tap.
GROUP, IMAGE, INPUT, OUTPUT = range(4)


@dataclass(frozen=True)
class Taps:
    """One spatial axis of a product: where its positions read, and where they are written.

    Position p and tap t read the input at `first + p * stride + t * dilation`, the filter at
    `filter_first + t * filter_step`, and belong to the output at `output_first + p * output_step`.
    """

    positions: int
    taps: int
    first: int
    stride: int
    dilation: int
    filter_first: int
    filter_step: int
    output_first: int = 0
    output_step: int = 1


@dataclass(frozen=True)
class Problem:
    """A correlation of `x` with a filter. With `turned`, the filter's first axis is the input's."""

    groups: int
    x: Shape
    y: Shape
    axes: tuple[Taps, ...]
    turned: bool = False

    @property
    def inputs(self) -> int:
        return self.x[1] // self.groups

    @property
    def outputs(self) -> int:
        return self.y[1] // self.groups

    @property
    def flops(self) -> int:
        each = math.prod(axis.positions * axis.taps for axis in self.axes)
        return 2 * self.x[0] * self.x[1] * self.outputs * each

    def filter_axes(self, group: int, i: int, o: int, taps: Sequence[int]) -> list[Affine]:
        """The filter's axes in terms of the named loop axes."""
        first, second, each = (i, o, self.inputs) if self.turned else (o, i, self.outputs)
        spatial = zip(self.axes, taps, strict=True)
        return [
            (0, {group: each, first: 1}),
            (0, {second: 1}),
            *((axis.filter_first, {tap: axis.filter_step}) for axis, tap in spatial),
        ]

    def product(
        self, x: Fragment, b: Fragment, output: Outlet, column: int, for_filter: bool
    ) -> Product:
        """`column` is OUTPUT or, for a depthwise filter, GROUP."""
        axes, rank = self.axes, len(self.axes)
        places, taps = range(4, 4 + rank), range(4 + rank, 4 + 2 * rank)
        window = [axis.positions for axis in axes] + [axis.taps for axis in axes]
        sizes = (self.groups, self.x[0], self.inputs, self.outputs, *window)
        coordinates = (
            Coordinate(self.x[0], 0, ((IMAGE, 1),)),
            Coordinate(self.x[1], 0, ((GROUP, self.inputs), (INPUT, 1))),
            *(
                Coordinate(size, axis.first, ((place, axis.stride), (tap, axis.dilation)))
                for size, axis, place, tap in zip(self.x[2:], axes, places, taps, strict=True)
            ),
        )
        w_axes = self.filter_axes(GROUP, INPUT, OUTPUT, taps)
        y_axes: list[Affine] = [(0, {IMAGE: 1}), (0, {GROUP: self.outputs, OUTPUT: 1})]
        y_axes += [(a.output_first, {p: a.output_step}) for a, p in zip(axes, places, strict=True)]
        rows, sums = (IMAGE, *places), (INPUT, *taps)
        if for_filter:
            rows, sums, w_axes, y_axes = sums, rows, y_axes, w_axes
        loops = Contraction(sizes, (GROUP + OUTPUT - column,), rows, sums, column, coordinates)
        b = b.through(*reindexing(sizes, w_axes))
        return Product(loops, x, b, output.through(*reindexing(sizes, y_axes)))


def problems_of(task: FusedTask) -> tuple[list[Problem], Fragment, Fragment]:
    """A pass's products, then the operand that their windows slide over, then the other one."""
    op, (a, b), made = task.op, task.operands, task.epilogue.shape
    assert isinstance(op, ConvPass)
    if isinstance(op, Conv):
        return [forward(op.geometry, a.shape, b.shape, made)], a, b
    if isinstance(op, ConvBackwardData):
        return list(data_gradient(op.geometry, made, a.shape, b.shape)), b, a
    return [forward(op.geometry, a.shape, made, b.shape)], a, b


def forward(geometry: Geometry, x: Shape, w: Shape, y: Shape) -> Problem:
    axes = []
    spatial = zip(y[2:], w[2:], geometry.padding, geometry.stride, geometry.dilation, strict=True)
    for positions, taps, (before, _), stride, dilation in spatial:
        filter_first, filter_step = (taps - 1, -1) if geometry.flip else (0, 1)
        axes.append(Taps(positions, taps, -before, stride, dilation, filter_first, filter_step))
    return Problem(geometry.groups, x, y, tuple(axes))


def data_gradient(geometry: Geometry, x: Shape, w: Shape, y: Shape) -> Iterator[Problem]:
    """Positions of x a stride apart meet the same taps. Each such *phase* is one product."""

    def phases(axis: Taps, size: int) -> Iterator[Taps]:
        stride, taps = axis.stride, range(axis.taps)[::-1]
        gap = stride // math.gcd(stride, axis.dilation)  # Between the taps of one phase.
        for phase in range(min(stride, size)):
            shifts = ((t, phase - axis.first - t * axis.dilation) for t in taps)
            met = [(t, shift // stride) for t, shift in shifts if shift % stride == 0]
            tap, first = met[0] if met else (0, 0)
            in_dy = first, 1, gap * axis.dilation // stride
            in_filter = axis.filter_first + tap * axis.filter_step, -gap * axis.filter_step
            yield Taps(ceil_div(size - phase, stride), len(met), *in_dy, *in_filter, phase, stride)

    for axes in itertools.product(*map(phases, forward(geometry, x, w, y).axes, x[2:])):
        yield Problem(geometry.groups, y, x, axes, turned=True)
