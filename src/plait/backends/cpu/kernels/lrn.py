"""Sums over neighbouring channels, in whichever memory order the input has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import mul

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
    factors: tuple[Source, ...]

    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        op, lanes, channel = self.op, site.lanes, k.index(site.index[1])
        size, total = (
            op.below + 1 + op.above,
            k.variable(k.const(0, self.factors[0].dtype, lanes.width)),
        )

        def add(start: Val, real: Lanes | None = None) -> None:
            index = [site.index[0], start, *site.index[2:]]
            there = replace(site, index=index, lanes=real or lanes)
            x = reduce(mul, (factor.load(k, there) for factor in self.factors))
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
    arguments, shape = Arguments(), output.shape
    tensors = [*output.tensors, *(tensor for x in task.operands for tensor in x.reads)]
    # A map's axes are joined where possible, so that only its last vector is partly empty.
    shape, joined = joining(shape, [[0], [1], *joinable_runs(tensors, shape, range(2, len(shape)))])
    factors = [x.through(joined, shape) for x in task.operands]
    producer = _Sums(task.op, shape[1], tuple(map(arguments.source, factors)))
    output, order = output.through(joined, shape), memory_order(factors[0])
    return stream_call(output, order, arguments, producer, "channel windows")
