"""Showing a task's tensors to a product in the product's own index space."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.kernels.calls import Call, Output, leading_strides
from plait.backends.cpu.kernels.direct import Nest, direct_schemes
from plait.backends.cpu.kernels.product import Choice, cheapest, product_calls
from plait.backends.cpu.kernels.stream import zero_calls
from plait.core.dtypes import BYTES, INT32, DType
from plait.core.layout import Order, Shape
from plait.graph.tasks import Fragment
from plait.graph.tensors import Tensor

# For each axis of a tensor: its first position, and the weight of each new axis in it.
Affine: TypeAlias = tuple[int, Mapping[int, int]]


def _reindexer(sizes: Shape, axes: Sequence[Affine]) -> Callable[[Tensor], Tensor]:
    """The change that makes each old coordinate its offset plus a weighted sum of new ones."""

    def change(tensor: Tensor) -> Tensor:
        strides, start = [0] * len(sizes), 0
        for stride, (offset, weights) in zip(tensor.strides, axes, strict=True):
            start += offset * stride
            for axis, weight in weights.items():
                strides[axis] += weight * stride
        return tensor.window(sizes, strides, start)

    return change


def _own_shape(sizes: Shape, axes: Sequence[Affine]) -> Shape:
    """`sizes`, with 1 for each axis that the tensor does not depend on."""
    used = {axis for _, weights in axes for axis in weights}
    return tuple(size if axis in used else 1 for axis, size in enumerate(sizes))


def reindexed(fragment: Fragment, sizes: Shape, axes: Sequence[Affine]) -> Fragment:
    shape = _own_shape(sizes, axes)
    return fragment.through(_reindexer(shape, axes), shape)


def reindexed_output(output: Output, sizes: Shape, axes: Sequence[Affine]) -> Output:
    shape = _own_shape(sizes, axes)
    return output.through(_reindexer(shape, axes), shape)


def memory_order(fragment: Fragment) -> Order:
    """The axes from outermost to innermost. Those that do not move come first."""
    strides = leading_strides(fragment)
    return tuple(sorted(range(len(strides)), key=lambda a: (strides[a] != 0, -abs(strides[a]))))


def output_order(output: Output, column: int) -> Order:
    """Like `memory_order`. Results that are only reduced are best visited along the columns."""
    order = memory_order(output.fragment)
    return order if output.fragment.stores else tuple(sorted(order, key=lambda a: a == column))


class Candidate(NamedTuple):
    """One way to do a product, with the tensors as its scheme indexes them.

    A product with an empty loop has no choice to make: its result, if it has one, is 0.
    """

    choice: Choice | None
    a: Fragment
    b: Fragment
    output: Output


def cheapest_calls(candidates: Iterable[Candidate]) -> list[Call]:
    choice, a, b, output = min(candidates, key=lambda c: c.choice.cycles if c.choice else 0)
    return (
        product_calls(choice, a, b, output)
        if choice
        else zero_calls(output, INT32 if a.dtype in BYTES else a.dtype)
    )


def direct_candidate(
    nest: Nest, a: Fragment, b: Fragment, output: Output, target: Target
) -> Candidate:
    return Candidate(
        None if 0 in nest.sizes else _best_direct(nest, target, a.dtype, b.is_fixed), a, b, output
    )


@functools.lru_cache(maxsize=256)
def _best_direct(nest: Nest, target: Target, dtype: DType, b_is_fixed: bool) -> Choice:
    return cheapest(direct_schemes(nest, target, dtype), b_is_fixed)
