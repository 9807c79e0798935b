"""Layers that take or give indices."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import DTypeLike

from plait import ops
from plait.core import options, seeding
from plait.core.dtypes import as_float_dtype
from plait.nn.module import Module
from plait.nn.parts import Parameter, checked_shape
from plait.nn.plain import Plain
from plait.ops.checks import Tensor


class Embedding(Module):
    """Gives a learned row for each index. Row `padding_index` starts at 0 and gets no gradient."""

    def __init__(
        self,
        rows: int,
        features: int,
        *,
        padding_index: int | None = None,
        dtype: DTypeLike = "float32",
    ) -> None:
        who = "Embedding"
        rows, features = (
            options.integer(who, "rows", rows),
            options.integer(who, "features", features),
        )
        shape, kind = checked_shape(who, (rows, features)), as_float_dtype(dtype, who)
        table = seeding.generator().standard_normal(shape, np.float32)
        if padding_index is not None:
            padding_index = options.integer(who, "padding_index", padding_index, -rows, rows - 1)
            table[padding_index] = 0
        self.weight, self.padding_index = Parameter(table.astype(kind, copy=False)), padding_index

    def forward(self, indices: Tensor) -> Tensor:
        return ops.embedding(indices, self.weight, padding_index=self.padding_index)


@dataclass(eq=False, kw_only=True)
class Take(Plain):
    """Takes x and indices. Gives x's slices at those indices along `axis`."""

    axis: int | None = None
    operator = ops.take


@dataclass(eq=False, kw_only=True)
class Gather(Plain):
    """Takes x and indices. Gives one element of x for each index."""

    axis: int = 0
    operator = ops.gather


@dataclass(eq=False, kw_only=True)
class ScatterAdd(Plain):
    """Takes x, indices and updates. Gives x plus each update at its index."""

    axis: int = 0
    operator = ops.scatter_add


@dataclass(eq=False, kw_only=True)
class Argmax(Plain):
    """The first position of the largest element along `axis`, or in all of x."""

    axis: int | None = None
    keepdims: bool = False
    operator = ops.argmax


class Argmin(Argmax):
    """The first position of the least element along `axis`, or in all of x."""

    operator = ops.argmin


@dataclass(eq=False)
class TopK(Plain):
    """The k largest elements along `axis`, and their indices."""

    k: int
    _: KW_ONLY
    axis: int = -1
    largest: bool = True
    operator = ops.top_k
