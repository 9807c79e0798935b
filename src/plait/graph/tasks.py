"""Fused work, as a back end receives it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from plait.core.dtypes import DType
from plait.core.layout import Order, Shape, Strides, channels_last, dense_strides
from plait.graph.formula import Formula
from plait.graph.kinds import Anchor, Host, Reducer
from plait.graph.tensors import Tensor


@dataclass(frozen=True)
class Fragment:
    """A formula at every position of `shape`, which is also the shape of all its tensors.

    The formula's inputs are the results of the anchor or reduction before it, if any, and then
    `reads`. Its first results go to `stores`, and the rest to the anchor or reduction after it.
    At each position it reads everything before it stores anything.
    """

    shape: Shape
    formula: Formula
    reads: tuple[Tensor, ...]
    stores: tuple[Tensor, ...] = ()

    @property
    def dtype(self) -> DType:
        return self.formula.dtype

    @property
    def is_fixed(self) -> bool:
        """Whether it reads nothing that changes from run to run."""
        return all(t.storage is None or t.storage.is_fixed for t in self.reads)

    def through(self, change: Callable[[Tensor], Tensor], shape: Shape | None = None) -> Fragment:
        """The same work on changed tensors."""
        reads, stores = tuple(map(change, self.reads)), tuple(map(change, self.stores))
        return Fragment(self.shape if shape is None else shape, self.formula, reads, stores)


@dataclass(frozen=True)
class Reduction:
    """How an epilogue's unstored results are reduced. `finish` then takes the reduced values."""

    reducers: tuple[Reducer, ...]
    axes: tuple[int, ...]
    finish: Fragment


@dataclass(frozen=True)
class Chain:
    """Tasks that run slab by slab, each on what the one before has left in cache. See `chains`.

    Every fragment's positions, in memory order, are seen as (outer, middle, inner).
    """

    outer: int
    inner: int
    before: tuple[FusedTask, ...]  # The tasks before the one that has this chain.


@dataclass(frozen=True)
class FusedTask:
    """One anchor, or none, with the elementwise work before and after it.

    Each of the `operands`, also called prologues, computes one input of the anchor. The `epilogue`
    takes the anchor's results. For a host operator, the operands only read. For that, and for an
    anchor that takes no epilogue, the epilogue only names the stores.
    """

    op: Anchor | Host | None
    operands: tuple[Fragment, ...]
    epilogue: Fragment
    reduction: Reduction | None
    labels: tuple[str, ...]
    is_fixed: bool = False  # Whether it needs to run only when state has changed.
    types: tuple[DType, ...] = ()  # Of the anchor's results.
    layer: str | None = None  # The layer of its anchor, or else of its last node that has one.
    chain: Chain | None = None
    flops: int = 0  # Of its anchor, by the plain algorithm.

    def fragments(self) -> Iterator[Fragment]:
        """In the order in which they run."""
        for task in self.chain.before if self.chain else ():
            yield from task.fragments()
        yield from self.operands
        yield self.epilogue
        if self.reduction:
            yield self.reduction.finish

    @property
    def reads(self) -> list[Tensor]:
        return [tensor for fragment in self.fragments() for tensor in fragment.reads]

    @property
    def stores(self) -> list[Tensor]:
        return [tensor for fragment in self.fragments() for tensor in fragment.stores]

    def through(self, change: Callable[[Tensor], Tensor]) -> FusedTask:
        reduction = self.reduction
        if reduction:
            reduction = replace(reduction, finish=reduction.finish.through(change))
        operands = tuple(operand.through(change) for operand in self.operands)
        epilogue = self.epilogue.through(change)
        return replace(self, operands=operands, epilogue=epilogue, reduction=reduction)


def memory_order(fragment: Fragment) -> Order:
    """The axes from outermost to innermost. Axes of stride 0 come first."""
    strides = leading_strides(fragment)
    return tuple(sorted(range(len(strides)), key=lambda a: (strides[a] != 0, -abs(strides[a]))))


def leading_strides(fragment: Fragment) -> Strides:
    """The strides of the tensor whose memory order a loop over the fragment should follow."""
    streamed = (t.strides for t in (*fragment.stores, *fragment.reads) if t.is_streamed)
    rank = len(fragment.shape)
    return next(streamed, None) or dense_strides(fragment.shape, channels_last(rank))
