"""Placing storages in one arena by their lifetimes."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

from plait.core.arrays import CACHE_LINE
from plait.core.layout import round_up
from plait.graph.tensors import Storage

# The starts and ends, in turn and rising, of stretches of bytes that do not touch.
_Edges: TypeAlias = list[int]


def place(steps: Iterable[Iterable[Storage]]) -> tuple[Mapping[Storage, int], int]:
    """Gives each storage an offset in one arena, from the storages that each step touches.

    The largest go first. Each takes the lowest gap between the storages that live when it does.
    """
    lifetimes: dict[Storage, tuple[int, int]] = {}
    n = 0
    for n, storages in enumerate(steps):
        for storage in storages:
            lifetimes[storage] = lifetimes.get(storage, (n, n))[0], n
    arena, offsets = _Arena(n + 1), {}
    for storage, lifetime in sorted(lifetimes.items(), key=lambda entry: -entry[0].nbytes):
        offsets[storage] = arena.take(round_up(storage.nbytes, CACHE_LINE), *lifetime)
    return offsets, arena.size


class _Arena:
    """Which bytes are taken when, in a binary tree over the steps.

    Node 1 stands for all steps, and nodes 2n and 2n + 1 for the halves of node n's. So a search
    looks at a few nodes, however many storages are alive.
    """

    def __init__(self, steps: int) -> None:
        self.size, self._leaves = 0, 1 << (steps - 1).bit_length()
        self._throughout: dict[int, _Edges] = defaultdict(list)
        self._at_times: dict[int, _Edges] = defaultdict(list)

    def take(self, size: int, born: int, dies: int) -> int:
        if not size:
            return 0
        first, last = self._leaves + born, self._leaves + dies
        spanned = list(_covering(first, last + 1))
        above = {leaf >> up for leaf in (first, last) for up in range(1, leaf.bit_length())}
        taken = [self._at_times[n] for n in spanned] + [self._throughout[n] for n in above]
        offset = _lowest_gap(list(filter(None, taken)), size)
        for node in spanned:
            _add(self._throughout[node], offset, offset + size)
            while node and _add(self._at_times[node], offset, offset + size):
                node >>= 1
        self.size = max(self.size, offset + size)
        return offset


def _covering(start: int, stop: int) -> Iterator[int]:
    """The fewest nodes that stand for exactly this range of leaves."""
    while start < stop:
        if start & 1:
            yield start
        if stop & 1:
            yield stop - 1
        start, stop = (start + 1) >> 1, stop >> 1


def _add(edges: _Edges, low: int, high: int) -> bool:
    """Whether any of the bytes were free."""
    first, last = bisect_left(edges, low), bisect_right(edges, high)
    outer = [low] * (first % 2 == 0) + [high] * (last % 2 == 0)
    is_new = edges[first:last] != outer
    edges[first:last] = outer
    return is_new


def _lowest_gap(taken: list[_Edges], size: int) -> int:
    offset, tried = 0, -1
    while offset != tried:
        tried = offset
        for edges in taken:
            n = bisect_right(edges, offset) & ~1
            while n < len(edges) and edges[n] < offset + size:
                offset, n = edges[n + 1], n + 2
    return offset
