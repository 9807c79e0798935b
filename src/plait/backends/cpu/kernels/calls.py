"""Binding tensors to kernels: the calls that a task becomes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from plait.backends.cpu.jit.builder import Kernel
from plait.backends.cpu.kernels.access import Access, Arg, Dim, Source
from plait.backends.cpu.kernels.sink import Partials, Sink
from plait.backends.output import Outlet, Parts
from plait.core.dtypes import FLOAT32, FLOAT64, DType
from plait.graph.tasks import Fragment
from plait.graph.tensors import Storage, Tensor


@dataclass(frozen=True)
class Call:
    """A kernel, its number of work items, and each argument as a storage and a byte offset.

    An argument without a storage is a plain integer. `detail` is for `Plan.explain`.
    """

    kernel: Kernel
    items: int
    arguments: tuple[tuple[Storage | None, int], ...]
    detail: str
    flops: int = 0
    made: Storage | None = None  # The storage that it fills, if it only stages an operand.
    backwards: bool = False  # Whether its items run from the last to the first.
    losers: Callable[[], str] | None = None  # Describes the algorithms that were not chosen.

    def storages(self) -> list[Storage]:
        return [storage for storage, _ in self.arguments if storage]


class Arguments:
    """Collects a call's arguments. With `dynamic`, strides are among them, unless 0 or 1."""

    def __init__(self, *, dynamic: bool = False) -> None:
        self._entries: list[tuple[Storage | None, int]] = []
        self._dynamic = dynamic

    def add(self, storage: Storage | None, amount: int = 0) -> int:
        self._entries.append((storage, amount))
        return len(self._entries) - 1

    def size(self, value: int) -> Dim:
        return Arg(self.add(None, value)) if self._dynamic else value

    def stride(self, value: int) -> Dim:
        return value if value in (0, 1) else self.size(value)

    def access(self, tensor: Tensor) -> Access:
        is_positions = tensor.storage is None
        arg = self.add(
            tensor.storage, tensor.offset * (1 if is_positions else tensor.dtype.itemsize)
        )
        part_stride = self.size(tensor.part_stride) if isinstance(tensor, Parts) else 0
        is_far = tensor.is_streamed and not isinstance(tensor, Parts)
        strides = tuple(map(self.stride, tensor.strides))
        return Access(arg, tensor.dtype, strides, part_stride, is_positions, is_far)

    def source(self, fragment: Fragment) -> Source:
        return Source(fragment.formula, tuple(map(self.access, fragment.reads)))

    def partials(self, reducers: tuple[str, ...], fields: Sequence[Tensor]) -> Partials:
        return Partials(reducers, tuple(map(self.access, fields)))

    def sink(self, output: Outlet, parts: int) -> Sink:
        """For a call whose items fill `parts` further parts of the output's fields."""
        source, stores = self.source(output.fragment), map(self.access, output.fragment.stores)
        accesses, fields = tuple(stores), output.claim(parts)
        return Sink(source, accesses, self.partials(output.reducers, fields) if fields else None)

    def call(self, kernel: Kernel, items: int, detail: str) -> Call:
        return Call(kernel, items, tuple(self._entries), detail)


def working_type(fragment: Fragment) -> DType:
    """The type that sets the width of the fragment's vectors."""
    kinds = {step.dtype for step in fragment.formula.steps}
    return FLOAT32 if FLOAT32 in kinds or FLOAT64 not in kinds else FLOAT64
