"""Sine and cosine, accurate for every finite argument.

The argument is divided by pi exactly, by Payne and Hanek's method. 1 / pi is cut into *digits* that
are short enough for each product with x to be exact in float64. Only the product modulo 2 matters,
so the leading digits, which give even integers, are skipped. The larger x is, the more are skipped.
"""

import functools
import math

import numpy as np

from plait.backends.symbols import S, polynomial
from plait.core.dtypes import FLOAT32, FLOAT64, INT64

# The bits in a digit, and the digits that are used, for a float32 and for half of a float64.
_SINGLE, _DOUBLE = (28, 4), (25, 7)
_LOW_HALF = 2**27 - 1
_BITS_OF_PI = 1400


@functools.cache
def _inverse_pi() -> int:
    """2**_BITS_OF_PI / pi, by Machin's formula."""
    one = 1 << _BITS_OF_PI

    def arctan_of_inverse(n: int) -> int:
        odd = range(1, _BITS_OF_PI // 2, 2)
        return sum(one // (i * n**i) * (1 if i % 4 == 1 else -1) for i in odd)

    return one * one // (16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239))


def _digit(n: int, bits: int) -> int:
    return (_inverse_pi() >> (_BITS_OF_PI - bits * (n + 1))) % (1 << bits)


def _half_turns(x: S, start: float) -> tuple[S, S]:
    """start + x / pi, as what is left beside the nearest integer, and whether that is odd."""
    info, wide = np.finfo(x.dtype), x.cast(FLOAT64)
    precision, (bits, count) = info.nmant + 1, _SINGLE if x.dtype == FLOAT32 else _DOUBLE

    def factors(skipped: int) -> list[float]:
        digits = (_digit(skipped + n, bits) * 2.0 ** (-bits * (n + 1)) for n in range(count))
        return [2.0 ** (-bits * skipped), *digits]

    chosen = [wide.like(factor) for factor in factors(0)]
    for skipped, power in enumerate(range(precision + bits, info.maxexp, bits), 1):
        is_past = wide.magnitude() >= 2.0**power
        chosen = list(map(is_past.where, factors(skipped), chosen))
    scale, *digits = chosen
    halves = [wide := wide * scale]
    if x.dtype != FLOAT32:
        high = (wide.bits(INT64) & ~_LOW_HALF).bits(FLOAT64)
        halves = [high, wide - high]
    rest, lost, turns = wide.like(start), wide.like(0.0), wide.like(0.0)
    for n, digit in enumerate(digits):
        for half in halves:
            product = half * digit
            if bits * (n - 1) < precision:
                product -= product.fma(0.5, 0.5).floor() * 2.0
            nearest = ((total := rest + product) + 0.5).floor()
            if x.dtype != FLOAT32:  # Knuth's two-sum finds what the addition rounded away.
                lost += (rest - (total - (total - rest))) + (product - (total - rest))
            rest, turns = total - nearest, turns + nearest
    return rest + lost, (turns * 0.5).floor().ne(turns * 0.5)


def _wave(x: S, start: float) -> S:
    rest, is_odd = _half_turns(x, start)
    is_near_a_peak = rest.magnitude() > 0.25
    angle = (is_near_a_peak.where(0.5 - rest.magnitude(), rest) * math.pi).cast(x.dtype)
    terms, square = range(1, 6 if x.dtype == FLOAT32 else 10), angle * angle
    odd, even = ([(-1) ** n / math.factorial(2 * n + extra) for n in terms] for extra in (1, 0))
    sine = (polynomial(square, odd) * square).fma(angle, angle)
    cosine = polynomial(square, even).fma(square, 1.0)
    y = is_near_a_peak.where(cosine.with_sign_of(rest.cast(x.dtype)), sine)
    return is_odd.where(-y, y)


def sin(x: S) -> S:
    return (x.magnitude() < 2.0**-30).where(x, _wave(x, 0.0))


def cos(x: S) -> S:
    return _wave(x, 0.5)
