"""Running sums. A program takes whole lines, a tile at a time, and carries their sums."""

from dataclasses import replace

from plait.backends.gpu.chips import Chip
from plait.backends.gpu.kernels.builder import Builder, Launch, launch
from plait.backends.gpu.kernels.sink import Sink
from plait.backends.gpu.kernels.tiles import Side, Site, read
from plait.backends.output import Outlet
from plait.core.dtypes import FLOAT64, FLOATS
from plait.graph.tasks import FusedTask, memory_order
from plait.ops.cumsum import Cumsum

_TILE, _LINES = 1024, 32


def cumsum_launches(chip: Chip, task: FusedTask, output: Outlet) -> list[Launch]:
    op, (x,), order = task.op, task.operands, memory_order(output.fragment)
    assert isinstance(op, Cumsum)
    if 0 in output.shape:
        return []
    along = Side.of(x.shape, [op.axis]).cut(1, _TILE if order[-1] == op.axis else _LINES, 64)
    lines = Side.of(x.shape, [axis for axis in order if axis != op.axis], is_flat=True)
    lines = replace(lines, block=_TILE // along.block if lines.axes else 1)
    tile, dtype = (lines.block, along.block), FLOAT64 if x.dtype in FLOATS else x.dtype

    def emit(k: Builder) -> None:
        own, carried = lines.at(k, k.program, 0), k.variable(0, dtype, (lines.block, 1))
        with k.loop(along.count(k)) as block:
            site = Site.of(tile, len(x.shape), own, along.at(k, block, 1))
            terms = site.masked(read(k, site, x).cast(dtype), 0)
            running = terms.apply("tl.cumsum({}, 1)") if along.block > 1 else terms
            Sink.of(output, 0).store(k, site, [(carried.value + running).cast(x.dtype)])
            carried.value += terms.reduced("sum", 1)

    return [launch(chip, emit, lines.blocks, "running sums")]
