"""What all products share: stage blocks of A and B, multiply them, drain C.

To *stage* a block is to copy it into the layout that the multiplying reads. To *drain* one is to
run the task's epilogue on it, which stores the results. A scheme says what the blocks are.

One axis is *open*: its size, the number of *samples*, is an argument of the kernels. A scheme is
planned for one such size, and its code serves them all.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, Self, TypeVar, cast

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.multipliers import Multiplier
from plait.backends.cpu.jit.pointers import Ptr
from plait.backends.cpu.jit.targets import Target, Tile
from plait.backends.cpu.jit.values import Index
from plait.backends.cpu.kernels.access import Source
from plait.backends.cpu.kernels.blocks import BlockLayout
from plait.backends.cpu.kernels.boxes import Box
from plait.backends.cpu.kernels.sink import Sink
from plait.core.dtypes import DType

Side = Literal["a", "b"]
Role = Literal["a", "b", "c"]
N = TypeVar("N")


class Blocks(NamedTuple, Generic[N]):
    """The number of blocks along each kind of axis."""

    batch: N
    rows: N
    sums: N
    columns: N


class At(NamedTuple):
    """A block's number along each kind of axis. Staging or draining may take one piece of it."""

    batch: Index
    row: Index
    sum: Index
    column: Index
    samples: Index
    piece: tuple[Index, int] = 0, 1
    is_shared: bool = False  # Whether the staged block lies in the workspace, and so far away.
    is_uncached: bool = False  # Whether it is stored past the caches.


class Sizes(NamedTuple):
    """The words of one staged block of each matrix: whole cache lines."""

    a: int
    b: int
    c: int


class Cycles(NamedTuple):
    """Estimates for staging all of A once, all of B once, all multiplying and all draining."""

    a: float
    b: float
    multiply: float
    drain: float


@dataclass(frozen=True)
class Scheme(ABC):
    target: Target
    unit: Multiplier
    tile: Tile

    @property
    def dtype(self) -> DType:
        """That of the staged blocks."""
        return self.unit.word

    @functools.cached_property
    def nr(self) -> int:
        """The columns of a register tile, and so of a panel of B."""
        return self.tile.nv * self.target.lanes(self.dtype)

    @property
    def result_type(self) -> DType:
        return self.unit.total

    @property
    def points(self) -> int:
        """How many independent products a block holds, one after another."""
        return 1

    @property
    def suits_points_apart(self) -> bool:
        return False

    @property
    def columns_share_a(self) -> bool:
        return True

    @property
    @abstractmethod
    def samples(self) -> int: ...

    @abstractmethod
    def with_samples(self, samples: int) -> Self: ...

    @abstractmethod
    def is_open(self, role: Role) -> bool:
        """Whether that matrix grows with the samples."""

    @abstractmethod
    def lines(self, role: Role) -> int:
        """The most pieces in which a block can be staged or drained."""

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def flops(self) -> int:
        """The operations that its multiplying really does."""

    @abstractmethod
    def blocks_for(self, samples: Index) -> Blocks[Index]: ...

    def blocks(self) -> Blocks[int]:
        return cast(Blocks[int], self.blocks_for(self.samples))

    @abstractmethod
    def sizes(self) -> Sizes: ...

    @abstractmethod
    def cycles(self) -> Cycles: ...

    @abstractmethod
    def stage_a(self, k: Builder, source: Source, at: At, a: Ptr) -> None: ...

    @abstractmethod
    def stage_b(self, k: Builder, source: Source, at: At, b: Ptr) -> None: ...

    @abstractmethod
    def layout(self, at: At) -> BlockLayout: ...

    @abstractmethod
    def footprint(
        self, k: Builder, role: Role, at: At
    ) -> AbstractContextManager[tuple[Box, Sequence[int] | None]]:
        """Loops over boxes of about what a block reads or writes, with their positions' steps."""

    def offset(self, role: Role, at: At) -> Index:
        """Of a block among all staged blocks of its matrix."""
        n, sizes = self.blocks_for(at.samples), self.sizes()
        if role == "a":
            return ((at.batch * n.rows + at.row) * n.sums + at.sum) * sizes.a
        if role == "b":
            return ((at.batch * n.columns + at.column) * n.sums + at.sum) * sizes.b
        return ((at.batch * n.rows + at.row) * n.columns + at.column) * sizes.c

    @abstractmethod
    def drain(self, k: Builder, sink: Sink, at: At, c: Ptr, part: Index) -> None: ...
