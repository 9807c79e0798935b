"""Winograd's transforms for F(m x m, 3 x 3), and the code that applies one to a tile.

With n = m + 2, an n x n tile d and a filter g give the m x m outputs

    A^T [(G g G^T) * (B^T d B)] A

(Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2015.)
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.pointers import Lanes
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels.boxes import Span, vectors
from plait.core.dtypes import FLOAT32
from plait.core.layout import round_up

Matrix: TypeAlias = tuple[tuple[Fraction, ...], ...]
# These read and write one vector of a tile, at a row, a column and a first channel.
Load: TypeAlias = Callable[[int, Index, Index, Lanes], Val]
Store: TypeAlias = Callable[[Index, int, Index, Val], None]

TAPS = 3
# The positive interpolation points; their negatives, 0 and infinity join them. For m = 4, these
# two lose several times less to rounding than the usual 1 and 2.
_POINTS = {2: [Fraction(1)], 4: [Fraction(3, 4), Fraction(3, 2)]}
# Channels transformed at a time, so that the half-transformed tile stays in the L1 cache.
_CHUNK = 128


class Transforms(NamedTuple):
    bt: Matrix
    g: Matrix
    at: Matrix


def transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


@functools.cache
def transforms(m: int) -> Transforms:
    """The Toom-Cook construction: evaluate at the points, multiply, and interpolate."""
    points = [Fraction(0), *(sign * p for p in _POINTS[m] for sign in (1, -1))]

    def with_roots(roots: Sequence[Fraction]) -> tuple[Fraction, ...]:
        terms = [Fraction(1)] + [Fraction(0)] * len(points)
        for root in roots:
            terms = [
                low - root * same for low, same in zip([Fraction(0), *terms], terms, strict=False)
            ]
        return tuple(terms)

    def evaluation(degree: int, scales: Sequence[Fraction]) -> Matrix:
        rows = [tuple(p**n / s for n in range(degree)) for p, s in zip(points, scales, strict=True)]
        return (*rows, tuple(Fraction(n == degree - 1) for n in range(degree)))

    others = [[q for q in points if q != p] for p in points]
    scales = [Fraction(math.prod(p - q for q in qs)) for p, qs in zip(points, others, strict=True)]
    return Transforms(
        bt=(*map(with_roots, others), with_roots(points)),
        g=evaluation(TAPS, scales),
        at=transposed(evaluation(m, [Fraction(1)] * len(points))),
    )


def apply(matrix: Matrix, values: Sequence[Val]) -> list[Val]:
    """matrix @ values. A point's row or column shares work with that of the point's negative."""
    columns, values = list(transposed(matrix)), list(values)
    for n in range(1, len(columns) - 1, 2):
        if halves := _halves(columns[n], columns[n + 1]):
            columns[n : n + 2] = halves
            values[n : n + 2] = values[n] + values[n + 1], values[n] - values[n + 1]
    rows, results = transposed(tuple(columns)), list[Val]()
    while (n := len(results)) < len(rows):
        if n % 2 and n + 1 < len(rows) and (halves := _halves(rows[n], rows[n + 1])):
            factor = next(c for c in reversed(halves[1]) if c)
            even, odd = _dot(halves[0], values), _dot([c / factor for c in halves[1]], values)
            results += [_dot([Fraction(1), sign * factor], [even, odd]) for sign in (1, -1)]
        else:
            results.append(_dot(rows[n], values))
    return results


def _halves(a: Sequence[Fraction], b: Sequence[Fraction]) -> Matrix | None:
    """Half the sum and half the difference, if the lines differ in signs alone."""
    pairs = list(zip(a, b, strict=True))
    if any(abs(x) != abs(y) for x, y in pairs):
        return None
    return tuple((x + y) / 2 for x, y in pairs), tuple((x - y) / 2 for x, y in pairs)


def _dot(coefficients: Sequence[Fraction], values: Sequence[Val]) -> Val:
    terms = [(c, value) for c, value in zip(coefficients, values, strict=True) if c]
    (first, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if first == 1 else total * float(first)
    for c, value in rest:
        if abs(c) == 1:
            total = total + value if c == 1 else total - value
        else:
            total = value.fma(float(c), total)
    return total


def transform_tile(
    k: Builder, matrices: Sequence[Matrix], channels: Span, load: Load, store: Store, terms: int = 1
) -> None:
    """left @ tile @ right.T for each channel: down the columns, then along the rows.

    Each lane has `terms` numbers. `store` is given whole vectors, even where the channels end
    within one.
    """
    (left, right), width = matrices, k.target.lanes(FLOAT32)
    rows, columns, lanes = len(left), len(right[0]), Lanes.full(width * terms)
    assert channels.counts is not None
    pitch = round_up(min(max(channels.counts), _CHUNK), width)
    half = k.scratch(rows * columns * pitch * terms, FLOAT32)
    with channels.chunks(k, _CHUNK) as chunk:
        with k.loop(columns) as s:

            def down(c: Index, active: Lanes) -> None:
                column = apply(left, [load(r, s, c, active) for r in range(len(left[0]))])
                first = half + (s * pitch + (c - chunk.start)) * terms
                for r, value in enumerate(column):
                    (first + r * columns * pitch * terms).store(value)

            vectors(k, chunk, width, down)
        with k.loop(rows) as r, k.loop(chunk.count, width) as c:
            row = half + (r * columns * pitch + c) * terms
            values = apply(right, [(row + s * pitch * terms).load(lanes) for s in range(columns)])
            for column, value in enumerate(values):
                store(r, column, chunk.start + c, value)
