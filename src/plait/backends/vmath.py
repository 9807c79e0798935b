"""Elementary functions on float32 and float64 vectors, within a few units in the last place.

LLVM would call the C library once per lane, whose results differ between systems, and Triton's own
are approximations.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from plait.backends import waves
from plait.backends.symbols import S, Symbol, polynomial
from plait.core.dtypes import FLOAT32, INT32, INT64, DType

# ln 2 in two parts. The first has few enough bits that its product with an exponent is exact.
_LN2_FLOAT32 = (0.693359375, -2.1219444005469057e-4)
_LN2_FLOAT64 = (0.6931471803691238, 1.9082149292705877e-10)
# (c, coefficients): the Chebyshev interpolant of (z + c) exp(z**2) erfc(z), as a polynomial in
# (z - c) / (z + c), for z from 0 to where exp(-z**2) is denormal.
_ERFCX_FLOAT32 = 2.75, (
    1.06514155, -0.847797367, 0.52659867, -0.241949085, 0.070657956, -0.00465337356, -0.00583544441,
    0.00165614967, 0.000693594723,
)  # fmt: skip
_ERFCX_FLOAT64 = 4.0, (
    1.095995661000491, -0.976548729080882, 0.7732087022652442, -0.5408538313132394,
    0.3308515878776192, -0.17401093723995348, 0.076381514917744, -0.026370053336886305,
    0.006112055563426062, -0.0002809589270112512, -0.0004550521053500569, 0.00017681332864146685,
    -3.6373597999430827e-06, -1.8863257336011165e-05, 4.699420157105295e-06, 1.4307246175426368e-06,
    -8.527306827574537e-07, -8.61207549749801e-08, 1.2802297060425068e-07, 1.0210078303430181e-08,
    -1.520699903686964e-08, -3.322453509951651e-09,
)  # fmt: skip


def _whole(x: Symbol) -> DType:
    return INT32 if x.dtype == FLOAT32 else INT64


def _shifter(x: S) -> float:
    """Floats this large are whole numbers, and their low bits are those of the number."""
    return 1.5 * 2.0 ** int(np.finfo(x.dtype).nmant)


def _reduced_exp(x: S, bias: int) -> tuple[S, S]:
    """(q, s) with e**x = (1 + q) * 2**n for a whole n. The low bits of s hold n + `bias`."""
    single = x.dtype == FLOAT32
    high, low = _LN2_FLOAT32 if single else _LN2_FLOAT64
    shifted = x.fma(1 / math.log(2), _shifter(x) + bias)
    n = shifted - (_shifter(x) + bias)
    r = n.fma(-low, n.fma(-high, x))
    series = polynomial(r, [1 / math.factorial(i) for i in range(2, 8 if single else 14)])
    return series.fma(r * r, r), shifted


def _split_exp(x: S) -> tuple[S, S, S]:
    """(q, a, b) with e**x = (1 + q) * a * b. The powers of two a and b are both normal numbers."""
    info = np.finfo(x.dtype)
    # Past these bounds the result is 0 or infinite anyway. NaN passes through.
    bound = (info.maxexp + info.nmant + 2) * math.log(2)
    q, shifted = _reduced_exp((x < -bound).where(-bound, (x > bound).where(bound, x)), 0)
    exponent = shifted.bits(_whole(x)) - x.like(_shifter(x)).bits(_whole(x))
    half = exponent >> 1
    a, b = (((e + (info.maxexp - 1)) << info.nmant).bits(x.dtype) for e in (half, exponent - half))
    return q, a, b


def exp(x: S) -> S:
    q, a, b = _split_exp(x)
    return (q + 1.0) * a * b


def decay(x: S) -> S:
    """e**x for x up to 0, in fewer steps than `exp`. Denormal results become 0."""
    info = np.finfo(x.dtype)
    lowest = (info.minexp - 1) * math.log(2)
    q, shifted = _reduced_exp((x < lowest).where(lowest, x), info.maxexp - 1)
    power = (shifted.bits(_whole(x)) << info.nmant).bits(x.dtype)
    return q.fma(power, power)


def expm1(x: S) -> S:
    """e**x - 1, accurate near 0."""
    q, a, b = _split_exp(x)
    return (x > 40.0).where((q + 1.0) * a * b, q.fma(a * b, a * b - 1.0))


def tanh(x: S) -> S:
    t = expm1(x.magnitude() * -2.0)
    return (t / (t + 2.0)).with_sign_of(x)


def erfcx(z: S) -> S:
    """exp(z**2) (1 - erf(z)) for z from 0 on. It is accurate wherever `decay(-z**2)` is not 0."""
    centre, coefficients = _ERFCX_FLOAT32 if z.dtype == FLOAT32 else _ERFCX_FLOAT64
    inverse = z.like(1.0) / (z + centre)
    return polynomial(inverse.fma(-2 * centre, 1.0), coefficients) * inverse


def log(x: S) -> S:
    """ln x = n ln 2 + 2 atanh((m - 1) / (m + 1)), where x = 2**n * m and m is near 1."""
    info, single = np.finfo(x.dtype), x.dtype == FLOAT32
    high, low = _LN2_FLOAT32 if single else _LN2_FLOAT64
    whole = _whole(x)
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


# What each step of a formula does, apart from inputs, constants and conversions.
STEPS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "quotient": operator.floordiv,
    "neg": operator.neg,
    "abs": lambda x: x.magnitude(),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "lt": operator.lt,
    "le": operator.le,
    "eq": Symbol.eq,
    "ne": Symbol.ne,
    "where": lambda condition, yes, no: condition.where(yes, no),
    "fma": lambda x, factor, addend: x.fma(factor, addend),
    "sqrt": lambda x: x.sqrt(),
    "exp": exp,
    "decay": decay,
    "expm1": expm1,
    "log": log,
    "tanh": tanh,
    "erfcx": erfcx,
    "sin": waves.sin,
    "cos": waves.cos,
    "floor": lambda x: x.floor(),
}
