"""The matrices of Winograd's F(m, r): m outputs of a filter with r taps, along one axis.

A stretch d of the input and a filter g give the outputs

    A^T [(G g) * (B^T d)]

with one multiplication for each of m + r - 1 *points*. Several axes apply their matrices in turn.
(Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2015.)
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

Matrix: TypeAlias = tuple[tuple[Fraction, ...], ...]

# For each number of points, the positive ones. Their negatives and infinity join them, and 0 if
# one more is needed. A search among eighths found these to have about the least `growth`.
_POSITIVE = {
    3: "1",
    4: "1",
    5: "3/8 5/4",
    6: "3/4 3/2",
    7: "1/4 7/8 7/4",
    8: "1/2 1 2",
    9: "1/4 3/4 1 9/4",
}
MOST_POINTS = max(_POSITIVE)


class Transforms(NamedTuple):
    bt: Matrix
    g: Matrix
    at: Matrix


def transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


@functools.cache
def transforms(m: int, taps: int, stride: int = 1) -> Transforms:
    """With a stride, taps that far apart are a filter of their own. The outputs add them up."""
    bt, g, at = (list[tuple[Fraction, ...]]() for _ in range(3))

    def spread(row: Sequence[Fraction], phase: int, length: int) -> tuple[Fraction, ...]:
        entries = [Fraction(0)] * length
        entries[phase : phase + len(row) * stride : stride] = row
        return tuple(entries)

    for phase in range(min(stride, taps)):
        own = _unstrided(m, len(range(phase, taps, stride)))
        bt += [spread(row, phase, (m - 1) * stride + taps) for row in own.bt]
        g += [spread(row, phase, taps) for row in own.g]
        at += transposed(own.at)
    return Transforms(tuple(bt), tuple(g), transposed(tuple(at)))


def _unstrided(m: int, taps: int) -> Transforms:
    """The Toom-Cook construction: evaluate at the points, multiply, and interpolate."""
    if taps == 1:
        same = tuple(tuple(Fraction(i == j) for j in range(m)) for i in range(m))
        return Transforms(same, ((Fraction(1),),) * m, same)
    count = m + taps - 1
    points = [Fraction(0)] * (1 - count % 2)
    points += [sign * Fraction(p) for p in _POSITIVE[count].split() for sign in (1, -1)]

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
        g=evaluation(taps, scales),
        at=transposed(evaluation(m, [Fraction(1)] * len(points))),
    )


@functools.cache
def growth(m: int, taps: int, stride: int = 1) -> float:
    """How many times the direct algorithm's rounding error the worst output has, on random data.

    Each point's product errs in proportion to its size. The growths of several axes multiply.
    """
    bt, g, at = transforms(m, taps, stride)
    sizes = [math.hypot(*left) * math.hypot(*right) for left, right in zip(bt, g, strict=True)]
    errors = (math.hypot(*(a * size for a, size in zip(row, sizes, strict=True))) for row in at)
    return max(errors) / math.sqrt(taps)
