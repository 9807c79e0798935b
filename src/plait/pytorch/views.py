"""Views. Each is a few *lenses*, which can show a tensor and write a changed view back into it."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from plait import ops
from plait.core.dtypes import FLOATS
from plait.core.errors import Unsupported
from plait.core.layout import with_size
from plait.ops.checks import Tensor
from plait.pytorch.symints import as_size
from plait.pytorch.table import along, axis_of, counting, counting_along, rule, with_gradient_of


class ViewLens(ABC):
    @abstractmethod
    def show(self, x: Tensor) -> Tensor: ...

    def store(self, x: Tensor, shown: Tensor) -> Tensor:
        """x, changed so that it shows as `shown`."""
        raise Unsupported("it writes to a view whose elements may overlap")


Lenses: TypeAlias = tuple[ViewLens, ...]


@dataclass
class _Reshaped(ViewLens):
    shape: Sequence[Any]

    def show(self, x: Tensor) -> Tensor:
        return ops.reshape(x, tuple(self.shape))

    def store(self, x: Tensor, shown: Tensor) -> Tensor:
        return ops.reshape(shown, x.shape)


@dataclass
class _Permuted(ViewLens):
    axes: Sequence[int]

    def show(self, x: Tensor) -> Tensor:
        return ops.transpose(x, tuple(self.axes))

    def store(self, x: Tensor, shown: Tensor) -> Tensor:
        return ops.transpose(shown, np.argsort(self.axes).tolist())


@dataclass
class _Sliced(ViewLens):
    axis: int
    start: Any
    stop: Any
    step: Any = 1

    def show(self, x: Tensor) -> Tensor:
        return along(x, self.axis, slice(self.start, self.stop, self.step))

    def store(self, x: Tensor, shown: Tensor) -> Tensor:
        axis, count = self.axis, shown.shape[self.axis]
        before = along(x, axis, slice(self.start or 0))
        if self.stop is None and self.step == 1 and not self.start:
            return shown
        if self.step == 1:
            after = along(x, axis, slice(before.shape[axis] + count, None))
            return ops.concat([before, shown, after], axis=axis)
        places = counting_along(x, axis) - before.shape[axis]
        is_shown = (places >= 0) & (places < count * self.step) & (places % self.step == 0)
        sources = ops.where(is_shown, places // self.step, 0).reshape(-1)
        return ops.where(is_shown, ops.take(shown, sources, axis=axis), x)


@dataclass
class _Expanded(ViewLens):
    shape: Sequence[Any]

    def show(self, x: Tensor) -> Tensor:
        return ops.broadcast_to(x, tuple(self.shape))

    def store(self, x: Tensor, shown: Tensor) -> Tensor:
        if math.prod(self.shape) != math.prod(x.shape):
            return super().store(x, shown)
        return ops.reshape(shown, x.shape)


@dataclass
class _Unfolded(ViewLens):
    axis: int
    size: int
    step: int

    def show(self, x: Tensor) -> Tensor:
        axis, rank = self.axis, len(x.shape)
        count = (x.shape[axis] - self.size) // self.step + 1
        if self.size == self.step:
            covered = along(x, axis, slice(count * self.size))
            y = covered.reshape(*x.shape[:axis], count, self.size, *x.shape[axis + 1 :])
        else:
            y = ops.take(x, counting(count)[:, None] * self.step + counting(self.size), axis=axis)
        return y.transpose(*range(axis + 1), *range(axis + 2, rank + 1), axis + 1)


@dataclass
class _Diagonal(ViewLens):
    """Of the last two axes."""

    offset: int

    def show(self, x: Tensor) -> Tensor:
        square = x[..., max(-self.offset, 0) :, max(self.offset, 0) :]
        rows, columns = square.shape[-2:]
        flat = square.reshape(*x.shape[:-2], rows * columns)
        return flat[..., :: columns + 1][..., : min(rows, columns)]


class Detached(ViewLens):
    def show(self, x: Tensor) -> Tensor:
        return ops.stop_gradient(x)

    def store(self, x: Tensor, shown: Tensor) -> Tensor:
        """A write that autograd does not see leaves the gradient's path as it was."""
        return with_gradient_of(shown, x) if x.dtype in FLOATS else shown


@rule("alias", "contiguous", "resolve_conj", "resolve_neg", kind="viewing")
def _alias(x: Tensor) -> Lenses:
    return ()


@rule(kind="viewing")
def _detach(x: Tensor) -> Lenses:
    return (Detached(),)


@rule("view", "_unsafe_view", "reshape", kind="viewing")
def _view(x: Tensor, size: Any = None, shape: Any = None) -> Lenses:
    if size is None and shape is None:
        raise Unsupported("as another type")
    return (_Reshaped(shape if size is None else size),)


@rule("flatten", "ravel", kind="viewing")
def _flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Lenses:
    first, end = axis_of(start_dim, x), axis_of(end_dim, x) + 1
    return (_Reshaped([*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:]]),)


@rule(kind="viewing")
def _reshape_as(x: Tensor, other: Any) -> Lenses:
    return (_Reshaped(list(map(as_size, other.shape))),)


@rule(kind="viewing")
def _squeeze(x: Tensor, dim: Any = None) -> Lenses:
    given = range(len(x.shape)) if dim is None else dim if isinstance(dim, list) else [dim]
    axes = {axis_of(own, x) for own in given}
    return (_Reshaped([n for axis, n in enumerate(x.shape) if axis not in axes or n != 1]),)


@rule(kind="viewing")
def _unsqueeze(x: Tensor, dim: int) -> Lenses:
    axis = dim % (len(x.shape) + 1)
    return (_Reshaped([*x.shape[:axis], 1, *x.shape[axis:]]),)


@rule(kind="viewing")
def _permute(x: Tensor, dims: Sequence[int]) -> Lenses:
    return (_Permuted([axis_of(dim, x) for dim in dims]),)


@rule("transpose", "t", kind="viewing")
def _transpose(x: Tensor, dim0: int = 0, dim1: int = -1) -> Lenses:
    a, b = axis_of(dim0, x), axis_of(dim1, x)
    return (_Permuted([{a: b, b: a}.get(axis, axis) for axis in range(len(x.shape))]),)


@rule(kind="viewing")
def _expand(x: Tensor, size: Sequence[Any]) -> Lenses:
    own = [1] * (len(size) - len(x.shape)) + list(x.shape)
    pairs = zip(own, size, strict=True)
    return (_Expanded([old if isinstance(new, int) and new < 0 else new for old, new in pairs]),)


@rule(kind="viewing")
def _slice(x: Tensor, dim: int, start: Any, end: Any, step: Any) -> Lenses:
    is_open = end is None or (isinstance(end, int) and end >= 2**62)
    return (_Sliced(axis_of(dim, x), start, None if is_open else end, step),)


@rule(kind="viewing")
def _select(x: Tensor, dim: int, index: Any) -> Lenses:
    axis = axis_of(dim, x)
    rest = [*x.shape[:axis], *x.shape[axis + 1 :]]
    return _Sliced(axis, index, None if index == -1 else index + 1), _Reshaped(rest)


@rule(kind="viewing")
def _unbind(x: Tensor, dim: int) -> list[Lenses]:
    return [_select(x, dim, index) for index in range(x.shape[dim])]


@rule("split", "split_with_sizes", "unsafe_split", kind="viewing")
def _split(x: Tensor, dim: int, split_size: Any = None, split_sizes: Any = None) -> list[Lenses]:
    sizes = split_size if split_sizes is None else split_sizes
    if not isinstance(sizes, list):
        sizes = [sizes] * max(int(-(-x.shape[dim] // sizes)) if sizes else 1, 1)
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [(_Sliced(axis_of(dim, x), start, stop),) for start, stop in ends]


@rule(kind="viewing")
def _unfold(x: Tensor, dimension: int, size: int, step: int) -> Lenses:
    if not x.shape:
        return _Reshaped([1]), _Sliced(0, 0, size)
    return (_Unfolded(axis_of(dimension, x), size, step),)


@rule(kind="viewing")
def _diagonal(x: Tensor, offset: int, dim1: int, dim2: int) -> Lenses:
    last = axis_of(dim1, x), axis_of(dim2, x)
    return _Permuted([*(a for a in range(len(x.shape)) if a not in last), *last]), _Diagonal(offset)


@rule("slice_scatter")
def _slice_scatter(x: Tensor, src: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    return stored(_slice(x, dim, start, end, step), x, src)


@rule("select_scatter")
def _select_scatter(x: Tensor, src: Tensor, dim: int, index: Any) -> Tensor:
    axis = axis_of(dim, x)
    return _select(x, dim, index)[0].store(x, src.reshape(with_size(x.shape, axis, 1)))


def shown(lenses: Sequence[ViewLens], x: Tensor) -> Tensor:
    for lens in lenses:
        x = lens.show(x)
    return x


def stored(lenses: Sequence[ViewLens], x: Tensor, new: Tensor) -> Tensor:
    """x, changed so that the lenses show `new`."""
    if not lenses:
        return new
    return lenses[0].store(x, stored(lenses[1:], lenses[0].show(x), new))
