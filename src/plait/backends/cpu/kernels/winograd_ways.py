"""Which Winograd tiles a convolution can use, and the cheapest scheme for each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from plait.backends.correlation import Problem
from plait.backends.cpu.jit.multipliers import Multiplier, multiplier_for, plain_multiplier
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.kernels import costs
from plait.backends.cpu.kernels.calls import Call
from plait.backends.cpu.kernels.choices import Choice, cheapest
from plait.backends.cpu.kernels.core import column_blocks
from plait.backends.cpu.kernels.folding import Folding, reading, storing
from plait.backends.cpu.kernels.nests import Candidate, Priced, Ways
from plait.backends.cpu.kernels.remembering import remembered
from plait.backends.cpu.kernels.tilings import Line, Tiles
from plait.backends.cpu.kernels.winograd import Channels, FilterGradient, Forward, Winograd
from plait.backends.output import Outlet
from plait.backends.spaces import Affine, Change, reindexing
from plait.core.dtypes import FLOAT32, widened
from plait.core.layout import Shape
from plait.graph.tasks import Fragment, memory_order
from plait.ops.conv_passes import FEW_CHANNELS, ConvBackwardFilter, ConvPass

_FEW_POINTS = 36
# Every later layer inherits the errors of the first, whose time is mostly that of its memory.
_MOST_FOLDED_GROWTH = 20


def winograd_ways(
    op: ConvPass, problem: Problem, x: Fragment, b: Fragment, output: Outlet, target: Target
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
        found: Ways = {**_candidates(problem, x, b, output, target, units, for_filter, b.is_fixed)}
    elif folding := Folding.of(problem):
        found = _folded(folding, x, b, output, target, for_filter)
    else:
        return {"winograd": f"needs {FEW_CHANNELS} input channels in each group"}
    return found or {"winograd": "no tile is both accurate and of use"}


def _lines(problem: Problem) -> tuple[Line, ...]:
    return tuple(
        Line(size, axis.positions, axis.taps, axis.first, axis.stride, axis.dilation)
        for size, axis in zip(problem.x[2:], problem.axes, strict=True)
    )


def _candidates(
    problem: Problem,
    x: Fragment,
    b: Fragment,
    output: Outlet,
    target: Target,
    units: Sequence[Multiplier],
    for_filter: bool,
    b_is_fixed: bool,
    *,
    is_folded: bool = False,
) -> dict[str, Candidate]:
    x, b, output = _indexed(problem, x, b, output, for_filter)
    gathers_filter = not for_filter and memory_order(b)[-1] != len(b.shape) - 1
    channels = Channels(problem.groups, problem.inputs, problem.outputs, gathers_filter, is_folded)
    kind, found = FilterGradient if for_filter else Forward, {}
    for unit in dict.fromkeys(units):
        for tiling in _finalists(kind, channels, problem.x[0], _lines(problem), target, unit):
            choice = _best_blocks(kind, channels, tiling, target, unit, b_is_fixed)
            name = f"winograd {tiling}" + f" on {unit.name}" * (unit.terms > 1)
            found[name] = Candidate(choice, x, b, output)
    return found


def _folded(
    folding: Folding, x: Fragment, b: Fragment, output: Outlet, target: Target, for_filter: bool
) -> Ways:
    maps, filters = folding.tensors()
    other, made = (b, storing(filters)) if for_filter else (reading(filters), output)

    def priced(candidate: Candidate) -> Priced:
        def calls() -> list[Call]:
            product = [_with_flops_of(folding.given, call) for call in candidate.calls()]
            if for_filter:
                product += folding.unfold_filter(filters, output)
            else:
                product[:0] = folding.fold_filter(b, filters)
            return folding.fold_input(x, maps) + product

        return Priced(candidate.cycles + folding.cycles, calls)

    units = [plain_multiplier(FLOAT32)]
    about = target, units, for_filter, b.is_fixed
    found = _candidates(folding.problem, reading(maps), other, made, *about, is_folded=True)
    return {f"{name} of the folded input": priced(way) for name, way in found.items()}


def _with_flops_of(problem: Problem, call: Call) -> Call:
    """The zeros that fill up a folded filter are no part of the plain algorithm's work."""
    extra = call.flops and call.flops - problem.flops
    return replace(call, flops=call.flops - extra, flops_saved=call.flops_saved - extra)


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
) -> list[Tiles]:
    """The two that are cheapest with typical blocks, and one that leaves room for larger blocks."""
    tile, (width, *_) = column_blocks(target, unit, channels.outputs)

    def roughly(tiling: Tiles) -> float:
        scheme = kind(target, unit, tile, channels, tiling, 8 * tile.mr, 64, width)
        return _with_error(sum(scheme.cycles()), tiling)

    ranked = sorted(Tiles.all_of(images, lines, unit.left), key=roughly)
    if channels.is_folded:
        ranked = [tiling for tiling in ranked if tiling.growth <= _MOST_FOLDED_GROWTH]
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
    choice = cheapest(kind.schemes(channels, tiling, target, unit), b_is_fixed)
    return replace(choice, cycles=_with_error(choice.cycles, tiling))
