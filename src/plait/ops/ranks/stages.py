"""How a fused expert matmul is cut up, and where each piece lies. Index arithmetic alone."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from plait.core.layout import ceil_div
from plait.graph.views import Box

# More stages hide more transfer time. But each costs a message, and reads its experts' weights
# again.
_STAGES, _LEAST_ELEMENTS, _LEAST_ROWS = 8, 1 << 15, 128


class Stage(NamedTuple):
    """Some rows for some local experts, to or from the ranks `shifts` away in the expert group."""

    shifts: range
    experts: range
    rows: range


def _cut(whole: range, parts: int) -> list[range]:
    ends = (len(whole) * n // parts for n in range(parts + 1))
    return [whole[low:high] for low, high in itertools.pairwise(ends) if low < high]


@dataclass(frozen=True)
class Sharding:
    """How rows and experts are shared among `ep` by `tp` ranks. Each owns `experts` experts.

    A rank's *scattered* tensor has `rows` rows of `width` for every expert, wherever that lives.
    Its *gathered* tensor has all ranks' rows for its own experts.
    """

    ep: int
    tp: int
    by_tokens: bool
    experts: int
    rows: int
    width: int

    @property
    def scattered_shape(self) -> tuple[int, int, int]:
        return self.ep * self.experts, self.rows, self.width

    @property
    def gathered_shape(self) -> tuple[int, int, int]:
        if self.by_tokens:
            return self.experts, self.ep * self.tp * self.rows, self.width
        return self.experts, self.ep * self.rows, self.tp * self.width

    def stages(self) -> list[Stage]:
        """The stages, which are the same on every rank. Local ones, with shift 0, come first."""
        experts, rows = range(self.experts), range(self.rows)
        each = self.experts * self.rows * self.width * self.tp
        wanted = max(min(_STAGES, max(self.ep - 1, 1) * each // _LEAST_ELEMENTS), 1)
        parts = max(wanted // max(self.ep - 1, 1), 1)
        if parts <= self.experts:
            boxes = [(some, rows) for some in _cut(experts, parts)]
        else:
            height = self.gathered_shape[1] // self.ep
            # Cutting rows costs more than cutting between experts, so half as many parts are made.
            count = min(ceil_div(parts, 2 * self.experts), height // _LEAST_ROWS)
            cuts = _cut(rows, max(count, 1))
            boxes = list(itertools.product(_cut(experts, self.experts), cuts))
        local = boxes if self.ep * self.tp > 1 else [(experts, rows)]
        shifts = _cut(range(1, self.ep), wanted)
        remote = [Stage(some, *box) for some, box in itertools.product(shifts, boxes)]
        if remote and wanted > 1:
            remote += self._tapered(remote.pop())
        return [Stage(range(1), *box) for box in local] + remote

    def _tapered(self, last: Stage) -> list[Stage]:
        """The last stage's product overlaps with no transfer, so it is made a short one."""
        rows_each = len(last.shifts) * self.gathered_shape[1] // (self.ep * self.rows)
        short = max(len(last.rows) // 4, ceil_div(_LEAST_ROWS, rows_each))
        if 2 * short > len(last.rows):
            return [last]
        return [last._replace(rows=rows) for rows in (last.rows[:-short], last.rows[-short:])]

    def scattered_box(self, stage: Stage, owner: int) -> Box:
        """The stage's part of the scattered tensor that is for the experts of position `owner`."""
        return _moved(stage.experts, owner * self.experts), stage.rows, range(self.width)

    def gathered_box(self, stage: Stage, q: int, u: int) -> Box:
        """The stage's part of the gathered tensor from expert position q and tensor position u."""
        columns = range(self.width)
        if self.by_tokens:
            return stage.experts, _moved(stage.rows, (q * self.tp + u) * self.rows), columns
        return stage.experts, _moved(stage.rows, q * self.rows), _moved(columns, u * self.width)


def _moved(part: range, by: int) -> range:
    return range(part.start + by, part.stop + by)


def runs(parts: list[range]) -> list[range]:
    """The sorted ranges, with neighbours joined."""
    joined: list[range] = []
    for part in sorted(parts, key=lambda part: part.start):
        if joined and joined[-1].stop == part.start:
            joined[-1] = range(joined[-1].start, part.stop)
        else:
            joined.append(part)
    return joined
