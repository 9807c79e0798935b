"""A schedule compiled for the CPU: native segments between host nodes, over one workspace."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from plait.backends.cpu.jit import compiler
from plait.backends.cpu.jit.scheduler import Frame
from plait.backends.cpu.jit.team import NativeCall, Segment, scratch_stride
from plait.backends.cpu.kernels.calls import Call
from plait.backends.cpu.lowering import lower
from plait.backends.cpu.settings import Settings
from plait.graph.kinds import Host
from plait.graph.memory import place
from plait.graph.schedule import Schedule
from plait.graph.tasks import Task
from plait.graph.tensors import Storage, Tensor

_LARGE = 1 << 19


@dataclass(frozen=True)
class Step:
    """A kernel call, or with no call a host node, and the task that it belongs to."""

    task: Task
    call: Call | None
    backwards: bool

    def storages(self) -> Iterator[Storage]:
        """Those in the workspace that this step touches."""
        if self.call:
            used = [storage for storage, _ in self.call.arguments]
        else:
            used = [t.storage for f in self.task.fragments() for t in (*f.reads, *f.stores)]
        return (storage for storage in used if storage is not None and storage.slot is None)


class Program:
    def __init__(self, schedule: Schedule, settings: Settings) -> None:
        self.settings = settings
        self.steps: list[Step] = []
        backwards = True
        for task in schedule.tasks:
            # Large tasks take turns in direction, so each starts on what the last left in cache.
            backwards ^= any(math.prod(part.shape) >= _LARGE for part in task.fragments())
            calls = [None] if isinstance(task.op, Host) else lower(task, settings.machine.target)
            self.steps += [Step(task, call, backwards) for call in calls]
        self._offsets, self.arena_bytes = place(step.storages() for step in self.steps)
        self._flush_denormals = not schedule.keeps_denormals
        self._native = {id(s): self._bind(s.call, s.backwards) for s in self.steps if s.call}
        calls_made = self._native.values()
        self.threads = min(settings.threads, max((call.items for call in calls_made), default=1))
        self.scratch_bytes = scratch_stride(calls_made)
        self.workspace_bytes = self.arena_bytes + self.threads * self.scratch_bytes
        self._parts = self.parts(self.steps)

    def parts(self, steps: Sequence[Step]) -> list[Segment | _HostNode]:
        """Some of the steps, ready to run."""
        parts: list[Segment | _HostNode] = []
        for is_native, run in itertools.groupby(steps, lambda step: step.call is not None):
            if is_native:
                segment = Segment(
                    [self._native[id(step)] for step in run],
                    self.settings.cache,
                    threads=self.threads,
                    flush_denormals=self._flush_denormals,
                    scratch_offset=self.arena_bytes,
                )
                parts.append(segment)
            else:
                parts += [_HostNode(step.task, self._offsets) for step in run]
        return parts

    def run(self, workspace: int, tensors: Sequence[int]) -> None:
        """Runs on the memory at these addresses, which must match the schedule."""
        for part in self._parts:
            part.run(workspace, tensors)

    def describe(self) -> Iterator[str]:
        """One line for each step."""
        for step in self.steps:
            task, shape = step.task, "x".join(map(str, step.task.epilogue.shape)) or "scalar"
            how = f"{step.call.detail}, {step.call.items} items" if step.call else "in Python"
            yield f"{' + '.join(task.labels)} [{shape}]: {how}"

    def _bind(self, call: Call, backwards: bool) -> NativeCall:
        def locate(storage: Storage | None, amount: int) -> tuple[int, int]:
            if storage is None:
                return Frame.ZERO, amount
            if storage.slot is None:
                return Frame.WORKSPACE, self._offsets[storage] + amount
            return Frame.TENSORS + storage.slot, amount

        code = compiler.load(call.kernel, self.settings.machine, self.settings.cache)
        return NativeCall(
            code, call.items, backwards, list(itertools.starmap(locate, call.arguments))
        )


@dataclass(frozen=True)
class _HostNode:
    task: Task
    offsets: Mapping[Storage, int]

    def run(self, workspace: int, tensors: Sequence[int]) -> None:
        def base(tensor: Tensor) -> int:
            storage = tensor.storage
            assert storage is not None
            return (
                workspace + self.offsets[storage] if storage.slot is None else tensors[storage.slot]
            )

        assert isinstance(self.task.op, Host)
        self.task.op.run(
            [tensor.array(base(tensor)) for (tensor,) in (f.reads for f in self.task.operands)],
            [tensor.array(base(tensor), writable=True) for tensor in self.task.epilogue.stores],
        )
