"""Convolution's three passes, as direct nests or Winograd schemes, by their estimated cycles."""

from __future__ import annotations

import functools

from plait.backends.correlation import GROUP, OUTPUT, Problem, data_gradient, problems_of
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.kernels import winograd
from plait.backends.cpu.kernels.calls import Call
from plait.backends.cpu.kernels.nests import (
    Candidate,
    cheapest_calls,
    direct_candidate,
)
from plait.backends.cpu.kernels.product import Choice, cheapest
from plait.backends.cpu.kernels.transforms import TAPS
from plait.backends.output import Outlet
from plait.backends.spaces import Affine, memory_order, reindexed
from plait.core.dtypes import FLOAT32
from plait.core.layout import channels_last
from plait.graph.tasks import Fragment, Task
from plait.ops.conv_passes import (
    FEW_CHANNELS,
    ConvBackwardFilter,
    ConvPass,
    Geometry,
)


def conv_calls(task: Task, output: Outlet, target: Target) -> list[Call]:
    op = task.op
    assert isinstance(op, ConvPass)
    geometry, for_filter = op.geometry, isinstance(op, ConvBackwardFilter)
    problems, a, b = problems_of(task)
    calls = []
    for problem in problems:
        candidates = [_direct(problem, a, b, output, target, for_filter, OUTPUT)]
        if problem.inputs == 1 and problem.groups > 1:
            candidates.append(_direct(problem, a, b, output, target, for_filter, GROUP))
        if geometry.math != "strict" and a.dtype == FLOAT32 and _suits_winograd(problem):
            candidates.append(_winograd(problem, a, b, output, target, for_filter))
        if for_filter and _suits_mirroring(problem, geometry):
            # The data gradient's product has the same filter, and its vectors run along the inputs.
            (mirror,) = data_gradient(geometry, a.shape, output.shape, b.shape)
            candidates.append(_direct(mirror, b, a, output, target, for_filter, OUTPUT))
        calls += cheapest_calls(candidates)
    return calls


def _direct(
    problem: Problem,
    x: Fragment,
    b: Fragment,
    output: Outlet,
    target: Target,
    for_filter: bool,
    column: int,
) -> Candidate:
    """Vectors go along the output channels of a group or, for depthwise filters, across groups."""
    product = problem.product(x, b, output, column, for_filter)
    x_order = channels_last(len(x.shape)) if column == GROUP else memory_order(x)
    return direct_candidate(product, x_order, target)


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
    problem: Problem, x: Fragment, b: Fragment, output: Outlet, target: Target, for_filter: bool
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
    output = output.reindexed(*(w_space if for_filter else y_space))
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
