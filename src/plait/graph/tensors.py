"""Where values lie in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from plait.core.arrays import Array, view_at
from plait.core.dtypes import DType
from plait.core.layout import Order, Shape, Strides, dense_strides, is_broadcast, normalized


@dataclass(eq=False)
class Storage:
    """A run of bytes: the plan's input or output number `slot`, or else part of its workspace.

    It is *fixed* if it holds state that the plan does not update, or depends on such state alone.
    """

    nbytes: int = 0
    slot: int | None = None
    is_fixed: bool = False


@dataclass(frozen=True)
class Tensor:
    """A strided window on a storage. With no storage, an element's value is its own offset."""

    storage: Storage | None
    shape: Shape
    dtype: DType
    strides: Strides
    offset: int = 0

    @staticmethod
    def dense(shape: Shape, dtype: DType, order: Order | None = None) -> Tensor:
        storage = Storage(math.prod(shape) * dtype.itemsize)
        return Tensor(storage, shape, dtype, dense_strides(shape, order))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_streamed(self) -> bool:
        """Whether each element has memory of its own: it is neither broadcast nor computed."""
        return self.storage is not None and not is_broadcast(self.shape, self.strides)

    def array(self, base: int, *, writable: bool = False) -> Array:
        """A view of this tensor, if its storage starts at address `base`."""
        start = base + self.offset * self.dtype.itemsize
        return view_at(start, self.shape, self.dtype, self.strides, writable=writable)

    def window(self, shape: Shape, strides: Sequence[int], offset: int = 0) -> Tensor:
        moved = self.offset + offset
        return replace(self, shape=shape, strides=normalized(shape, strides), offset=moved)
