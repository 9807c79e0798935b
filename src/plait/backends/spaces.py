"""Viewing a task's tensors with one axis for each loop of a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from plait.core.layout import Shape
from plait.graph.tensors import Tensor

# For each axis of a tensor: its first position, and the weight of each new axis in it.
Affine: TypeAlias = tuple[int, Mapping[int, int]]

Change: TypeAlias = Callable[[Tensor], Tensor]


def reindexer(sizes: Shape, axes: Sequence[Affine]) -> Change:
    """The change that makes each old coordinate its offset plus a weighted sum of new ones."""

    def change(tensor: Tensor) -> Tensor:
        strides, start = [0] * len(sizes), 0
        for stride, (offset, weights) in zip(tensor.strides, axes, strict=True):
            start += offset * stride
            for axis, weight in weights.items():
                strides[axis] += weight * stride
        return tensor.window(sizes, strides, start)

    return change


def reindexing(sizes: Shape, axes: Sequence[Affine]) -> tuple[Change, Shape]:
    """The arguments of `through` for new axes of these sizes. One that `axes` omits gets size 1."""
    used = {axis for _, weights in axes for axis in weights}
    shape = tuple(size if axis in used else 1 for axis, size in enumerate(sizes))
    return reindexer(shape, axes), shape


def joinable_runs(tensors: Sequence[Tensor], shape: Shape, axes: Sequence[int]) -> list[list[int]]:
    """`axes`, grouped into runs that could be one axis, with one stride, in every tensor."""
    runs: list[list[int]] = []
    for axis in axes:
        if runs and all(t.strides[runs[-1][-1]] == t.strides[axis] * shape[axis] for t in tensors):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def joining(shape: Shape, runs: Sequence[Sequence[int]]) -> tuple[Shape, Change]:
    """The shape with one axis for each run, and the change that gives a tensor that shape."""
    new = tuple(math.prod(shape[axis] for axis in run) for run in runs) or (1,)
    return new, lambda tensor: tensor.window(new, [tensor.strides[run[-1]] for run in runs] or [0])
