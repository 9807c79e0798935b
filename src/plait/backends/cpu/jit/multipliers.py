"""The instructions that multiply and accumulate, each with a definition in plain operations.

Each lane of such an instruction takes one 32-bit *word* from either operand. A word holds one, two
or four *terms* of a sum. The lane multiplies them pair by pair, and adds the products to its total.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from plait.backends.cpu.jit.conversions import convert
from plait.backends.cpu.jit.targets import Machine, Target, Tile
from plait.backends.cpu.jit.values import Foreign, Val, type_name
from plait.core.dtypes import BYTES, FLOAT32, HALVES, INT32, UINT32, DType, as_dtype, widened


@dataclass(frozen=True)
class Multiplier:
    name: str  # As assembly spells it.
    left: str  # The type of A's terms. Types go by name, so that bfloat16 is loaded only if used.
    right: str
    needs: str = ""  # A target's feature or family.
    intrinsic: str = ""
    per_cycle: float = 2
    latency: int = 4
    tiles: tuple[Tile, ...] = ()  # Where the target's own do not suit it.
    is_tiled: bool = False  # Whether it multiplies whole matrices, in registers of their own.
    is_trusted: bool = True  # If not, a process compares it with its definition before first use.

    @functools.cached_property
    def types(self) -> tuple[DType, DType]:
        return as_dtype(self.left, self.name), as_dtype(self.right, self.name)

    @functools.cached_property
    def terms(self) -> int:
        return max(4 // self.types[0].itemsize, 1)

    @functools.cached_property
    def word(self) -> DType:
        return self.types[0] if self.terms == 1 else INT32

    @functools.cached_property
    def total(self) -> DType:
        return INT32 if "int" in self.left else widened(self.types[0])

    def zero(self, dtype: DType) -> int:
        """The word that stands for zeros of A, whose elements have `dtype`.

        Bytes of the wrong signedness get their top bit flipped, which adds or subtracts 128.
        """
        is_flipped = dtype in BYTES and self.types[0] in BYTES and dtype != self.types[0]
        return 0x80808080 if is_flipped else 0

    def left_words(self, terms: Val) -> Val:
        words = convert(terms, self.types[0]).bits(self.word)
        return words ^ flip if (flip := self.zero(terms.dtype)) else words

    def right_words(self, terms: Val) -> Val:
        return convert(terms, self.types[1]).bits(self.word)

    def add_products(self, total: Val, a: Val, b: Val) -> Val:
        k = total.k
        if not (self.intrinsic and k.machine.is_native) or self.is_tiled:
            return self.defined(total, a, b)
        term = "bfloat" if self.left == "bfloat16" else type_name(self.types[0])
        kind = f"<{a.lanes * self.terms} x {term}>"
        factors = [Foreign(kind, k.assign(f"bitcast {x} to {kind}")) for x in (a, b)]
        if self.left == "int16":  # This one leaves the addition to another instruction.
            total += replace(total, ref=k.call(self.intrinsic, total.type, *factors))
            # LLVM would regroup the additions of several steps, and spill their products.
            return k.value(INT32, total.lanes, f'call {total.type} asm "", "=v,0"({total})')
        return replace(total, ref=k.call(self.intrinsic, total.type, total, *factors))

    def defined(self, total: Val, a: Val, b: Val) -> Val:
        """The portable definition. The last term is added first, as AVX-512 does it."""
        if self.terms == 1:
            return a.fma(b, total)
        for n in reversed(range(self.terms)):
            x, y = (_term(words, n, dtype) for words, dtype in zip((a, b), self.types, strict=True))
            total = x.fma(y, total) if self.total == FLOAT32 else total + x * y
        return total


def _term(words: Val, n: int, dtype: DType) -> Val:
    size = 8 * dtype.itemsize
    on_top = words << (32 - size * (n + 1))
    if dtype in HALVES:
        return (on_top & 0xFFFF0000).bits(FLOAT32)
    return (on_top.bits(UINT32 if dtype.kind == "u" else INT32) >> (32 - size)).bits(INT32)


_X86, _ARM, _BF16 = "llvm.x86.", "llvm.aarch64.neon.", "bfloat16"
_AMX = Multiplier(
    "", "", "", per_cycle=16, tiles=(Tile(32, 2), Tile(32, 1)), is_tiled=True, is_trusted=False
)
# It needs a register for its products, and an addition for each.
_PAIRS = Multiplier("vpmaddwd", "int16", "int16", per_cycle=1.5, latency=1)
_FEWER = Tile(5, 4), Tile(6, 3), Tile(8, 2), Tile(8, 1)
# The best one first. VPMADDUBSW is not among them, since it saturates.
MULTIPLIERS = (
    replace(_AMX, name="tdpbf16ps", left=_BF16, right=_BF16, needs="amx-bf16"),
    replace(_AMX, name="tdpbusd", left="uint8", right="int8", needs="amx-int8"),
    replace(_AMX, name="tdpbssd", left="int8", right="int8", needs="amx-int8"),
    Multiplier("vdpbf16ps", _BF16, _BF16, "avx512bf16", _X86 + "avx512bf16.dpbf16ps.512", 2, 6),
    Multiplier("vpdpbusd", "uint8", "int8", "avx512vnni", _X86 + "avx512.vpdpbusd.512"),
    Multiplier("vpdpbusd", "uint8", "int8", "avxvnni", _X86 + "avx512.vpdpbusd.256"),
    replace(_PAIRS, needs="avx512", intrinsic=_X86 + "avx512.pmaddw.d.512", tiles=_FEWER),
    replace(_PAIRS, needs="avx2", intrinsic=_X86 + "avx2.pmadd.wd", tiles=(Tile(5, 2), Tile(8, 1))),
    replace(_PAIRS, name="pmaddwd", needs="sse4", intrinsic=_X86 + "sse2.pmadd.wd"),
    Multiplier("bfdot", _BF16, _BF16, "bf16", _ARM + "bfdot.v4f32.v8bf16", is_trusted=False),
    Multiplier("sdot", "int8", "int8", "dotprod", _ARM + "sdot.v4i32.v16i8", is_trusted=False),
)


def plain_multiplier(dtype: DType) -> Multiplier:
    """The multiply-add of floats, which every target has."""
    name = (FLOAT32 if dtype in BYTES else widened(dtype)).name
    return Multiplier("fma", name, name)


def multipliers_of(target: Target) -> list[Multiplier]:
    return [own for own in MULTIPLIERS if own.needs in (target.family, *target.features)]


def multiplies_bfloat16(target: Target) -> bool:
    return any(own.left == _BF16 for own in multipliers_of(target))


def instructions_of(machine: Machine) -> dict[str, str]:
    """The best real instruction for "bfloat16" and for "int8", where there is one."""
    found: dict[str, str] = {}
    for own in multipliers_of(machine.target) if machine.is_native else ():
        found.setdefault(_BF16 if own.left == _BF16 else "int8", own.name)
    return found


def multiplier_for(target: Target, dtype: DType) -> Multiplier:
    """The target's best one for an A of this type. Among equals, one that takes it as it is."""
    fitting = [
        own
        for own in multipliers_of(target)
        if own.left == dtype.name or (dtype in BYTES and "int" in own.left)
    ]
    best = (own for own in fitting if own.needs == fitting[0].needs)
    return min(best, key=lambda own: own.left != dtype.name, default=plain_multiplier(dtype))
