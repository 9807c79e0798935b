"""Running sums. An item takes whole lines, and carries each line's sum in scratch memory."""

import math
from dataclasses import dataclass

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.jit.values import Val
from plait.backends.cpu.kernels.access import Site, Source
from plait.backends.cpu.kernels.boxes import LINE, box_of, fill_block
from plait.backends.cpu.kernels.calls import Arguments, Call
from plait.backends.cpu.kernels.sink import Sink
from plait.backends.output import Outlet
from plait.backends.symbols import dot
from plait.core.dtypes import FLOAT64, FLOATS
from plait.core.layout import Order, Shape, ceil_div, dense_strides, with_size
from plait.graph.tasks import FusedTask, memory_order
from plait.ops.cumsum import Cumsum

_ITEM = 32768  # Elements.


def _running(x: Val) -> Val:
    """Each lane plus all lanes before it."""
    for gap in (1 << n for n in range((x.lanes - 1).bit_length())):
        x += x.shuffle([n - gap if n >= gap else x.lanes for n in range(x.lanes)])
    return x


@dataclass(frozen=True)
class CumsumKernel:
    shape: Shape
    block: Shape
    order: Order
    axis: int
    x: Source
    sink: Sink

    def emit(self, k: Builder) -> None:
        box, lines = box_of(k.item, self.shape, self.block), with_size(self.block, self.axis, 1)
        dtype = FLOAT64 if self.x.dtype in FLOATS else self.x.dtype
        sums, strides = k.scratch(math.prod(lines), dtype), dense_strides(lines, self.order)

        def results(site: Site) -> list[Val]:
            local = [i - span.start for i, span in zip(site.index, box, strict=True)]
            carried, x = sums + dot(local, strides), self.x.load(k, site).cast(dtype)
            is_along, is_first = site.axis == self.axis, k.index(site.index[self.axis]).eq(0)
            before = is_first.where(0, carried.load(site.lanes, 0 if is_along else 1))
            total = before + (_running(x) if is_along else x)
            if is_along:
                carried.store(total.shuffle([total.lanes - 1]))
            else:
                carried.store(total, site.lanes)
            return [total.cast(self.x.dtype)]

        self.sink.drain(k, box, self.order, results, 0, FLOAT64)


def cumsum_calls(task: FusedTask, output: Outlet, target: Target) -> list[Call]:
    op, shape, order, arguments = task.op, output.shape, memory_order(output.fragment), Arguments()
    assert isinstance(op, Cumsum)
    if 0 in shape:
        return []
    others = [axis for axis in order if axis != op.axis]
    lines = max(_ITEM // shape[op.axis], 1 if order[-1] == op.axis else 4 * LINE)
    sizes = dict(zip(others, fill_block([shape[axis] for axis in others], lines), strict=True))
    block = tuple(sizes.get(axis, size) for axis, size in enumerate(shape))
    x, sink = arguments.source(task.operands[0]), arguments.sink(output, 0)
    kernel = CumsumKernel(shape, block, order, op.axis, x, sink)
    return [arguments.call(kernel, math.prod(map(ceil_div, shape, block)), "running sums")]
