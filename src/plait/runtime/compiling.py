"""From a graph to its executable, which is shared with every graph that does the same work."""

import functools
from collections.abc import Sequence

from plait.backends.cpu import settings
from plait.backends.cpu.jit.multipliers import multiplies_bfloat16
from plait.backends.cpu.settings import Settings
from plait.backends.gpu.device import Gpu
from plait.core.interrupts import contained
from plait.core.layout import Strides
from plait.core.lru import Lru
from plait.core.spec import Spec
from plait.graph.nodes import Dataflow
from plait.graph.schedule import schedule
from plait.runtime.executable import Executable
from plait.runtime.on_cpu import OnCpu
from plait.runtime.on_gpu import OnGpu

_compiled: Lru[Executable] = Lru(128)


@contained
def compiled(
    graph: Dataflow,
    inputs: Sequence[Spec],
    outputs: Sequence[Strides | None],
    where: Gpu | Settings | None,
    states: int = 0,
    *,
    derives: bool = False,
) -> Executable:
    """The last `states` inputs are state. With `derives`, work on state alone is kept apart.

    It is for a GPU, or for the CPU with the given or the usual settings.
    """
    place = where or settings.current()
    key = graph.fingerprint(), tuple(inputs), tuple(outputs), states, derives, place
    if found := _compiled.get(key):
        return found
    strides = [spec.strides for spec in inputs]
    plan = functools.partial(schedule, graph, strides, outputs, states * derives)
    if isinstance(place, Gpu):
        return _compiled.put(key, OnGpu(plan(on_a_gpu=True), inputs, states, place))
    planned = plan(has_bfloat16=multiplies_bfloat16(place.machine.target))
    return _compiled.put(key, OnCpu(planned, inputs, place))
