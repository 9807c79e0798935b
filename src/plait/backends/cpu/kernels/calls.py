"""Binding tensors to kernels: the calls that a task becomes."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from plait.backends.cpu.jit.builder import Kernel
from plait.backends.cpu.jit.multipliers import Multiplier
from plait.backends.cpu.kernels.access import Access, Arg, Dim, Source
from plait.backends.cpu.kernels.boxes import LINE
from plait.backends.cpu.kernels.sink import Partials, Sink
from plait.backends.output import Outlet, Parts
from plait.backends.steps import KernelCall
from plait.core.dtypes import FLOAT32, FLOAT64, DType
from plait.graph.formula import Instruction
from plait.graph.tasks import Fragment
from plait.graph.tensors import Storage, Tensor


@dataclass(frozen=True)
class Call(KernelCall):
    """Each argument is a storage and a byte offset into it, or None and a plain integer."""

    kernel: Kernel
    arguments: tuple[tuple[Storage | None, int], ...]
    made: Storage | None = None  # The storage that it fills, if it only stages an operand.
    backwards: bool = False  # Whether its items run from the last to the first.
    unit: Multiplier | None = None  # What a product multiplies with.
    flops_saved: int = 0  # How many of the plain algorithm's `flops` it does without.
    by_samples: tuple[Storage, ...] = ()  # What its items read in order, from the first sample on.

    def storages(self) -> list[Storage]:
        return [storage for storage, _ in self.arguments if storage]


class Arguments:
    """Collects a call's arguments. With `dynamic`, strides are among them, unless 0 or 1."""

    def __init__(self, *, dynamic: bool = False) -> None:
        self._entries: list[tuple[Storage | None, int]] = []
        self.is_dynamic = dynamic

    def add(self, storage: Storage | None, amount: int = 0) -> int:
        self._entries.append((storage, amount))
        return len(self._entries) - 1

    def number(self, value: int) -> Arg:
        return Arg(self.add(None, value))

    def size(self, value: int) -> Dim:
        return self.number(value) if self.is_dynamic else value

    def samples(self, count: int) -> Dim:
        """One sample has kernels of its own anyway, since its tensors have other strides."""
        return self.number(count) if count > 1 else count

    def access(self, tensor: Tensor) -> Access:
        is_positions = tensor.storage is None
        unit = 1 if is_positions else tensor.dtype.itemsize
        arg = self.add(tensor.storage, tensor.offset * unit)
        part_stride = self.number(tensor.part_stride) if isinstance(tensor, Parts) else 0
        is_far = tensor.is_streamed and not isinstance(tensor, Parts)
        strides = tuple(s if s in (0, 1) else self.size(s) for s in tensor.strides)
        return Access(arg, tensor.dtype, strides, part_stride, is_positions, is_far)

    def source(self, fragment: Fragment) -> Source:
        formula = replace(fragment.formula, steps=tuple(map(self._opened, fragment.formula.steps)))
        return Source(formula, tuple(map(self.access, fragment.reads)))

    def _opened(self, step: Instruction) -> Instruction:
        """A constant that may follow the batch, such as a count or a share, is an argument."""
        if step.op != "constant" or step.dtype not in (FLOAT32, FLOAT64):
            return step
        # Narrowing an argument would flush a denormal.
        is_tiny = abs(step.constant) < np.finfo(step.dtype).tiny
        if is_tiny or step.constant == 1 or (step.dtype == FLOAT32 and step.constant.is_integer()):
            return step
        (bits,) = struct.unpack("q", struct.pack("d", step.constant))
        return step._replace(op="argument", detail=self.add(None, bits))

    def partials(self, reducers: tuple[str, ...], fields: Sequence[Tensor]) -> Partials:
        return Partials(reducers, tuple(map(self.access, fields)))

    def sink(self, output: Outlet, parts: int) -> Sink:
        """The sink of a call whose items make `parts` partial results, if the output reduces."""
        source = self.source(output.fragment)
        stores = tuple(map(self.access, output.fragment.stores))
        fields = output.claim(parts)
        return Sink(source, stores, self.partials(output.reducers, fields) if fields else None)

    def aligned_sink(self, output: Outlet, parts: int) -> Sink:
        """For a kernel whose vectors start at multiples of a register's lanes along their axis."""
        sink = self.sink(output, parts)
        stores = (
            replace(access, is_far=False, is_uncached=True)
            if is_uncached(tensor, output)
            else access
            for access, tensor in zip(sink.stores, output.fragment.stores, strict=True)
        )
        return replace(sink, stores=tuple(stores))

    def call(self, kernel: Kernel, items: int, detail: str) -> Call:
        return Call(kernel, tuple(self._entries), items=items, detail=detail)

    def product(self, kernel: Kernel, items: int, detail: str, unit: Multiplier) -> Call:
        detail += f", on {unit.name}" * (unit.terms > 1)
        return replace(self.call(kernel, items, detail), unit=unit)


def streamed(*fragments: Fragment) -> tuple[Storage, ...]:
    return tuple(t.storage for own in fragments for t in own.reads if t.storage and t.is_streamed)


def is_uncached(tensor: Tensor, output: Outlet) -> bool:
    """Whether that result is too large to stay in cache, and is stored in whole lines.

    Only the workspace is known to be aligned. A result that replaces an input is in cache already.
    """
    storage = tensor.storage
    if not storage or storage.slot is not None or tensor.nbytes <= output.cached_bytes:
        return False
    is_read = any(own.storage is storage for own in output.fragment.reads)
    is_aligned = [step for step in tensor.strides if step % LINE] == [1]
    is_aligned &= not (tensor.offset % LINE or isinstance(tensor, Parts))
    return tensor.dtype == FLOAT32 and is_aligned and not is_read


def working_type(fragment: Fragment) -> DType:
    """The type that sets the width of the fragment's vectors."""
    kinds = {step.dtype for step in fragment.formula.steps}
    return FLOAT32 if FLOAT32 in kinds or FLOAT64 not in kinds else FLOAT64
