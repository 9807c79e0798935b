"""Elementary functions on float32 and float64 vectors, within a few units in the last place.

LLVM would call the C library once per lane, and its results differ between systems.
"""

import math
from collections.abc import Sequence

import numpy as np

from plait.backends.cpu.jit.values import Val
from plait.core.dtypes import FLOAT32, INT32, INT64

# ln 2 in two parts. The first has few enough bits that its product with an exponent is exact.
_LN2_FLOAT32 = (0.693359375, -2.1219444005469057e-4)
_LN2_FLOAT64 = (0.6931471803691238, 1.9082149292705877e-10)


def polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    """Horner's rule; the constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def exp(x: Val) -> Val:
    """e**x = 2**n * e**r, with n the integer nearest to x / ln 2."""
    info, single = np.finfo(x.dtype), x.dtype == FLOAT32
    high, low = _LN2_FLOAT32 if single else _LN2_FLOAT64
    # Past these bounds the result is 0 or infinite anyway. NaN passes through.
    bound = (info.maxexp + info.nmant + 2) * math.log(2)
    x = (x < -bound).where(-bound, (x > bound).where(bound, x))
    # Adding this leaves the nearest integer in the low bits of the sum.
    shifter = x.like(1.5 * 2.0**info.nmant)
    shifted = x.fma(1 / math.log(2), shifter)
    n = shifted - shifter
    r = n.fma(-low, n.fma(-high, x))
    result = polynomial(r, [1 / math.factorial(i) for i in range(8 if single else 14)])
    whole = INT32 if single else INT64
    exponent = shifted.bits(whole) - shifter.bits(whole)
    # 2**n comes in two factors, each a normal number even where the result is not.
    half = exponent >> 1
    for part in half, exponent - half:
        result = result * ((part + (info.maxexp - 1)) << info.nmant).bits(x.dtype)
    return result


def log(x: Val) -> Val:
    """ln x = n ln 2 + 2 atanh((m - 1) / (m + 1)), where x = 2**n * m and m is near 1."""
    info, single = np.finfo(x.dtype), x.dtype == FLOAT32
    high, low = _LN2_FLOAT32 if single else _LN2_FLOAT64
    whole = INT32 if single else INT64
    denormal = x < float(info.smallest_normal)
    bits = denormal.where(x * 2.0**info.nmant, x).bits(whole)
    exponent = (bits - x.like(math.sqrt(0.5)).bits(whole)) >> info.nmant
    f = (bits - (exponent << info.nmant)).bits(x.dtype) - 1.0
    n = exponent.cast(INT32).cast(x.dtype) - denormal.where(x.like(info.nmant), 0.0)
    s = f / (f + 2.0)
    series = polynomial(s * s, [2 / (2 * i + 3) for i in range(4 if single else 10)]) * (s * s)
    # 2s = f - sf, which keeps the exact f as the leading term.
    result = n.fma(high, n.fma(low, s.fma(series - f, f)))
    special = x.eq(0.0).where(-math.inf, (x < 0.0).where(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).where(result, special)
