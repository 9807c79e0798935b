"""Attention layers."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from plait import ops
from plait.core import options
from plait.core.dtypes import as_float_dtype
from plait.core.errors import InvalidArgument
from plait.nn.module import Module
from plait.nn.noise import Dropout, next_draw
from plait.nn.parts import Parameter
from plait.nn.weighted import Linear, uniform_weights
from plait.ops.checks import Tensor, type_of
from plait.ops.conv_passes import filter_order
from plait.ops.dropout import checked_options


class Attention(Module):
    """`ops.attention`. In training, each weight is kept with probability `keep`."""

    def __init__(
        self, *, scale: float | None = None, causal: bool = False, keep: float = 1.0
    ) -> None:
        self.scale = None if scale is None else options.number("Attention", "scale", scale)
        self.causal = options.flag("Attention", "causal", causal)
        self.dropout = Dropout(keep=checked_options("Attention", keep, None)[0])

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor = None) -> Tensor:
        keep = self.dropout.keep if self.training else 1
        drawn = {"keep": keep, **next_draw(self.dropout)} if keep < 1 else {}
        return ops.attention(q, k, v, mask, self.scale, self.causal, **drawn)


def split_heads(x: Tensor, heads: int, parts: int = 1) -> list[Tensor]:
    """Cuts (..., length, features) into `parts` views, each (..., heads, length, features)."""
    *leading, features = x.shape
    cut = x.reshape(*leading, parts, heads, features // (parts * heads))
    return [cut[..., n, :, :].swapaxes(-3, -2) for n in range(parts)]


def join_heads(x: Tensor) -> Tensor:
    *leading, heads, length, features = x.shape
    return x.swapaxes(-3, -2).reshape(*leading, length, heads * features)


class MultiheadAttention(Module):
    """Projects to queries, keys and values, attends in `heads` heads, and projects the result.

    Inputs are (N, length, features). With only x, it is self-attention. `mask` is that of
    `ops.attention`: a bool is true where a query may see a key, the opposite of PyTorch's layer.
    It is (queries, keys) or (N, heads, queries, keys), in which any size may be 1.
    """

    def __init__(
        self,
        features: int,
        heads: int,
        *,
        causal: bool = False,
        keep: float = 1.0,
        bias: bool = True,
        dtype: DTypeLike = "float32",
    ) -> None:
        who = "MultiheadAttention"
        features, kind = options.integer(who, "features", features), as_float_dtype(dtype, who)
        self.heads, has_bias = options.integer(who, "heads", heads), options.flag(who, "bias", bias)
        if features % self.heads:
            raise InvalidArgument(f"{who}: heads is {heads}; it must divide features {features}")
        shape, bound = (3 * features, features), math.sqrt(6 / (4 * features))
        self.in_proj_weight = uniform_weights(who, shape, bound, kind, filter_order(2))
        self.in_proj_bias = Parameter(np.zeros(shape[0], kind)) if has_bias else None
        self.out_proj = Linear(features, features, bias=has_bias, dtype=kind)
        if self.out_proj.bias is not None:
            self.out_proj.bias.load(np.zeros(features))
        self.attention = Attention(causal=causal, keep=keep)

    def forward(
        self, x: Tensor, key: Tensor = None, value: Tensor = None, mask: Tensor = None
    ) -> Tensor:
        """`key` is by default x, and `value` is by default `key`."""
        key = x if key is None else key
        inputs = x, key, key if value is None else value
        self._check(inputs, mask)
        weight, bias = self.in_proj_weight, self.in_proj_bias
        if all(one is x for one in inputs):
            q, k, v = split_heads(ops.linear(x, weight, bias), self.heads, 3)
        else:
            biases = [None] * 3 if bias is None else ops.split(bias, 3, axis=0)
            projected = map(ops.linear, inputs, ops.split(weight, 3, axis=0), biases)
            q, k, v = (split_heads(one, self.heads)[0] for one in projected)
        return self.out_proj(join_heads(self.attention(q, k, v, mask)))

    def _check(self, inputs: Sequence[Tensor], mask: Tensor) -> None:
        who, features = "MultiheadAttention", self.in_proj_weight.shape[1]
        x, key, value = shapes = [type_of(who, one).shape for one in inputs]
        for name, shape in zip(("x", "key", "value"), shapes, strict=True):
            if len(shape) < 2 or shape[-1] != features:
                raise InvalidArgument(
                    f"{who}: {name} has shape {shape}; it must be (N, length, {features})"
                )
        if key[-2] != value[-2]:
            raise InvalidArgument(
                f"{who}: key has shape {key} and value {value}; their lengths must be equal"
            )
        shape = () if mask is None else type_of(who, mask).shape
        # Its first axis would count heads, where a caller is likely to mean samples.
        if len(shape) == len(x) > 2 and shape[0] > 1:
            raise InvalidArgument(
                f"{who}: the mask has shape {shape}; it must be (queries, keys) or (N, heads, "
                "queries, keys). For one mask per sample, pass mask[:, None]"
            )
