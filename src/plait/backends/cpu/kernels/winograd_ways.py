"""Which Winograd tiles a convolution can use, and the cheapest scheme for each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice

from plait.backends.correlation import Problem
from plait.backends.cpu.jit.multipliers import Multiplier, multiplier_for, plain_multiplier
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.kernels import costs
from plait.backends.cpu.kernels.calls import Call
from plait.backends.cpu.kernels.choices import Choice, cheapest
from plait.backends.cpu.kernels.core import column_blocks
from plait.backends.cpu.kernels.folding import Folding, reading, storing
from plait.backends.cpu.kernels.nests import Way, Ways, product_way
from plait.backends.cpu.kernels.remembering import remembered
from plait.backends.cpu.kernels.tilings import MOST_GROWTH, Line, Tiles
from plait.backends.cpu.kernels.winograd import Channels, FilterGradient, Forward, Winograd
from plait.backends.output import Outlet
from plait.backends.spaces import Affine, Change, reindexing
from plait.core.dtypes import FLOAT32, widened
from plait.core.layout import Shape
from plait.graph.tasks import Fragment, memory_order
from plait.ops.conv_passes import FEW_CHANNELS, ConvBackwardFilter, ConvPass

_FEW_POINTS = 36
# Every later layer inherits the errors of the first, whose time is mostly that of its memory.
_MOST_FOLDED_GROWTH = 20.0


def winograd_ways(
    op: ConvPass,
    problem: Problem,
    planned: int,
    x: Fragment,
    b: Fragment,
    output: Outlet,
    target: Target,
) -> Ways:
    """None at all, unless neighbouring windows overlap."""
    math, for_filter = op.geometry.math, isinstance(op, ConvBackwardFilter)
    if 0 in problem.x + problem.y or not all(axis.taps for axis in problem.axes):
        return {}
    if all(line.taps <= line.step for line in _lines(problem)):
        return {}
    if math == "strict" or widened(x.dtype) != FLOAT32:
        return {"winograd": "math is strict" if math == "strict" else "needs float32"}
    if problem.inputs >= FEW_CHANNELS:
        units = [plain_multiplier(x.dtype)]
        if math == "allow_conversion":
            units.append(multiplier_for(target, x.dtype))
        limits = {unit: MOST_GROWTH[unit.left] for unit in units}
        found = _ways(problem, planned, x, b, output, target, limits, for_filter, b.is_fixed)
    elif folding := Folding.of(problem):
        found = _folded(folding, planned, x, b, output, target, for_filter)
    else:
        return {"winograd": f"needs {FEW_CHANNELS} input channels in each group"}
    return {**found} or {"winograd": "no tile is both accurate and of use"}


def _lines(problem: Problem) -> tuple[Line, ...]:
    return tuple(
        Line(size, axis.positions, axis.taps, axis.first, axis.stride, axis.dilation)
        for size, axis in zip(problem.x[2:], problem.axes, strict=True)
    )


def _ways(
    problem: Problem,
    planned: int,
    x: Fragment,
    b: Fragment,
    output: Outlet,
    target: Target,
    limits: Mapping[Multiplier, float],
    for_filter: bool,
    b_is_fixed: bool,
) -> dict[str, Way]:
    """`limits` has the multipliers to try, each with the most growth of errors that it allows."""
    x, b, output = _indexed(problem, x, b, output, for_filter)
    gathers_filter = not for_filter and memory_order(b)[-1] != len(b.shape) - 1
    channels = Channels(problem.groups, problem.inputs, problem.outputs, gathers_filter)
    kind = FilterGradient if for_filter else Forward

    def way(tiling: Tiles, unit: Multiplier) -> Way:
        choice = _best_blocks(kind, channels, tiling, target, unit, b_is_fixed)
        cycles, real_cycles, calls = product_way(choice, problem.x[0], x, b, output, b_is_fixed)
        return Way(_with_error(cycles, tiling), lambda: _with_error(real_cycles(), tiling), calls)

    return {
        f"winograd {tiling}" + f" on {unit.name}" * (unit.terms > 1): way(tiling, unit)
        for unit, limit in limits.items()
        for tiling in _finalists(kind, channels, planned, _lines(problem), target, unit, limit)
    }


def _folded(
    folding: Folding,
    planned: int,
    x: Fragment,
    b: Fragment,
    output: Outlet,
    target: Target,
    for_filter: bool,
) -> dict[str, Way]:
    maps, filters = folding.tensors()
    other, made = (b, storing(filters)) if for_filter else (reading(filters), output)

    def with_folding(way: Way) -> Way:
        def calls() -> list[Call]:
            if for_filter:
                rest = way.calls() + folding.unfold_filter(filters, output)
            else:
                rest = folding.fold_filter(b, filters) + way.calls()
            return folding.fold_input(x, maps) + rest

        real = folding.cycles(x.shape[0])
        return Way(way.cycles + folding.cycles(planned), lambda: way.real_cycles() + real, calls)

    limits = {plain_multiplier(FLOAT32): _MOST_FOLDED_GROWTH}
    about = target, limits, for_filter, b.is_fixed
    found = _ways(folding.problem, planned, reading(maps), other, made, *about)
    return {f"{name} of the folded input": with_folding(way) for name, way in found.items()}


def _indexed(
    problem: Problem, x: Fragment, b: Fragment, output: Outlet, for_filter: bool
) -> tuple[Fragment, Fragment, Outlet]:
    """The tensors, as Winograd's schemes index them."""
    (images, _, *sizes), axes, rank = problem.x, problem.axes, len(problem.axes)
    groups, inputs, outputs = problem.groups, problem.inputs, problem.outputs

    def as_map(
        channels: int, sizes: Sequence[int], places: Sequence[Affine]
    ) -> tuple[Change, Shape]:
        rest = (0, {1: 1}), (0, {0: channels, len(sizes) + 2: 1})
        return reindexing((groups, images, *sizes, channels), [*rest, *places])

    x = x.through(*as_map(inputs, sizes, [(0, {n + 2: 1}) for n in range(rank)]))
    w_axes = problem.filter_axes(0, rank + 1, rank + 2, range(1, rank + 1))
    as_filter = reindexing((groups, *(axis.taps for axis in axes), inputs, outputs), w_axes)
    places = [(a.output_first, {n: a.output_step}) for n, a in enumerate(axes, 2)]
    as_y = as_map(outputs, [axis.positions for axis in axes], places)
    b_view, output_view = (as_y, as_filter) if for_filter else (as_filter, as_y)
    return x, b.through(*b_view), output.through(*output_view)


def _with_error(cycles: float, tiling: Tiles) -> float:
    return cycles + tiling.growth * (costs.GROWTH_CYCLES + cycles * costs.GROWTH_SHARE)


@remembered
def _finalists(
    kind: type[Winograd],
    channels: Channels,
    images: int,
    lines: tuple[Line, ...],
    target: Target,
    unit: Multiplier,
    most_growth: float,
) -> list[Tiles]:
    """The two that are cheapest with typical blocks, and one that leaves room for larger blocks."""
    tile, (width, *_) = column_blocks(target, unit, channels.outputs)

    def roughly(tiling: Tiles) -> float:
        scheme = kind(target, unit, tile, channels, tiling, 8 * tile.mr, 64, width)
        return _with_error(sum(scheme.cycles()), tiling)

    ranked = sorted(Tiles.all_of(images, lines, most_growth), key=roughly)
    smaller = (tiling for tiling in ranked if tiling.points <= _FEW_POINTS)
    others = (tiling for tiling in ranked if tiling.points != ranked[0].points)
    return list(dict.fromkeys([*ranked[:1], *islice(others, 1), *islice(smaller, 1)]))


@remembered
def _best_blocks(
    kind: type[Winograd],
    channels: Channels,
    tiling: Tiles,
    target: Target,
    unit: Multiplier,
    b_is_fixed: bool,
) -> Choice:
    return cheapest(kind.schemes(channels, tiling, target, unit), b_is_fixed)
