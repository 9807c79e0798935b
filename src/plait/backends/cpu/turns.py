"""Letting calls take turns, if they read the same large tensors.

A layer's two gradients do, and so do the branches of a block. Each call does a few samples, and the
next finds those in cache. Every item still does the same arithmetic, so turns change no bit.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from plait.backends.cpu.kernels.calls import Call
from plait.backends.cpu.overlap import Touched
from plait.backends.steps import ProgramStep

Step: TypeAlias = ProgramStep[Call]

# For each thread: about what a turn reads of those tensors, and the fewest items in it.
_TURN_BYTES, _TURN_ITEMS = 2 << 20, 2
_REACH = 16  # The most calls that one may overtake to join another.


class Turn(NamedTuple):
    """All or some of a step's items."""

    step: Step
    items: range

    @staticmethod
    def whole(step: Step) -> Turn:
        return Turn(step, range(step.call.items if step.call else 0))

    def part(self, n: int, count: int) -> Turn:
        size = len(self.items)
        return Turn(self.step, self.items[size * n // count : size * (n + 1) // count])


def in_turns(steps: Sequence[Step], threads: int, touched: Callable[[Step], Touched]) -> list[Turn]:
    """The order in which to run the steps."""
    left, turns = list(reversed(steps)), list[Turn]()
    while left:
        group, passed = [first := left.pop()], [first]
        for at in range(len(left))[: -_REACH - 1 : -1] if _count([first] * 2, threads) > 1 else ():
            if (step := left[at]).call is None:
                break
            if _count([first, step], threads) > 1:
                own = touched(step)
                if not any(own.conflicts(touched(earlier)) for earlier in passed):
                    group.append(left.pop(at))
            passed.append(step)
        count = max(_count(group, threads), 1)
        order = range(count)[:: -1 if first.call and first.call.backwards else 1]
        turns += [Turn.whole(step).part(n, count) for n in order for step in group]
    return turns


def _count(group: Sequence[Step], threads: int) -> int:
    """How many turns each would take."""
    calls = [step.call for step in group if step.call]
    readers = Counter(storage for call in calls for storage in set(call.by_samples))
    nbytes = sum(storage.nbytes for storage, count in readers.items() if count > 1)
    return min([nbytes // _TURN_BYTES, *(call.items // _TURN_ITEMS for call in calls)]) // threads
