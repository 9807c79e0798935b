"""Dropout. Its mask depends only on the seed, the offset and the logical position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from plait.core import options
from plait.core.dtypes import UINT32
from plait.core.errors import InvalidArgument
from plait.graph.call import call
from plait.graph.formula import Term, where
from plait.graph.kinds import Composite, cast, mapped
from plait.graph.nodes import Gradients, Node, Type, Value
from plait.graph.trace import record
from plait.graph.views import Positions
from plait.ops import bits
from plait.ops.bits import Word
from plait.ops.checks import Blend, Tensor, float_type, only


@dataclass(frozen=True)
class Dropout(Composite):
    keep: float
    mask_stride: tuple[int, ...] | None
    in_place: ClassVar[bool] = True
    is_smooth = True

    def infer(self, x: Value, seed: Value, offset: Value) -> Sequence[Type]:
        float_type(self.name, x=x)
        if self.mask_stride is not None and len(self.mask_stride) != x.ndim - 1:
            raise self.refuse(
                f"mask_stride is {self.mask_stride}; for x of shape {x.shape} it needs one entry "
                "for each axis after the first"
            )
        return [x.type]

    def expand(self, x: Value, seed: Value, offset: Value) -> Sequence[Value]:
        if self.keep == 1:
            return [x]
        own = (1,) * x.ndim if self.mask_stride is None else (1, *self.mask_stride)
        mask = tuple(size if stride else 1 for size, stride in zip(x.shape, own, strict=True))
        positions, key = record(Positions(mask)), bits.stream_key(seed, offset)
        is_short = math.prod(mask) <= 2**32
        return [cast(mapped(_drop, x, positions, *key, constants=(self.keep, is_short)), x.dtype)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        op = DropoutBackward(self.keep, self.mask_stride)
        return [record(op, only(grads), *node.inputs[1:]), None, None]


class DropoutBackward(Dropout):
    """Masks the gradient in the same way. Making the mask again costs less than storing it."""


def _drop(x: Term, position: Term, key0: Term, key1: Term, keep: float, is_short: bool) -> Term:
    return where(is_kept(position, (key0, key1), keep, is_short), x * (1 / keep), 0)


def is_kept(position: Word, key: Sequence[Word], keep: float, is_short: bool) -> Word:
    """`is_short` says that all positions fit in 32 bits, which saves work."""
    _, word = bits.threefry(key, position.cast(UINT32) if is_short else position)
    kept: Word = word < int(keep * 2**32)
    return kept


def checked_options(who: str, keep: Any, mask_stride: Any) -> tuple[float, tuple[int, ...] | None]:
    probability = options.number(who, "keep", keep)
    if not 0 < probability <= 1:
        raise InvalidArgument(f"{who}: keep is {keep}; it must be above 0 and at most 1")
    if mask_stride is None:
        return probability, None
    if not isinstance(mask_stride, tuple | list):
        raise InvalidArgument(f"{who}: mask_stride is {mask_stride!r}; it must be a tuple")
    return probability, tuple(options.integer(who, "mask_stride", n, 0, 1) for n in mask_stride)


def dropout(
    x: Tensor,
    *,
    keep: float,
    seed: Any,
    offset: Any = 0,
    mask_stride: Sequence[int] | None = None,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """Keeps each element with probability `keep`, times 1 / keep, and zeroes the rest.

    `mask_stride` has a 0 or 1 for each axis after the first; 0 shares the mask along that axis.
    """
    op = Dropout(*checked_options("dropout", keep, mask_stride))
    return call(op, x, *bits.counters(op.name, seed, offset), out=out, blend=blend)


def dropout_backward(
    dy: Tensor,
    *,
    keep: float,
    seed: Any,
    offset: Any = 0,
    mask_stride: Sequence[int] | None = None,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """Applies to dy the mask that `dropout` makes from the same options."""
    op = DropoutBackward(*checked_options("dropout_backward", keep, mask_stride))
    return call(op, dy, *bits.counters(op.name, seed, offset), out=out, blend=blend)
