"""Binding tensors to kernels: the calls that a task becomes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from plait.backends.cpu.jit.builder import Kernel
from plait.backends.cpu.kernels.access import Access, Arg, Dim, Source
from plait.backends.cpu.kernels.reducers import REDUCERS
from plait.backends.cpu.kernels.sink import Partials, Sink
from plait.core.arrays import CACHE_LINE
from plait.core.dtypes import FLOAT32, FLOAT64, DType
from plait.core.layout import Shape, Strides, channels_last, dense_strides, order_of, round_up
from plait.graph.tasks import Fragment, Task
from plait.graph.tensors import Storage, Tensor
from plait.graph.views import other_axes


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


@dataclass(frozen=True)
class Parts(Tensor):
    """Several partial results for one tensor, `part_stride` elements apart."""

    part_stride: int = 0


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

    def call(self, kernel: Kernel, items: int, detail: str) -> Call:
        return Call(kernel, items, tuple(self._entries), detail)


@dataclass
class _Tally:
    """How many parts of a reduction's fields the calls so far fill."""

    parts: int = 0


@dataclass(frozen=True)
class Output:
    """An epilogue on its way into calls, with the fields of its reduction if it has one."""

    fragment: Fragment
    reducers: tuple[str, ...] = ()
    fields: tuple[Tensor, ...] = ()
    tally: _Tally = field(default_factory=_Tally)

    @staticmethod
    def of(task: Task) -> Output:
        epilogue = task.epilogue
        if not (reduction := task.reduction):
            return Output(epilogue)
        kept, shape = other_axes(len(epilogue.shape), reduction.axes), reduction.finish.shape
        walked = leading_strides(epilogue)
        dense = dense_strides(shape, order_of(tuple(walked[axis] for axis in kept)))
        strides = tuple(dense[kept.index(a)] if a in kept else 0 for a in range(len(walked)))
        count = sum(len(REDUCERS[name].empty) for name in reduction.reducers)
        # Whole cache lines, so that threads do not fight over one.
        size, storage = round_up(math.prod(shape), CACHE_LINE // FLOAT64.itemsize), Storage()
        fields = tuple(
            Parts(storage, epilogue.shape, FLOAT64, strides, n * size, count * size)
            for n in range(count)
        )
        return Output(epilogue, reduction.reducers, fields)

    @property
    def shape(self) -> Shape:
        return self.fragment.shape

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.fragment.stores, *self.fragment.reads, *self.fields)

    def reduces(self, axis: int) -> bool:
        return bool(self.fields) and not self.fields[0].strides[axis]

    def through(self, change: Callable[[Tensor], Tensor], shape: Shape) -> Output:
        fields = tuple(map(change, self.fields))
        return replace(self, fragment=self.fragment.through(change, shape), fields=fields)

    def bind(self, arguments: Arguments, parts: int) -> Sink:
        """The sink of a call whose items fill `parts` further parts of the fields."""
        source, stores = arguments.source(self.fragment), self.fragment.stores
        accesses = tuple(map(arguments.access, stores))
        if not self.fields:
            return Sink(source, accesses, None)
        first = self.fields[0]
        assert isinstance(first, Parts)
        assert first.storage is not None
        used = self.tally.parts * first.part_stride
        fields = [f.window(f.shape, f.strides, used) for f in self.fields]
        self.tally.parts += parts
        first.storage.nbytes = self.tally.parts * first.part_stride * FLOAT64.itemsize
        return Sink(source, accesses, arguments.partials(self.reducers, fields))


def leading_strides(fragment: Fragment) -> Strides:
    """The strides of the tensor whose memory order a loop over the fragment should follow."""
    streamed = (t.strides for t in (*fragment.stores, *fragment.reads) if t.is_streamed)
    rank = len(fragment.shape)
    return next(streamed, None) or dense_strides(fragment.shape, channels_last(rank))


def working_type(fragment: Fragment) -> DType:
    """The type that sets the width of the fragment's vectors."""
    kinds = {step.dtype for step in fragment.formula.steps}
    return FLOAT32 if FLOAT32 in kinds or FLOAT64 not in kinds else FLOAT64
