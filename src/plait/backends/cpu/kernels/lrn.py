"""Sums over neighbouring channels, in whichever memory order the input has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.pointers import Lanes
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.jit.values import Val
from plait.backends.cpu.kernels.access import Site, Source
from plait.backends.cpu.kernels.calls import Arguments, Call
from plait.backends.cpu.kernels.stream import stream_call
from plait.backends.output import Outlet
from plait.backends.spaces import joinable_runs, joining
from plait.backends.symbols import maximum, minimum
from plait.graph.tasks import FusedTask, memory_order
from plait.ops.lrn import ChannelSums

_UNROLLED = 9


@dataclass(frozen=True)
class _Sums:
    op: ChannelSums
    channels: int
    x: Source

    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        op, lanes, channel = self.op, site.lanes, k.index(site.index[1])
        size, total = op.below + 1 + op.above, k.variable(k.const(0, self.x.dtype, lanes.width))

        def add(start: Val, real: Lanes | None = None) -> None:
            index = [site.index[0], start, *site.index[2:]]
            x = self.x.load(k, replace(site, index=index, lanes=real or lanes))
            x = x if real is None else real.mask(k).where(x, 0.0)
            total.value = x.fma(x, total.value) if op.squares else total.value + x

        reach = lanes.active if site.axis == 1 else 1
        is_inside = (channel >= op.below) & (channel + reach + op.above <= self.channels)
        with k.when(is_inside), k.loop(size, unroll=size <= _UNROLLED) as step:
            add(channel + step - op.below)
        with k.when(~is_inside), k.loop(size, unroll=size <= _UNROLLED) as step:
            start = channel + step - op.below
            first, end = maximum(-start, 0), minimum(self.channels - start, reach)
            with k.when(k.index(first) < end):
                add(start, Lanes(lanes.width, end, first) if site.axis == 1 else None)
        return [total.value]


def lrn_calls(task: FusedTask, output: Outlet, target: Target) -> list[Call]:
    assert isinstance(task.op, ChannelSums)
    arguments, (x,) = Arguments(), task.operands
    # A map's axes are joined where possible, so that only its last vector is partly empty.
    spatial = joinable_runs([*output.tensors, *x.reads], x.shape, range(2, len(x.shape)))
    shape, joined = joining(x.shape, [[0], [1], *spatial])
    x, output = x.through(joined, shape), output.through(joined, shape)
    producer = _Sums(task.op, x.shape[1], arguments.source(x))
    return stream_call(output, memory_order(x), arguments, producer, "channel windows")
