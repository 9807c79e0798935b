"""Convolution's three passes, as direct nests or Winograd schemes, by their estimated cycles."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.kernels import winograd
from plait.backends.cpu.kernels.calls import Call, Output
from plait.backends.cpu.kernels.direct import Coordinate, Nest
from plait.backends.cpu.kernels.nests import (
    Affine,
    Candidate,
    cheapest_calls,
    direct_candidate,
    memory_order,
    output_order,
    reindexed,
    reindexed_output,
)
from plait.backends.cpu.kernels.product import Choice, cheapest
from plait.backends.cpu.kernels.transforms import TAPS
from plait.core.dtypes import FLOAT32
from plait.core.layout import Shape, ceil_div, channels_last
from plait.graph.tasks import Fragment, Task
from plait.ops.conv_passes import FEW_CHANNELS, Conv, ConvBackwardData, ConvPass, Geometry

# The loop axes of a direct nest. One for each output position follows, then one for each tap.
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

    def filter_axes(self, group: int, i: int, o: int, taps: Sequence[int]) -> list[Affine]:
        """The filter's axes in terms of the named loop axes."""
        first, second, each = (i, o, self.inputs) if self.turned else (o, i, self.outputs)
        spatial = zip(self.axes, taps, strict=True)
        return [
            (0, {group: each, first: 1}),
            (0, {second: 1}),
            *((axis.filter_first, {tap: axis.filter_step}) for axis, tap in spatial),
        ]


def conv_calls(task: Task, output: Output, target: Target) -> list[Call]:
    op, (a, b) = task.op, task.operands
    assert isinstance(op, ConvPass)
    geometry, for_filter = op.geometry, False
    if isinstance(op, Conv):
        problems = [_forward(geometry, a.shape, b.shape, output.shape)]
    elif isinstance(op, ConvBackwardData):
        problems, a, b = list(_phases(geometry, output.shape, a.shape, b.shape)), b, a
    else:
        problems, for_filter = [_forward(geometry, a.shape, output.shape, b.shape)], True
    calls = []
    for problem in problems:
        candidates = [_direct(problem, a, b, output, target, for_filter, OUTPUT)]
        if problem.inputs == 1 and problem.groups > 1:
            candidates.append(_direct(problem, a, b, output, target, for_filter, GROUP))
        if geometry.math != "strict" and a.dtype == FLOAT32 and _suits_winograd(problem):
            candidates.append(_winograd(problem, a, b, output, target, for_filter))
        if for_filter and _suits_mirroring(problem, geometry):
            # The data gradient's product has the same filter, and its vectors run along the inputs.
            (mirror,) = _phases(geometry, a.shape, output.shape, b.shape)
            candidates.append(_direct(mirror, b, a, output, target, for_filter, OUTPUT))
        calls += cheapest_calls(candidates)
    return calls


def _forward(geometry: Geometry, x: Shape, w: Shape, y: Shape) -> Problem:
    axes = tuple(
        Taps(
            positions,
            taps,
            -before,
            stride,
            dilation,
            *((taps - 1, -1) if geometry.flip else (0, 1)),
        )
        for positions, taps, (before, _), stride, dilation in zip(
            y[2:], w[2:], geometry.padding, geometry.stride, geometry.dilation, strict=True
        )
    )
    return Problem(geometry.groups, x, y, axes)


def _phases(geometry: Geometry, x: Shape, w: Shape, y: Shape) -> Iterator[Problem]:
    """The data gradient. Positions of x a stride apart meet the same taps, and form one product."""

    def phases(axis: Taps, size: int) -> Iterator[Taps]:
        for phase in range(min(axis.stride, size)):
            shifts = (
                (t, phase - axis.first - t * axis.dilation) for t in reversed(range(axis.taps))
            )
            met = [(t, shift // axis.stride) for t, shift in shifts if shift % axis.stride == 0]
            tap, first = met[0] if met else (0, 0)
            gap = axis.stride // math.gcd(axis.stride, axis.dilation)
            yield Taps(
                ceil_div(size - phase, axis.stride),
                len(met),
                first,
                1,
                gap * axis.dilation // axis.stride,
                axis.filter_first + tap * axis.filter_step,
                -gap * axis.filter_step,
                phase,
                axis.stride,
            )

    for axes in itertools.product(*map(phases, _forward(geometry, x, w, y).axes, x[2:])):
        yield Problem(geometry.groups, y, x, axes, turned=True)


def _direct(
    problem: Problem,
    x: Fragment,
    b: Fragment,
    output: Output,
    target: Target,
    for_filter: bool,
    column: int,
) -> Candidate:
    """Vectors go along the output channels of a group or, for depthwise filters, across groups."""
    axes, rank = problem.axes, len(problem.axes)
    places, taps = range(4, 4 + rank), range(4 + rank, 4 + 2 * rank)
    sizes = (
        problem.groups,
        problem.x[0],
        problem.inputs,
        problem.outputs,
        *(axis.positions for axis in axes),
        *(axis.taps for axis in axes),
    )
    coordinates = (
        Coordinate(problem.x[0], 0, ((IMAGE, 1),)),
        Coordinate(problem.x[1], 0, ((GROUP, problem.inputs), (INPUT, 1))),
        *(
            Coordinate(size, axis.first, ((place, axis.stride), (tap, axis.dilation)))
            for size, axis, place, tap in zip(problem.x[2:], axes, places, taps, strict=True)
        ),
    )
    w_axes = problem.filter_axes(GROUP, INPUT, OUTPUT, taps)
    y_axes: list[Affine] = [
        (0, {IMAGE: 1}),
        (0, {GROUP: problem.outputs, OUTPUT: 1}),
        *((a.output_first, {place: a.output_step}) for a, place in zip(axes, places, strict=True)),
    ]
    rows, sums = (IMAGE, *places), (INPUT, *taps)
    if for_filter:
        rows, sums, w_axes, y_axes = sums, rows, y_axes, w_axes
    b, output = reindexed(b, sizes, w_axes), reindexed_output(output, sizes, y_axes)
    x_order = channels_last(2 + rank) if column == GROUP else memory_order(x)
    orders = x_order, memory_order(b), output_order(output, column)
    nest = Nest(sizes, (GROUP + OUTPUT - column,), rows, sums, column, coordinates, *orders)
    return direct_candidate(nest, x, b, output, target)


def _suits_mirroring(problem: Problem, geometry: Geometry) -> bool:
    """It pads dy with zeros, which would turn an inf that no window meets into NaN."""
    return (
        problem.outputs < FEW_CHANNELS <= problem.inputs
        and geometry.math != "strict"
        and set(geometry.stride) == {1}
        and 0 not in problem.x + problem.y
    )


def _suits_winograd(problem: Problem) -> bool:
    return (
        [(axis.taps, axis.stride, axis.dilation) for axis in problem.axes] == [(TAPS, 1, 1)] * 2
        and min(problem.inputs, problem.outputs) >= FEW_CHANNELS
        and 0 not in problem.x + problem.y
    )


def _winograd(
    problem: Problem, x: Fragment, b: Fragment, output: Output, target: Target, for_filter: bool
) -> Candidate:
    (rows, columns), (images, _, height, width) = problem.axes, problem.x
    groups, inputs, outputs = problem.groups, problem.inputs, problem.outputs

    def map_axes(channels: int, *spatial: Affine) -> list[Affine]:
        return [(0, {1: 1}), (0, {0: channels, 4: 1}), *spatial]

    x_axes = map_axes(inputs, (0, {2: 1}), (0, {3: 1}))
    x = reindexed(x, (groups, images, height, width, inputs), x_axes)
    y_space = (
        (groups, images, rows.positions, columns.positions, outputs),
        map_axes(
            outputs,
            (rows.output_first, {2: rows.output_step}),
            (columns.output_first, {3: columns.output_step}),
        ),
    )
    w_space = (groups, TAPS, TAPS, inputs, outputs), problem.filter_axes(0, 3, 4, (1, 2))
    b = reindexed(b, *(y_space if for_filter else w_space))
    output = reindexed_output(output, *(w_space if for_filter else y_space))
    maps = winograd.Maps(
        groups,
        images,
        inputs,
        outputs,
        (height, width),
        (rows.positions, columns.positions),
        (-rows.first, -columns.first),
        gathers_filter=not for_filter and memory_order(b)[-1] != 4,
    )
    return Candidate(_best_winograd(maps, target, for_filter, b.is_fixed), x, b, output)


@functools.lru_cache(maxsize=256)
def _best_winograd(
    maps: winograd.Maps, target: Target, for_filter: bool, b_is_fixed: bool
) -> Choice:
    return cheapest(
        (winograd.FilterGradient if for_filter else winograd.Forward).schemes(maps, target),
        b_is_fixed,
    )
