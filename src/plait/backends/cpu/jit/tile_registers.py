"""AMX's eight registers of 16 x 16 words, and their portable definition in scratch memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.multipliers import Multiplier
from plait.backends.cpu.jit.pointers import Lanes, Ptr
from plait.core.dtypes import INT8, INT32

SIDE, _COUNT = 16, 8
# Palette 1, then the bytes in a row of each register as 16-bit numbers, and then its rows.
_CONFIGURATION = [1, *[0] * 15, *[4 * SIDE, 0] * _COUNT, *[0] * 16, *[SIDE] * _COUNT, *[0] * 8]
_ROW = Lanes.full(SIDE)


class TileRegisters:
    """Registers go by their numbers. A `pitch` is the words from one row to the next."""

    def __init__(self, k: Builder, unit: Multiplier) -> None:
        self._k, self._unit = k, unit

    def _instruction(self, name: str, *numbers: int, at: tuple[Ptr, int] | None = None) -> None:
        memory = (at[0], self._k.index(4 * at[1])) if at else ()
        registers = (self._k.const(n, INT8) for n in numbers)
        self._k.call(f"llvm.x86.{name}", "void", *registers, *memory)

    def clear(self, n: int) -> None:
        self._instruction("tilezero", n)

    def load(self, n: int, start: Ptr, pitch: int) -> None:
        self._instruction("tileloadd64", n, at=(start, pitch))

    def store(self, n: int, start: Ptr, pitch: int) -> None:
        self._instruction("tilestored64", n, at=(start, pitch))

    def add_products(self, total: int, a: int, b: int) -> None:
        self._instruction(self._unit.name, total, a, b)


class _PortableRegisters(TileRegisters):
    def __init__(self, k: Builder, unit: Multiplier) -> None:
        super().__init__(k, unit)
        self._words = [k.scratch(SIDE * SIDE, INT32) for _ in range(_COUNT)]

    def clear(self, n: int) -> None:
        with self._k.loop(SIDE) as row:
            (self._words[n] + row * SIDE).store(self._k.const(0, INT32, SIDE))

    def load(self, n: int, start: Ptr, pitch: int) -> None:
        with self._k.loop(SIDE) as row:
            (self._words[n] + row * SIDE).store((start + row * pitch).load(_ROW))

    def store(self, n: int, start: Ptr, pitch: int) -> None:
        with self._k.loop(SIDE) as row:
            (start + row * pitch).store((self._words[n] + row * SIDE).load(_ROW).bits(start.dtype))

    def add_products(self, total: int, a: int, b: int) -> None:
        k, unit, words = self._k, self._unit, self._words
        with k.loop(SIDE) as row:
            sums = k.variable((words[total] + row * SIDE).load(_ROW).bits(unit.total))
            with k.loop(SIDE) as n:
                factors = words[a][row * SIDE + n].splat(SIDE), (words[b] + n * SIDE).load(_ROW)
                sums.value = unit.defined(sums.value, *factors)
            (words[total] + row * SIDE).store(sums.value.bits(INT32))


@contextmanager
def tile_registers(k: Builder, unit: Multiplier) -> Iterator[TileRegisters]:
    """They are released afterwards, since other libraries on this thread configure them too."""
    if not k.machine.is_native:
        yield _PortableRegisters(k, unit)
        return
    k.call("llvm.x86.ldtilecfg", "void", k.table(_CONFIGURATION, INT8))
    yield TileRegisters(k, unit)
    k.call("llvm.x86.tilerelease", "void")
