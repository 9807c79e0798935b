"""Cutting a convolution's maps into Winograd tiles, axis by axis.

With dilation, outputs that lie `gap` apart read the same grid of inputs. So a tile takes m outputs
that far apart, and on that grid it sees an undilated filter.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from plait.backends.cpu.jit.values import Index
from plait.backends.cpu.kernels import toom_cook
from plait.backends.cpu.kernels.boxes import Span
from plait.backends.symbols import maximum, minimum, unflatten
from plait.core.layout import Shape, ceil_div

# The most that a tile may multiply rounding errors by, for the type that its transformed operands
# are rounded to. In float32 the error is then about 1e-5. In bfloat16 this allows 2x2 tiles of a
# 3x3 filter; even 2x4 ones miss the type's stated accuracy, on sparse data.
MOST_GROWTH = {"float32": 52.0, "bfloat16": 1.7}
# These bound a kernel's code, and the matrices that an item holds.
_LONGEST, _MOST_POINTS = 17, 160


@dataclass(frozen=True)
class Line:
    """One axis of a convolution. Output p and tap t read `first + p * stride + t * dilation`."""

    size: int
    positions: int
    taps: int
    first: int
    stride: int
    dilation: int

    @property
    def gap(self) -> int:
        return self.dilation // math.gcd(self.stride, self.dilation)

    @property
    def step(self) -> int:
        """The stride on a tile's own grid of inputs."""
        return self.stride // math.gcd(self.stride, self.dilation)

    def cuts(self) -> Iterator[Cut]:
        """Every size of tile, except those that only add waste to a smaller one."""
        if self.taps <= self.step:  # Neighbouring windows share nothing.
            yield Cut(self, 1)
            return
        most = toom_cook.MOST_POINTS + 1 - ceil_div(self.taps, self.step)
        for m in range(2, most + 1):
            cut = Cut(self, m)
            if cut.reach <= _LONGEST and (m == 2 or cut.count < Cut(self, m - 1).count):
                yield cut


@dataclass(frozen=True)
class Cut:
    """A line with `m` outputs in each tile. Tiles are counted phase by phase."""

    line: Line
    m: int

    @property
    def matrices(self) -> toom_cook.Transforms:
        return toom_cook.transforms(self.m, self.line.taps, self.line.step)

    @property
    def growth(self) -> float:
        return toom_cook.growth(self.m, self.line.taps, self.line.step)

    @property
    def points(self) -> int:
        return self.line.taps + (self.m - 1) * min(self.line.step, self.line.taps)

    @property
    def reach(self) -> int:
        """The inputs of a tile."""
        return (self.m - 1) * self.line.step + self.line.taps

    @property
    def grid(self) -> tuple[int, int]:
        """The phases, and the tiles in each."""
        line = self.line
        return min(line.gap, line.positions), ceil_div(line.positions, line.gap * self.m)

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    def first_output(self, tile: Index) -> Index:
        phase, number = unflatten(tile, self.grid)
        return phase + number * (self.m * self.line.gap)

    def outputs(self, tile: Index) -> tuple[Span, Span]:
        """The tile's phase, and its outputs among those of that phase."""
        (phase, number), line = unflatten(tile, self.grid), self.line
        if line.gap == 1:
            return Span(0, 1), Span.block(number, self.m, line.positions)
        left = (line.positions + line.gap - 1 - phase) // line.gap - number * self.m
        count = maximum(minimum(left, self.m), 0)
        return Span(phase, 1), Span(number * self.m, count, frozenset(range(self.m + 1)))


@dataclass(frozen=True)
class Tiles:
    images: int
    cuts: tuple[Cut, ...]

    @staticmethod
    def all_of(images: int, lines: Sequence[Line], most_growth: float) -> list[Tiles]:
        """Those that are accurate enough, and that save multiplications."""
        every = (Tiles(images, cuts) for cuts in itertools.product(*map(Line.cuts, lines)))
        plain = images * math.prod(line.positions * line.taps for line in lines)
        return [
            tiling
            for tiling in every
            if tiling.points <= _MOST_POINTS
            and tiling.points * tiling.count < plain
            and tiling.growth <= most_growth
        ]

    def __str__(self) -> str:
        return f"F({'x'.join(map(str, self.m))}, {'x'.join(map(str, self.taps))})"

    @functools.cached_property
    def m(self) -> Shape:
        return tuple(cut.m for cut in self.cuts)

    @functools.cached_property
    def taps(self) -> Shape:
        return tuple(cut.line.taps for cut in self.cuts)

    @functools.cached_property
    def reach(self) -> Shape:
        return tuple(cut.reach for cut in self.cuts)

    @functools.cached_property
    def shape(self) -> Shape:
        """Of a transformed tile."""
        return tuple(cut.points for cut in self.cuts)

    @functools.cached_property
    def points(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def per_image(self) -> int:
        return math.prod(cut.count for cut in self.cuts)

    @property
    def count(self) -> int:
        return self.images * self.per_image

    @property
    def growth(self) -> float:
        return math.prod(cut.growth for cut in self.cuts)

    def corner(self, tile: Index) -> tuple[Index, list[Index]]:
        """A tile's image, and its number along each axis."""
        image, *numbers = unflatten(tile, [self.images, *(cut.count for cut in self.cuts)])
        return image, numbers
