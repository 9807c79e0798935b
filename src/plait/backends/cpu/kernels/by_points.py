"""A product whose points are multiplied by different items, between staging and draining.

An item that holds all points of a Winograd tile has room for only a few rows and columns of each.
With many channels it then spends its time fetching operands. One point alone can have large blocks,
and gives as many items as there are points. The price is that C passes through memory.
"""

from __future__ import annotations

from dataclasses import dataclass

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.pointers import Ptr
from plait.backends.cpu.jit.values import Index
from plait.backends.cpu.kernels import core
from plait.backends.cpu.kernels.access import Dim, resolve
from plait.backends.cpu.kernels.scheme import At, Role, Scheme
from plait.backends.cpu.kernels.sink import Sink
from plait.backends.symbols import unflatten


@dataclass(frozen=True)
class PointKernel:
    """An item makes one point of one block of C."""

    scheme: Scheme
    samples: Dim
    staged: tuple[int, int, int]  # The arguments that hold A, B and C.

    def emit(self, k: Builder) -> None:
        scheme, samples = self.scheme, resolve(k, self.samples)
        n, staged = scheme.blocks_for(samples), dict(zip("abc", self.staged, strict=True))
        sizes = dict(zip("abc", (size // scheme.points for size in scheme.sizes()), strict=True))

        def plane(role: Role, item: Index, step: Index) -> Ptr:
            batch, point, row, column = unflatten(item, [n.batch, scheme.points, n.rows, n.columns])
            dtype = scheme.result_type if role == "c" else scheme.dtype
            block = scheme.offset(role, At(batch, row, step, column, samples))
            return k.pointer(staged[role], dtype) + (block + point * sizes[role])

        batch, _, row, column = unflatten(k.item, [n.batch, scheme.points, n.rows, n.columns])
        with k.loop(n.sums) as step:
            layout = scheme.layout(At(batch, row, step, column, samples))
            is_last = k.index(step + 1).eq(n.sums)
            coming = is_last.where(k.next_item, k.item), is_last.where(0, k.index(step + 1))
            ahead = core.lookahead(k, layout, 0)
            for role in "a", "b", "c":
                ahead.follow(plane(role, *coming), sizes[role])
            a, b, c = (plane(role, k.item, step) for role in ("a", "b", "c"))
            core.multiply(k, layout, a, b, c, step > 0, ahead)


@dataclass(frozen=True)
class DrainingKernel:
    """Drains every block of C, from the memory at argument `source`."""

    scheme: Scheme
    samples: Dim
    source: int
    sink: Sink
    pieces: int

    def emit(self, k: Builder) -> None:
        scheme, samples = self.scheme, resolve(k, self.samples)
        n = scheme.blocks_for(samples)
        batch, row, piece, column = unflatten(k.item, [n.batch, n.rows, self.pieces, n.columns])
        at = At(batch, row, 0, column, samples, (piece, self.pieces), is_shared=True)
        block = k.pointer(self.source, scheme.result_type) + scheme.offset("c", at)
        scheme.drain(k, self.sink, at, block, row * self.pieces + piece)
