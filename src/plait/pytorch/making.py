"""Rules that make tensors, copy them and put them together."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait import ops
from plait.core.dtypes import FLOAT64, DType, widened
from plait.core.errors import Unsupported
from plait.ops.borders import padded
from plait.ops.checks import Tensor
from plait.pytorch.table import along, as_type, axis_of, counting, counting_along, rule
from plait.stored.sizes import larger, plain, smaller

Draw = Callable[[], dict[str, Any]]


def _shape(x: Tensor, size: Any) -> tuple[Any, ...]:
    return tuple(x.shape if size is None else size)


@rule("full", "full_like", "new_full")
def _full(dtype: DType, fill_value: Any, x: Tensor = None, size: Any = None) -> Tensor:
    return ops.broadcast_to(as_type(fill_value, dtype), _shape(x, size))


@rule("zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty")
def _zeros(dtype: DType, x: Tensor = None, size: Any = None) -> Tensor:
    return ops.broadcast_to(np.zeros((), dtype), _shape(x, size))


@rule("ones", "ones_like", "new_ones")
def _ones(dtype: DType, x: Tensor = None, size: Any = None) -> Tensor:
    return ops.broadcast_to(np.ones((), dtype), _shape(x, size))


@rule("fill", "zero")
def _fill(x: Tensor, value: Any = 0) -> Tensor:
    """x gets a gradient of zeros, as in PyTorch."""
    return ops.where(np.array(True), as_type(value, x.dtype), x)


@rule()
def _copy(x: Tensor, src: Tensor) -> Tensor:
    return _fill(x, src)


@rule("clone", "_to_copy", "lift_fresh_copy")
def _clone(x: Tensor) -> Tensor:
    return x


@rule()
def _scalar_tensor(s: Any, dtype: DType) -> Tensor:
    return as_type(s, dtype)


@rule()
def _arange(end: Any, dtype: DType, start: Any = 0, step: Any = 1) -> Tensor:
    is_whole = all(isinstance(plain(n), int) for n in (start, end, step))
    places = counting(-((start - end) // step) if is_whole else math.ceil((end - start) / step))
    if dtype.kind in "iu" and not is_whole:
        # PyTorch counts the elements in floats, and then drops the fractions of start and step.
        return places * math.trunc(step) + math.trunc(start)
    return (places if is_whole else places.astype(FLOAT64)) * step + start


@rule()
def _linspace(start: Any, end: Any, steps: int, dtype: DType) -> Tensor:
    if dtype.kind in "iu":
        raise Unsupported("of integers")
    first, last = (ops.stop_gradient(as_type(n, FLOAT64)) for n in (start, end))
    return counting(steps).astype(FLOAT64) * ((last - first) / max(steps - 1, 1)) + first


@rule()
def _eye(n: Any, m: Any = None) -> Tensor:
    return ops.equal(counting(n)[:, None], counting(n if m is None else m))


@rule("rand", "rand_like")
def _rand(dtype: DType, draw: Draw, x: Tensor = None, size: Any = None) -> Tensor:
    return ops.random_uniform(_shape(x, size), dtype=dtype, **draw())


@rule("randn", "randn_like")
def _randn(dtype: DType, draw: Draw, x: Tensor = None, size: Any = None) -> Tensor:
    return ops.random_normal(_shape(x, size), dtype=dtype, **draw())


@rule()
def _bernoulli(x: Tensor, draw: Draw, p: Any = None) -> Tensor:
    chance = as_type(x if p is None else p, FLOAT64)
    return ops.random_uniform(x.shape, dtype=FLOAT64, **draw()) < chance


@rule("normal_functional")
def _normal(x: Tensor, mean: float, std: float, draw: Draw) -> Tensor:
    return ops.random_normal(x.shape, mean=mean, std=std, dtype=widened(x.dtype), **draw())


@rule()
def _cat(tensors: Sequence[Tensor], dim: int, dtype: DType) -> Tensor:
    rank = max(len(x.shape) for x in tensors)  # An empty vector goes with any tensor.
    return ops.concat([as_type(x, dtype) for x in tensors if len(x.shape) == rank], axis=dim)


@rule()
def _stack(tensors: Sequence[Tensor], dim: int, dtype: DType) -> Tensor:
    axis = dim % (len(tensors[0].shape) + 1)
    return ops.concat([along(as_type(x, dtype), axis, None) for x in tensors], axis=axis)


@rule()
def _repeat(x: Tensor, repeats: Sequence[Any]) -> Tensor:
    x = x.reshape(*[1] * (len(repeats) - len(x.shape)), *x.shape)
    for axis, count in enumerate(repeats):
        if count != 1:
            before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            copies = ops.broadcast_to(along(x, axis, None), (*before, count, size, *after))
            x = copies.reshape(*before, count * size, *after)
    return x


@rule()
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    axes = {axis_of(dim, x) for dim in dims}
    return ops.slice(
        x, tuple(slice(None, None, -1 if a in axes else 1) for a in range(len(x.shape)))
    )


@rule()
def _roll(x: Tensor, shifts: Sequence[Any], dims: Sequence[int]) -> Tensor:
    return ops.roll(x, tuple(shifts), axis=tuple(dims) or None)


@rule("pad", "constant_pad_nd")
def _pad(x: Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Tensor:
    """Negative amounts cut."""
    pairs = [*zip(pad[::2], pad[1::2], strict=True), *[(0, 0)] * (len(x.shape) - len(pad) // 2)][
        ::-1
    ]
    if mode != "constant" and min(pad) < 0:
        raise Unsupported("with negative amounts")
    fill = as_number(value or 0, x.dtype)
    y = padded(x, tuple((larger(a, 0), larger(b, 0)) for a, b in pairs), mode, fill)
    axes = zip(pairs, y.shape, strict=True)
    return ops.slice(y, tuple(slice(-smaller(a, 0), n + smaller(b, 0)) for (a, b), n in axes))


def as_number(value: Any, dtype: DType) -> float:
    return float(np.array(value).astype(dtype))


@rule()
def _tril(x: Tensor, diagonal: Any) -> Tensor:
    return ops.where(_above_the_diagonal(x) <= diagonal, x, np.zeros((), x.dtype))


@rule()
def _triu(x: Tensor, diagonal: Any) -> Tensor:
    return ops.where(_above_the_diagonal(x) >= diagonal, x, np.zeros((), x.dtype))


def _above_the_diagonal(x: Tensor) -> Tensor:
    return counting_along(x, len(x.shape) - 1) - counting_along(x, len(x.shape) - 2)


@rule()
def _pixel_shuffle(x: Tensor, upscale_factor: int) -> Tensor:
    (*batch, depth, height, width), n = x.shape, upscale_factor
    apart = x.reshape(math.prod(batch), depth // n**2, n, n, height, width)
    return apart.transpose(0, 1, 4, 2, 5, 3).reshape(*batch, depth // n**2, height * n, width * n)


@rule()
def _pixel_unshuffle(x: Tensor, downscale_factor: int) -> Tensor:
    (*batch, depth, height, width), n = x.shape, downscale_factor
    apart = x.reshape(math.prod(batch), depth, height // n, n, width // n, n)
    return apart.transpose(0, 1, 3, 5, 2, 4).reshape(*batch, depth * n**2, height // n, width // n)


@rule()
def _channel_shuffle(x: Tensor, groups: int) -> Tensor:
    apart = x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    return apart.swapaxes(1, 2).reshape(x.shape)
