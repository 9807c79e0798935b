"""Convolution's three passes, as direct nests or Winograd schemes, by their estimated cycles."""

import math
from dataclasses import replace
from functools import partial

from plait.backends.correlation import GROUP, IMAGE, OUTPUT, Problem, data_gradient, problems_of
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.kernels.calls import Call
from plait.backends.cpu.kernels.nests import Way, Ways, cheapest_calls, direct_way
from plait.backends.cpu.kernels.sliding import sliding
from plait.backends.cpu.kernels.winograd_ways import winograd_ways
from plait.backends.cpu.kernels.words import factors
from plait.backends.output import Outlet
from plait.core.layout import channels_last
from plait.graph.tasks import Fragment, FusedTask, memory_order
from plait.ops.conv_passes import FEW_CHANNELS, ConvBackwardFilter, ConvPass


def conv_calls(task: FusedTask, output: Outlet, target: Target) -> list[Call]:
    assert isinstance(task.op, ConvPass)
    problems, x, b = problems_of(task)
    is_depthwise = any(problem.inputs == 1 and problem.groups > 1 for problem in problems)
    if task.op.geometry.math != "strict" and not is_depthwise:
        x, b = factors((x, b), target)
    may_slide = is_depthwise and not isinstance(task.op, ConvBackwardFilter)
    together = sliding(problems, x, b, output, target) if may_slide else None
    if len(problems) > 1 and isinstance(together, Way):
        return together.calls()

    def ways_for(problem: Problem, planned: int) -> Ways:
        assert isinstance(task.op, ConvPass)
        ways = _ways(task.op, problem, planned, x, b, output, target)
        if isinstance(together, Way):
            ways["sliding"] = together._replace(cycles=together.cycles * planned / problem.x[0])
        elif together:
            ways["sliding"] = together
        return ways

    def share(problem: Problem) -> float:
        """A phase of a data gradient makes only some of the positions."""
        return math.prod(1 / axis.output_step for axis in problem.axes) if problems[1:] else 1

    return [
        replace(call, share=share(problem))
        for problem in problems
        for call in cheapest_calls(partial(ways_for, problem), problem.x[0], problem.flops)
    ]


def _ways(
    op: ConvPass,
    problem: Problem,
    planned: int,
    x: Fragment,
    b: Fragment,
    output: Outlet,
    target: Target,
) -> Ways:
    geometry, for_filter = op.geometry, isinstance(op, ConvBackwardFilter)

    def direct(problem: Problem, x: Fragment, b: Fragment, column: int) -> Way:
        x_order = channels_last(len(x.shape)) if column == GROUP else memory_order(x)
        product = problem.product(x, b, output, column, for_filter)
        return direct_way(product, x_order, IMAGE, planned, target)

    is_empty, is_strict = 0 in problem.x + problem.y, geometry.math == "strict"
    can_mirror = for_filter and problem.outputs < FEW_CHANNELS <= problem.inputs and not is_empty
    plain = "vectors across outputs" if can_mirror else "direct"
    ways: Ways = {plain: direct(problem, x, b, OUTPUT)}
    if problem.inputs == 1 and problem.groups > 1:
        ways["vectors across groups"] = direct(problem, x, b, GROUP)
    if can_mirror:
        # The data gradient's product has the same filter, and its vectors run along the inputs.
        # It is not strict: it pads dy with zeros, and 0 * inf is NaN even where no window meets.
        if is_strict or set(geometry.stride) != {1}:
            ways["vectors across inputs"] = "math is strict" if is_strict else "needs stride 1"
        else:
            (mirror,) = data_gradient(geometry, x.shape, output.shape, b.shape)
            ways["vectors across inputs"] = direct(mirror, b, x, OUTPUT)
    return ways | winograd_ways(op, problem, planned, x, b, output, target)
