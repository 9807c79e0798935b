"""A forward and a backward pass as one program, which pauses between them.

The two are planned together, so they fuse and share memory as in a whole training step. While the
program pauses, its workspace holds all that the backward pass needs.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from plait.backends.cpu.settings import Settings
from plait.core.arrays import Array, address
from plait.core.layout import Strides
from plait.core.spec import Spec
from plait.graph.kinds import Host
from plait.graph.nodes import Dataflow, Type, Value
from plait.runtime.compiling import compiled
from plait.runtime.on_cpu import OnCpu


@dataclass(frozen=True)
class Pause(Host):
    """Hands its inputs to the caller, who later gives back tensors of `types`."""

    types: tuple[Type, ...]
    is_dense: ClassVar[bool] = True

    def infer(self, *results: Value) -> Sequence[Type]:
        return self.types

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        raise AssertionError("only a PausedProgram can run a pause")


class PausedProgram:
    """A graph with one `Pause`, on the CPU. All its arguments are addresses, which it trusts.

    `tensors` are the graph's inputs and then its outputs. What passes the pause is row-major.
    """

    def __init__(
        self,
        graph: Dataflow,
        inputs: Sequence[Spec],
        outputs: Sequence[Strides],
        settings: Settings,
    ) -> None:
        executable = compiled(graph, inputs, outputs, settings)
        assert isinstance(executable, OnCpu)
        self.workspace_bytes, program = executable.workspace_bytes, executable.program
        self._first, self._pause, self._second = program.cut_at(Pause)
        at = next(n for n, step in enumerate(program.steps) if step.task is self._pause.task)
        # The inputs that must stay as they are until the second half has run.
        later = (x for step in program.steps[at + 1 :] for x in step.task.reads)
        self.read_later = {x.storage.slot for x in later if x.storage}

    def start(self, workspace: Array, tensors: Sequence[int], results: Sequence[int]) -> None:
        for part in self._first:
            part.run(address(workspace), tensors)
        sources, _ = self._pause.places(address(workspace), tensors)
        for result, (tensor, base) in zip(results, sources, strict=True):
            ctypes.memmove(result, base + tensor.offset * tensor.dtype.itemsize, tensor.nbytes)

    def finish(self, workspace: Array, tensors: Sequence[int], given: Sequence[int]) -> None:
        """It uses up the workspace's contents, so it can follow each `start` only once."""
        _, places = self._pause.places(address(workspace), tensors)
        for source, (tensor, base) in zip(given, places, strict=True):
            ctypes.memmove(base, source, tensor.nbytes)
        for part in self._second:
            part.run(address(workspace), tensors)
