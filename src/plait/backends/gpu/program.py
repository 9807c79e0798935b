"""A schedule for a GPU: segments of launches between host nodes, over one workspace."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np

from plait.backends.gpu.chips import Chip
from plait.backends.gpu.compiler import function_of
from plait.backends.gpu.device import Gpu, failing
from plait.backends.gpu.kernels.builder import Launch, Pointer
from plait.backends.gpu.lowering import lower
from plait.backends.gpu.transport import Transfer
from plait.backends.steps import Step, is_timing, run_timed
from plait.core.device_array import DeviceArray
from plait.core.dtypes import UINT8
from plait.core.interrupts import uninterrupted
from plait.core.layout import is_dense
from plait.core.lru import Lru
from plait.graph.kinds import Host
from plait.graph.memory import place
from plait.graph.schedule import Schedule
from plait.graph.tasks import Task
from plait.graph.tensors import Storage, Tensor
from plait.ops.ranks.transfer import Start, Wait

# Fewer launches than this cost less than a graph's upkeep.
WORTH_A_GRAPH = 8


@dataclass(frozen=True)
class Frame:
    """The memory of one run: the plan's tensors, then its fixed work, tables and arena."""

    gpu: Gpu
    arrays: Sequence[DeviceArray]
    places: Callable[[Storage], tuple[int, int]]

    def window(self, tensor: Tensor) -> DeviceArray:
        assert tensor.storage is not None
        position, offset = self.places(tensor.storage)
        offset += tensor.offset * tensor.dtype.itemsize
        return self.arrays[position]._window(offset, tensor.shape, tensor.dtype, tensor.strides)

    def argument(self, given: Pointer | int) -> object:
        if isinstance(given, int):
            return given
        position, offset = self.places(given.storage)
        return self.gpu.pointer(self.arrays[position], offset + given.offset, given.dtype)


class Segment:
    """Launches in a row. The second time that they meet the same memory, they become a graph."""

    def __init__(self, launches: Sequence[Launch], chip: Chip) -> None:
        self._calls = [(function_of(launch.kernel, chip), launch) for launch in launches]
        self._replays: Lru[Callable[[], None] | bool] = Lru(4)

    def launch(self, frame: Frame) -> None:
        # The interpreter computes in NumPy, which would warn of every NaN.
        with np.errstate(all="ignore"):
            for function, launch in self._calls:
                function(launch.programs, list(map(frame.argument, launch.arguments)))

    def run(self, frame: Frame) -> None:
        key = tuple([array._address for array in frame.arrays])
        replay = self._replays.get(key) if len(self._calls) >= WORTH_A_GRAPH else None
        # Ctrl-C must not leave some of the parameters updated and others not.
        is_divisible = len(self._calls) > 1 and not callable(replay)
        with uninterrupted(enabled=is_divisible), failing(frame.gpu.name):
            if replay is None:
                self.launch(frame)
                self._replays.put(key, True)
            else:
                if not callable(replay):
                    self._replays.put(
                        key, replay := frame.gpu.captured(partial(self.launch, frame))
                    )
                replay()


def _run_on_the_host(task: Task, frame: Frame, transfers: dict[Tensor, Transfer]) -> None:
    op, stores = task.op, task.epilogue.stores
    reads = [tensor for operand in task.operands for tensor in operand.reads]
    if isinstance(op, Start):
        sends = list(zip(op.destinations, map(frame.window, reads), strict=True))
        receives = [
            (rank, frame.window(t)) for (rank, _), t in zip(op.sources, stores, strict=False)
        ]
        transfer = Transfer(frame.gpu, op.group, op.title, sends, receives)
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


class Program:
    """Making one needs no GPU."""

    def __init__(self, schedule: Schedule, chip: Chip) -> None:
        self.chip, self._tensors = chip, schedule.tensors
        self.fixed_steps, self.steps = list[Step[Launch]](), list[Step[Launch]]()
        for task in schedule.tasks:
            calls = [None] if isinstance(task.op, Host) else lower(task, chip)
            (self.fixed_steps if task.is_fixed else self.steps).extend(Step(task, c) for c in calls)
        self.launches = [step.call for step in self.fixed_steps + self.steps if step.call]
        tables = dict(table for launch in self.launches for table in launch.tables)
        self._table_offsets, table_bytes = place([tables])
        self.tables = np.zeros(table_bytes, UINT8)
        for storage, content in tables.items():
            self.tables[self._table_offsets[storage] :][: len(content)] = np.frombuffer(
                content, UINT8
            )
        kept = [storage for step in self.fixed_steps for storage in step.storages()]
        self._fixed_offsets, self.fixed_bytes = place([kept])
        self._offsets, self.arena_bytes = place(
            (s for s in step.storages() if not s.is_fixed and s not in tables)
            for step in self.steps
        )
        self._fixed_parts, self._parts = (
            self._parts_of(self.fixed_steps),
            self._parts_of(self.steps),
        )
        self._holds = schedule.holds("cuda")

    def _parts_of(self, steps: Sequence[Step[Launch]]) -> list[Segment | Task]:
        parts: list[Segment | Task] = []
        for is_native, run in itertools.groupby(steps, lambda step: step.call is not None):
            if is_native:
                parts.append(Segment([step.call for step in run if step.call], self.chip))
            else:
                parts += [step.task for step in run]
        return parts

    def frame(self, gpu: Gpu, arrays: Sequence[DeviceArray]) -> Frame:
        return Frame(gpu, arrays, self._place)

    def run(self, frame: Frame, *, refresh: bool = False) -> None:
        """`refresh` first redoes the work on state."""
        transfers: dict[Tensor, Transfer] = {}

        def run(part: Segment | Task) -> None:
            part.run(frame) if isinstance(part, Segment) else _run_on_the_host(
                part, frame, transfers
            )

        def to_its_end(part: Segment | Task) -> None:
            run(part)
            frame.gpu.synchronize()

        with ExitStack() as held:
            for hold in self._holds:
                held.enter_context(hold())
            if is_timing() is None:
                for part in self._fixed_parts + self._parts if refresh else self._parts:
                    run(part)
                return
            frame.gpu.synchronize()
            steps = self.fixed_steps * refresh + self.steps
            run_timed((s, partial(to_its_end, self._parts_of([s])[0])) for s in steps)

    def _place(self, storage: Storage) -> tuple[int, int]:
        if storage.slot is not None:
            return storage.slot, 0
        if storage.is_fixed:
            return self._tensors, self._fixed_offsets[storage]
        if storage in self._table_offsets:
            return self._tensors + 1, self._table_offsets[storage]
        return self._tensors + 2, self._offsets[storage]
