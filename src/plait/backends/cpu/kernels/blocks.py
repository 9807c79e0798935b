"""How the matrices of one product lie in scratch memory, in the words of its multiplier."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plait.backends.cpu.jit.multipliers import Multiplier
from plait.backends.cpu.jit.targets import Tile
from plait.backends.cpu.kernels.boxes import Span


class Walk(NamedTuple):
    """One loop of the sum, with its step in A and its step in rows of B."""

    span: Span
    a_stride: int
    b_stride: int


@dataclass(frozen=True)
class BlockLayout:
    unit: Multiplier
    tile: Tile
    rows: Span
    row_offsets: Sequence[int]  # Where each row of A starts.
    walks: Sequence[Walk]  # Outermost first.
    columns: Span
    panel_stride: int
    c_stride: int
    is_depthwise: bool = False
    zero: int = 0  # The word that stands for zeros in A.

    @property
    def depth(self) -> int:
        """The most words in a sum."""
        return math.prod(max(walk.span.counts or ()) for walk in self.walks)


def joined(walks: Sequence[Walk]) -> list[Walk]:
    """Makes one loop of two wherever the outer one continues the inner one."""
    found: list[Walk] = []
    for outer in reversed(walks):
        inner = found[-1] if found else None
        if (
            inner
            and isinstance(n := inner.span.count, int)
            and (outer.a_stride, outer.b_stride) == (inner.a_stride * n, inner.b_stride * n)
        ):
            known = outer.span.counts and frozenset(count * n for count in outer.span.counts)
            found[-1] = inner._replace(span=Span(0, outer.span.count * n, known))
        else:
            found.append(outer)
    return found[::-1] or [Walk(Span(0, 1), 0, 0)]
