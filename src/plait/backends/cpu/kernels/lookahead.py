"""Fetching what a product stages or drains next, while it multiplies.

Staging and draining wait for main memory, while multiplying leaves it idle. Prefetching lets the
two overlap.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.values import Index
from plait.core.arrays import CACHE_LINE
from plait.core.dtypes import UINT8
from plait.core.layout import ceil_div, dense_strides, order_of
from plait.graph.tensors import Tensor

# Smaller tensors are likely to be in a cache already.
_LEAST_BYTES = 1 << 20
# Fetching more cache lines than this between two tiles would stall the multiplying.
_MOST_LINES = 48

BlockAxis = Literal["row", "sum"]


@dataclass(frozen=True)
class Walked:
    """A tensor that the blocks along one axis cover from start to end, `step_bytes` each.

    An operand is fetched one block ahead; a result's memory is fetched for the present block.
    """

    arg: int
    axis: BlockAxis
    step_bytes: int
    is_operand: bool


def is_worth_fetching(t: Tensor) -> bool:
    is_far = t.is_streamed and t.nbytes >= _LEAST_BYTES
    return is_far and t.strides == dense_strides(t.shape, order_of(t.strides))


class Lookahead:
    """The ranges of memory to fetch during one block's multiplying."""

    def __init__(self, k: Builder, ranges: Sequence[tuple[Walked, Index]]) -> None:
        """Each range is a tensor and the number of the block to fetch."""
        self._k, self._done = k, k.variable(0)
        self._ranges = [
            (k.pointer(w.arg, UINT8) + n * w.step_bytes, w.step_bytes) for w, n in ranges
        ]

    def spread(self, tiles: int) -> Callable[[], None]:
        """A function that generates one of `tiles` equal shares of the prefetches."""

        def share() -> None:
            done = self._done.value
            for start, nbytes in self._ranges:
                step = ceil_div(nbytes, tiles * CACHE_LINE) * CACHE_LINE
                if step <= _MOST_LINES * CACHE_LINE:
                    with self._k.when(done < ceil_div(nbytes, step)):
                        for offset in range(0, step, CACHE_LINE):
                            (start + done * step + offset).prefetch(level=2)
            self._done.value = done + 1

        return share
