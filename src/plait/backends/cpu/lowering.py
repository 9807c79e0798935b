"""Which module turns each kind of task into kernel calls."""

from collections.abc import Callable
from dataclasses import replace

from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.kernels import costs
from plait.backends.cpu.kernels.attention import attention_calls
from plait.backends.cpu.kernels.calls import Call
from plait.backends.cpu.kernels.chains import chain_calls
from plait.backends.cpu.kernels.conv import conv_calls
from plait.backends.cpu.kernels.cumsum import cumsum_calls
from plait.backends.cpu.kernels.lookups import lookup_calls, scatter_calls
from plait.backends.cpu.kernels.lrn import lrn_calls
from plait.backends.cpu.kernels.matmul import matmul_calls
from plait.backends.cpu.kernels.merging import finish_calls
from plait.backends.cpu.kernels.pool import pool_calls
from plait.backends.cpu.kernels.stream import elementwise_calls
from plait.backends.output import Outlet
from plait.graph.tasks import FusedTask
from plait.ops.attention_passes import AttentionPass
from plait.ops.conv_passes import ConvPass
from plait.ops.cumsum import Cumsum
from plait.ops.lookups import Gather, ScatterSum
from plait.ops.lrn import ChannelShares, ChannelSums
from plait.ops.matmul import Matmul
from plait.ops.pool import OnMaps
from plait.ops.sorting import Merge

_FAMILIES: dict[type, Callable[[FusedTask, Outlet, Target], list[Call]]] = {
    ConvPass: conv_calls,
    Matmul: matmul_calls,
    OnMaps: pool_calls,
    ChannelSums: lrn_calls,
    ChannelShares: lrn_calls,
    Gather: lookup_calls,
    Merge: lookup_calls,
    ScatterSum: scatter_calls,
    Cumsum: cumsum_calls,
    AttentionPass: attention_calls,
}


def lower(task: FusedTask, target: Target, threads: int) -> list[Call]:
    output = replace(Outlet.of(task), cached_bytes=max(threads, 2) * costs.CACHED_PER_THREAD)
    if task.chain:
        return chain_calls(task, output)
    if task.op is None:
        calls = elementwise_calls(output, "elementwise")
    else:
        family = next(kind for kind in _FAMILIES if isinstance(task.op, kind))
        calls = _FAMILIES[family](task, output, target)
    return calls + finish_calls(output, task.reduction) if task.reduction else calls
