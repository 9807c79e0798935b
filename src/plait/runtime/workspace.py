"""Memory for the values inside a run, kept from one run to the next."""

import math
from collections.abc import Sequence
from typing import Any

from plait.core.arrays import AnyArray
from plait.runtime.executable import Executable


class Workspace:
    """Lends its memory to one run at a time. A run that finds it lent out gets its own."""

    def __init__(self, keep_bytes: float = math.inf) -> None:
        self._keep_bytes = keep_bytes
        self._free: dict[object, AnyArray] = {}

    def held_bytes(self, gpu: object) -> int:
        """What it would free for a larger run."""
        room = self._free.get(gpu)
        return 0 if room is None else room.nbytes

    def run(
        self,
        who: str,
        executable: Executable,
        inputs: Sequence[AnyArray],
        states: Sequence[Any],
        results: Sequence[AnyArray],
        refresh: bool = False,
    ) -> None:
        needed = executable.workspace_bytes
        if not needed:
            executable.run(inputs, states, results, None, refresh)
            return
        room = self._free.pop(executable.gpu, None)
        if room is None or room.nbytes < needed:
            room = None  # Frees the old memory before the new is allocated.
            room = executable.allocate(needed, f"{who}: the workspace")
        try:
            executable.run(inputs, states, results, room, refresh)
        finally:
            if room.nbytes <= self._keep_bytes:
                self._free.setdefault(executable.gpu, room)
