"""Checking a multiplier that has run on little or no real hardware, before its first use."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from plait.backends.cpu.jit import compiler
from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.multipliers import Multiplier, multipliers_of
from plait.backends.cpu.jit.scheduler import RunWords
from plait.backends.cpu.jit.targets import TARGETS, Machine
from plait.backends.cpu.jit.team import NativeCall, Segment
from plait.backends.cpu.kernels import core
from plait.backends.cpu.kernels.blocks import BlockLayout, Walk
from plait.backends.cpu.kernels.boxes import Span
from plait.backends.cpu.settings import Settings
from plait.core.arrays import Array, address, allocate
from plait.core.errors import DeviceError

# Rows and words leave a partial tile. The columns are whole panels of every tile.
_ROWS, _WORDS, _COLUMNS = 37, 41, 192
# Processors may add a word's products in another order, and round each sum another way.
_TOLERANCE = 1e-5


@dataclass(frozen=True)
class _Specimen:
    """One block through the core."""

    unit: Multiplier

    def emit(self, k: Builder) -> None:
        unit, (tile, _) = self.unit, core.column_blocks(k.target, self.unit, _COLUMNS)
        rows, walks = range(0, _ROWS * _WORDS, _WORDS), [Walk(Span(0, _WORDS), 1, 1)]
        shape = Span(0, _ROWS), rows, walks, Span(0, _COLUMNS)
        panel = _WORDS * tile.nv * k.target.lanes(unit.word)
        a, b, c = map(k.pointer, range(3), (unit.word, unit.word, unit.total))
        core.multiply(k, BlockLayout(unit, tile, *shape, panel, _COLUMNS), a, b, c, False)


def sample(unit: Multiplier, machine: Machine, settings: Settings) -> Array:
    """The product of two fixed random matrices. Integers cover their type's range."""
    generator, size = np.random.default_rng(0), _WORDS * _COLUMNS * unit.terms
    values = generator.standard_normal((2, size)) * 2**12
    a, b = (own.astype(np.int16).astype(kind) for own, kind in zip(values, unit.types, strict=True))
    c = np.zeros(_ROWS * _COLUMNS, unit.total)
    code = compiler.load(_Specimen(unit), machine, settings.cache)
    call = NativeCall(code, 1, False, [(RunWords.TENSORS + n, 0) for n in range(3)])
    segment = Segment([call], settings.cache, threads=1, flush_denormals=True, scratch_offset=0)
    scratch = allocate(code.scratch_bytes, "checking an instruction")
    segment.run(address(scratch), [address(x) for x in (a, b, c)])
    return c


@functools.lru_cache(maxsize=16)
def check_once(unit: Multiplier, settings: Settings) -> None:
    machine = settings.machine
    if unit.is_trusted or not machine.is_native:
        return
    real, defined = (sample(unit, replace(machine, is_native=x), settings) for x in (True, False))
    slack = 0 if unit.total.kind == "i" else _TOLERANCE * np.abs(defined).max()
    if not np.allclose(real, defined, rtol=0, atol=slack):
        others = (own for own in TARGETS.values() if own.family == machine.target.family)
        *_, other = (own.name for own in others if unit not in multipliers_of(own))
        raise DeviceError(
            f"cpu: on this processor {unit.name} does not give what its definition does, so Plait "
            f"will not use it; set PLAIT_TARGET={other}"
        )
