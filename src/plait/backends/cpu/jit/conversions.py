"""Conversions that involve 16-bit floats. All round to nearest, ties to even.

LLVM would call library routines for bfloat16, and for float16 where there is no instruction.
"""

from plait.backends.cpu.jit.values import Val, type_name
from plait.backends.rounding import from_bfloat16, rounded_to_odd, to_bfloat16
from plait.core.dtypes import FLOAT16, FLOAT32, FLOAT64, HALVES, INT32, UINT16, DType


def convert(x: Val, dtype: DType) -> Val:
    if x.dtype == dtype:
        return x
    if x.dtype in HALVES:
        x = _from_float16(x) if x.dtype == FLOAT16 else from_bfloat16(x)
    if dtype not in HALVES:
        return x.cast(dtype)
    single = x.cast(FLOAT32) if x.dtype == FLOAT32 else rounded_to_odd(x.cast(FLOAT64))
    return (_to_float16(single) if dtype == FLOAT16 else _to_bfloat16(single)).bits(dtype)


def _to_bfloat16(x: Val) -> Val:
    k, machine = x.k, x.k.machine
    if not (machine.flushes_bfloat16 and "avx512bf16" in machine.target.features):
        return to_bfloat16(x)
    if not machine.is_native or x.lanes not in (8, 16, 32, 64):
        is_denormal = (x.bits(INT32) & 0x7F800000).eq(0)
        return to_bfloat16(is_denormal.where(x.like(0.0).with_sign_of(x), x))
    low, high = (x.shuffle(range(n, n + x.lanes // 2)) for n in (0, x.lanes // 2))
    if x.lanes == 64:
        return _to_bfloat16(low).shuffle(range(64), _to_bfloat16(high))
    name, inputs = ("cvtne2ps2bf16", [high, low]) if x.lanes == 32 else ("cvtneps2bf16", [x])
    made = f"<{x.lanes} x bfloat>"
    result = k.call(f"llvm.x86.avx512bf16.{name}.{32 * inputs[0].lanes}", made, *inputs)
    return k.value(UINT16, x.lanes, f"bitcast {made} {result} to {type_name(UINT16, x.lanes)}")


def _half_type(x: Val) -> str:
    return f"<{x.lanes} x half>"


def _from_float16(x: Val) -> Val:
    k = x.k
    if k.machine.converts_float16:
        half = k.assign(f"bitcast {x} to {_half_type(x)}")
        widen = f"fpext {_half_type(x)} {half} to {type_name(FLOAT32, x.lanes)}"
        return k.value(FLOAT32, x.lanes, widen)
    bits = x.bits(UINT16).cast(INT32)
    size = bits & 0x7FFF
    normal = (size << 13) + (size >= 0x7C00).where(size.like(224 << 23), 112 << 23)
    denormal = (size.cast(FLOAT32) * 2.0**-24).bits(INT32)
    return ((size < 0x400).where(denormal, normal) | ((bits ^ size) << 16)).bits(FLOAT32)


def _to_float16(x: Val) -> Val:
    k = x.k
    if k.machine.converts_float16:
        half = k.assign(f"fptrunc {x} to {_half_type(x)}")
        bitcast = f"bitcast {_half_type(x)} {half} to {type_name(UINT16, x.lanes)}"
        return k.value(UINT16, x.lanes, bitcast)
    size = x.magnitude()
    bits = size.bits(INT32)
    normal = (bits + (0xFFF - (112 << 23)) + ((bits >> 13) & 1)) >> 13
    # Beside 0.5, float32 has the spacing of float16's denormals, so adding it does the rounding.
    denormal = (size + 0.5).bits(INT32) - size.like(0.5).bits(INT32)
    result = (size < 2.0**-14).where(denormal, (size < 65536.0).where(normal, 0x7C00))
    return (x.ne(x).where(0x7E00, result) | ((x.bits(INT32) >> 16) & 0x8000)).cast(UINT16)
