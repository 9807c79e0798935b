"""Curves of any length, and their outlines for a chart."""

from typing import Any

import numpy as np

from plait.core.arrays import Array


class Series:
    """Points in the order of x. A new point replaces all old ones at or beyond its x."""

    def __init__(self) -> None:
        self._points, self._count = np.empty((2, 0)), 0

    def __len__(self) -> int:
        return self._count

    @property
    def x(self) -> Array:
        return self._points[0, : self._count]

    @property
    def y(self) -> Array:
        return self._points[1, : self._count]

    def extend(self, x: Array, y: Array) -> None:
        if (x[1:] <= x[:-1]).any():
            stays = x < np.append(np.minimum.accumulate(x[::-1])[-2::-1], np.inf)
            x, y = x[stays], y[stays]
        start = int(np.searchsorted(self.x, x[0]))
        self._count = start + len(x)
        if self._count > self._points.shape[1]:
            grown = np.empty((2, 4 * self._count))  # What is never written takes no memory.
            grown[:, :start] = self._points[:, :start]
            self._points = grown
        self.x[start:], self.y[start:] = x, y

    def add(self, x: float, y: float) -> None:
        self.extend(np.array([x], np.float64), np.array([y], np.float64))

    def at(self, x: float) -> float | None:
        n = self.x.searchsorted(x)
        return float(self.y[n]) if n < self._count and self.x[n] == x else None

    def cut(self, x: float) -> None:
        """Drops the points beyond x."""
        self._count = int(np.searchsorted(self.x, x, "right"))

    def outline(self, most: int, low: float = -np.inf, high: float = np.inf) -> dict[str, Any]:
        """The curve from x = `low` to `high`, thinned to at most `most` points.

        A thinned point is the mean of a group, whose extremes are under the keys "low" and "high".
        "bad" has x where y is not finite.
        """
        first, end = np.searchsorted(self.x, [low, high])
        x, y = (own[max(first - 1, 0) : end + 1] for own in (self.x, self.y))
        is_finite = np.isfinite(y)
        bad, x, y = x[~is_finite], x[is_finite], y[is_finite]
        found: dict[str, Any] = {"x": x, "y": y}
        if len(x) > most:
            starts = np.arange(0, len(x), -(-len(x) // most))
            counts = np.diff(starts, append=len(x))
            found = {
                "x": np.add.reduceat(x, starts) / counts,
                "y": np.add.reduceat(y / counts.repeat(counts), starts),
                "low": np.minimum.reduceat(y, starts),
                "high": np.maximum.reduceat(y, starts),
            }
        found["bad"] = bad[:: len(bad) // 100 + 1]
        return {name: own.tolist() for name, own in found.items()}
