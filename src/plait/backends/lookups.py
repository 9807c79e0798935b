"""Streams that read at positions which depend on data, for either back end.

Every such position is clamped to its axis before it becomes an address.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from plait.backends.symbols import S, maximum, minimum
from plait.backends.windows import Carried
from plait.graph.tasks import FusedTask
from plait.ops.sorting import Merge


class Seeker(Protocol[S]):
    """The positions that a kernel works on at once. Each may look elsewhere along one axis."""

    @property
    def position(self) -> S:
        """Each one's own index along that axis."""

    def index(self, number: S) -> S:
        """An int64 in the kernel's type for indices."""

    def read(self, operand: int, index: S | None = None) -> S: ...

    def variable(self, initial: S) -> Carried[S]: ...

    def loop(self, count: int | S) -> AbstractContextManager[object]: ...


def _clamped(index: S, length: int | S) -> S:
    return index.like(maximum(minimum(index, length - 1), 0))


def sizes_of(task: FusedTask, axis: int) -> list[int]:
    """The numbers that `gathered` or `merged` takes, as arguments of the kernel."""
    op, length = task.op, task.operands[0].shape[axis]
    return [length, op.run, op.keep, op.run.bit_length()] if isinstance(op, Merge) else [length]


def gathered(at: Seeker[S], length: S) -> list[S]:
    wanted = at.read(1)
    return [at.read(0, at.index(_clamped(wanted, length.cast(wanted.dtype))))]


def first_false(at: Seeker[S], low: S, high: S, steps: int | S, holds: Callable[[S], S]) -> S:
    """Where `holds` turns false, from `low` on and at most `high`. Each step halves the range."""
    start, end = at.variable(low), at.variable(high)
    with at.loop(steps):
        below, above = start.value, end.value
        middle = (below + above) >> 1
        rises = holds(middle) & (below < above)
        start.value, end.value = rises.where(middle + 1, below), rises.where(above, middle)
    return start.value


def merged(at: Seeker[S], length: S, run: S, keep: S, steps: S) -> list[S]:
    """The element that has `rank` others before it, in two runs that start at `a` and `b`."""
    pair = at.position // keep
    rank, a = at.position - pair * keep, pair * run * 2
    b = a.like(minimum(a + run, length))
    in_a, in_b = b - a, a.like(minimum(b + run, length)) - b

    def key(index: S) -> S:
        return at.read(0, _clamped(index, length))

    low, high = a.like(maximum(rank - in_b, 0)), a.like(minimum(rank, in_a))
    i = first_false(at, low, high, steps, lambda n: key(a + n) >= key(b + rank - n - 1))
    j = rank - i
    is_from_a = (i < in_a) & ((j >= in_b) | (key(a + i) >= key(b + j)))
    source = _clamped(is_from_a.where(a + i, b + j), length)
    return [at.read(0, source), at.read(1, source)]
