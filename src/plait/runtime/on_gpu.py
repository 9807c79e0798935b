"""Running a compiled graph on a GPU. Results stay there if any input is there."""

import itertools
from collections.abc import Callable, Sequence

from plait.backends.gpu.device import Gpu, failing
from plait.backends.gpu.program import Program
from plait.backends.gpu.segment import WORTH_A_GRAPH, RunMemory
from plait.backends.steps import described
from plait.core.arrays import CACHE_LINE, AnyArray, Array, format_bytes
from plait.core.device_array import DeviceArray
from plait.core.layout import is_dense, reach, round_up
from plait.core.spec import Spec
from plait.graph.schedule import Schedule
from plait.graph.state import State
from plait.runtime.executable import Executable


class OnGpu(Executable):
    """A CUDA graph replays its launches on fixed addresses. So in a plan long enough to use one,
    each dense input and result is copied through a fixed place after the workspace's arena."""

    gpu: Gpu

    def __init__(self, planned: Schedule, inputs: Sequence[Spec], states: int, gpu: Gpu) -> None:
        super().__init__(planned, inputs)
        self.gpu, self.program = gpu, Program(planned, gpu.chip)
        with gpu.selected(), failing(gpu.name):
            gpu.runner.prepare(self.program.launches)
        self.tables = gpu.uploaded(self.program.tables, (1,))
        self.steps, self.workspace_bytes = self.program.steps, self.program.arena_bytes
        self.holds = self.program.holds
        self.derived_bytes = self.program.fixed_bytes
        self._places: dict[int, int] = {}
        is_replayed = len(self.program.launches) >= WORTH_A_GRAPH
        for slot, spec in enumerate([*self.inputs, *self.outputs] if is_replayed else ()):
            is_state = len(inputs) - states <= slot < len(inputs)
            if not is_state and is_dense(spec.shape, spec.strides):
                low = reach(spec.shape, spec.strides)[0]
                self._places[slot] = self.workspace_bytes - low * spec.dtype.itemsize
                self.workspace_bytes += round_up(spec.nbytes, CACHE_LINE)

    def explain(self) -> str:
        program = self.program
        summary = (
            f"{self.gpu.name} ({program.chip.name}), steps: {len(program.steps)}, "
            f"arena: {format_bytes(program.arena_bytes)}, "
            f"derived from state: {format_bytes(program.fixed_bytes)}"
        )
        return "\n".join([summary, *described(program.fixed_steps, program.steps)])

    def allocate(self, nbytes: int, what: str) -> DeviceArray:
        return self.gpu.allocate(nbytes, what)

    def located(self, states: Sequence[State]) -> list[DeviceArray]:
        return [state.gpu_copy(self.gpu) for state in states]

    def results(
        self, who: str, inputs: Sequence[AnyArray], outs: Sequence[AnyArray | None] = ()
    ) -> list[AnyArray]:
        if not any(isinstance(array, DeviceArray) for array in (*inputs, *outs)):
            return super().results(who, inputs, outs)
        with self.gpu.working():
            return [
                self.gpu.empty(y.shape, y.dtype, y.strides, who) if out is None else out
                for y, out in itertools.zip_longest(self.outputs, outs)
            ]

    def _frame(
        self,
        inputs: Sequence[AnyArray],
        states: Sequence[DeviceArray],
        results: Sequence[AnyArray],
        workspace: DeviceArray | None,
    ) -> RunMemory:
        gpu, specs = self.gpu, [*self.inputs, *self.outputs]
        room = self.tables if workspace is None else gpu.aligned(workspace)

        def place(slot: int, given: AnyArray) -> DeviceArray:
            layout = specs[slot].shape, specs[slot].dtype, specs[slot].strides
            if slot in self._places:
                return room.region.window(self._places[slot], *layout)
            return given if isinstance(given, DeviceArray) else gpu.empty(*layout, "an array")

        arrays = [*map(place, itertools.count(), inputs), *states]
        for given, own in zip(inputs, arrays, strict=False):
            if own is not given:
                gpu.copy(given, own) if isinstance(given, DeviceArray) else gpu.upload(given, own)
        arrays += map(place, range(len(arrays), len(specs)), results)
        derived = results[-1] if self.derived_bytes else room
        assert isinstance(derived, DeviceArray)
        return self.program.frame(gpu, [*arrays, derived, self.tables, room])

    def run(
        self,
        inputs: Sequence[AnyArray],
        states: Sequence[DeviceArray],
        results: Sequence[AnyArray],
        workspace: DeviceArray | None,
        refresh: bool = False,
    ) -> None:
        self.check_ranges(inputs, states)
        arriving: list[tuple[Array, Callable[[], Array]]] = []

        def collect() -> None:
            made = frame.arrays[len(self.inputs) :][: len(self.outputs)]
            for result, own in zip(results, made, strict=False):
                if isinstance(result, DeviceArray):
                    if own is not result:
                        self.gpu.copy(own, result)
                elif result.size:
                    arriving.append((result, self.gpu.download_later(own)))

        with self.gpu.working():
            frame = self._frame(inputs, states, results, workspace)
            self.program.run(frame, collect, refresh=refresh)
        for result, fetched in arriving:
            result[...] = fetched()
