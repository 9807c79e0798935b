"""Operators that change a tensor's shape or type, but not its values."""

import math
from collections.abc import Sequence

from numpy.typing import DTypeLike

from plait.core import options
from plait.core.dtypes import FLOATS, as_dtype
from plait.core.errors import InvalidArgument
from plait.graph.call import call
from plait.graph.kinds import Cast
from plait.graph.views import Reshape, Transpose
from plait.ops.checks import Blend, Tensor, type_of


def reshape(x: Tensor, shape: Sequence[int], *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """The same elements in row-major order, in another shape. One size may be -1."""
    if isinstance(shape, tuple | list) and list(shape).count(-1) == 1:
        known = math.prod(options.shape("reshape", "shape", [n for n in shape if n != -1]))
        old = type_of("reshape", x).shape
        if not known or math.prod(old) % known:
            raise InvalidArgument(f"reshape: no size for -1 turns {old} into {tuple(shape)}")
        shape = [math.prod(old) // known if size == -1 else size for size in shape]
    return call(Reshape(options.shape("reshape", "shape", shape)), x, out=out, blend=blend)


def transpose(
    x: Tensor, axes: Sequence[int] | None = None, *, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """Axis n of the result is axis `axes[n]` of `x`. By default the axes are reversed."""
    rank = len(type_of("transpose", x).shape)
    given = tuple(reversed(range(rank))) if axes is None else axes
    order = options.integers("transpose", "axes", given, rank, least=-rank)
    op = Transpose(tuple(axis + rank if axis < 0 else axis for axis in order))
    return call(op, x, out=out, blend=blend)


def cast(x: Tensor, dtype: DTypeLike, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """Converts to a float type, rounding to nearest."""
    wanted = as_dtype(dtype, "cast")
    if wanted not in FLOATS:
        raise InvalidArgument(f"cast: dtype is {wanted}; it must be a float type")
    return call(Cast(wanted), x, out=out, blend=blend)
