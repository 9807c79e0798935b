"""Kernels between two host nodes: their memory, which must wait for which, and their graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from plait.backends.gpu.device import Gpu, failing
from plait.backends.gpu.kernels.builder import Launch
from plait.backends.gpu.runners import BoundLaunch
from plait.backends.steps import ProgramStep
from plait.core.device_array import DeviceArray
from plait.core.interrupts import uninterrupted
from plait.core.layout import reach
from plait.core.lru import Lru
from plait.graph.tasks import FusedTask
from plait.graph.tensors import Storage, Tensor

# Fewer launches than this cost less than a graph's upkeep.
WORTH_A_GRAPH = 8


@dataclass(frozen=True)
class RunMemory:
    """The memory of one run: the plan's tensors, then its fixed work, tables and arena."""

    gpu: Gpu
    arrays: Sequence[DeviceArray]
    places: Callable[[Storage], tuple[int, int]]

    def _at(self, storage: Storage, offset: int) -> tuple[DeviceArray, int]:
        position, start = self.places(storage)
        return self.arrays[position], start + offset

    def window(self, tensor: Tensor) -> DeviceArray:
        assert tensor.storage is not None
        array, offset = self._at(tensor.storage, tensor.offset * tensor.dtype.itemsize)
        return array.region.window(offset, tensor.shape, tensor.dtype, tensor.strides)

    def bound(self, launch: Launch) -> BoundLaunch:
        return BoundLaunch(
            launch, [self._at(storage, offset) for storage, offset, _ in launch.pointers]
        )

    def span(self, storage: Storage) -> tuple[int, int]:
        """The storage's lowest address, and the one after its highest."""
        array, start = self._at(storage, 0)
        first = array.region.address
        if storage.slot is None:
            return first + start, first + start + storage.nbytes
        low, high = reach(array.shape, array.region.strides)
        return first + low * array.itemsize, first + high * array.itemsize


def waits(steps: Sequence[ProgramStep[Launch]], frame: RunMemory) -> list[list[int]]:
    """For each launch, the fewest earlier ones whose end frees all its memory for it.

    Two launches are ordered if their memory overlaps and one writes it. The exception is one task's
    launches that fill one storage, since each fills a different part.
    """
    fillers: dict[tuple[int, Storage], int] = {}

    def filler_of(task: FusedTask, launch: Launch, storage: Storage) -> int:
        """A number for the task and the storage, or 0 for a launch that only reads."""
        is_written = storage in launch.writes
        return fillers.setdefault((id(task), storage), len(fillers) + 1) if is_written else 0

    uses = np.array(
        [
            (n, *frame.span(storage), filler_of(step.task, step.call, storage))
            for n, step in enumerate(steps)
            if step.call
            for storage in step.call.storages()
        ],
        np.int64,
    ).reshape(-1, 4)
    owner, low, high, filler = uses.T
    found, ancestors = [], list[int]()  # A launch's ancestors are a set of launches, as bits.
    for n in range(len(steps)):
        first, end = np.searchsorted(owner, [n, n + 1])
        own, earlier = (slice(first, end), None), slice(first)
        overlaps = (low[own] < high[earlier]) & (low[earlier] < high[own])
        clashes = (overlaps & (filler[own] != filler[earlier])).any(0)
        direct, known = [], 0
        for other in np.unique(owner[earlier][clashes])[::-1].tolist():
            if not known >> other & 1:
                direct.append(other)
                known |= ancestors[other] | 1 << other
        found.append(direct)
        ancestors.append(known)
    return found


class Segment:
    """Launches in a row. The second time that they meet the same memory, they become a graph, in
    which those that do not depend on each other run side by side."""

    def __init__(self, steps: Sequence[ProgramStep[Launch]]) -> None:
        self._steps, self._launches = steps, [step.call for step in steps if step.call]
        self._replays: Lru[Callable[[], None] | bool] = Lru(4)

    def run(self, frame: RunMemory) -> None:
        runner, key = frame.gpu.runner, tuple([array.region.address for array in frame.arrays])
        replay = self._replays.get(key) if len(self._launches) >= WORTH_A_GRAPH else None
        with failing(frame.gpu.name):
            if replay is None:
                # Ctrl-C must not leave some of the parameters updated and others not.
                with uninterrupted(enabled=len(self._launches) > 1):
                    for launch in self._launches:
                        runner.launch(frame.bound(launch))
                self._replays.put(key, True)
                return
            if not callable(replay):
                every = list(map(frame.bound, self._launches))
                self._replays.put(key, replay := runner.graph(every, waits(self._steps, frame)))
            replay()
