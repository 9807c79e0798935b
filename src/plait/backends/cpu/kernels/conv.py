"""Convolution's three passes, as direct nests or Winograd schemes, by their estimated cycles."""

from __future__ import annotations

import functools

from plait.backends.correlation import GROUP, OUTPUT, Problem, data_gradient, problems_of
from plait.backends.cpu.jit.multipliers import Multiplier, multiplier_for, plain_multiplier
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.kernels import winograd
from plait.backends.cpu.kernels.calls import Call
from plait.backends.cpu.kernels.nests import Candidate, Ways, cheapest_calls, direct_candidate
from plait.backends.cpu.kernels.product import Choice, cheapest
from plait.backends.cpu.kernels.sliding import sliding
from plait.backends.cpu.kernels.transforms import TAPS
from plait.backends.cpu.kernels.words import factors
from plait.backends.output import Outlet
from plait.backends.spaces import Affine, reindexing
from plait.core.dtypes import FLOAT32, widened
from plait.core.layout import channels_last
from plait.graph.tasks import Fragment, FusedTask, memory_order
from plait.ops.conv_passes import FEW_CHANNELS, ConvBackwardFilter, ConvPass


def conv_calls(task: FusedTask, output: Outlet, target: Target) -> list[Call]:
    assert isinstance(task.op, ConvPass)
    (problems, x, b), calls = problems_of(task), []
    is_depthwise = any(problem.inputs == 1 and problem.groups > 1 for problem in problems)
    if task.op.geometry.math != "strict" and not is_depthwise:
        x, b = factors((x, b), target)
    for problem in problems:
        ways = functools.partial(_ways, task.op, problem, x, b, output, target)
        calls += cheapest_calls(ways(False), functools.partial(ways, True))
    return calls


def _ways(
    op: ConvPass,
    problem: Problem,
    x: Fragment,
    b: Fragment,
    output: Outlet,
    target: Target,
    in_detail: bool,
) -> Ways:
    """Unless `in_detail`, Winograd's tiles are searched together, which skips hopeless blocks."""
    geometry, for_filter = op.geometry, isinstance(op, ConvBackwardFilter)

    def direct(problem: Problem, x: Fragment, b: Fragment, column: int) -> Candidate:
        x_order = channels_last(len(x.shape)) if column == GROUP else memory_order(x)
        return direct_candidate(problem.product(x, b, output, column, for_filter), x_order, target)

    is_empty, is_strict = 0 in problem.x + problem.y, geometry.math == "strict"
    can_mirror = for_filter and problem.outputs < FEW_CHANNELS <= problem.inputs and not is_empty
    plain = "vectors across outputs" if can_mirror else "direct"
    ways: Ways = {plain: direct(problem, x, b, OUTPUT)}
    if problem.inputs == 1 and problem.groups > 1:
        ways["vectors across groups"] = direct(problem, x, b, GROUP)
        if not for_filter:
            ways["sliding"] = sliding(problem, x, b, output, target)
    if can_mirror:
        # The data gradient's product has the same filter, and its vectors run along the inputs.
        # It is not strict: it pads dy with zeros, and 0 * inf is NaN even where no window meets.
        if is_strict or set(geometry.stride) != {1}:
            ways["vectors across inputs"] = "math is strict" if is_strict else "needs stride 1"
        else:
            (mirror,) = data_gradient(geometry, x.shape, output.shape, b.shape)
            ways["vectors across inputs"] = direct(mirror, b, x, OUTPUT)
    if is_empty or [axis.taps for axis in problem.axes] != [TAPS, TAPS]:
        return ways
    if is_strict or widened(x.dtype) != FLOAT32:
        ways["winograd"] = "math is strict" if is_strict else "needs float32"
    elif any(axis.stride != 1 or axis.dilation != 1 for axis in problem.axes):
        ways["winograd"] = "needs stride and dilation 1"
    elif min(problem.inputs, problem.outputs) < FEW_CHANNELS:
        ways["winograd"] = f"needs {FEW_CHANNELS} channels in and out of each group"
    else:
        maps, x, b, output = _winograd(problem, x, b, output, for_filter)
        units = [plain_multiplier(x.dtype)]
        if geometry.math == "allow_conversion":
            units.append(multiplier_for(target, x.dtype))
        for unit in dict.fromkeys(units):
            every, on = winograd.TILES[unit.left], f" on {unit.name}" * (unit.terms > 1)
            for sizes in [(m,) for m in every] if in_detail else [every]:
                choice = _best_winograd(maps, target, unit, sizes, for_filter, b.is_fixed)
                name = f"winograd F({sizes[0][0]}x{sizes[0][1]}, 3x3){on}"
                ways[name] = Candidate(choice, x, b, output)
    return ways


def _winograd(
    problem: Problem, x: Fragment, b: Fragment, output: Outlet, for_filter: bool
) -> tuple[winograd.Maps, Fragment, Fragment, Outlet]:
    """The sizes and the tensors, as Winograd's schemes index them."""
    (rows, columns), (images, _, height, width) = problem.axes, problem.x
    groups, inputs, outputs = problem.groups, problem.inputs, problem.outputs
    x_size, y_size = (height, width), (rows.positions, columns.positions)

    def map_axes(channels: int, *spatial: Affine) -> list[Affine]:
        return [(0, {1: 1}), (0, {0: channels, 4: 1}), *spatial]

    x_axes = map_axes(inputs, (0, {2: 1}), (0, {3: 1}))
    x = x.through(*reindexing((groups, images, *x_size, inputs), x_axes))
    y_places = [(a.output_first, {n: a.output_step}) for n, a in enumerate(problem.axes, 2)]
    as_map = reindexing((groups, images, *y_size, outputs), map_axes(outputs, *y_places))
    w_axes = problem.filter_axes(0, 3, 4, (1, 2))
    as_filter = reindexing((groups, TAPS, TAPS, inputs, outputs), w_axes)
    b = b.through(*(as_map if for_filter else as_filter))
    output = output.through(*(as_filter if for_filter else as_map))
    padding = -rows.first, -columns.first
    gathers_filter = not for_filter and memory_order(b)[-1] != 4
    maps = winograd.Maps(groups, images, inputs, outputs, x_size, y_size, padding, gathers_filter)
    return maps, x, b, output


@functools.lru_cache(maxsize=256)
def _best_winograd(
    maps: winograd.Maps,
    target: Target,
    unit: Multiplier,
    sizes: tuple[winograd.Pair, ...],
    for_filter: bool,
    b_is_fixed: bool,
) -> Choice:
    kind = winograd.FilterGradient if for_filter else winograd.Forward
    return cheapest(kind.schemes(maps, target, unit, sizes), b_is_fixed)
