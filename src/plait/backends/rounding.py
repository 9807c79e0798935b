"""Conversions of 16-bit floats in integer operations, for targets that lack an instruction."""

from plait.backends.symbols import S
from plait.core.dtypes import FLOAT32, FLOAT64, UINT16, UINT32


def rounded_to_odd(x: S) -> S:
    """A float32 that rounds to any narrower type as `x` itself would."""
    nearest = x.cast(FLOAT32)
    back, bits = nearest.cast(FLOAT64), nearest.bits(UINT32)
    toward_zero = (back.magnitude() > x.magnitude()).where(bits - 1, bits)
    return back.ne(x).where(toward_zero | 1, bits).bits(FLOAT32)


def from_bfloat16(x: S) -> S:
    return (x.bits(UINT16).cast(UINT32) << 16).bits(FLOAT32)


def to_bfloat16(x: S) -> S:
    bits = x.bits(UINT32)
    rounded = bits + 0x7FFF + ((bits >> 16) & 1)
    return (x.ne(x).where(bits | 0x400000, rounded) >> 16).cast(UINT16)
