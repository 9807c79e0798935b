"""The code that applies Winograd's matrices to a tile, for a vector of channels at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TypeAlias

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.pointers import Lanes, Ptr
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels.boxes import LINE, Span, vectors
from plait.backends.cpu.kernels.toom_cook import Matrix, transposed
from plait.backends.symbols import dot
from plait.core.dtypes import FLOAT32
from plait.core.layout import Shape, round_up

# These read and write one vector of a tile, at a place in the tile and a first channel.
Load: TypeAlias = Callable[[Sequence[Index], Index, Lanes], Val]
Store: TypeAlias = Callable[[Sequence[Index], Index, Val], None]

# The most elements of a half-transformed tile, so that it stays in the L1 cache.
_HALFWAY = 5120


def cell(first: Ptr, place: Sequence[Index], shape: Shape, pitch: int, shift: Index = 0) -> Ptr:
    """In a row-major tile whose cells are `pitch` apart.

    What is constant is added last, so that unrolled code shares one address.
    """
    steps = [(i, pitch * math.prod(shape[axis + 1 :])) for axis, i in enumerate(place)]
    moving = dot(*zip((shift, 1), *(s for s in steps if isinstance(s[0], Val)), strict=True))
    return first + moving + sum(i * step for i, step in steps if isinstance(i, int))


def transform_tile(
    k: Builder, matrices: Sequence[Matrix], channels: Span, load: Load, store: Store, terms: int = 1
) -> None:
    """Multiplies each axis of the tile by its matrix, in one pass for each.

    Each lane has `terms` numbers. `store` is given whole vectors, even where the channels end
    within one.
    """
    width, shape = k.target.lanes(FLOAT32), [len(matrix[0]) for matrix in matrices]
    axes = [axis for axis, matrix in enumerate(matrices) if len(matrix) * len(matrix[0]) > 1]
    largest = math.prod(max(len(matrix), len(matrix[0])) for matrix in matrices)
    assert channels.counts is not None
    most = max(1 << (_HALFWAY // largest).bit_length() >> 1, LINE)
    pitch, whole = round_up(min(max(channels.counts), most), width), Lanes.full(width * terms)

    def between(shape: Shape, start: Index) -> tuple[Load, Store]:
        room = k.scratch(math.prod(shape) * pitch * terms, FLOAT32)

        def at(place: Sequence[Index], c: Index) -> Ptr:
            return cell(room, place, shape, pitch * terms, (c - start) * terms)

        return lambda place, c, _: at(place, c).load(whole), lambda p, c, x: at(p, c).store(x)

    with channels.chunks(k, most) as chunk:
        for axis in axes:
            shape[axis] = len(matrices[axis])
            ends = between(tuple(shape), chunk.start) if axis != axes[-1] else (load, store)
            with k.loops(1 if a == axis else size for a, size in enumerate(shape)) as place:
                line = functools.partial(_line, matrices[axis], axis, place, load, ends[1])
                if axis == axes[0]:
                    vectors(k, chunk, width, line)
                else:
                    with k.loop(chunk.count, width) as c:
                        line(chunk.start + c, whole)
            load = ends[0]


def _line(
    matrix: Matrix,
    axis: int,
    place: Sequence[Index],
    load: Load,
    store: Store,
    c: Index,
    lanes: Lanes,
) -> None:
    def along(n: int) -> list[Index]:
        return [*place[:axis], n, *place[axis + 1 :]]

    values = [load(along(n), c, lanes) for n in range(len(matrix[0]))]
    for n, value in enumerate(apply(matrix, values)):
        store(along(n), c, value)


def apply(matrix: Matrix, values: Sequence[Val]) -> list[Val]:
    """matrix @ values. A point's row or column shares work with that of the point's negative."""
    sums, rows = _shared(matrix)
    values, results = list(values), list[Val]()
    for n in sums:
        values[n : n + 2] = values[n] + values[n + 1], values[n] - values[n + 1]
    for row, *other in rows:
        results.append(even := _dot(row, values))
        for half in other:
            factor = next(c for c in reversed(half) if c)
            odd = _dot([c / factor for c in half], values)
            results[-1:] = [_dot([Fraction(1), sign * factor], [even, odd]) for sign in (1, -1)]
    return results


@functools.cache
def _shared(matrix: Matrix) -> tuple[list[int], list[Matrix]]:
    """The first inputs of the pairs to replace by their sum and difference, and then the rows."""
    sums, columns = list[int](), list[tuple[Fraction, ...]]()
    for group in _paired(transposed(matrix)):
        sums += [len(columns)] * (len(group) - 1)
        columns += group
    return sums, _paired(transposed(tuple(columns)))


def _paired(lines: Matrix) -> list[Matrix]:
    """Neighbours that differ in signs alone become half their sum and half their difference."""
    groups, n = list[Matrix](), 0
    while n < len(lines):
        pairs = list(zip(lines[n], lines[min(n + 1, len(lines) - 1)], strict=True))
        halves = tuple((x + y) / 2 for x, y in pairs), tuple((x - y) / 2 for x, y in pairs)
        is_pair = all(abs(x) == abs(y) for x, y in pairs) and all(map(any, halves))
        groups.append(halves if is_pair else (lines[n],))
        n += len(groups[-1])
    return groups


def _dot(coefficients: Sequence[Fraction], values: Sequence[Val]) -> Val:
    terms = [(c, value) for c, value in zip(coefficients, values, strict=True) if c]
    (first, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if first == 1 else total * float(first)
    for c, value in rest:
        if abs(c) == 1:
            total = total + value if c == 1 else total - value
        else:
            total = value.fma(float(c), total)
    return total
