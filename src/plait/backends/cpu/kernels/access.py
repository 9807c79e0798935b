"""How a kernel sees its tensors: as argument numbers and strides, read through formulas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.conversions import convert
from plait.backends.cpu.jit.pointers import Lanes, Ptr
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.symbols import dot, is_constant
from plait.backends.vmath import STEPS
from plait.core.arrays import CACHE_LINE
from plait.core.dtypes import BOOL, INT64, UINT8, DType, in_memory
from plait.graph.formula import Formula, Instruction


@dataclass(frozen=True)
class Arg:
    """A size or stride that the kernel is given when it runs, as argument `n`."""

    n: int


Dim: TypeAlias = int | Arg


def resolve(k: Builder, dim: Dim) -> Index:
    return k.integer(dim.n) if isinstance(dim, Arg) else dim


@dataclass(frozen=True)
class Site:
    """The positions of one vector: from `index` on along `axis`, `step` apart.

    An index that is itself a vector gives each lane its own place. Only loads take one.
    `part` picks one of a tensor's partial results. `ahead` is an index, which may lie outside the
    tensor, whose memory is needed soon and is prefetched.
    """

    index: Sequence[Index]
    axis: int
    lanes: Lanes
    step: int = 1
    part: Index = 0
    ahead: Sequence[Index] | None = None

    def moved(self, index: Sequence[Index]) -> Site:
        return replace(self, index=index)


@dataclass(frozen=True)
class Access:
    """A tensor whose address is argument `arg`."""

    arg: int
    dtype: DType
    strides: tuple[Dim, ...]
    part_stride: Dim = 0
    is_positions: bool = False  # Whether it has no memory: an element is `arg` plus its offset.
    is_far: bool = False  # Whether it is streamed from beyond the nearest caches.
    is_uncached: bool = False  # Whether whole lines are stored past the caches.

    def _locate(self, k: Builder, site: Site) -> tuple[Index, Index]:
        strides = [resolve(k, stride) for stride in (self.part_stride, *self.strides)]
        return dot([site.part, *site.index], strides), strides[1 + site.axis] * site.step

    def _pointer(self, k: Builder, site: Site, offset: Index) -> Ptr:
        if site.ahead and self.is_far:
            self.prefetch(k, site.moved(site.ahead))
        return k.pointer(self.arg, in_memory(self.dtype)) + offset

    def prefetch(self, k: Builder, site: Site, level: int = 1) -> None:
        if self.strides[site.axis] == 1:
            first = k.pointer(self.arg, in_memory(self.dtype)) + self._locate(k, site)[0]
            for line in range(0, site.lanes.width, CACHE_LINE // self.dtype.itemsize):
                (first + line).prefetch(level)

    def load(self, k: Builder, site: Site) -> Val:
        offset, stride = self._locate(k, site)
        if self.is_positions:
            return k.vector(range(site.lanes.width), INT64) * stride + k.integer(self.arg) + offset
        if isinstance(offset, Val) and offset.lanes:
            offsets = k.vector(range(offset.lanes), INT64) * stride + offset
            value = k.pointer(self.arg, in_memory(self.dtype)).gather(offsets, site.lanes)
        else:
            value = self._pointer(k, site, offset).load(site.lanes, stride)
        return value.ne(0) if self.dtype == BOOL else value

    def store(self, k: Builder, site: Site, value: Val) -> None:
        offset, stride = self._locate(k, site)
        value = value.cast(UINT8) if self.dtype == BOOL else value
        is_lines = site.lanes.is_full and value.lanes * value.dtype.itemsize >= CACHE_LINE
        if self.is_uncached and is_lines and is_constant(stride, 1):
            self._pointer(k, site, offset).store_uncached(value)
        else:
            self._pointer(k, site, offset).store(value, site.lanes, stride)


def contiguous_axis(accesses: Sequence[Access], axis: int) -> int | None:
    """The stride-1 axis of the first tensor that vectors along `axis` must gather or scatter."""
    for access in accesses:
        if access.strides[axis] not in (0, 1) and 1 in access.strides and not access.is_positions:
            return access.strides.index(1)
    return None


@dataclass(frozen=True)
class Source:
    """A formula of tensors: a kernel's input with the elementwise work before it."""

    formula: Formula
    reads: tuple[Access, ...]

    @property
    def dtype(self) -> DType:
        return self.formula.dtype

    def results(self, k: Builder, site: Site, given: Sequence[Val] = ()) -> list[Val]:
        """The formula's results. `given` are its leading inputs."""

        def perform(step: Instruction, operands: list[Val]) -> Val:
            if step.op == "input":
                n = int(step.detail)
                return given[n] if n < len(given) else self.reads[n - len(given)].load(k, site)
            if step.op == "constant":
                return k.const(step.constant, step.dtype, site.lanes.width)
            if step.op == "argument":
                return k.number(int(step.detail), step.dtype, site.lanes.width)
            if step.op == "cast":
                return convert(operands[0], step.dtype)
            if step.op == "bits":
                return operands[0].bits(step.dtype)
            result: Val = STEPS[step.op](*operands)
            return result

        return self.formula.replay(perform)

    def load(self, k: Builder, site: Site) -> Val:
        return self.results(k, site)[0]
