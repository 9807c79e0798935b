"""Where a kernel's results go: the epilogue's tensors, and the partial results of its reduction."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from plait.backends.reducers import REDUCERS
from plait.backends.spaces import Change, joinable_runs, joining
from plait.core.arrays import CACHE_LINE
from plait.core.dtypes import FLOAT64, DType
from plait.core.layout import Shape, dense_strides, order_of, round_up
from plait.graph.formula import identity
from plait.graph.tasks import Fragment, FusedTask, Reduction, leading_strides
from plait.graph.tensors import Storage, Tensor
from plait.graph.views import other_axes


@dataclass(frozen=True)
class Parts(Tensor):
    """Several partial results for one tensor, `part_stride` elements apart."""

    part_stride: int = 0


@dataclass
class _Filled:
    """How many parts of a reduction's fields the calls so far fill."""

    parts: int = 0


@dataclass(frozen=True)
class Outlet:
    """A task's epilogue while it is lowered. `fields` hold its reduction's partial results."""

    fragment: Fragment
    reducers: tuple[str, ...] = ()
    fields: tuple[Tensor, ...] = ()
    tally: _Filled = field(default_factory=_Filled)
    cached_bytes: float = math.inf  # Anything larger leaves the caches before it is read again.

    @staticmethod
    def of(task: FusedTask) -> Outlet:
        epilogue = task.epilogue
        if not (reduction := task.reduction):
            return Outlet(epilogue)
        kept, shape = other_axes(len(epilogue.shape), reduction.axes), reduction.finish.shape
        walked = leading_strides(epilogue)
        dense = dense_strides(shape, order_of(tuple(walked[axis] for axis in kept)))
        strides = tuple(dense[kept.index(a)] if a in kept else 0 for a in range(len(walked)))
        types = [REDUCERS[name].dtype for name in reduction.reducers for _ in REDUCERS[name].empty]
        # Whole cache lines, so that threads do not fight over one.
        size, storage = round_up(math.prod(shape), CACHE_LINE // FLOAT64.itemsize), Storage()
        fields = tuple(
            Parts(storage, epilogue.shape, dtype, strides, n * size, len(types) * size)
            for n, dtype in enumerate(types)
        )
        return Outlet(epilogue, reduction.reducers, fields)

    @property
    def shape(self) -> Shape:
        return self.fragment.shape

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.fragment.stores, *self.fragment.reads, *self.fields)

    def reduces(self, axis: int) -> bool:
        return bool(self.fields) and not self.fields[0].strides[axis]

    def through(self, change: Change, shape: Shape) -> Outlet:
        fields = tuple(map(change, self.fields))
        return replace(self, fragment=self.fragment.through(change, shape), fields=fields)

    def joined(self, *others: Tensor) -> tuple[Outlet, list[Tensor]]:
        """With the axes in memory order, and joined where every tensor walks them as one."""
        axes = [a for a in order_of(leading_strides(self.fragment)) if self.shape[a] != 1]
        runs = joinable_runs([*self.tensors, *others], self.shape, axes)
        shape, change = joining(self.shape, runs)
        return self.through(change, shape), list(map(change, others))

    def claim(self, parts: int) -> list[Tensor]:
        """Makes room for `parts` more partial results, and returns the fields from there on."""
        if not self.fields:
            return []
        first = self.fields[0]
        assert isinstance(first, Parts)
        assert first.storage is not None
        used = self.tally.parts * first.part_stride
        self.tally.parts += parts
        first.storage.nbytes = self.tally.parts * first.part_stride * FLOAT64.itemsize
        return [f.window(f.shape, f.strides, used) for f in self.fields]

    def kept_fields(self, reduction: Reduction) -> list[Tensor]:
        """The fields without the reduced axes."""
        kept, shape = other_axes(len(self.shape), reduction.axes), reduction.finish.shape
        return [f.window(shape, [f.strides[axis] for axis in kept]) for f in self.fields]

    def split(self, count: int, dtype: DType) -> tuple[Outlet, Parts]:
        """An outlet that only stores the `count` parts of a split sum, and the parts' tensor."""
        shape, size = self.shape, math.prod(self.shape)
        strides = dense_strides(shape, order_of(leading_strides(self.fragment)))
        parts = Parts(Storage(count * size * dtype.itemsize), shape, dtype, strides, 0, size)
        return Outlet(Fragment(shape, identity(dtype), (), (parts,))), parts
