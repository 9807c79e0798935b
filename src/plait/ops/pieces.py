"""Taking tensors apart and putting them together: slices, concatenation and swaps."""

import builtins
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from plait.core import options
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape, with_size
from plait.graph import views
from plait.graph.call import call, call_all, places
from plait.graph.kinds import Composite
from plait.graph.nodes import Gradients, Node, Recipe, Type, Value
from plait.graph.trace import record
from plait.graph.views import Assemble, Box, Slice
from plait.ops.checks import (
    Blend,
    Tensor,
    expect_shape,
    type_of,
)


def _selection(who: str, shape: Shape, index: Any) -> tuple[Box, Shape]:
    """The box that a NumPy basic index takes, and the shape of the indexed result."""
    items = list(index) if isinstance(index, tuple) else [index]
    dots = [n for n, item in enumerate(items) if item is Ellipsis]
    missing = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or len(dots) > 1:
        raise InvalidArgument(f"{who}: the index {index!r} has too many entries for shape {shape}")
    at = dots[0] if dots else len(items)
    items[at : at + 1] = [builtins.slice(None)] * missing
    box, result = list[range](), list[int]()
    for item in items:
        if item is None:
            result.append(1)
            continue
        axis = range(shape[len(box)])
        try:
            taken = axis[item if isinstance(item, builtins.slice) else operator.index(item)]
        except (IndexError, TypeError, ValueError):
            taken = None
        if taken is None or isinstance(item, bool):
            raise InvalidArgument(
                f"{who}: {item!r} does not index axis {len(box)} of {shape}; use a slice, or an "
                "integer within the axis"
            )
        if isinstance(taken, range):
            result.append(len(taken))
        box.append(taken if isinstance(taken, range) else range(taken, taken + 1))
    return tuple(box), tuple(result)


def _slice(who: str, box: Box, shape: Shape, x: Value) -> Value:
    return views.reshape(x if box == views.whole(x.shape) else record(Slice(box), x), shape)


def _slice_backward(who: str, whole: Shape, box: Box, shape: Shape, dy: Value) -> Value:
    expect_shape(who, "dy", dy, shape, f"which is what the index takes from {whole}")
    return views.embed(views.reshape(dy, tuple(map(len, box))), whole, box, 0)


def slice(x: Tensor, index: Any, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """x[index], for integers, slices with any step, None and the ellipsis."""
    recipe = Recipe("slice", _slice, _selection("slice", type_of("slice", x).shape, index))
    return call(recipe, x, out=out, blend=blend)


def slice_backward(
    dy: Tensor, input_shape: Sequence[int], index: Any, *, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """Zeros of `input_shape`, with dy at `index`."""
    who = "slice_backward"
    shape = options.shape(who, "input_shape", input_shape)
    recipe = Recipe(who, _slice_backward, (shape, *_selection(who, shape, index)))
    return call(recipe, dy, out=out, blend=blend)


def _boxes(shape: Shape, axis: int, sizes: Sequence[int]) -> tuple[Box, ...]:
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(views.along(shape, axis, range(*end)) for end in ends)


def _concat(who: str, axis: int, *parts: Value) -> Value:
    first = parts[0]
    for n, part in enumerate(parts):
        fits = part.ndim == first.ndim and all(
            part.shape[a] == first.shape[a] for a in views.other_axes(first.ndim, [axis])
        )
        if not fits or part.dtype != first.dtype:
            raise InvalidArgument(
                f"{who}: tensor {n} is {part.dtype} {part.shape} and tensor 0 is {first.dtype} "
                f"{first.shape}; they may differ only along axis {axis}"
            )
    return end_to_end(parts, axis)


def end_to_end(parts: Sequence[Value], axis: int) -> Value:
    sizes = [part.shape[axis] for part in parts]
    shape = with_size(parts[0].shape, axis, sum(sizes))
    return record(Assemble(shape, _boxes(shape, axis, sizes)), *parts)


def concat(
    tensors: Sequence[Tensor], *, axis: int = 1, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """Joins tensors along the channels, or along `axis`."""
    if not isinstance(tensors, tuple | list) or not tensors:
        raise InvalidArgument("concat: tensors must be a list or tuple of at least one tensor")
    checked = options.axis_numbers("concat", [axis], len(type_of("concat", tensors[0]).shape))
    return call(Recipe("concat", _concat, checked), *tensors, out=out, blend=blend)


@dataclass(frozen=True)
class Split(Composite):
    """Slices that cover their input, so that their gradients are joined rather than added."""

    boxes: tuple[Box, ...]

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(tuple(map(len, box)), x.dtype) for box in self.boxes]

    def expand(self, x: Value) -> Sequence[Value]:
        return [record(Slice(box), x) for box in self.boxes]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        pairs = zip(node.outputs, grads, strict=True)
        pieces = [views.full(y.shape, 0, y.dtype) if grad is None else grad for y, grad in pairs]
        return [record(Assemble(node.inputs[0].shape, self.boxes), *pieces)]


def split(
    x: Tensor,
    parts: int | Sequence[int],
    *,
    axis: int = 1,
    out: Sequence[Tensor] | None = None,
    blend: Blend = None,
) -> tuple[Tensor, ...]:
    """Cuts the channels, or `axis`, into the given sizes or into `parts` pieces.

    With a number of `parts`, each has C // parts channels, and the last also has the remainder.
    """
    shape = type_of("split", x).shape
    (axis,) = options.axis_numbers("split", [axis], len(shape))
    if isinstance(parts, tuple | list):
        sizes = [options.integer("split", "a size", size, 0) for size in parts]
        if sum(sizes) != shape[axis] or not sizes:
            raise InvalidArgument(f"split: sizes {sizes} must add up to axis {axis} of {shape}")
    else:
        count = options.integer("split", "parts", parts, most=shape[axis])
        sizes = [shape[axis] // count] * count
        sizes[-1] += shape[axis] % count
    into = places("split", out, [blend] * len(sizes))
    return tuple(call_all(Split(_boxes(shape, axis, sizes)), [x], into))


def _swap(who: str, from_a: range, from_b: range, a: Value, b: Value) -> Sequence[Value]:
    if a.type != b.type:
        raise InvalidArgument(
            f"{who}: a is {a.dtype} {a.shape} and b is {b.dtype} {b.shape}; they must be alike"
        )

    def mixed(kept: Value, replaced: range, other: Value, taken: range) -> Value:
        box = views.along(kept.shape, 0, replaced)
        rest = list(views.complement(kept.shape, box))
        new = record(Slice(views.along(kept.shape, 0, taken)), other)
        old = [record(Slice(part), kept) for part in rest]
        return record(Assemble(kept.shape, (box, *rest)), new, *old)

    return mixed(a, from_a, b, from_b), mixed(b, from_b, a, from_a)


def swap(
    a: Tensor,
    b: Tensor,
    *,
    every: int | None = None,
    start: int = 0,
    halves: tuple[str, str] | None = None,
    out: Sequence[Tensor] | None = None,
    blend: Blend = None,
) -> tuple[Tensor, ...]:
    """Both batches with some samples exchanged. It is its own adjoint.

    Either sample `start` and each `every`-th after it change places, or `halves` names a's half
    and b's, each "first" or "second". In an odd batch the middle sample belongs to neither half.
    """
    shape = type_of("swap", a).shape
    if not shape or (every is None) == (halves is None):
        raise InvalidArgument("swap: it takes two batches, and either every or halves")
    count = shape[0]
    if halves is None:
        first = options.integer("swap", "start", start, 0)
        samples = [range(first, count, options.integer("swap", "every", every))] * 2
    elif (
        not isinstance(halves, tuple | list)
        or len(halves) != 2
        or options.integer("swap", "start", start, 0)
    ):
        raise InvalidArgument(f"swap: halves is {halves!r}; it must be a pair, and takes no start")
    else:
        named = {"first": range(count // 2), "second": range(count - count // 2, count)}
        samples = [named[options.choice("swap", "a half", half, named)] for half in halves]
    recipe = Recipe("swap", _swap, tuple(samples))
    return tuple(call_all(recipe, (a, b), places("swap", out, [blend] * 2)))
