"""Finding the executable that repeats least and still fits a budget of memory."""

import math
from typing import NamedTuple

from plait.core import launcher
from plait.core.arrays import format_bytes
from plait.core.errors import DeviceError
from plait.core.limits import available_memory
from plait.core.notices import notify
from plait.runtime.compiling import Compilation
from plait.runtime.executable import Executable

# Caps are tried on a fixed ladder. So the least budget that a refusal names is sure to work.
_RUNG, _RUNGS = 0.96, 100
# A cap does not count on results that overwrite their inputs, so it may be somewhat too high.
_SLACK = 1.1
_ALWAYS_THERE = 256 << 20  # No machine is asked whether it has this much.
_USABLE = 0.9  # Of the memory that is free.


class OverBudgetError(DeviceError):
    least = 0  # The bytes that would do.


class Budget(NamedTuple):
    """The bytes that a workspace may take, or None for what the device has free."""

    nbytes: int | None = None

    def compiled(self, who: str, job: Compilation, change: int) -> Executable:
        """`change` is the memory that will be freed before the run, less what will be taken.

        Without a given budget, only a run refuses what the device cannot hold.
        """
        usual, room = job.compiled(), self.nbytes
        if (needed := usual.aligned_bytes) <= (_ALWAYS_THERE if room is None else room):
            return usual
        if room is None:
            ranks = max(launcher.ranks_on_this_host(), 1)
            free = usual.gpu.memory()[0] if usual.gpu else available_memory() // ranks
            room = int((free + change) * _USABLE)
        least, made = _fitted(job, usual, room) if needed > room else (needed, usual)
        if self.nbytes is not None and least > room:
            refusal = OverBudgetError(
                f"{who}: a memory budget of {format_bytes(room)} is too small for this model and "
                f"batch; the least that would do is {least} bytes ({math.ceil(least / 2**20)}MiB)"
            )
            refusal.least = least
            raise refusal
        if self.nbytes is None and made is not usual:
            notify(
                f"{who}: too little memory is free to spare {format_bytes(needed)}, so some values "
                "are computed twice. That is slower, and gives the same results"
            )
        return made


def _fitted(job: Compilation, usual: Executable, room: int) -> tuple[int, Executable]:
    """The first on the ladder that fits, or else the smallest; and the least budget for it."""
    draft, best = job.draft(), (usual.aligned_bytes, usual)
    lifetimes = draft.lifetimes(usual.tasks, usual.own_bytes())
    peak = lifetimes.peak()
    caps = [int(peak * _RUNG**n) for n in range(1, _RUNGS)]
    hopeful = [cap for cap in caps if cap / _SLACK <= room]
    for cap in hopeful + caps[: len(caps) - len(hopeful)][::-1]:
        if best[0] <= room or cap / _SLACK >= best[0]:
            break
        if bundles := lifetimes.under(cap):
            made = job.made(draft.with_bundles(bundles))
            needed = max(made.aligned_bytes, math.ceil(cap / _SLACK))
            best = min(best, (needed, made), key=lambda pair: pair[0])
    return best
