"""Which kernel calls may run at the same time.

Threads that find no more items in a call go on to the next one, unless that touches memory which an
unfinished call writes, or writes what that one reads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from plait.backends.cpu.jit.scheduler import WINDOW
from plait.backends.cpu.kernels.calls import Call
from plait.backends.steps import ProgramStep
from plait.graph.tensors import Storage

# A block of memory, and a range of bytes in it.
Place = tuple[int, int, int]


class Touched(NamedTuple):
    read: list[Place]
    written: list[Place]

    @staticmethod
    def by(step: ProgramStep[Call], places: Callable[[Storage], list[Place]]) -> Touched:
        """Whatever is not just an input of its task counts as written."""
        assert step.call is not None
        touched = Touched([], [])
        inputs = {t.storage for t in step.task.reads} - {t.storage for t in step.task.stores}
        for storage in set(step.call.storages()):
            (touched.read if storage in inputs else touched.written).extend(places(storage))
        return touched

    def conflicts(self, other: Touched) -> bool:
        return _meet(self.written, other.written + other.read) or _meet(self.read, other.written)


def _meet(these: Sequence[Place], those: Sequence[Place]) -> bool:
    return any(a[0] == b[0] and a[1] < b[2] and b[1] < a[2] for a in these for b in those)


def leads(calls: Sequence[Touched]) -> list[int]:
    """For each call, how many of those just before it may still be running when it starts."""
    found = []
    for n, call in enumerate(calls):
        most = min(n, WINDOW - 1)
        found.append(next((m for m in range(most) if call.conflicts(calls[n - 1 - m])), most))
    return found
