"""Tiles: which positions a program has, and reading and writing tensors there."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from plait.backends.gpu.kernels.builder import Builder, Index, Val
from plait.backends.output import Parts
from plait.backends.rounding import from_bfloat16, rounded_to_odd, to_bfloat16
from plait.backends.symbols import dot, unflatten
from plait.backends.vmath import STEPS
from plait.core.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, HALVES, INT64, DType, in_memory
from plait.core.layout import Shape, ceil_div, round_up
from plait.graph.formula import Instruction
from plait.graph.tasks import Fragment
from plait.graph.tensors import Tensor


class FlatIndex(NamedTuple):
    """The position along several axes as one index, in row-major order."""

    axes: tuple[int, ...]
    sizes: Shape
    flat: Index

    def is_walked_by(self, strides: Sequence[int]) -> bool:
        """Whether an offset is `flat` times one stride, and so needs no division."""
        pairs = zip(self.axes, self.axes[1:], self.sizes[1:], strict=False)
        return all(strides[outer] == strides[inner] * size for outer, inner, size in pairs)


class Place(NamedTuple):
    """The indices of some axes. Its *limits* are conditions that hold inside the tensor."""

    indices: Mapping[int, Index]
    limits: tuple[Val, ...] = ()
    runs: tuple[FlatIndex, ...] = ()


@dataclass(frozen=True)
class Side:
    """Axes that are cut into blocks along one side of a tile.

    A flat side counts through all its axes as one. In any other side, a block stays within one
    line of the last axis, so the compiler can see that its positions are neighbours in memory.
    `is_fixed` makes a flat side's sizes constants of the kernel, which has the same effect.
    """

    axes: tuple[int, ...]
    sizes: Shape
    block: int = 1
    is_flat: bool = False
    is_fixed: bool = False
    is_whole: bool = False  # Whether the kernel may count on every block being full.

    @staticmethod
    def of(shape: Shape, axes: Iterable[int], *, is_flat: bool = False) -> Side:
        moving = tuple(axis for axis in axes if shape[axis] != 1)
        return Side(moving, tuple(shape[axis] for axis in moving), 1, is_flat and len(moving) > 1)

    @property
    def length(self) -> int:
        """The length of the line that is cut into blocks."""
        return math.prod(self.sizes if self.is_flat else self.sizes[-1:])

    @property
    def blocks(self) -> int:
        return math.prod(self.sizes) // self.length * ceil_div(self.length, self.block)

    def cut(self, least: int, most: int, overhead: float) -> Side:
        """The side with the cheapest block size, if each block costs `overhead` extra positions."""
        blocks = [1 << n for n in range(least.bit_length() - 1, max(most, least).bit_length())]
        best = min(blocks, key=lambda b: round_up(self.length, b) * (1 + overhead / b))
        return replace(self, block=best)

    def trusted(self) -> Side:
        """Drops the side's limit if all blocks are full. Other lengths then need another kernel."""
        return replace(self, is_whole=self.length % self.block == 0)

    def count(self, k: Builder) -> Index:
        return k.argument(self.blocks) if self.axes else 1

    def at(self, k: Builder, number: Index, axis: int = 0) -> Place:
        """The positions of block `number`, along `axis` of the tile."""
        k.fits(math.prod(self.sizes), self.blocks)
        counts = [*(() if self.is_flat else self.sizes[:-1]), ceil_div(self.length, self.block)]
        *index, along = unflatten(number, [k.argument(n, (self, a)) for a, n in enumerate(counts)])
        limits: tuple[Val, ...] = ()
        if self.block > 1:
            along = k.arange(self.block, axis) + along * self.block
            end = k.argument(self.length, self, aligned=not self.is_flat)
            limits = () if self.is_whole else (along < (self.length if self.is_fixed else end),)
        if not self.is_flat:
            return Place(dict(zip(self.axes, [*index, along], strict=False)), limits)
        sizes = [
            n if self.is_fixed else k.size(n, (self.axes, a)) for a, n in enumerate(self.sizes)
        ]
        indices = dict(zip(self.axes, unflatten(along, sizes), strict=True))
        return Place(indices, limits, (FlatIndex(self.axes, self.sizes, along),))


@dataclass(frozen=True)
class Site:
    """A tile of `shape`, with an index for each axis of a tensor. `part` picks a partial result."""

    shape: Shape
    index: Sequence[Index]
    limits: tuple[Val, ...]
    runs: tuple[FlatIndex, ...] = ()
    part: Index = 0

    @staticmethod
    def of(shape: Shape, rank: int, *places: Place) -> Site:
        index = {axis: i for place in places for axis, i in place.indices.items()}
        limits = tuple(limit for place in places for limit in place.limits)
        runs = tuple(run for place in places for run in place.runs)
        return Site(shape, [index.get(axis, 0) for axis in range(rank)], limits, runs)

    def limited(self, *limits: Val) -> Site:
        return replace(self, limits=(*self.limits, *limits))

    def moved(self, index: Sequence[Index], *limits: Val) -> Site:
        return replace(self.limited(*limits), index=index, runs=())

    def mask(self, shape: Shape | None = None) -> Val | None:
        """Where all limits hold, ignoring any that do not broadcast to `shape`. None means all."""
        shape, mask = self.shape if shape is None else shape, None
        for limit in sorted(self.limits, key=_breadth):
            if np.broadcast_shapes(limit.shape, shape) == shape:
                mask = limit if mask is None else mask & limit
        return mask

    def masked(self, x: Val, other: float) -> Val:
        """The whole tile, with `other` outside."""
        mask = self.mask()
        return (x if mask is None else mask.where(x, other)).broadcast(self.shape)


def _breadth(index: Index) -> tuple[bool, ...]:
    """A sort key: scalars come first, and then indices by the sides of a tile that they vary on."""
    return () if isinstance(index, int) else tuple(size > 1 for size in index.shape)


@dataclass(frozen=True)
class Shifted(Tensor):
    """Its first position lies `shift` elements after its pointer, perhaps outside its storage."""

    shift: int = 0


def _offset(k: Builder, site: Site, tensor: Tensor) -> Val:
    index, strides = list(site.index), list(tensor.strides)
    span = sum(abs(stride) * size for stride, size in zip(strides, tensor.shape, strict=True))
    for run in site.runs:
        if run.is_walked_by(strides):
            for axis in run.axes:
                index[axis] = run.flat if axis == run.axes[-1] else 0
    if isinstance(tensor, Parts):
        assert tensor.storage is not None
        span = tensor.storage.nbytes // tensor.dtype.itemsize
        index, strides = [site.part, *index], [tensor.part_stride, *strides]
    if isinstance(tensor, Shifted):
        index, strides, span = [1, *index], [tensor.shift, *strides], span + abs(tensor.shift)
    k.fits(span)
    # Tensors that are laid out alike share their offsets.
    sizes = [k.size(s, (tuple(strides), n), aligned=True) for n, s in enumerate(strides)]
    terms = sorted(zip(index, sizes, strict=True), key=lambda term: _breadth(term[0]))
    sides = itertools.groupby(terms, lambda term: _breadth(term[0]))
    return k.index(sum(dot(*zip(*side, strict=True)) for _, side in sides)).tile()


def load(k: Builder, site: Site, tensor: Tensor, *, whole: bool = False) -> Val:
    """With `whole`, the full tile with 0 outside. Otherwise a broadcast axis keeps length 1."""
    offset = _offset(k, site, tensor)
    if tensor.storage is None:
        k.fits(2 * tensor.offset, 2 * math.prod(tensor.shape))
        return offset.cast(INT64) + k.index(k.size(tensor.offset)).cast(INT64)
    offset = offset.broadcast(site.shape) if whole else offset
    mask = site.mask(offset.shape)
    guard = "" if mask is None else f", mask={mask}, other=0"
    text = f"tl.load({k.pointer(tensor)} + {offset}{guard})"
    value = k.value(text, in_memory(tensor.dtype), offset.shape, is_pure=False)
    return value.ne(0) if tensor.dtype == BOOL else value


def store(k: Builder, site: Site, tensor: Tensor, value: Val) -> None:
    offset, mask = _offset(k, site, tensor).broadcast(site.shape), site.mask()
    assert value.dtype == tensor.dtype
    assert tensor.storage is not None
    k.writes.add(tensor.storage)
    value = value.cast(in_memory(tensor.dtype))
    guard = "" if mask is None else f", mask={mask}"
    k.line(f"tl.store({k.pointer(tensor)} + {offset}, {value}{guard})")


def convert(x: Val, dtype: DType) -> Val:
    """Rounds to nearest, once. The interpreter's own bfloat16 conversions do not."""
    is_soft = x.k.chip.is_interpreted
    if x.dtype == dtype:
        return x
    if x.dtype in HALVES:
        x = from_bfloat16(x) if is_soft and x.dtype != FLOAT16 else x.cast(FLOAT32)
    if dtype not in HALVES:
        return x.cast(dtype)
    x = x if x.dtype == FLOAT32 else rounded_to_odd(x.cast(FLOAT64))
    return to_bfloat16(x).bits(dtype) if is_soft and dtype != FLOAT16 else x.cast(dtype)


def evaluate(k: Builder, site: Site, fragment: Fragment, given: Sequence[Val] = ()) -> list[Val]:
    """The fragment's results. `given` are its leading inputs."""

    def perform(step: Instruction, operands: list[Val]) -> Val:
        if step.op == "input":
            n = int(step.detail)
            return given[n] if n < len(given) else load(k, site, fragment.reads[n - len(given)])
        if step.op == "constant":
            return k.const(step.constant, step.dtype)
        if step.op == "cast":
            return convert(operands[0], step.dtype)
        if step.op == "bits":
            return operands[0].bits(step.dtype)
        result: Val = STEPS[step.op](*operands)
        return result

    return fragment.formula.replay(perform)


def read(k: Builder, site: Site, fragment: Fragment) -> Val:
    """An operand with the elementwise work before it. It is arbitrary outside the limits."""
    return evaluate(k, site, fragment)[0]
