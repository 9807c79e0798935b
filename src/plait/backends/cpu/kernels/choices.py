"""How a scheme's work is divided, by estimated cycles.

An operand is staged by every item that needs it, or once for all. A long sum may be split.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from plait.backends.cpu.kernels import costs
from plait.backends.cpu.kernels.scheme import Cycles, Scheme
from plait.core.layout import ceil_div

# An item adds at most this many blocks one after another, which bounds its rounding error.
_LONGEST_SUM = 1024


@dataclass(frozen=True)
class Choice:
    cycles: float
    scheme: Scheme
    share_a: bool
    share_b: bool
    splits: int
    by_points: bool = False  # Whether each point has items of its own.


def cheapest(schemes: Iterable[Scheme], b_is_fixed: bool) -> Choice:
    """The cheapest choice, the first among equals. A lower bound rules some schemes out early."""
    best: tuple[float, int, Choice] | None = None
    priced = [(scheme.cycles(), n, scheme) for n, scheme in enumerate(schemes)]
    bounded = sorted((sum(c) - c.b * b_is_fixed, n, scheme, c) for c, n, scheme in priced)
    for least, n, scheme, cost in bounded:
        if best and least > best[0]:
            break
        own = min(_of_use(scheme, b_is_fixed, cost), key=lambda choice: choice.cycles)
        best = min(best, (own.cycles, n, own)) if best else (own.cycles, n, own)
    assert best is not None
    return best[2]


def _of_use(scheme: Scheme, b_is_fixed: bool, cost: Cycles) -> Iterator[Choice]:
    """Sharing an operand is of no use if only one item needs each of its blocks."""
    n = scheme.blocks()
    for own in choices(scheme, b_is_fixed, cost):
        is_needless = own.share_a and n.columns == 1
        is_needless |= own.share_b and n.rows == 1 and not b_is_fixed
        if own.by_points or not is_needless:
            yield own


def resized(choice: Choice, samples: int, b_is_fixed: bool) -> Choice:
    """For other samples, with the same kernels. Only the number of a split sum's parts changes."""
    if samples == choice.scheme.samples:
        return choice
    alike = [
        own
        for own in choices(choice.scheme.with_samples(samples), b_is_fixed)
        if (own.share_a, own.share_b) == (choice.share_a, choice.share_b)
        and own.by_points == choice.by_points
    ]
    return min(alike, key=lambda own: own.cycles if choice.splits > 1 else own.splits)


def choices(
    scheme: Scheme, b_is_fixed: bool = False, cost: Cycles | None = None
) -> Iterator[Choice]:
    """Each way to share operands and split the sum. A fixed B is staged once for all runs."""
    n, cost, l2 = scheme.blocks(), cost or scheme.cycles(), scheme.target.l2_bytes
    a, b, c = (size * scheme.dtype.itemsize for size in scheme.sizes())
    tiles, steps = n.batch * n.rows * n.columns, math.prod(n)
    all_a, all_b = a * steps // n.columns, b * steps // n.rows
    far, remote = costs.FAR_CYCLES_PER_BYTE, costs.REMOTE_CYCLES_PER_BYTE
    rates = costs.rates(scheme.target)

    def shared(once: float, nbytes: int, uses: int) -> float:
        rate = far if nbytes < costs.LAST_CACHE_BYTES else remote
        moved = 0 if nbytes < l2 * costs.NEAR_SHARE else nbytes * rate
        return once + costs.CALL_CYCLES + moved * (1 + uses / costs.REREAD_DIVISOR)

    def starved(streamed: float) -> float:
        """How long the multiplying waits for that many bytes from beyond the L2 cache."""
        return max(streamed * rates.stream_cycles_per_byte - cost.multiply / 2, 0)

    shared_a, shared_b = shared(cost.a, all_a, n.columns), shared(cost.b, all_b, n.rows)
    if b_is_fixed:
        shared_b = all_b * (remote + far * (n.rows - 1) / costs.REREAD_DIVISOR)
    a_ways = [(False, cost.a * n.columns)]
    a_ways += [(True, shared_a)] * scheme.columns_share_a
    b_ways = [(False, cost.b * n.rows)] * (not b_is_fixed)
    b_ways += [(True, shared_b)]
    splits = _splits(n.sums, tiles)
    for (share_a, a_cycles), (share_b, b_cycles) in itertools.product(a_ways, b_ways):
        staged = (not share_a) * a + (not share_b) * b
        cached = staged + c + (a + b - staged) * costs.SHARED_BLOCK_SHARE
        spilled = min(max(cached / l2 - costs.L2_SHARE, 0), 1) * steps * (staged + c)
        spilled *= far * (rates.spill_share if cached < costs.HELD_BYTES else 1)
        work = cost.multiply + a_cycles + b_cycles + spilled
        if scheme.points > 1:  # Its blocks are too small to make up for fetching them.
            kept = (share_a * all_a + share_b * all_b) / n.batch + staged + c
            work += starved(min(max(kept / l2 - costs.KEPT_SHARE, 0), 1) * steps * (a + b - staged))
        for count in splits:
            merging = (cost.drain * count + costs.CALL_CYCLES) * (count > 1)
            total = work + cost.drain * count + merging
            yield Choice(_on_threads(total, tiles * count), scheme, share_a, share_b, count)
    if scheme.suits_points_apart and a + b + c < scheme.points * l2 * costs.NEAR_SHARE:
        moved = all_a + all_b + c * tiles
        total = sum(cost) - cost.b * b_is_fixed + 3 * costs.CALL_CYCLES
        total += moved * (far + (remote - far) * min(moved / rates.apart_bytes, 1))
        total += steps * (a + b + c) * costs.NEAR_CYCLES_PER_BYTE
        yield Choice(_on_threads(total, tiles * scheme.points), scheme, True, True, 1, True)


def _on_threads(cycles: float, items: int) -> float:
    """With the claiming of items, and the time that threads have nothing to do."""
    total = cycles + items * costs.ITEM_CYCLES
    threads = min(max(total / costs.THREAD_CYCLES, costs.THREADS), costs.MANY_ITEMS)
    idle = total / items * threads * costs.IDLE_ITEMS * (total > costs.SMALL_CYCLES)
    if total > costs.LARGE_CYCLES:
        wanted = min(total / costs.LONGEST_ITEM_CYCLES, costs.MANY_ITEMS)
        idle += total * max(1 - items / wanted, 0) * costs.STARVED_SHARE
    return total + idle


def _splits(sums: int, tiles: int) -> list[int]:
    """The numbers of parts to try for a sum of `sums` blocks, if C has `tiles` blocks."""
    wanted = {fewest := ceil_div(sums, _LONGEST_SUM)}
    if tiles < costs.MANY_ITEMS:
        wanted |= {count for count in (2, 4, 8, 16, 32, 64, 128, 256) if fewest < count <= sums}
        each = max(sums // ceil_div(costs.MANY_ITEMS, tiles), 1)
        wanted.add(ceil_div(sums, min(each, _LONGEST_SUM)))
    return sorted({ceil_div(sums, ceil_div(sums, count)) for count in wanted})
