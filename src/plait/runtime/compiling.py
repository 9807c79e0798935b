"""From a graph to its executable, which is shared with every graph that does the same work."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from plait.backends.cpu import settings
from plait.backends.cpu.jit.multipliers import multiplies_bfloat16
from plait.backends.cpu.settings import Settings
from plait.backends.gpu.device import Gpu
from plait.core.interrupts import contained
from plait.core.layout import Strides
from plait.core.lru import Lru
from plait.core.spec import Spec
from plait.graph.nodes import Dataflow
from plait.graph.schedule import Draft, Schedule, draft
from plait.runtime.executable import Executable
from plait.runtime.on_cpu import OnCpu
from plait.runtime.on_gpu import OnGpu

_compiled: Lru[Executable] = Lru(128)


@dataclass(frozen=True)
class Compilation:
    """What to compile. The last `states` inputs are state.

    With `derives`, work on state alone is kept apart.
    """

    graph: Dataflow
    inputs: Sequence[Spec]
    outputs: Sequence[Strides | None]
    place: Gpu | Settings
    states: int = 0
    derives: bool = False

    @contained
    def compiled(self) -> Executable:
        tensors = tuple(self.inputs), tuple(self.outputs)
        key = self.graph.fingerprint(), *tensors, self.states, self.derives, self.place
        return _compiled.get(key) or _compiled.put(key, self.made(self.draft().schedule()))

    def draft(self) -> Draft:
        strides = [spec.strides for spec in self.inputs]
        begun = partial(draft, self.graph, strides, self.outputs, self.states * self.derives)
        if isinstance(self.place, Gpu):
            return begun(on_a_gpu=True)
        return begun(has_bfloat16=multiplies_bfloat16(self.place.machine.target))

    def made(self, planned: Schedule) -> Executable:
        if isinstance(self.place, Gpu):
            return OnGpu(planned, self.inputs, self.states, self.place)
        return OnCpu(planned, self.inputs, self.place)


def compiled(
    graph: Dataflow,
    inputs: Sequence[Spec],
    outputs: Sequence[Strides | None],
    where: Gpu | Settings | None,
    states: int = 0,
) -> Executable:
    """For a GPU, or for the CPU with the given or the usual settings."""
    return Compilation(graph, inputs, outputs, where or settings.current(), states).compiled()
