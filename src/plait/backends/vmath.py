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
# (c, reach, coefficients): the Chebyshev interpolant of (1 + 2z) exp(z**2) erfc(z) for z up to
# the reach, as a polynomial in (z - c) / (z + c). Beyond the reach, erfc is 0 in that type.
_ERFC_FLOAT32 = 2.0, 10.5, (
    1.27697838, -0.0927639847, -0.166030462, 0.164055616, -0.0542132211, -0.0080638744,
    0.00865847001, 0.00133004456, -0.00125541392, -0.000420062296,
)  # fmt: skip
_ERFC_FLOAT64 = 4.0, 27.5, (
    1.2329951186255526, -0.1396211168405626, 0.015379652102606335, 0.06809705425470826,
    -0.10103906603558883, 0.09373283499780011, -0.06633036582719405, 0.03716751554495891,
    -0.016197733896081708, 0.0050319699333652435, -0.000757774311953688, -0.00019925661348791846,
    0.00015062572040252812, -2.4398824898573882e-05, -1.1232269801279568e-05,
    5.707145040289054e-06, 3.103102566197293e-07, -8.189831956867985e-07, 5.845493461944841e-08,
    1.018127501213623e-07, -9.297814102078909e-09, -8.85115922344989e-09,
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


def erfc(x: S) -> S:
    """1 - erf(x). Far in the tail, the relative error grows to x**2 units in the last place."""
    centre, reach, coefficients = _ERFC_FLOAT32 if x.dtype == FLOAT32 else _ERFC_FLOAT64
    z = (x.magnitude() > reach).where(reach, x.magnitude())
    scaled = polynomial((z - centre) / (z + centre), coefficients) / z.fma(2.0, 1.0)
    tail = scaled * exp(-(z * z))
    return (x < 0.0).where(2.0 - tail, tail)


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
    "expm1": expm1,
    "log": log,
    "tanh": tanh,
    "erfc": erfc,
    "sin": waves.sin,
    "cos": waves.cos,
    "floor": lambda x: x.floor(),
}
