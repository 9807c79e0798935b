"""One axis of a sliding window."""

from __future__ import annotations

from dataclasses import dataclass

from plait.backends.symbols import S, maximum, minimum
from plait.core.layout import Shape
from plait.ops.pool import Window


@dataclass(frozen=True)
class Axis:
    size: int
    pooled: int
    window: int
    stride: int
    before: int = 0
    after: int = 0

    @property
    def overhangs(self) -> bool:
        return self.before > 0 or (self.pooled - 1) * self.stride + self.window > self.size

    @property
    def is_partitioned(self) -> bool:
        """Whether each element is in exactly one window."""
        return self.window == self.stride and self.pooled * self.stride >= self.before + self.size

    def count(self, position: int | S, count_padding: bool) -> int | S:
        """The number of elements that the average of a window divides by."""
        if not self.overhangs:
            return self.window
        start = position * self.stride - self.before
        low, high = (-self.before, self.size + self.after) if count_padding else (0, self.size)
        return minimum(start + self.window, high) - maximum(start, low)


def axes_of(window: Window, whole: Shape, pooled: Shape) -> tuple[Axis, ...]:
    axes = zip(whole[2:], pooled[2:], window.size, window.stride, window.padding, strict=True)
    return tuple(Axis(n, p, size, stride, *padding) for n, p, size, stride, padding in axes)
