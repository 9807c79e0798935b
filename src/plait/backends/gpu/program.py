"""A schedule for a GPU: segments of launches between host nodes, over one workspace."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeAlias

import numpy as np

from plait.backends.gpu.chips import Chip
from plait.backends.gpu.device import Gpu, failing
from plait.backends.gpu.kernels.builder import Launch
from plait.backends.gpu.lowering import lower
from plait.backends.gpu.segment import WORTH_A_GRAPH, RunMemory, Segment
from plait.backends.gpu.transport import DeviceTransfer
from plait.backends.steps import ProgramStep, is_timing, run_timed
from plait.core.device_array import DeviceArray
from plait.core.dtypes import UINT8
from plait.core.interrupts import uninterrupted
from plait.core.layout import is_dense
from plait.graph.arena import place
from plait.graph.kinds import Host
from plait.graph.schedule import Schedule
from plait.graph.tasks import FusedTask
from plait.graph.tensors import Storage, Tensor
from plait.ops.ranks.transfer import Start, Wait

# The arena keeps a storage apart from those of this many launches before and after its life.
# Launches that share no memory may run side by side.
_SLACK = 4

Part: TypeAlias = Segment | FusedTask


def _run_on_the_host(
    task: FusedTask, frame: RunMemory, transfers: dict[Tensor, DeviceTransfer]
) -> None:
    op, stores = task.op, task.epilogue.stores
    reads = [tensor for operand in task.operands for tensor in operand.reads]
    if isinstance(op, Start):
        sends = list(zip(op.destinations, map(frame.window, reads), strict=True))
        receives = [
            (rank, frame.window(t)) for (rank, _), t in zip(op.sources, stores, strict=False)
        ]
        transfer = DeviceTransfer(frame.gpu, op.group, op.title, sends, receives)
        transfers.update(dict.fromkeys(stores[len(receives) :], transfer))
    elif isinstance(op, Wait):
        for ticket in reads[op.count : op.count + op.tickets]:
            transfers[ticket].wait()
    else:
        assert isinstance(op, Host)
        results = [np.empty(tensor.shape, tensor.dtype) for tensor in stores]
        op.run([frame.window(tensor).numpy() for tensor in reads], results)
        for tensor, result in zip(stores, results, strict=True):
            has_gaps = not is_dense(tensor.shape, tensor.strides)
            frame.gpu.upload(result, frame.window(tensor), keep_gaps=has_gaps)


def run_part(frame: RunMemory, transfers: dict[Tensor, DeviceTransfer], part: Part) -> None:
    if isinstance(part, Segment):
        part.run(frame)
    else:
        _run_on_the_host(part, frame, transfers)


def _parts_of(steps: Sequence[ProgramStep[Launch]]) -> list[Part]:
    parts: list[Part] = []
    for is_native, run in itertools.groupby(steps, lambda step: step.call is not None):
        own = list(run)
        parts += [Segment(own)] if is_native else [step.task for step in own]
    return parts


def _end_of_results(steps: Sequence[ProgramStep[Launch]], results: Sequence[Tensor]) -> int:
    """Where the steps that only update state begin, if they are worth a graph of their own."""
    storages = {tensor.storage for tensor in results}
    needed = (n for n, step in enumerate(steps, 1) if not step.call or storages & step.call.writes)
    end = max(needed, default=0)
    return end if end and len(steps) - end >= WORTH_A_GRAPH else len(steps)


class Program:
    """A schedule's launches and the layout of their memory. Making one needs no GPU."""

    def __init__(self, schedule: Schedule, chip: Chip) -> None:
        self.chip, self._tensors = chip, schedule.tensors
        self.fixed_steps, self.steps = list[ProgramStep[Launch]](), list[ProgramStep[Launch]]()
        for task in schedule.tasks:
            calls = [None] if isinstance(task.op, Host) else lower(task, chip)
            steps = self.fixed_steps if task.is_fixed else self.steps
            steps += [ProgramStep(task, call) for call in calls]
        self.launches = [step.call for step in self.fixed_steps + self.steps if step.call]
        tables = dict(table for launch in self.launches for table in launch.tables)
        self._table_offsets, table_bytes = place([tables])
        self.tables = np.zeros(table_bytes, UINT8)
        for storage, content in tables.items():
            start = self._table_offsets[storage]
            self.tables[start : start + len(content)] = np.frombuffer(content, UINT8)
        kept = [storage for step in self.fixed_steps for storage in step.storages()]
        self._fixed_offsets, self.fixed_bytes = place([kept])
        used = [
            [s for s in step.storages() if not s.is_fixed and s not in tables]
            for step in self.steps
        ]
        self._offsets, self.arena_bytes = place(
            itertools.chain(*used[max(n - _SLACK, 0) : n + _SLACK + 1]) for n in range(len(used))
        )
        end = _end_of_results(self.steps, schedule.outputs)
        self._fixed_parts, self._parts = _parts_of(self.fixed_steps), _parts_of(self.steps[:end])
        self._tail = Segment(self.steps[end:]) if self.steps[end:] else None
        self.holds = schedule.holds("cuda")

    def frame(self, gpu: Gpu, arrays: Sequence[DeviceArray]) -> RunMemory:
        return RunMemory(gpu, arrays, self._place)

    def run(self, frame: RunMemory, collect: Callable[[], None], *, refresh: bool = False) -> None:
        """Queues the launches. `refresh` first runs the fixed steps, which depend on state alone.

        `collect` is called once the launches that fill the results are queued. In a training step
        that is before the backward pass, during which the host can then prepare the next step.
        """
        run = partial(run_part, frame, {})

        def to_its_end(step: ProgramStep[Launch]) -> float | None:
            if step.call:
                with failing(frame.gpu.name):
                    return frame.gpu.runner.timed(frame.bound(step.call))
            run(step.task)
            frame.gpu.synchronize()
            return None

        with ExitStack() as held:
            for hold in self.holds:
                held.enter_context(hold())
            if is_timing() is not None:
                frame.gpu.synchronize()
                steps = self.fixed_steps * refresh + self.steps
                run_timed((s, partial(to_its_end, s)) for s in steps)
                collect()
                return
            parts = [*self._fixed_parts * refresh, *self._parts]
            last = parts.pop() if parts and isinstance(parts[-1], Segment) else None
            for part in parts:
                run(part)
            # No state is written before the last host node.
            with uninterrupted(enabled=self._tail is not None):
                if last:
                    run(last)
                try:
                    collect()
                finally:
                    if self._tail:
                        run(self._tail)

    def cut_at(self, kind: type[Host]) -> tuple[Sequence[Part], FusedTask, Sequence[Part]]:
        """The one host node of a kind, with what runs before it and after it."""
        parts = [*self._parts, *filter(None, [self._tail])]
        ((at, task),) = (
            (n, part)
            for n, part in enumerate(parts)
            if isinstance(part, FusedTask) and isinstance(part.op, kind)
        )
        return parts[:at], task, parts[at + 1 :]

    def _place(self, storage: Storage) -> tuple[int, int]:
        if storage.slot is not None:
            return storage.slot, 0
        if storage.is_fixed:
            return self._tensors, self._fixed_offsets[storage]
        if storage in self._table_offsets:
            return self._tensors + 1, self._table_offsets[storage]
        return self._tensors + 2, self._offsets[storage]
