"""Arithmetic on shapes and strides.

Strides count elements. An axis of length 1 has stride 0, so that equal layouts compare equal.
An order lists the axes from the outermost in memory to the innermost.
"""

from collections.abc import Sequence
from typing import TypeAlias

Shape: TypeAlias = tuple[int, ...]
Strides: TypeAlias = tuple[int, ...]
Order: TypeAlias = tuple[int, ...]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1) if rank > 2 else row_major(rank)


def normalized(shape: Shape, strides: Sequence[int]) -> Strides:
    """Zeroes the strides that no access ever uses."""
    if 0 in shape:
        return (0,) * len(shape)
    return tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))


def dense_strides(shape: Shape, order: Order | None = None) -> Strides:
    """The strides of a tensor without gaps, row-major unless `order` says otherwise."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or row_major(len(shape))):
        strides[axis] = step
        step *= shape[axis]
    return normalized(shape, strides)


def order_of(strides: Strides) -> Order:
    """The memory order of `strides`. Axes of stride 0 keep their place."""
    moving = iter(moving_axes(strides))
    return tuple(next(moving) if stride else axis for axis, stride in enumerate(strides))


def moving_axes(strides: Strides) -> Order:
    """The axes whose stride is not 0, outermost first."""
    return tuple(sorted((a for a, s in enumerate(strides) if s), key=lambda a: -abs(strides[a])))


def reach(shape: Shape, strides: Strides) -> tuple[int, int]:
    """The offset of the lowest element, and of the one after the highest."""
    if 0 in shape:
        return 0, 0
    ends = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + 1


def is_dense(shape: Shape, strides: Strides) -> bool:
    """Whether the elements fill their memory, each once, in some order and direction."""
    return tuple(map(abs, strides)) == dense_strides(shape, order_of(strides))


def is_broadcast(shape: Shape, strides: Strides) -> bool:
    return any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))


def overlaps_itself(shape: Shape, strides: Strides) -> bool:
    """Whether two positions may share an address. Interleaved axes count as overlapping."""
    if 0 in shape:
        return False
    reach = 0
    for axis in reversed(moving_axes(strides)):
        if abs(strides[axis]) <= reach:
            return True
        reach += abs(strides[axis]) * (shape[axis] - 1)
    return is_broadcast(shape, strides)


def reshaped_strides(shape: Shape, strides: Strides, new_shape: Shape) -> Strides | None:
    """The strides that show the same memory in `new_shape`, or None if it takes a copy."""
    if 0 in shape:
        return (0,) * len(new_shape)
    old = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    result: list[int] = []
    left, step = 1, 0  # What remains of the run of old axes that is being handed out.
    for size in reversed(new_shape):
        while left % size:
            outer, outer_stride = old.pop()
            if left == 1:
                step = outer_stride
            elif outer_stride != left * step:
                return None
            left *= outer
        result.append(step)
        left, step = left // size, step * size
    return normalized(new_shape, result[::-1])
