"""Products C = A B as nested loops. Each coordinate of A is a weighted sum of loop indices."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

from plait.backends.output import Outlet
from plait.backends.spaces import Affine, reindexing
from plait.core.layout import Shape
from plait.graph.tasks import Fragment


class Coordinate(NamedTuple):
    """offset + the sum of weight * index, along an axis of A that has `size` positions."""

    size: int
    offset: int
    weights: tuple[tuple[int, int], ...]  # (loop axis, weight above 0)


@dataclass(frozen=True)
class Contraction:
    """C[batch, rows, column] is the sum over `sums` of A[coordinates] * B[batch, sums, column]."""

    sizes: Shape
    batch: tuple[int, ...]
    rows: tuple[int, ...]
    sums: tuple[int, ...]
    column: int
    coordinates: tuple[Coordinate, ...]

    @functools.cached_property
    def is_depthwise(self) -> bool:
        """Whether A depends on the column."""
        return any(axis == self.column for c in self.coordinates for axis, _ in c.weights)

    def is_padded(self, coordinate: Coordinate) -> bool:
        last = coordinate.offset + sum(w * (self.sizes[a] - 1) for a, w in coordinate.weights)
        return coordinate.offset < 0 or last >= coordinate.size


class Product(NamedTuple):
    """A contraction with its tensors. A keeps its own axes; B and the output have one per loop."""

    loops: Contraction
    a: Fragment
    b: Fragment
    output: Outlet


def matrix_product(
    left: Fragment, right: Fragment, output: Outlet, *, turned: bool = False
) -> Product:
    """With `turned`, the right matrix is A, and the columns are the result's rows."""
    sizes = (*output.shape, left.shape[-1])
    *batch, m, n, k = range(len(sizes))

    def plain(*axes: int) -> list[Affine]:
        return [(0, {axis: 1}) for axis in (*batch, *axes)]

    operands = [(left, (m, k), m), (right, (k, n), n)]
    (a, a_axes, row), (b, b_axes, column) = reversed(operands) if turned else operands
    coordinates = tuple(Coordinate(sizes[x], 0, ((x, 1),)) for x in (*batch, *a_axes))
    loops = Contraction(sizes, tuple(batch), (row,), (k,), column, coordinates)
    b = b.through(*reindexing(sizes, plain(*b_axes)))
    return Product(loops, a, b, output.through(*reindexing(sizes, plain(m, n))))
