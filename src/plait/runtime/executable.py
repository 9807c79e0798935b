"""A compiled graph, and the checks of its arrays' overlaps and contents."""

import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np

from plait.backends.gpu.device import Gpu
from plait.backends.steps import ProgramStep
from plait.core import arrays
from plait.core.arrays import AnyArray, Array, address, shares_memory, start_of
from plait.core.device_array import DeviceArray
from plait.core.errors import InvalidArgument
from plait.core.layout import Strides, dense_strides, order_of
from plait.core.spec import Spec
from plait.graph.kinds import Hold
from plait.graph.nodes import Value
from plait.graph.schedule import RangeCheck, Schedule
from plait.graph.state import State
from plait.graph.tensors import Storage


def strides_like(value: Value, like: Spec | None) -> Strides:
    """Dense strides for a result: in `like`'s memory order if it has as many axes."""
    if value.order is not None:
        return dense_strides(value.shape, value.order)
    follows = like is not None and len(like.shape) == value.ndim
    return dense_strides(value.shape, order_of(like.strides) if like and follows else None)


class Executable(ABC):
    """It never changes after it is made, so any number of threads may run it at once."""

    gpu: Gpu | None
    workspace_bytes: int
    derived_bytes: int
    steps: Sequence[ProgramStep[Any]]
    holds: Sequence[Hold]

    def __init__(self, planned: Schedule, inputs: Sequence[Spec]) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(Spec(t.shape, t.dtype, t.strides) for t in planned.outputs)
        self._makers = [arrays.maker(y.shape, y.dtype, y.strides) for y in self.outputs]
        self._in_place, self._checks = planned.in_place, planned.checks
        self.tasks = planned.tasks

    @property
    def aligned_bytes(self) -> int:
        """The workspace, with room to start it on a cache line."""
        return self.workspace_bytes and self.workspace_bytes + arrays.CACHE_LINE - 1

    def own_bytes(self) -> list[int]:
        """For each task, what its kernels keep in the workspace beside the task's tensors."""
        used: dict[int, set[Storage | None]] = defaultdict(set)
        for step in self.steps:
            used[id(step.task)].update(step.storages())
        for task in self.tasks:
            used[id(task)] -= {t.storage for t in task.reads + task.stores}
        return [sum(storage.nbytes for storage in used[id(task)] if storage) for task in self.tasks]

    @abstractmethod
    def explain(self) -> str: ...

    @abstractmethod
    def allocate(self, nbytes: int, what: str) -> AnyArray:
        """Bytes on its device."""

    @abstractmethod
    def located(self, states: Sequence[State]) -> Sequence[Any]:
        """Brings the states' contents to its device, and says where they are."""

    @abstractmethod
    def run(
        self,
        inputs: Sequence[Any],
        states: Sequence[Any],
        results: Sequence[Any],
        workspace: Any,
        refresh: bool = False,
    ) -> None:
        """The arrays must match the specs. Memory for any `derived_bytes` follows the results."""

    def check_places(self, who: str, given: Iterable[AnyArray | None]) -> None:
        for array in given:
            if isinstance(array, DeviceArray) and array.region.gpu is not self.gpu:
                raise InvalidArgument(
                    f"{who}: an array is on {array.device}, and the work is on "
                    f"{self.gpu.name if self.gpu else 'the cpu'}; move it with plait.to_device"
                )

    def host_results(self, who: str) -> list[AnyArray]:
        """New NumPy arrays for all results, whichever device computes them."""
        return [make(who) for make in self._makers]

    def results(
        self, who: str, inputs: Sequence[AnyArray], outs: Sequence[AnyArray | None] = ()
    ) -> list[AnyArray]:
        """The arrays to run into: the given ones, and new ones for the rest."""
        if not outs:
            return [make(who) for make in self._makers]
        pairs = itertools.zip_longest(self._makers, outs)
        return [make(who) if out is None else out for make, out in pairs]

    def check_overlap(
        self,
        who: str,
        inputs: Sequence[AnyArray],
        outs: Sequence[AnyArray | None],
        replaceable: Container[int],
    ) -> None:
        """Refuses every overlap, unless an `out` is a replaceable input that is safe to replace."""
        for m, out in enumerate(outs):
            if out is None:
                continue
            if any(other is not None and shares_memory(out, other) for other in outs[:m]):
                raise InvalidArgument(f"{who}: two arrays in out overlap")
            for n, array in enumerate(inputs):
                allowed = n in replaceable and (m, n) in self._in_place
                if allowed and array is out:
                    continue
                if shares_memory(out, array) and not (allowed and start_of(array) == start_of(out)):
                    raise InvalidArgument(
                        f"{who}: out overlaps input {n}; only elementwise work may write over an "
                        "input, and then out must be that very array"
                    )

    def check_ranges(self, inputs: Sequence[Any], states: Sequence[Any]) -> None:
        """Refuses labels that are out of range. `states` are States, or what `located` gave."""
        for check in self._checks:
            assert check.tensor.storage is not None
            assert check.tensor.storage.slot is not None
            source = [*inputs, *states][check.tensor.storage.slot]
            source = self.located([source])[0] if isinstance(source, State) else source
            host = source.numpy() if isinstance(source, DeviceArray) else source
            start = host if isinstance(host, int) else address(host)
            _check_range(check, check.tensor.array(start))


def _check_range(check: RangeCheck, indices: Array) -> None:
    if not indices.size or (indices.min() >= 0 and indices.max() < check.count):
        return
    wrong = (indices < 0) | (indices >= check.count)
    if check.ignored is not None:
        wrong &= indices != check.ignored
    if wrong.any():
        where = tuple(np.argwhere(wrong)[0].tolist())
        sample = f"sample {where[0]}" if where else "the sample"
        inside = f" at {where[1:]}" if where[1:] else ""
        raise InvalidArgument(
            f"{check.who}: {sample} has label {indices[where]}{inside}; with {check.count} "
            f"classes, labels run from 0 to {check.count - 1}"
        )
