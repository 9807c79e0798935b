"""A forward and a backward pass as one program, which pauses between them.

The two are planned together, so they fuse and share memory as in a whole training step. While the
program pauses, its workspace holds all that the backward pass needs.
"""

from __future__ import annotations

import ctypes
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from plait.backends.cpu.settings import Settings
from plait.backends.gpu.device import Gpu
from plait.backends.gpu.program import run_part
from plait.backends.gpu.segment import RunMemory
from plait.core.arrays import Array, address
from plait.core.device_array import DeviceArray
from plait.core.layout import Strides
from plait.core.spec import Spec
from plait.graph.kinds import Host
from plait.graph.nodes import Dataflow, Type, Value
from plait.runtime.compiling import compiled
from plait.runtime.executable import Executable
from plait.runtime.on_cpu import OnCpu
from plait.runtime.on_gpu import OnGpu


@dataclass(frozen=True)
class Pause(Host):
    """Hands its inputs to the caller, who later gives back tensors of `types`."""

    types: tuple[Type, ...]
    is_dense: ClassVar[bool] = True

    def infer(self, *results: Value) -> Sequence[Type]:
        return self.types

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        raise AssertionError("only a PausedProgram can run a pause")


class PausedProgram(ABC):
    """A graph with one `Pause`, or with none. It runs on its caller's memory, which it trusts.

    That is given as addresses on the CPU, and as arrays on a GPU. `tensors` are the graph's inputs
    and then its outputs. What passes the pause is row-major.
    """

    workspace_bytes: int

    def __init__(self, executable: Executable) -> None:
        steps = executable.steps
        at = next(
            (n for n, step in enumerate(steps) if isinstance(step.task.op, Pause)), len(steps)
        )
        # The inputs that must stay as they are until the second half has run.
        later = (x for step in steps[at + 1 :] for x in step.task.reads)
        self.read_later = {x.storage.slot for x in later if x.storage}

    @abstractmethod
    def run(self, workspace: Any, tensors: Sequence[Any]) -> None:
        """All of a graph that has no pause."""

    @abstractmethod
    def start(self, workspace: Any, tensors: Sequence[Any], results: Sequence[Any]) -> None: ...

    @abstractmethod
    def finish(self, workspace: Any, tensors: Sequence[Any], given: Sequence[Any]) -> None:
        """It uses up the workspace's contents, so it can follow each `start` only once."""


def paused(
    graph: Dataflow, inputs: Sequence[Spec], outputs: Sequence[Strides], where: Gpu | Settings
) -> PausedProgram:
    executable = compiled(graph, inputs, outputs, where)
    if isinstance(executable, OnGpu):
        return _PausedOnGpu(executable)
    assert isinstance(executable, OnCpu)
    return _PausedOnCpu(executable)


class _PausedOnCpu(PausedProgram):
    def __init__(self, executable: OnCpu) -> None:
        super().__init__(executable)
        self._program, self.workspace_bytes = executable.program, executable.workspace_bytes
        self._halves = functools.cache(functools.partial(executable.program.cut_at, Pause))

    def run(self, workspace: Array, tensors: Sequence[int]) -> None:
        self._program.run(address(workspace), tensors)

    def start(self, workspace: Array, tensors: Sequence[int], results: Sequence[int]) -> None:
        first, pause, _ = self._halves()
        for part in first:
            part.run(address(workspace), tensors)
        sources, _ = pause.places(address(workspace), tensors)
        for result, (tensor, base) in zip(results, sources, strict=True):
            ctypes.memmove(result, base + tensor.offset * tensor.dtype.itemsize, tensor.nbytes)

    def finish(self, workspace: Array, tensors: Sequence[int], given: Sequence[int]) -> None:
        _, pause, second = self._halves()
        _, places = pause.places(address(workspace), tensors)
        for source, (tensor, base) in zip(given, places, strict=True):
            ctypes.memmove(base, source, tensor.nbytes)
        for part in second:
            part.run(address(workspace), tensors)


class _PausedOnGpu(PausedProgram):
    """No tensor is copied to a fixed place. PyTorch's allocator soon hands out the same addresses
    at every step, and the launches then become CUDA graphs all the same."""

    def __init__(self, executable: OnGpu) -> None:
        super().__init__(executable)
        self._gpu, self._program, self._tables = (
            executable.gpu,
            executable.program,
            executable.tables,
        )
        self.workspace_bytes = executable.program.arena_bytes
        self._halves = functools.cache(functools.partial(executable.program.cut_at, Pause))

    @contextmanager
    def _frame(self, room: DeviceArray, tensors: Sequence[DeviceArray]) -> Iterator[RunMemory]:
        with self._gpu.working():
            yield self._program.frame(self._gpu, [*tensors, room, self._tables, room])

    def run(self, workspace: DeviceArray, tensors: Sequence[DeviceArray]) -> None:
        with self._frame(workspace, tensors) as frame:
            self._program.run(frame, lambda: None)

    def start(
        self, workspace: DeviceArray, tensors: Sequence[DeviceArray], results: Sequence[DeviceArray]
    ) -> None:
        first, pause, _ = self._halves()
        with self._frame(workspace, tensors) as frame:
            for part in first:
                run_part(frame, {}, part)
            for result, tensor in zip(results, pause.reads, strict=True):
                self._gpu.copy(frame.window(tensor), result)

    def finish(
        self, workspace: DeviceArray, tensors: Sequence[DeviceArray], given: Sequence[DeviceArray]
    ) -> None:
        _, pause, second = self._halves()
        with self._frame(workspace, tensors) as frame:
            for source, tensor in zip(given, pause.stores, strict=True):
                self._gpu.copy(source, frame.window(tensor))
            for part in second:
                run_part(frame, {}, part)
