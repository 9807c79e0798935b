"""Memory for the values inside a run, kept from one run to the next."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from plait.core.arrays import Array, address, allocate
from plait.runtime.executable import Executable


class _Room(NamedTuple):
    array: Array
    start: int


class Workspace:
    """Lends its memory to one run at a time. A run that finds it lent out gets its own."""

    def __init__(self, keep_bytes: float = math.inf) -> None:
        self._keep_bytes = keep_bytes
        self._free: list[_Room] = []

    def run(
        self, who: str, executable: Executable, tensors: Sequence[int], refresh: bool = False
    ) -> None:
        needed = executable.workspace_bytes
        if not needed:
            executable.run(tensors, 0, refresh)
            return
        try:
            room = self._free.pop()
        except IndexError:
            room = None
        if room is None or room.array.nbytes < needed:
            room = None  # The old memory goes before the new comes.
            array = allocate(needed, f"{who}: the workspace")
            room = _Room(array, address(array))
        try:
            executable.run(tensors, room.start, refresh)
        finally:
            if room.array.nbytes <= self._keep_bytes and not self._free:
                self._free.append(room)
