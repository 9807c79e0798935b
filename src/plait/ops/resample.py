"""Operators that change the size of maps to a given one: resizing and adaptive pooling."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from plait.core import options
from plait.core.dtypes import INT32
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape, ceil_div
from plait.graph.call import call
from plait.graph.nodes import Gradients, Node, Recipe, Type, Value
from plait.graph.trace import record
from plait.graph.vocabulary import word
from plait.ops.checks import (
    Blend,
    PerAxis,
    Tensor,
    expect_shape,
    float_type,
    only,
    pulled_back,
    spatial_rank,
    type_of,
)
from plait.ops.pool import OnMaps

# Each axis has a table in its kernel, with an entry for every position.
LONGEST_AXIS = 1 << 20
_CUBIC_SLOPE = -0.75  # As in PyTorch and OpenCV.


class Mix(NamedTuple):
    """How one result position is made: a weighted sum of the input positions from `start` on."""

    start: int
    weights: tuple[float, ...]


# How positions are mixed: a rule's name, or the mixes of each axis themselves.
Kind: TypeAlias = str | tuple[tuple[Mix, ...], ...]


@functools.lru_cache(maxsize=64)
def tables(
    kind: Kind, old: Shape, new: Shape, adjoint: bool = False
) -> tuple[tuple[Mix, ...], ...]:
    """Along each axis, a mix for each new position or, as the adjoint, for each old one."""
    if adjoint:
        return tuple(map(_transposed, tables(kind, old, new), old))
    if not isinstance(kind, str):
        return kind
    axes = zip(old, new, strict=True)
    return tuple(tuple(_mix(kind, n, m, position) for position in range(m)) for n, m in axes)


def _transposed(table: Sequence[Mix], old: int) -> tuple[Mix, ...]:
    columns: list[dict[int, float]] = [{} for _ in range(old)]
    for position, (start, weights) in enumerate(table):
        for n, weight in enumerate(weights, start):
            columns[n][position] = weight
    spans = (range(min(column, default=0), max(column, default=-1) + 1) for column in columns)
    return tuple(
        Mix(span.start, tuple(column.get(n, 0.0) for n in span))
        for column, span in zip(columns, spans, strict=True)
    )


def _mix(kind: str, old: int, new: int, position: int) -> Mix:
    start = position * old // new
    if kind == "nearest":
        return Mix(start, (1.0,))
    if kind == "area":
        count = ceil_div((position + 1) * old, new) - start
        return Mix(start, (1 / count,) * count)
    if kind.endswith("corners"):
        source = Fraction(position * (old - 1), max(new - 1, 1))
    else:
        source = Fraction((2 * position + 1) * old - new, 2 * new)
    if kind.startswith("bicubic"):
        return _cubic_mix(source, old)
    start, share = divmod(min(max(source, Fraction()), Fraction(old - 1)), 1)
    return Mix(start, (float(1 - share), float(share)) if share else (1.0,))


def cubic_weight(distance: float, a: float) -> float:
    """Keys's kernel, whose slope at a distance of 1 is `a`."""
    if (d := abs(distance)) <= 1:
        return ((a + 2) * d - (a + 3)) * d * d + 1
    return a * (d - 1) * (d - 2) ** 2 if d < 2 else 0.0


def _cubic_mix(source: Fraction, old: int) -> Mix:
    """The four positions around `source`. One outside the map counts as the edge."""
    weights: dict[int, float] = defaultdict(float)
    for n in range(math.floor(source) - 1, math.floor(source) + 3):
        if weight := cubic_weight(float(n - source), _CUBIC_SLOPE):
            weights[min(max(n, 0), old - 1)] += weight
    return Mix(min(weights), tuple(weights.values()))


@dataclass(frozen=True)
class Resample(OnMaps):
    """A weighted sum along each spatial axis in turn, from size `old` to `new`; or its adjoint."""

    title: str
    kind: Kind
    old: Shape
    new: Shape
    adjoint: bool = False

    @property
    def name(self) -> str:
        return f"{self.title}_backward" if self.adjoint else self.title

    def infer(self, x: Value) -> Sequence[Type]:
        given, made = (self.new, self.old) if self.adjoint else (self.old, self.new)
        expect_shape(self.name, "dy", x, x.shape[:2] + given, "with as many axes as the input")
        return [Type(x.shape[:2] + made, float_type(self.name, x=x))]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(replace(self, adjoint=not self.adjoint), *grads)]


@dataclass(frozen=True)
class AdaptiveMaxPool(OnMaps):
    size: Shape
    propagate_nan: bool
    saved_state = ("argmax",)

    def infer(self, x: Value) -> Sequence[Type]:
        options.integer(self.name, "the size of a map", math.prod(x.shape[2:]), most=2**31 - 1)
        shape = x.shape[:2] + self.size
        return [Type(shape, float_type(self.name, x=x)), Type(shape, INT32)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(AdaptiveMaxPoolBackward(node.inputs[0].shape), only(grads), node.outputs[1])]


@dataclass(frozen=True)
class AdaptiveMaxPoolBackward(OnMaps):
    input_shape: Shape

    def infer(self, dy: Value, winners: Value) -> Sequence[Type]:
        return [Type(self.input_shape, dy.dtype)]


def _sizes(who: str, shape: Shape, size: Any) -> tuple[Shape, Shape]:
    new = options.integers(who, "size", size, spatial_rank(who, "the input", shape))
    if 0 in shape[2:] or max(*shape[2:], *new) > LONGEST_AXIS:
        raise InvalidArgument(
            f"{who}: the maps go from {shape[2:]} to {new}; each side must be from 1 to "
            f"{LONGEST_AXIS}"
        )
    return shape[2:], new


def _adjoint(title: str, kind: str, dy: Tensor, input_shape: Any) -> Resample:
    who = f"{title}_backward"
    shape, given = options.shape(who, "input_shape", input_shape), type_of(who, dy).shape
    if len(given) != len(shape) or given[:2] != shape[:2]:
        raise InvalidArgument(f"{who}: dy has shape {given}, which does not go with {shape}")
    return Resample(title, kind, *_sizes(who, shape, given[2:]), adjoint=True)


def _resize_kind(who: str, mode: Any, align_corners: Any) -> str:
    mode = options.choice(who, "mode", mode, ("nearest", "bilinear", "bicubic"))
    if options.flag(who, "align_corners", align_corners) and mode == "nearest":
        raise InvalidArgument(f"{who}: align_corners goes with mode 'bilinear' or 'bicubic'")
    return f"{mode} corners" if align_corners else mode


def resize(
    x: Tensor,
    size: PerAxis,
    *,
    mode: str = "nearest",
    align_corners: bool = False,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """Resizes each map, by its "nearest" element, or "bilinear" or "bicubic" along every axis."""
    kind = _resize_kind("resize", mode, align_corners)
    op = Resample("resize", kind, *_sizes("resize", type_of("resize", x).shape, size))
    return call(op, x, out=out, blend=blend)


@word
def resampled(x: Tensor, mixes: Sequence[Sequence[Any]]) -> Tensor:
    """`mixes` has, for each spatial axis, the `Mix` of each new position."""
    who = "resize"
    old, new = _sizes(who, type_of(who, x).shape, list(map(len, mixes)))

    def checked(start: Any, weights: Any, size: int) -> Mix:
        first = options.integer(who, "a position", start, 0, size - len(weights))
        return Mix(first, tuple(options.number(who, "a weight", w) for w in weights))

    axes = zip(mixes, old, strict=True)
    kind = tuple(
        tuple(checked(start, weights, size) for start, weights in own) for own, size in axes
    )
    return call(Resample(who, kind, old, new), x)


def resize_backward(
    dy: Tensor,
    input_shape: Sequence[int],
    *,
    mode: str = "nearest",
    align_corners: bool = False,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """The gradient of `resize`."""
    op = _adjoint("resize", _resize_kind("resize_backward", mode, align_corners), dy, input_shape)
    return call(op, dy, out=out, blend=blend)


def adaptive_avg_pool(
    x: Tensor, size: PerAxis, *, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """Averages windows that are placed so that the maps come out at `size`."""
    who = "adaptive_avg_pool"
    op = Resample(who, "area", *_sizes(who, type_of(who, x).shape, size))
    return call(op, x, out=out, blend=blend)


def adaptive_avg_pool_backward(
    dy: Tensor, input_shape: Sequence[int], *, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """The gradient of `adaptive_avg_pool`, and of `global_avg_pool`, which pools to size 1."""
    return call(_adjoint("adaptive_avg_pool", "area", dy, input_shape), dy, out=out, blend=blend)


def _adaptive_max(who: str, size: Any, propagate_nan: bool, x: Value) -> Value:
    return record(AdaptiveMaxPool(_sizes(who, x.shape, size)[1], propagate_nan), x)


def _adaptive_max_backward(who: str, propagate_nan: bool, dy: Value, x: Value) -> Sequence[Value]:
    return pulled_back(who, lambda x: _adaptive_max(who, dy.shape[2:], propagate_nan, x), dy, x)


def adaptive_max_pool(
    x: Tensor, size: PerAxis, *, propagate_nan: bool = True, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """The largest element of windows that are placed so that the maps come out at `size`."""
    who = "adaptive_max_pool"
    new = _sizes(who, type_of(who, x).shape, size)[1]
    flag = options.flag(who, "propagate_nan", propagate_nan)
    return call(Recipe(who, _adaptive_max, (new, flag), selects=True), x, out=out, blend=blend)


def adaptive_max_pool_backward(
    dy: Tensor, x: Tensor, *, propagate_nan: bool = True, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """The gradient of `adaptive_max_pool`, and of `global_max_pool`, which pools to size 1."""
    who = "adaptive_max_pool_backward"
    flag = options.flag(who, "propagate_nan", propagate_nan)
    recipe = Recipe(who, _adaptive_max_backward, (flag,), leading_input=1)
    return call(recipe, dy, x, out=out, blend=blend)


def global_max_pool(
    x: Tensor, *, propagate_nan: bool = True, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """The largest element of each map. The spatial axes stay, with size 1."""
    flag = options.flag("global_max_pool", "propagate_nan", propagate_nan)
    recipe = Recipe("global_max_pool", _adaptive_max, (1, flag), selects=True)
    return call(recipe, x, out=out, blend=blend)
