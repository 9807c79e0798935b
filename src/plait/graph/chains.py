"""Chaining a reduction to the tasks that use its result, so that memory is read only once.

Layer norm is two tasks: the statistics of every row, and then a pass that normalises. No row needs
another, so one work item can do both for a few rows, which then stay in cache. Such an independent
part of the work is a *slab*.

To find slabs, the positions of each task are taken in memory order, and seen as three axes:
(outer, middle, inner). A slab has one outer and one inner position, and all middle ones. For
softmax over the channels of row-major images, those are the images, the channels and the pixels.
The chain's last task may also reduce *across* all slabs, as the gradient of a norm's scale does.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from plait.core.layout import Order, Shape, ceil_div, reach, reshaped_strides
from plait.graph.tasks import Chain, Fragment, FusedTask, memory_order
from plait.graph.tensors import Storage, Tensor

# Neighbouring inner positions that are worked on together, so that cache lines are used up.
INNER_BLOCK = 64
# The elements of a block of slabs that is never too much for one item.
_SMALL = 1 << 16
# On the CPU and on a GPU: the elements of the largest block, and the fewest blocks of that size.
_LARGEST, _FEWEST = (1 << 20, 1 << 15), (8, 128)
# With no outer axis, a shorter inner one is a tensor's channels, which make too few blocks.
_LONG_INNER = 256
# A reduction of this many rows gains even by itself, since its finish needs no call of its own.
_MANY_ROWS = 64
_MOST_TASKS = 12


@dataclass(frozen=True)
class Sections:
    """A fragment's axes in memory order, split so that each lies in one of the three sections."""

    order: Order
    outer: Shape
    middle: Shape
    inner: Shape

    @staticmethod
    def of(shape: Shape, order: Order, outer: int, inner: int) -> Sections | None:
        if not (first := _peeled([shape[axis] for axis in order if shape[axis] > 1], outer)):
            return None
        last = _peeled(first[1][::-1], inner)
        return last and Sections(order, first[0], last[1][::-1], last[0][::-1])

    @property
    def shape(self) -> Shape:
        return self.outer + self.middle + self.inner

    def show(self, tensor: Tensor) -> Tensor:
        shape, strides = (
            tuple(own[a] for a in self.order) for own in (tensor.shape, tensor.strides)
        )
        split = reshaped_strides(shape, strides, self.shape)
        assert split is not None
        return tensor.window(self.shape, split)

    def slab_step(self, tensor: Tensor) -> int | None:
        """The stride of the outer axis, if no two of the tensor's slabs share an address."""
        outer, inner = math.prod(self.outer), math.prod(self.inner)
        found = reshaped_strides(
            self.shape, self.show(tensor).strides, (outer, *self.middle, inner)
        )
        if found is None or min(found) < 0 or found[-1] != (inner > 1):
            return None
        is_apart = outer == 1 or reach((*self.middle, inner), found[1:])[1] <= found[0]
        return found[0] if is_apart and not any(stride % inner for stride in found[1:-1]) else None


def _peeled(sizes: Sequence[int], count: int) -> tuple[Shape, Shape] | None:
    """The leading axes whose sizes multiply to `count`, and the rest. One axis may be split."""
    taken, rest = list[int](), list(sizes)
    while count > 1:
        if not rest or (count % rest[0] and rest[0] % count):
            return None
        taken.append(size := min(count, rest[0]))
        rest[:1], count = [rest[0] // size] * (size < rest[0]), count // size
    return tuple(taken), tuple(rest)


def _ends(task: FusedTask, *, reduced: bool) -> tuple[int, int]:
    """The positions along the leading axes that are `reduced` or not, and along the trailing."""
    assert task.reduction is not None
    shape, axes = task.epilogue.shape, task.reduction.axes
    order = [axis for axis in memory_order(task.epilogue) if shape[axis] > 1]
    first, last = (takewhile(lambda a: (a in axes) == reduced, way) for way in (order, order[::-1]))
    return math.prod(shape[axis] for axis in first), math.prod(shape[axis] for axis in last)


def crosses(task: FusedTask, outer: int, inner: int) -> bool:
    """Whether the task reduces across all slabs."""
    if task.reduction is None:
        return False
    leading, trailing = _ends(task, reduced=True)
    return leading % outer == trailing % inner == 0


def passes(task: FusedTask, outer: int, inner: int) -> Iterator[tuple[Fragment, Sections | None]]:
    """The task's fragments that run on each slab."""
    order = memory_order(task.epilogue)
    yield task.epilogue, Sections.of(task.epilogue.shape, order, outer, inner)
    if (reduction := task.reduction) and not crosses(task, outer, inner):
        kept = [axis for axis in range(len(order)) if axis not in reduction.axes]
        order = tuple(kept.index(axis) for axis in order if axis in kept)
        yield reduction.finish, Sections.of(reduction.finish.shape, order, outer, inner)


def _are_independent(tasks: Sequence[FusedTask], outer: int, inner: int) -> bool:
    """Whether all that one pass writes and another touches belongs to the same slab in both."""
    uses: dict[Storage | None, list[tuple[Fragment, Sections, Tensor]]] = defaultdict(list)
    written = set[Storage | None]()
    for fragment, sections in (one for task in tasks for one in passes(task, outer, inner)):
        if sections is None:
            return False
        written.update(tensor.storage for tensor in fragment.stores)
        for tensor in fragment.reads + fragment.stores:
            uses[tensor.storage].append((fragment, sections, tensor))
    for own in (uses[storage] for storage in written):
        if any(fragment is not own[0][0] for fragment, _, _ in own):
            ways = {(cut.slab_step(t), t.offset, t.dtype.itemsize) for _, cut, t in own}
            if len(ways) > 1 or ways.pop()[0] is None:
                return False
    return True


def _is_balanced(tasks: Sequence[FusedTask], outer: int, inner: int, on_a_gpu: bool) -> bool:
    blocks = outer * ceil_div(inner, INNER_BLOCK)
    size = max(math.prod(task.epilogue.shape) for task in tasks) // blocks
    if outer == 1 and inner < _LONG_INNER:
        return False
    is_plenty = size <= _LARGEST[on_a_gpu] and blocks >= _FEWEST[on_a_gpu]
    return is_plenty or size <= _SMALL >> 4 * on_a_gpu


def _longest(tasks: Sequence[FusedTask], on_a_gpu: bool) -> tuple[int, int, int]:
    """How many of the leading tasks can be chained, and with which outer and inner sizes."""
    found, outer, inner = (0, 0, 0), 0, 0
    written = set[Storage | None]()
    for count, task in enumerate(tasks, 1):
        is_fed = (
            any(t.storage in written for t in task.epilogue.reads) if written else task.reduction
        )
        if task.op or task.is_fixed or not is_fed or 0 in task.epilogue.shape:
            break
        is_last = count > 1 and crosses(task, outer, inner)
        if task.reduction and not is_last:
            leading, trailing = _ends(task, reduced=False)
            if leading < math.prod(task.epilogue.shape):
                outer, inner = math.gcd(outer, leading), math.gcd(inner, trailing)
            elif count == 1:  # It reduces axes of length 1, which suits any slabs but finds none.
                break
        if not (
            _is_balanced(tasks[:count], outer, inner, on_a_gpu)
            and _are_independent(tasks[:count], outer, inner)
        ):
            break
        if count > 1 or (inner == 1 and outer >= _MANY_ROWS):
            found = count, outer, inner
        if is_last:
            break
        written.update(t.storage for t in task.stores)
    return found


def chained(tasks: Sequence[FusedTask], on_a_gpu: bool) -> list[FusedTask]:
    """The tasks, with each chain as its last task."""
    result, start = list[FusedTask](), 0
    while start < len(tasks):
        count, outer, inner = _longest(tasks[start : start + _MOST_TASKS], on_a_gpu)
        own = tasks[start : start + max(count, 1)]
        result.append(linked(own, outer, inner) if count else own[0])
        start += len(own)
    return result


def linked(tasks: Sequence[FusedTask], outer: int, inner: int) -> FusedTask:
    labels = tuple(dict.fromkeys(label for task in tasks for label in task.labels))
    return replace(tasks[-1], labels=labels, chain=Chain(outer, inner, tuple(tasks[:-1])))
