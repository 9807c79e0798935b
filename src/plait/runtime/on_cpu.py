"""Running a compiled graph on the CPU."""

from collections.abc import Sequence

from plait.backends.cpu.program import Program
from plait.backends.cpu.settings import Settings
from plait.backends.steps import described
from plait.core.arrays import CACHE_LINE, Array, address, allocate, format_bytes
from plait.core.layout import round_up
from plait.core.spec import Spec
from plait.graph.schedule import Schedule
from plait.graph.state import State
from plait.runtime.executable import Executable


class OnCpu(Executable):
    gpu = None

    def __init__(self, planned: Schedule, inputs: Sequence[Spec], settings: Settings) -> None:
        super().__init__(planned, inputs)
        self.program = program = Program(planned, settings)
        self.steps, self.holds = program.steps, program.holds
        self.workspace_bytes, self.derived_bytes = program.workspace_bytes, program.fixed_bytes

    def explain(self) -> str:
        program = self.program
        summary = (
            f"cpu ({program.settings.machine.target.name}), threads: {program.threads}, "
            f"steps: {len(program.steps)}, arena: {format_bytes(program.arena_bytes)}, "
            f"scratch per thread: {format_bytes(program.scratch_bytes)}, "
            f"derived from state: {format_bytes(program.fixed_bytes)}"
        )
        return "\n".join([summary, *described(program.fixed_steps, program.steps)])

    def allocate(self, nbytes: int, what: str) -> Array:
        return allocate(nbytes, what)

    def located(self, states: Sequence[State]) -> list[int]:
        return [state.host_address() for state in states]

    def run(
        self,
        inputs: Sequence[Array],
        states: Sequence[int],
        results: Sequence[Array],
        workspace: Array | None,
        refresh: bool = False,
    ) -> None:
        tensors = [*map(address, inputs), *states, *map(address, results)]
        if self._checks:
            self.check_ranges(inputs, states)
        start = 0 if workspace is None else round_up(address(workspace), CACHE_LINE)
        self.program.run(start, tensors, refresh=refresh)
