"""Letting two products take turns, if they read the same large tensors.

The two gradients of a layer do so. Each does a few samples, and the second finds those in cache.
Every item still does the same arithmetic, so turns change no bit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from plait.backends.cpu.kernels.calls import Call
from plait.backends.cpu.overlap import Touched
from plait.backends.steps import ProgramStep

Step: TypeAlias = ProgramStep[Call]

# For each thread: about what a turn reads of those tensors, and the fewest items in it.
_TURN_BYTES, _TURN_ITEMS = 1 << 20, 2
_REACH = 4  # The most calls that the second product may overtake.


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
        passed = [first := left.pop()]
        for at in range(-1, -min(len(left), _REACH + 1) - 1, -1):
            if (count := _count(first, second := left[at], threads)) > 1 and all(
                step.call and not touched(step).conflicts(touched(second)) for step in passed
            ):
                pair = Turn.whole(first), Turn.whole(left.pop(at))
                order = range(count)[:: -1 if first.call and first.call.backwards else 1]
                turns += [own.part(n, count) for n in order for own in pair]
                break
            passed.append(second)
        else:
            turns.append(Turn.whole(first))
    return turns


def _count(first: Step, second: Step, threads: int) -> int:
    """How many turns each would take."""
    if not (first.call and second.call and first.call.by_samples):
        return 0
    nbytes = sum(own.nbytes for own in {*first.call.by_samples} & {*second.call.by_samples})
    items = min(first.call.items, second.call.items)
    return min(nbytes // _TURN_BYTES, items // _TURN_ITEMS) // threads
