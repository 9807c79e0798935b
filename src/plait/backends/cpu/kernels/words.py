"""Arranging an operand's elements so that the terms of each word lie side by side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.multipliers import multiplier_for
from plait.backends.cpu.jit.pointers import Lanes, Ptr
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels.access import Site, Source
from plait.backends.cpu.kernels.boxes import Box, positions, vectors
from plait.backends.symbols import is_constant, minimum
from plait.core.dtypes import DType
from plait.graph.tasks import Fragment


def factors(operands: Sequence[Fragment], target: Target) -> Sequence[Fragment]:
    """A product's operands arrive widened. That is undone if the target can multiply them all."""
    narrow = [replace(operand, formula=operand.formula.narrowed()) for operand in operands]
    dtype, *others = {operand.dtype for operand in narrow}
    return narrow if not others and multiplier_for(target, dtype).terms > 1 else operands


def transposed(rows: Sequence[Val]) -> list[Val]:
    """A square of vectors, mirrored about its diagonal."""
    square, width = list(rows), len(rows)
    for gap in (1 << n for n in range((width - 1).bit_length())):
        low = [width + n - gap if n & gap else n for n in range(width)]
        for row in (n for n in range(width) if not n & gap):
            a, b = square[row], square[row + gap]
            square[row], square[row + gap] = a.shuffle(low, b), a.shuffle([n + gap for n in low], b)
    return square


def sweep_turned(
    k: Builder,
    box: Box,
    order: Sequence[int],
    along: int,
    dtype: DType,
    load: Callable[[Site], Val],
    place: Callable[[Sequence[Index]], Ptr],
) -> None:
    """Copies a box square by square. It loads vectors `along` one axis, and stores whole ones along
    the last axis of `order`."""
    (*outer, axis), width = order, k.target.lanes(dtype)
    square, row = k.scratch(width * width, dtype), Lanes.full(width)
    with positions(k, box, [a for a in outer if a != along]) as index:

        def moved(first: Index, second: Index) -> list[Index]:
            return [{axis: first, along: second}.get(a, i) for a, i in enumerate(index)]

        with box[axis].chunks(k, width) as chunk:

            def turn(start: Index, lanes: Lanes) -> None:
                with k.loop(chunk.count) as n:
                    (square + n * width).store(
                        load(Site(moved(chunk.start + n, start), along, lanes))
                    )
                turned = transposed([(square + n * width).load(row) for n in range(width)])
                # Rows past the end land on the last one, which is written after them.
                for n in reversed(range(width)):
                    place(moved(chunk.start, start + minimum(lanes.active - 1, n))).store(turned[n])

            vectors(k, box[along], width, turn)


def interleaved(vectors: Sequence[Val]) -> Val:
    """The first lane of each vector, then the second of each, and so on."""
    if len(vectors) == 1:
        return vectors[0]
    even, odd = interleaved(vectors[::2]), interleaved(vectors[1::2])
    return even.shuffle([n // 2 + n % 2 * even.lanes for n in range(2 * even.lanes)], odd)


def terms_at(
    k: Builder, source: Source, site: Site, count: int, axis: int, gap: int, left: Index | None
) -> Val:
    """For each of the site's positions, `count` terms that lie `gap` apart along `axis`.

    If the last word may be short, `left` is the number of terms from the site's first on. The
    missing ones are then 0.
    """
    if count == 1:
        return source.load(k, site)
    if site.axis == axis and site.step == count * gap:
        active = site.lanes.active * count
        lanes = Lanes(site.lanes.width * count, active if left is None else minimum(active, left))
        terms = source.load(k, replace(site, lanes=lanes, step=gap))
        return terms if left is None or lanes.is_full else lanes.mask(k).where(terms, 0)

    def term(n: int) -> Val:
        real = n if left is None else minimum(left - 1, n)
        index = [i + real * gap if a == axis else i for a, i in enumerate(site.index)]
        value = source.load(k, site.moved(index))
        return value if is_constant(real, n) else k.index(real).eq(n).where(value, 0)

    return interleaved([term(n) for n in range(count)])
