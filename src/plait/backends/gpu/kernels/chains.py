"""A chain as one kernel. A program runs all passes on its block of slabs, with barriers between."""

import math

from plait.backends.gpu.chips import Chip
from plait.backends.gpu.kernels.builder import Builder, Launch, launch
from plait.backends.gpu.kernels.stream import Work, finish, finishing, streaming
from plait.backends.gpu.kernels.tiles import Place
from plait.backends.output import Outlet
from plait.backends.slabs import Sweep, sweeps_of
from plait.backends.symbols import unflatten
from plait.graph.chains import INNER_BLOCK
from plait.graph.tasks import FusedTask

# The elements of a block, and of a tile.
_BLOCK, _TILE = 4096, 2048
# A sum across slabs takes this many in one program, so that it has few parts to merge.
_ACROSS = 32


def _divisor(size: int, most: int) -> int:
    """Blocks divide their axis, so that a block is just one more axis of the tensors."""
    return next(n for n in range(min(size, max(most, 1)), 0, -1) if size % n == 0)


def _grid(sweep: Sweep) -> list[int]:
    """The axes that count through the blocks."""
    rank = len(sweep.output.shape)
    return [*range(sweep.outer - 1), *range(rank - sweep.inner, rank - 1)]


def chain_launches(chip: Chip, task: FusedTask, output: Outlet) -> list[Launch]:
    assert task.chain is not None
    sweeps, slabs = sweeps_of(task, output), task.chain.outer * task.chain.inner
    outer, inner = (sweeps[0].output.shape[axis] for axis in sweeps[0].cut_axes)
    slab, is_across = max(math.prod(s.output.shape) for s in sweeps) // slabs, sweeps[-1].is_across
    columns = _divisor(inner, max(_BLOCK // slab, 2 * INNER_BLOCK))
    rows = _divisor(outer, max(_BLOCK // (slab * columns), _ACROSS // columns * is_across))
    sweeps, programs = (
        [sweep.ending_in(rows, columns) for sweep in sweeps],
        slabs // (rows * columns),
    )

    def work_of(sweep: Sweep) -> Work:
        order = tuple(axis for axis in range(len(sweep.output.shape)) if axis not in _grid(sweep))
        if sweep.source:
            return finishing(sweep.output, order, sweep.source, sweep.fields)
        return streaming(sweep.output, order, None, "", _TILE, programs if sweep.is_across else 1)

    works = list(map(work_of, sweeps))

    def emit(k: Builder) -> None:
        for sweep, work in zip(sweeps, works, strict=True):
            sizes = [k.size(sweep.output.shape[axis]) for axis in _grid(sweep)]
            given = Place(dict(zip(_grid(sweep), unflatten(k.program, sizes), strict=True)))
            with k.loop(k.size(work.tiles)) as number:
                work.emit(k, number, given, k.program)
            k.line("tl.debug_barrier()")

    first = launch(
        chip,
        emit,
        programs,
        f"chain of {len(sweeps)} passes over blocks of {rows * slab * columns}",
    )
    return [first, *(finish(chip, output, task.reduction) if task.reduction and is_across else ())]
