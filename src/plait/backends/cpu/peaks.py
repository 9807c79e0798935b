"""Measuring what this machine can do at best, to compare kernels with."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass

from plait.backends.cpu.jit import compiler
from plait.backends.cpu.jit.builder import Builder, Kernel
from plait.backends.cpu.jit.multipliers import Multiplier, plain_multiplier
from plait.backends.cpu.jit.pointers import Lanes
from plait.backends.cpu.jit.scheduler import RunWords
from plait.backends.cpu.jit.team import NativeCall, Segment
from plait.backends.cpu.settings import Settings
from plait.core.arrays import address, allocate
from plait.core.dtypes import FLOAT32

_CHAINS, _ROUNDS = 12, 100_000
_COPIED_BYTES, _ITEM_BYTES = 128 << 20, 1 << 20
FMA = plain_multiplier(FLOAT32)


@dataclass(frozen=True)
class _MultiplyLoop:
    """Independent chains of multiply-adds on registers."""

    unit: Multiplier

    def emit(self, k: Builder) -> None:
        unit, lanes = self.unit, Lanes.full(k.target.lanes(self.unit.total))
        room = k.pointer(0, unit.total) + k.item * (_CHAINS * lanes.width)
        chains = [k.variable((room + n * lanes.width).load(lanes)) for n in range(_CHAINS)]
        x = room.load(lanes).bits(unit.word)
        with k.loop(_ROUNDS):
            for chain in chains:
                # Where the addition is a second instruction, a fixed product would leave the loop.
                a = chain.value if unit.left == "int16" else x
                chain.value = unit.add_products(chain.value, a, x)
        for n, chain in enumerate(chains):
            (room + n * lanes.width).store(chain.value)


@dataclass(frozen=True)
class _CopyLoop:
    """From the first half of the memory to the second."""

    def emit(self, k: Builder) -> None:
        source, lanes = k.pointer(0, FLOAT32) + k.item * (_ITEM_BYTES // 4), Lanes.full(16)
        with k.loop(_ITEM_BYTES // 4, lanes.width) as n:
            (source + n + _COPIED_BYTES // 4).store((source + n).load(lanes))


def _runner(kernel: Kernel, items: int, nbytes: int, settings: Settings) -> Callable[[], None]:
    code = compiler.load(kernel, settings.machine, settings.cache)
    calls = [NativeCall(code, items, False, [(RunWords.TENSORS, 0)])]
    segment = Segment(
        calls, settings.cache, threads=settings.threads, flush_denormals=True, scratch_offset=0
    )
    room = allocate(nbytes, "measuring the machine")
    room[:] = 0
    return lambda: segment.run(0, [address(room)])


def multiplying(settings: Settings, items: int, unit: Multiplier = FMA) -> Callable[[], None]:
    """A function that does nothing but multiply-adds, on all threads."""
    nbytes = items * _CHAINS * settings.machine.target.vector_bytes
    return _runner(_MultiplyLoop(unit), items, nbytes, settings)


def peak_flops(settings: Settings, unit: Multiplier) -> float | None:
    """Operations per second, for an instruction on vectors."""
    if unit.is_tiled:
        return None
    items, terms = 64 * settings.threads, settings.machine.target.lanes(unit.total) * unit.terms
    seconds = min(timeit.repeat(multiplying(settings, items, unit), number=1, repeat=9))
    return 2 * _ROUNDS * _CHAINS * items * terms / seconds


def peak_bandwidth(settings: Settings) -> float:
    """Bytes read and written per second by a copy that is too large for the caches."""
    copy = _runner(_CopyLoop(), _COPIED_BYTES // _ITEM_BYTES, 2 * _COPIED_BYTES, settings)
    return 2 * _COPIED_BYTES / min(timeit.repeat(copy, number=1, repeat=9))
